"""Casts, and functions of one element."""

from numtoolkit._ops.definition import built_in
from numtoolkit._ops.tracing import Steps, Term, node_of


@built_in()
def cast(m: Steps, x: Term, *, alpha: float = 1.0) -> Term:
    # Multiplying by 1 would round x to the working precision on its way.
    return x if node_of(alpha).value == 1 else alpha * x


@built_in()
def sqrt(m: Steps, x: Term) -> Term:
    return m.sqrt(x)


@built_in()
def rsqrt(m: Steps, x: Term) -> Term:
    return m.rsqrt(x)


@rsqrt.form("dividing by the square root")
def _(m: Steps, x: Term) -> Term:
    return 1 / m.sqrt(x)


@built_in()
def exp(m: Steps, x: Term) -> Term:
    return m.exp(x)


@built_in()
def log(m: Steps, x: Term) -> Term:
    return m.log(x)


@built_in()
def tanh(m: Steps, x: Term) -> Term:
    return m.tanh(x)


_TANH_FIX = "Use the library's tanh, or build it from expm1."


@tanh.form("tanh is (exp(2x) - 1)/(exp(2x) + 1), which cancels near zero", fix=_TANH_FIX)
def _(m: Steps, x: Term) -> Term:
    return (m.exp(2 * x) - 1) / (m.exp(2 * x) + 1)


@tanh.form("tanh is (exp(x) - exp(-x))/(exp(x) + exp(-x)), which cancels", fix=_TANH_FIX)
def _(m: Steps, x: Term) -> Term:
    return (m.exp(x) - m.exp(-x)) / (m.exp(x) + m.exp(-x))


@tanh.form("tanh is 2*sigmoid(2x) - 1, which cancels near zero", fix=_TANH_FIX)
def _(m: Steps, x: Term) -> Term:
    return 2 / (1 + m.exp(-2 * x)) - 1


@tanh.form("tanh is 1 - 2/(exp(2x) + 1), which cancels near zero", fix=_TANH_FIX)
def _(m: Steps, x: Term) -> Term:
    return 1 - 2 / (m.exp(2 * x) + 1)


@built_in(broadcast=True)
def div(m: Steps, x: Term, y: Term) -> Term:
    return x / y
