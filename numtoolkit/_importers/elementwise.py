"""Elementwise functions that libraries share, and where their types part from float64's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._graph import composites
from numtoolkit._graph.composites import truth
from numtoolkit._graph.nodes import Node, Operand, apply, broadcast, walk
from numtoolkit._graph.structure import extent, number_in, passed_on, unviewed, wrapped_to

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
    "pow": lambda a, b: composites.power(a, number_in(b) or b),
    "hypot": lambda a, b: apply("sqrt", apply("square", a) + apply("square", b)),
    "fmod": composites.truncated_remainder,
    "fmax": partial(composites.skipping_nan, "maximum"),
    "fmin": partial(composites.skipping_nan, "minimum"),
}


def stored(x: Node, fmt: Format) -> Node:
    """Return a number as an array of `fmt` holds it.

    A kernel may keep more than 16 bits of a clamp's end. A mask's huge number is always rounded.
    """
    is_huge = abs(unviewed(x).value) > min(fmt.largest, 2**24)
    is_exact = is_huge or fmt.is_integer or fmt.holds(FLOAT32)
    return composites.rounded(x, fmt) if is_exact else composites.held(x, fmt)


def converted(x: Node, old: Format, new: Format) -> Node:
    """Return `x` in another type. A number that a mask put there is rounded for certain."""
    if x.is_map("where") and not (new.is_integer or new.holds(old)):
        sides = (stored(arg, new) if arg.kind == "number" else arg for arg in x.args[1:])
        x = x.but(args=(x.args[0], *sides))
    return composites.converted(x, old, new)


def typed(result: Node, fmt: Format, may_wrap: bool) -> Node:
    """Return an operator's result, as an array of `fmt` holds it."""
    return wrapped_to(result, fmt) if fmt.is_integer and may_wrap else composites.held(result, fmt)


def compared(x: Node) -> Node:
    """Return `x` with the numbers that it copies rounded to their types, to equal themselves."""
    done: dict[Node, Node] = {}
    for old in walk([x], lambda node: not passed_on(node)):
        args = tuple(done.get(arg, arg) for arg in old.args)
        if old.kind == "cast" and old.format and args[0].kind == "number":
            done[old] = composites.rounded(args[0], old.format)
        elif args != old.args:
            done[old] = old.but(args=args)
    return done.get(x, x)


def maximum(a: Node, b: Node) -> Node:
    """Return the larger, as a ReLU if one of them is the number 0."""
    if 0 not in (number_in(a), number_in(b)):
        return apply("maximum", a, b)
    return broadcast(apply("relu", b if number_in(a) == 0 else a), apply("maximum", a, b).shape)


def unless_zero(divisor: Node, result: Node, otherwise: Operand) -> Node:
    """Return `result`, with what the library gives where the divisor is zero."""
    low, high = extent(divisor)
    return apply("where", divisor, result, otherwise) if low <= 0 <= high else result


def shifted_left(x: Node, count: Node, fmt: Format) -> Node:
    """Return `x << count`, as a product if it may pass 2**53, since those wrap exactly."""
    if fmt.precision > 53 or extent(count)[1] <= 52 - fmt.bits:
        return apply("shift_left", x, count)
    return x * apply("shift_left", 1, apply("minimum", count, fmt.bits))


def is_long_product(result: Node) -> bool:
    """Return whether this multiplies so many wide integers that float64 may lose their low bits."""
    if (product := unviewed(result)).op != "prod":
        return False
    count = math.prod(product.args[0].shape[axis] for axis in product.axes)
    largest = max(1, *map(abs, extent(product.args[0])))
    return largest < math.inf and count * math.log2(largest) > 53
