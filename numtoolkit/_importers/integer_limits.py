"""Where integer arithmetic parts from the float64 arithmetic that stands for it."""

import math

from numtoolkit._program.extents import extent
from numtoolkit._program.stages import Operand, Stage, apply
from numtoolkit._program.structure import unviewed


def unless_zero(divisor: Stage, result: Stage, otherwise: Operand) -> Stage:
    """Return `result`, with what the library gives where the divisor is zero."""
    low, high = extent(divisor)
    return apply("where", divisor, result, otherwise) if low <= 0 <= high else result


def is_long_product(result: Stage) -> bool:
    """Return whether this multiplies so many wide integers that float64 may lose their low bits."""
    if (product := unviewed(result)).step != "prod":
        return False
    count = math.prod(product.args[0].shape[axis] for axis in product.axes)
    largest = max(1, *map(abs, extent(product.args[0])))
    return largest < math.inf and count * math.log2(largest) > 53
