"""The built-in ops that are one formula."""

import math
from collections.abc import Callable

from numtoolkit._ops.definition import built_in
from numtoolkit._ops.template import Steps, Term, node_of

_reduction = built_in(axis=None, scaled=True)

built_in(name="sqrt")(lambda m, x: m.sqrt(x))
built_in(name="rsqrt")(lambda m, x: m.rsqrt(x))
built_in(name="exp")(lambda m, x: m.exp(x))
built_in(name="log")(lambda m, x: m.log(x))
built_in(name="tanh")(lambda m, x: m.tanh(x))
built_in(name="div", broadcast=True)(lambda m, x, y: x / y)
built_in(name="matmul")(lambda m, a, b: a @ b)
_reduction(lambda m, x: m.sum(x), "sum")
_reduction(lambda m, x: m.prod(x), "prod")
_reduction(lambda m, x: m.mean(x), "mean")
_reduction(lambda m, x: m.sum(abs(x)), "norm1")
_reduction(lambda m, x: m.sqrt(m.sum(x**2)), "norm2")


@built_in()
def cast(m: Steps, x: Term, *, alpha: float = 1.0) -> Term:
    # Multiplying by 1 would round x to the working precision on its way.
    return x if node_of(alpha).value == 1 else alpha * x


@_reduction
def var(m: Steps, x: Term, *, ddof: int = 0) -> Term:
    return m.sum((x - m.mean(x)) ** 2) / (m.maximum(m.count() - ddof, 0) if ddof else m.count())


@_reduction
def logsumexp(m: Steps, x: Term) -> Term:
    shift = m.finite_or_zero(m.max(x))
    return shift + m.log(m.sum(m.exp(x - shift)))


@built_in(scaled=True)
def softmax(m: Steps, x: Term) -> Term:
    weights = m.exp(x - m.max(x))
    return weights / m.sum(weights)


@built_in(scaled=True)
def log_softmax(m: Steps, x: Term) -> Term:
    shifted = x - m.max(x)
    return shifted - m.log(m.sum(m.exp(shifted)))


@built_in(scaled=True)
def softmax_grad(m: Steps, dy: Term, y: Term) -> Term:
    return y * (dy - m.sum(dy * y))


@built_in(scaled=True)
def log_softmax_grad(m: Steps, dy: Term, y: Term) -> Term:
    return dy - m.exp(y) * m.sum(dy)


@built_in(along_axis="weight")
def rms_norm(m: Steps, x: Term, weight: Term | None = None, *, eps: float = 1e-5) -> Term:
    normalised = x * m.rsqrt(m.mean(x**2) + eps)
    return normalised if weight is None else normalised * weight


@built_in(along_axis=("weight", "bias"))
def layer_norm(
    m: Steps, x: Term, weight: Term | None = None, bias: Term | None = None, *, eps: float = 1e-5
) -> Term:
    weighted: Term = rms_norm._definition.function(m, x - m.mean(x), weight, eps=eps)
    return weighted if bias is None else weighted + bias


def _define_selection(name: str, key: Callable[[Term], Term], largest: bool) -> None:
    def extreme(m: Steps, x: Term, nan: str) -> Term:
        return (m.max if largest else m.min)(key(x), skip_nan=nan == "skip")

    @built_in(name=name, axis=None, scaled=True, index_twin=f"arg{name}")
    def value(m: Steps, x: Term, *, nan: str = "propagate") -> Term:
        found = extreme(m, x, nan)
        # No magnitude is below zero, so zero is the largest of none.
        return m.maximum(found, 0) if key is abs else found

    @built_in(name=f"arg{name}", axis=None, returns_indices=True)
    def index(m: Steps, x: Term, *, nan: str = "propagate", ties: str = "first") -> Term:
        is_extreme = key(x) == extreme(m, x, nan)
        if ties == "last":
            return m.max(m.where(is_extreme, m.position(), -math.inf))
        return Term(node_of(m.min(m.where(is_extreme, m.position(), math.inf))).but(name=ties))


_define_selection("min", lambda x: x, largest=False)
_define_selection("max", lambda x: x, largest=True)
_define_selection("absmax", abs, largest=True)
