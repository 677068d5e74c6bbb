"""What one pass keeps of a tensor's errors: small, and the same whichever way it was tiled."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._engine.boxes import Box, flat_indices, lengths
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import Format

# The histogram's bins of |ULP error| end at these, inclusive. Two more follow: larger, infinite.
HISTOGRAM_EDGES = (0.5, 1.0, 2.0, 4.0, 16.0, 256.0, 65536.0)
WORST_KEPT = 10
SUSPECTS_KEPT = 64


@dataclass(frozen=True)
class Element:
    flat_index: int  # into the output, row-major
    actual: np.generic  # in the carrier, like the reference
    reference: np.generic
    ulps: float


@dataclass(frozen=True)
class Summary:
    size: int = 0
    unjudged: int = 0
    outside: int = 0
    correctly_rounded: int = 0
    nan_mismatches: int = 0
    infinity_mismatches: int = 0
    signed_zero_mismatches: int = 0
    flushed: int = 0
    # Sums and maxima leave out the elements whose error is infinite.
    absolute_ulp_sum: float = 0.0
    signed_ulp_sum: float = 0.0
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    error_norm: float = 0.0
    reference_norm: float = 0.0
    histogram: tuple[int, ...] = (0,) * (len(HISTOGRAM_EDGES) + 2)
    worst: tuple[Element, ...] = ()  # by |ULP error|, then by index
    suspects: tuple[int, ...] = ()  # flat indices of some elements outside the budget, far apart

    def __add__(self, other: "Summary") -> "Summary":
        """Return the summary of two parts together."""
        fields = zip(vars(self).items(), vars(other).values(), strict=True)
        return Summary(*(_MERGES.get(name, operator.add)(a, b) for (name, a), b in fields))

    @classmethod
    def counting(cls, size: int, counts: Iterable[float], **rest: Any) -> "Summary":
        """Return the summary of a tile, from how often each flag of its `Contribution` is true."""
        wrong, outside, unjudged, signed_zeros, flushed, nans, infinities, *above = map(int, counts)
        return cls(
            size=size,
            unjudged=unjudged,
            outside=outside,
            correctly_rounded=size - wrong,
            nan_mismatches=nans,
            infinity_mismatches=infinities,
            signed_zero_mismatches=signed_zeros,
            flushed=flushed,
            histogram=tuple(more - fewer for more, fewer in pairwise([size - unjudged, *above, 0])),
            **rest,
        )

    def to_beat(self, first_index: int) -> float:
        """The smallest error that would be among the worst, at `first_index` or after."""
        if len(self.worst) < WORST_KEPT:
            return math.ulp(0)
        last = self.worst[-1]
        size = abs(last.ulps)
        return size if first_index < last.flat_index else math.nextafter(size, math.inf)


def rank(element: Element) -> tuple[float, int]:
    return -abs(element.ulps), element.flat_index


def _scatter(index: int) -> int:
    """A fixed shuffle, so that the suspects kept come from all over the tensor."""
    return (index + 1) * 0x9E3779B97F4A7C15 % (1 << 64)


_MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "max_absolute_error": max,
    "max_relative_error": max,
    "error_norm": math.hypot,
    "reference_norm": math.hypot,
    "histogram": lambda a, b: tuple(map(operator.add, a, b)),
    "worst": lambda a, b: tuple(sorted(a + b, key=rank)[:WORST_KEPT]),
    "suspects": lambda a, b: tuple(sorted(a + b, key=_scatter)[:SUSPECTS_KEPT]),
}


class Contribution(NamedTuple):
    """What each element adds to a summary, on NumPy or under JAX. A true zero adds nothing."""

    flags: list[Array]
    ulps: Array  # 0 where they are infinite
    error: Array  # this and the reference are sizes, and 0 unless both are finite
    reference: Array

    @classmethod
    def of(cls, judged: Judged, fmt: Format) -> "Contribution":
        actual, reference, _, ulps, right, outside, unjudged = judged
        xp, size, zero = namespace(ulps), abs(ulps), (actual == 0) & (not fmt.is_integer)
        broken, finite = size == np.inf, xp.isfinite(actual) & xp.isfinite(reference)
        is_nan = broken & (xp.isnan(actual) | xp.isnan(reference))
        other_sign = (xp.signbit(actual) != xp.signbit(reference)) & fmt.has_negative_zero
        flushed = zero & ~right & (abs(reference) < fmt.smallest_normal)
        flags = [~right, outside, xp.zeros_like(right) if unjudged is None else unjudged]
        flags += [zero & right & other_sign, flushed, is_nan, broken & ~is_nan & ~finite]
        flags += [*(size > edge for edge in HISTOGRAM_EDGES), broken]
        sizes = (xp.where(finite, abs(x), 0) for x in (actual - reference, reference))
        return cls(flags, xp.where(broken, 0, ulps), *sizes)


def relocated(summary: Summary, box: Box, shape: tuple[int, ...]) -> Summary:
    """Return the summary of a box, with its indices into the `shape` that it was cut from."""
    local = [element.flat_index for element in summary.worst] + list(summary.suspects)
    if not local or lengths(box) == shape:
        return summary
    places = iter(flat_indices(box, np.array(local, np.intp), shape).tolist())
    worst = tuple(replace(element, flat_index=next(places)) for element in summary.worst)
    return replace(summary, worst=worst, suspects=tuple(places))
