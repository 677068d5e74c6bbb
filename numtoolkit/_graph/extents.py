"""The range of an integer node, so that guards which cannot act need no steps."""

import math
import operator

import numpy as np

from numtoolkit._floats.formats import FORMATS, Format
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, walk, written_at
from numtoolkit._graph.primitives import COMPARISONS
from numtoolkit._graph.structure import integer_nodes, number_in, unviewed

_CORNERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_CORNERS |= {"maximum": max, "minimum": min, "dot": operator.mul}
_HALF_WORD = 2**16
_WORD = FORMATS["uint32"]


def extent(node: Node, depth: int = 5) -> tuple[float, float]:
    """Bounds on its elements, from no more than `depth` steps back."""
    x = unviewed(node)
    if x.kind == "number":
        return x.value, x.value
    if x.kind == "positions":
        return x.value, x.value + x.size - 1
    if x.kind == "argsort":
        return 0, x.args[0].shape[x.axis] - 1
    if x.kind in ("input", "constant", "convert") and x.format is not None and x.format.is_integer:
        if isinstance(x.value, np.ndarray) and x.size:
            return float(x.value.min()), float(x.value.max())
        return x.format.lowest, x.format.largest
    if x.is_map(*COMPARISONS, "not"):
        return 0, 1
    is_sum = x.kind == "contract" or (x.kind == "reduce" and x.op == "sum")
    if depth and (is_sum or x.kind == "concatenate" or x.is_map("where", *_CORNERS)):
        ranges = [extent(arg, depth - 1) for arg in x.args[x.op == "where" :]]
        ends = [end for both in ranges for end in both]
        if x.is_map("maximum", "minimum") or all(map(math.isfinite, ends)):
            if x.op in _CORNERS:
                ends = [_CORNERS[x.op](a, b) for a in ranges[0] for b in ranges[1]]
            terms = x.length if is_sum else 1
            return min(ends) * terms, max(ends) * terms
    return -math.inf, math.inf


def is_within(x: Node, low: float, high: float) -> bool:
    least, most = extent(x)
    return low <= least and most <= high


def clamped(x: Node, low: float, high: float) -> Node:
    return x if is_within(x, low, high) else apply("minimum", apply("maximum", x, low), high)


def wrapped_to(x: Node, fmt: Format) -> Node:
    """Return the result of arithmetic or a bit operation in an integer type.

    It is 0 or 1 for bool. Products and fixed powers of 32 bits are exact, though they pass 2**53.
    """
    if fmt.precision > 53 or is_within(x, fmt.lowest, fmt.largest):
        return x
    if x.kind in ("permute", "reshape"):
        return x.but(args=(wrapped_to(x.args[0], fmt),))
    if x.is_map("mul", "square"):
        x = _low_product(x.args[0], x.args[-1], fmt) or x
    elif x.is_map("pow") and (exponent := number_in(x.args[1]) or 0) > 1:
        base = x.args[0]
        half = base if exponent < 4 else wrapped_to(apply("pow", base, exponent // 2), fmt)
        even = wrapped_to(half * half, fmt)
        return wrapped_to(even * base, fmt) if exponent % 2 else even
    return build.cast(x, fmt)


def with_exact_low_bits(node: Node) -> Node:
    """Return the node, but if it keeps only the low bits of a 64-bit hash, with that in 32 bits.

    The products of such a hash pass 2**53, where float64 would keep just the high bits.
    """
    if not _keeps_low_bits(node):
        return node
    steps = [s for s in walk(node.args[:1], lambda s: not _is_modular(s)) if _is_modular(s)]
    is_long = any(
        s.is_map("mul", "square") and not any(is_within(a, -_HALF_WORD, _HALF_WORD) for a in s.args)
        for s in steps
    )
    if not is_long or node.args[0] not in integer_nodes(walk(node.args[:1])):
        return node
    low: dict[Node, Node] = {}
    for step in steps:
        with written_at(step.origin):
            args = tuple(low.get(arg) or wrapped_to(arg, _WORD) for arg in step.args)
            low[step] = wrapped_to(step.but(args=args), _WORD)
    return node.but(args=(low[node.args[0]], *node.args[1:]))


def _keeps_low_bits(node: Node) -> bool:
    if node.is_map("and", "mod") and (number := number_in(node.args[1])):
        return 0 < number < 2**32 if node.op == "and" else number > 0 and 2**32 % number == 0
    return False


def _is_modular(node: Node) -> bool:
    """Return whether its low bits follow from those of its operands alone."""
    return node.kind == "permute" or node.is_map("add", "sub", "neg", "mul", "square", "xor", "or")


def _low_product(a: Node, b: Node, fmt: Format) -> Node | None:
    """Return a number with the low 32 bits of `a * b`, or None if float64 holds that product."""
    if math.prod(min(max(map(abs, extent(x))), 2**fmt.bits) for x in (a, b)) <= 2**53:
        return None
    high, low = apply("floor_div", b, _HALF_WORD), apply("mod", b, _HALF_WORD)
    return a * low + apply("mod", a * high, _HALF_WORD) * _HALF_WORD
