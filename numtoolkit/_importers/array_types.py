"""Where NumPy's and JAX's types part from the float64 arithmetic that stands for them."""

import math

from numtoolkit._floats.formats import Format
from numtoolkit._graph import composites
from numtoolkit._graph.extents import extent
from numtoolkit._graph.nodes import Node, Operand, apply
from numtoolkit._graph.structure import unviewed


def with_sentinels_in(x: Node, fmt: Format) -> Node:
    """Return `x`, with each number that a mask put there rounded, as a cast to `fmt` does."""
    if not x.is_map("where") or all(arg.kind != "number" for arg in x.args[1:]):
        return x
    sides = (composites.rounded(arg, fmt) if arg.kind == "number" else arg for arg in x.args[1:])
    return x.but(args=(x.args[0], *sides))


def unless_zero(divisor: Node, result: Node, otherwise: Operand) -> Node:
    """Return `result`, with what the library gives where the divisor is zero."""
    low, high = extent(divisor)
    return apply("where", divisor, result, otherwise) if low <= 0 <= high else result


def is_long_product(result: Node) -> bool:
    """Return whether this multiplies so many wide integers that float64 may lose their low bits."""
    if (product := unviewed(result)).op != "prod":
        return False
    count = math.prod(product.args[0].shape[axis] for axis in product.axes)
    largest = max(1, *map(abs, extent(product.args[0])))
    return largest < math.inf and count * math.log2(largest) > 53
