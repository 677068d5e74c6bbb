"""Where a library's types part from the float64 arithmetic that stands for them."""

import math

from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._program import composites
from numtoolkit._program.extents import extent
from numtoolkit._program.stages import Operand, Stage, apply, walk
from numtoolkit._program.structure import passed_on, unviewed


def stored(x: Stage, fmt: Format) -> Stage:
    """Return a number as an array of `fmt` holds it.

    A kernel may keep more than 16 bits of a clamp's end. A mask's huge number is always rounded.
    """
    is_huge = abs(unviewed(x).value) > min(fmt.largest, 2**24)
    is_exact = is_huge or fmt.is_integer or fmt.holds(FLOAT32)
    return composites.rounded(x, fmt) if is_exact else composites.held(x, fmt)


def with_sentinels_in(x: Stage, fmt: Format) -> Stage:
    """Return `x`, with each number that a mask put there as a cast to `fmt` leaves it."""
    if not x.is_map("where") or all(arg.kind != "number" for arg in x.args[1:]):
        return x
    sides = (stored(arg, fmt) if arg.kind == "number" else arg for arg in x.args[1:])
    return x.but(args=(x.args[0], *sides))


def compared(x: Stage) -> Stage:
    """Return `x` with the numbers that it copies rounded to their types, to equal themselves."""
    done: dict[Stage, Stage] = {}
    for old in walk([x], lambda stage: not passed_on(stage)):
        args = tuple(done.get(arg, arg) for arg in old.args)
        if old.kind == "declare" and old.format and args[0].kind == "number":
            done[old] = composites.rounded(args[0], old.format)
        elif args != old.args:
            done[old] = old.but(args=args)
    return done.get(x, x)


def unless_zero(divisor: Stage, result: Stage, otherwise: Operand) -> Stage:
    """Return `result`, with what the library gives where the divisor is zero."""
    low, high = extent(divisor)
    return apply("where", divisor, result, otherwise) if low <= 0 <= high else result


def shifted_left(x: Stage, count: Stage, fmt: Format) -> Stage:
    """Return `x << count`, as a product if it may pass 2**53, since those wrap exactly."""
    if fmt.precision > 53 or extent(count)[1] <= 52 - fmt.bits:
        return apply("shift_left", x, count)
    return x * apply("shift_left", 1, apply("minimum", count, fmt.bits))


def is_long_product(result: Stage) -> bool:
    """Return whether this multiplies so many wide integers that float64 may lose their low bits."""
    if (product := unviewed(result)).step != "prod":
        return False
    count = math.prod(product.args[0].shape[axis] for axis in product.axes)
    largest = max(1, *map(abs, extent(product.args[0])))
    return largest < math.inf and count * math.log2(largest) > 53
