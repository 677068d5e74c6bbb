"""The ops: each one's value, derivative, allowance for rounding, and printed form."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array, same_value

Rule = Callable[..., Any]


def _relative(roundings: float) -> Rule:
    return lambda y, *_: roundings * abs(y)


@dataclass(frozen=True)
class Primitive:
    compute: Rule  # takes the array namespace, then the operands
    template: str
    # The derivative by each operand. Each takes `f`, which applies an op by name, the result and
    # the operands, so that it serves arrays and nodes alike. Without them it is zero.
    derivatives: tuple[Rule, ...] = ()
    # The error that a kernel may add, in unit roundoffs, from the result and the operands.
    # Functions may be the hardware's fast ones. None for an exact op.
    allowance: Rule | None = lambda y, *_: abs(y)
    jumps: bool = False

    @property
    def rounds(self) -> bool:
        return self.allowance is not None

    @property
    def arity(self) -> int:
        return self.compute.__code__.co_argcount - 1


def _exact(compute: Rule, template: str, *derivatives: Rule, jumps: bool = False) -> Primitive:
    return Primitive(compute, template, derivatives, None, jumps)


def _test(holds: Rule, template: str, jumps: bool = True) -> Primitive:
    return _exact(lambda xp, a, b: holds(a, b).astype(a.dtype), template, jumps=jumps)


def _on_bits(compute: Rule, template: str) -> Primitive:
    return _test(lambda a, b: compute(a.astype(np.int64), b.astype(np.int64)), template)


def _whole(name: str) -> Primitive:
    return _exact(lambda xp, a: getattr(xp, name)(a), f"{name}({{}})", jumps=True)


def _library(name: str, derivative: Rule, allowance: Rule | None = None) -> Primitive:
    """A function of one operand that NumPy or SciPy has under this name."""

    def compute(xp: Any, a: Array) -> Array:
        return getattr(xp, name)(a) if hasattr(np, name) else _special(xp, name)(a)

    return Primitive(compute, f"{name}({{}})", (derivative,), allowance or _relative(8))


def _special(xp: Any, name: str) -> Rule:
    module = importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")
    return getattr(module, name)  # type: ignore[no-any-return]


def _one(*_: Any) -> float:
    return 1.0


def _minus_one(*_: Any) -> float:
    return -1.0


def _if_max(f: Rule, y: Any, a: Any, b: Any) -> Any:
    """Return the share of a maximum's gradient that `a` takes. Equals split it."""
    return f("less", b, a) + 0.5 * f("same", a, b)


def _if_min(f: Rule, y: Any, a: Any, b: Any) -> Any:
    return _if_max(f, y, b, a)


def _as_exponential(y: Array, a: Array) -> Array:
    return (8 + 2 * abs(a)) * abs(y)


def _with_floor(y: Array, *_: Array) -> Array:
    return 8 * (abs(y) + 1)


def _gated(name: str, compute: Rule, derivative: Rule) -> Primitive:
    """`a` times a factor that is formed as 1 + something, and so cancels in the negative tail."""
    return Primitive(compute, f"{name}({{}})", (derivative,), lambda y, a: 8 * abs(y) + 2 * abs(a))


def _gelu_argument(a: Any) -> Any:
    return _GELU_SCALE * (a + _GELU_CUBE * a * a * a)


def _gelu_slope(f: Rule, y: Any, a: Any) -> Any:
    root = math.sqrt(0.5)
    return 0.5 * f("erfc", a * -root) + a * f("exp", -0.5 * a * a) * (root / _ROOT_PI)


def _gelu_tanh_slope(f: Rule, y: Any, a: Any) -> Any:
    gate = f("sigmoid", _gelu_argument(a))
    return gate + a * gate * (1 - gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBE * a * a))


_GELU_SCALE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715
_LN2, _ROOT_PI = math.log(2), math.sqrt(math.pi)

