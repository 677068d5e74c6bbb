"""The steps that formulas are made of: what each computes, and how it is written."""

from collections.abc import Callable
from dataclasses import dataclass

from numtoolkit._floats.arrays import Array, same_value


@dataclass(frozen=True)
class Step:
    compute: Callable[..., Array]  # takes the array namespace, then the operands
    template: str
    rounds: bool = True


def _flag(condition: Array, like: Array) -> Array:
    return condition.astype(like.dtype)


ELEMENTWISE = {
    "add": Step(lambda xp, a, b: a + b, "{} + {}"),
    "sub": Step(lambda xp, a, b: a - b, "{} - {}"),
    "mul": Step(lambda xp, a, b: a * b, "{}*{}"),
    "div": Step(lambda xp, a, b: a / b, "{}/{}"),
    "fma": Step(lambda xp, a, b, c: a * b + c, "fma({}, {}, {})"),
    "square": Step(lambda xp, a: a * a, "{}**2"),
    "sqrt": Step(lambda xp, a: xp.sqrt(a), "sqrt({})"),
    "rsqrt": Step(lambda xp, a: 1 / xp.sqrt(a), "rsqrt({})"),
    "exp": Step(lambda xp, a: xp.exp(a), "exp({})"),
    "exp2": Step(lambda xp, a: xp.exp2(a), "exp2({})"),
    "log": Step(lambda xp, a: xp.log(a), "log({})"),
    "log2": Step(lambda xp, a: xp.log2(a), "log2({})"),
    "tanh": Step(lambda xp, a: xp.tanh(a), "tanh({})"),
    "neg": Step(lambda xp, a: -a, "-{}", rounds=False),
    "abs": Step(lambda xp, a: xp.abs(a), "abs({})", rounds=False),
    "copy": Step(lambda xp, a: a, "{}", rounds=False),
    "maximum": Step(lambda xp, a, b: xp.maximum(a, b), "maximum({}, {})", rounds=False),
    "minimum": Step(lambda xp, a, b: xp.minimum(a, b), "minimum({}, {})", rounds=False),
    "finite": Step(lambda xp, a: xp.where(xp.isfinite(a), a, 0), "{}", rounds=False),
    "flush": Step(lambda xp, a, least: xp.where(abs(a) < least, a * 0, a), "{}", rounds=False),
    "mod": Step(lambda xp, a, b: xp.mod(a, b), "{} % {}", rounds=False),
    "equal": Step(lambda xp, a, b: _flag(same_value(a, b), a), "{} == {}", rounds=False),
    "less": Step(lambda xp, a, b: _flag(a < b, a), "{} < {}", rounds=False),
    "where": Step(lambda xp, c, a, b: xp.where(c != 0, a, b), "where({}, {}, {})", rounds=False),
}

# The steps for which hardware and libraries offer a faster, rougher version.
FUNCTIONS = ("div", "sqrt", "rsqrt", "exp", "log", "tanh")

# Reductions, each with the value that it gives over nothing. `dot` sums its operands' products.
IDENTITY = {"sum": 0.0, "dot": 0.0, "prod": 1.0, "max": -float("inf"), "min": float("inf")}
ACCUMULATIONS = ("sum", "dot", "prod")
SELECTIONS = ("max", "min")
