"""What one pass keeps of a tensor's errors: small, and the same whichever way it was tiled."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain, pairwise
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
    histogram: tuple[int, ...] = field(default=(0,) * (len(HISTOGRAM_EDGES) + 2))
    worst: tuple[Element, ...] = ()  # by |ULP error|, then by index
    suspects: tuple[int, ...] = ()  # flat indices of some elements outside the budget, far apart

    @classmethod
    def of(cls, parts: Sequence["Summary"]) -> "Summary":
        """The summary of a whole, from those of its parts."""
        if len(parts) == 1:
            return parts[0]
        columns = {f.name: [getattr(part, f.name) for part in parts] for f in fields(cls)}
        return cls(**{name: _MERGES.get(name, sum)(column) for name, column in columns.items()})

    @classmethod
    def counting(cls, size: int, counts: Iterable[float], **rest: Any) -> "Summary":
        """Return the summary of a tile, from how often each flag of its `Terms` is true."""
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

    def __add__(self, other: "Summary") -> "Summary":
        return Summary.of([self, other])

    def to_beat(self, first_index: int) -> float:
        """The smallest error that would be among the worst, at `first_index` or after."""
        if len(self.worst) < WORST_KEPT:
            return math.ulp(0)
        last = self.worst[-1]
        size = abs(last.ulps)
        return size if first_index < last.flat_index else math.nextafter(size, math.inf)


def _rank(element: Element) -> tuple[float, int]:
    return -abs(element.ulps), element.flat_index


def _scatter(index: int) -> int:
    """A fixed shuffle, so that the suspects kept come from all over the tensor."""
    return (index + 1) * 0x9E3779B97F4A7C15 % (1 << 64)


_MERGES: dict[str, Callable[[list[Any]], Any]] = {
    "max_absolute_error": max,
    "max_relative_error": max,
    "error_norm": lambda norms: math.hypot(*norms),
    "reference_norm": lambda norms: math.hypot(*norms),
    "histogram": lambda histograms: tuple(map(sum, zip(*histograms, strict=True))),
    "worst": lambda lists: tuple(sorted(chain(*lists), key=_rank)[:WORST_KEPT]),
    "suspects": lambda lists: tuple(sorted(chain(*lists), key=_scatter)[:SUSPECTS_KEPT]),
}


def worst_of(actual: np.ndarray, reference: np.ndarray, ulps: np.ndarray) -> tuple[Element, ...]:
    """Return the worst elements of a flat tile, among those that have any error."""
    size = np.abs(ulps)
    places = np.flatnonzero(size > 0)
    if places.size > WORST_KEPT:
        size = size[places]
        cut = np.partition(size, -WORST_KEPT)[-WORST_KEPT]
        places = np.concatenate([places[size > cut], places[size == cut][:WORST_KEPT]])
    worst = [Element(i, actual[i], reference[i], float(ulps[i])) for i in places.tolist()]
    return tuple(sorted(worst, key=_rank)[:WORST_KEPT])


def suspects_of(outside: np.ndarray) -> tuple[int, ...]:
    """Some of the places where a flat tile is true: a few dozen, and one if there are any."""
    count = np.count_nonzero(outside)
    if not count:
        return ()
    stride = count // 256 | 1
    places = np.flatnonzero(outside[::stride]) * stride
    return tuple(places[:: max(1, places.size // 32)].tolist()) or (int(outside.argmax()),)


def _norm(sizes: np.ndarray) -> float:
    largest = sizes.max(initial=0)
    return float(largest * np.sqrt(np.square(sizes / largest).sum())) if largest else 0.0


class Terms(NamedTuple):
    """What each element adds to a summary, on NumPy or under JAX. A true zero adds nothing."""

    flags: list[Array]
    ulps: Array  # 0 where they are infinite
    error: Array  # this and the reference are sizes, and 0 unless both are finite
    reference: Array

    @classmethod
    def of(cls, judged: Judged, fmt: Format) -> "Terms":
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


def summarise(judged: Judged, fmt: Format) -> Summary:
    """Return the summary of one NumPy tile. Indices are flat within the tile."""
    flags, ulps, error, reference = Terms.of(judged, fmt)
    return Summary.counting(
        ulps.size,
        map(np.count_nonzero, flags),
        absolute_ulp_sum=float(abs(ulps).sum()),
        signed_ulp_sum=float(ulps.sum()),
        max_absolute_error=float(error.max(initial=0)),
        max_relative_error=float((error / reference).max(initial=0, where=reference != 0)),
        error_norm=_norm(error),
        reference_norm=_norm(reference),
        worst=worst_of(*map(np.ravel, (judged.actual, judged.reference, judged.ulps))),
        suspects=suspects_of(np.ravel(judged.outside)),
    )


def relocated(summary: Summary, box: Box, shape: tuple[int, ...]) -> Summary:
    """Return the summary of a box, with its indices into the `shape` that it was cut from."""
    local = [element.flat_index for element in summary.worst] + list(summary.suspects)
    if not local or lengths(box) == shape:
        return summary
    places = iter(flat_indices(box, np.array(local, np.intp), shape).tolist())
    worst = tuple(replace(element, flat_index=next(places)) for element in summary.worst)
    return replace(summary, worst=worst, suspects=tuple(places))