ELEMENTWISE = {
    "add": Primitive(lambda xp, a, b: a + b, "{} + {}", (_one, _one)),
    "sub": Primitive(lambda xp, a, b: a - b, "{} - {}", (_one, _minus_one)),
    "mul": Primitive(lambda xp, a, b: a * b, "{}*{}", (lambda f, y, a, b: b, lambda f, y, a, b: a)),
    "div": Primitive(
        lambda xp, a, b: a / b,
        "{}/{}",
        (lambda f, y, a, b: 1 / b, lambda f, y, a, b: -y / b),
        _relative(4),
    ),
    "fma": Primitive(
        lambda xp, a, b, c: a * b + c,
        "fma({}, {}, {})",
        (lambda f, y, a, b, c: b, lambda f, y, a, b, c: a, _one),
        lambda y, a, b, c: abs(y) + abs(a * b),  # as much as the two ops that it stands for
    ),
    "square": Primitive(lambda xp, a: a * a, "{}**2", (lambda f, y, a: 2 * a,)),
    "pow": Primitive(
        lambda xp, a, b: xp.power(a, b),
        "pow({}, {})",
        (lambda f, y, a, b: b * f("pow", a, b - 1), lambda f, y, a, b: y * f("log", f("abs", a))),
        lambda y, a, b: (16 + 4 * abs(b)) * abs(y),
    ),
    "sqrt": _library("sqrt", lambda f, y, a: 0.5 / y, _relative(4)),
    "rsqrt": Primitive(
        lambda xp, a: 1 / xp.sqrt(a), "rsqrt({})", (lambda f, y, a: -0.5 * y / a,), _relative(4)
    ),
    "exp": _library("exp", lambda f, y, a: y, _as_exponential),
    "exp2": _library("exp2", lambda f, y, a: y * _LN2, _as_exponential),
    "expm1": _library("expm1", lambda f, y, a: y + 1, _as_exponential),
    "log": _library("log", lambda f, y, a: 1 / a, _with_floor),
    "log2": _library("log2", lambda f, y, a: 1 / (a * _LN2), _with_floor),
    "log1p": _library("log1p", lambda f, y, a: 1 / (1 + a)),
    "tanh": _library("tanh", lambda f, y, a: 1 - y * y, _relative(10)),
    "sin": _library("sin", lambda f, y, a: f("cos", a), _with_floor),
    "cos": _library("cos", lambda f, y, a: -f("sin", a), _with_floor),
    "tan": _library("tan", lambda f, y, a: 1 + y * y),
    "sinh": _library("sinh", lambda f, y, a: f("cosh", a), _as_exponential),
    "cosh": _library("cosh", lambda f, y, a: f("sinh", a), _as_exponential),
    "arcsin": _library("arcsin", lambda f, y, a: f("rsqrt", 1 - a * a)),
    "arccos": _library("arccos", lambda f, y, a: -f("rsqrt", 1 - a * a)),
    "arctan": _library("arctan", lambda f, y, a: 1 / (1 + a * a)),
    "arcsinh": _library("arcsinh", lambda f, y, a: f("rsqrt", a * a + 1)),
    "arccosh": _library("arccosh", lambda f, y, a: f("rsqrt", a * a - 1)),
    "arctanh": _library("arctanh", lambda f, y, a: 1 / (1 - a * a)),
    "arctan2": Primitive(
        lambda xp, a, b: xp.arctan2(a, b),
        "arctan2({}, {})",
        (lambda f, y, a, b: b / (a * a + b * b), lambda f, y, a, b: -a / (a * a + b * b)),
        _relative(8),
    ),
    "erf": _library("erf", lambda f, y, a: f("exp", -a * a) * (2 / _ROOT_PI), _with_floor),
    "erfc": _library("erfc", lambda f, y, a: f("exp", -a * a) * (-2 / _ROOT_PI), _with_floor),
    "erfinv": _library("erfinv", lambda f, y, a: f("exp", y * y) * (_ROOT_PI / 2), _with_floor),
    "sigmoid": Primitive(
        lambda xp, a: 1 / (1 + xp.exp(-a)),
        "sigmoid({})",
        (lambda f, y, a: y * (1 - y),),
        lambda y, a: 8 * y + 2,
    ),
    "silu": _gated(
        "silu", lambda xp, a: a / (1 + xp.exp(-a)), lambda f, y, a: f("sigmoid", a) * (1 + a - y)
    ),
    "gelu": _gated("gelu", lambda xp, a: a * _special(xp, "ndtr")(a), _gelu_slope),
    "gelu_tanh": _gated(
        "gelu_tanh", lambda xp, a: a / (1 + xp.exp(-_gelu_argument(a))), _gelu_tanh_slope
    ),
    "relu": _exact(lambda xp, a: xp.maximum(a, 0), "relu({})", lambda f, y, a: f("less", 0, a)),
    "neg": _exact(lambda xp, a: -a, "-{}", _minus_one),
    "abs": _exact(lambda xp, a: xp.abs(a), "abs({})", lambda f, y, a: f("sign", a)),
    "copy": _exact(lambda xp, a: a, "{}", _one),
    "maximum": _exact(lambda xp, a, b: xp.maximum(a, b), "maximum({}, {})", _if_max, _if_min),
    "minimum": _exact(lambda xp, a, b: xp.minimum(a, b), "minimum({}, {})", _if_min, _if_max),
    "finite": _exact(
        lambda xp, a: xp.where(xp.isfinite(a), a, 0), "{}", lambda f, y, a: f("same", y, a)
    ),
    "flush": _exact(lambda xp, a, least: xp.where(abs(a) < least, a * 0, a), "{}", _one),
    "mod": _exact(
        lambda xp, a, b: xp.mod(a, b),
        "{} % {}",
        _one,
        lambda f, y, a, b: -f("floor_div", a, b),
        jumps=True,
    ),
    "floor_div": _exact(lambda xp, a, b: xp.floor_divide(a, b), "{} // {}", jumps=True),
    **{name: _whole(name) for name in ("floor", "ceil", "trunc", "rint", "sign")},
    "less": _test(lambda a, b: a < b, "{} < {}"),
    "less_equal": _test(lambda a, b: a <= b, "{} <= {}"),
    "equal": _test(same_value, "{} == {}", jumps=False),  # in which NaN equals NaN
    "same": _test(lambda a, b: a == b, "{} == {}", jumps=False),  # as IEEE 754 has it
    "not": _exact(lambda xp, a: (a == 0).astype(a.dtype), "not({})", jumps=True),
    "and": _on_bits(lambda a, b: a & b, "({} & {})"),
    "or": _on_bits(lambda a, b: a | b, "({} | {})"),
    "xor": _on_bits(lambda a, b: a ^ b, "({} ^ {})"),
    "shift_left": _on_bits(lambda a, b: a << b, "({} << {})"),
    "shift_right": _on_bits(lambda a, b: a >> b, "({} >> {})"),
    "where": _exact(
        lambda xp, c, a, b: xp.where(c != 0, a, b),
        "where({}, {}, {})",
        lambda f, y, c, a, b: a - b,
        lambda f, y, c, a, b: 1 - f("not", c),
        lambda f, y, c, a, b: f("not", c),
    ),
}

# The ops for which hardware and libraries offer a faster, rougher version.
FUNCTIONS = ("div", "sqrt", "rsqrt", "exp", "log", "tanh")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
COMPARISONS = ("less", "less_equal", "equal", "same")

# Reductions, each with the value that it gives over nothing. `dot` sums its operands' products.
IDENTITY = {"sum": 0.0, "dot": 0.0, "prod": 1.0, "max": -float("inf"), "min": float("inf")}
# The elementwise op that joins two partial results of each.
JOINS = {"sum": "add", "dot": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
ACCUMULATIONS = ("sum", "dot", "prod")
SELECTIONS = ("max", "min")


def on_arrays(xp: Any) -> Rule:
    """The `f` that a slope takes, for arrays."""
    return lambda name, *operands: ELEMENTWISE[name].compute(
        xp, *(xp.asarray(a, float) if isinstance(a, int | float) else a for a in operands)
    )
