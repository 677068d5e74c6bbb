"""The elementwise functions that mean the same in each library that has one of these names."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from numtoolkit._graph import composites
from numtoolkit._graph.composites import truth
from numtoolkit._graph.nodes import apply

Rule = Callable[..., Any]

_INVERTED = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
_SAME_NAME = (
    *("add", "sub", "mul", "neg", "abs", "sign", "floor", "ceil", "trunc", "maximum", "minimum"),
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc", "erfinv"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid", "silu", "relu", "where"),
    *("and", "or", "xor"),
)


def renamed(**ops: str) -> dict[str, Rule]:
    """Return the rule for each of a library's names that stands for one of our ops."""
    return {name: partial(apply, op) for name, op in ops.items()}


COMMON: dict[str, Rule] = {
    **{op: partial(apply, op) for op in _SAME_NAME},
    **{arc + name: partial(apply, f"arc{name}") for arc in ("a", "arc") for name in _INVERTED},
    **renamed(bitwise_and="and", bitwise_or="or", bitwise_xor="xor", logical_not="not"),
    **renamed(remainder="mod", floor_divide="floor_div", eq="same", lt="less", le="less_equal"),
    "gt": lambda a, b: apply("less", b, a),
    "ge": lambda a, b: apply("less_equal", b, a),
    "ne": lambda a, b: apply("not", apply("same", a, b)),
    "isnan": lambda x: apply("not", apply("same", x, x)),
    "isinf": lambda x: apply("same", apply("abs", x), math.inf),
    "is_finite": lambda x: apply("same", apply("finite", x), x),
    "logical_and": lambda a, b: apply("and", truth(a), truth(b)),
    "logical_or": lambda a, b: apply("or", truth(a), truth(b)),
    "logical_xor": lambda a, b: apply("xor", truth(a), truth(b)),
    "bitwise_not": lambda x: -1 - x,
    "reciprocal": lambda x: 1 / x,
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "hypot": lambda a, b: apply("sqrt", apply("square", a) + apply("square", b)),
    "fmod": composites.truncated_remainder,
    "fmax": partial(composites.skipping_nan, "maximum"),
    "fmin": partial(composites.skipping_nan, "minimum"),
}
