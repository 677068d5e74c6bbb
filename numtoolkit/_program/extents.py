"""The range of an integer stage, so that guards which cannot act need no steps."""

import math
import operator

import numpy as np

from numtoolkit._floats.formats import Format
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply
from numtoolkit._program.structure import unviewed

_CORNERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_CORNERS |= {"maximum": max, "minimum": min}


def extent(stage: Stage, depth: int = 5) -> tuple[float, float]:
    """Bounds on its elements, from no more than `depth` steps back."""
    x = unviewed(stage)
    if x.kind == "number":
        return x.value, x.value
    if x.kind == "positions":
        return x.value, x.value + x.size - 1
    if x.kind == "rank":
        return 0, x.args[0].shape[x.axis] - 1
    if x.kind in ("input", "table", "convert") and x.format is not None and x.format.is_integer:
        if isinstance(x.value, np.ndarray) and x.size:
            return float(x.value.min()), float(x.value.max())
        return x.format.lowest, x.format.largest
    if depth and (x.kind == "concatenate" or x.is_map("where", *_CORNERS)):
        ranges = [extent(arg, depth - 1) for arg in x.args[x.step == "where" :]]
        ends = [end for both in ranges for end in both]
        if all(map(math.isfinite, ends)):
            if x.step in _CORNERS:
                ends = [_CORNERS[x.step](a, b) for a in ranges[0] for b in ranges[1]]
            return min(ends), max(ends)
    return -math.inf, math.inf


def is_within(x: Stage, low: float, high: float) -> bool:
    least, most = extent(x)
    return low <= least and most <= high


def clamped(index: Stage, low: int, high: int) -> Stage:
    is_inside = is_within(index, low, high)
    return index if is_inside else apply("minimum", apply("maximum", index, low), high)


def wrapped_to(x: Stage, fmt: Format) -> Stage:
    """The result of arithmetic in an integer type."""
    fits = fmt.precision > 53 or is_within(x, fmt.lowest, fmt.largest)
    return x if fits else build.cast(x, fmt)
