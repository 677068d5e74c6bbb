"""Summarise a NumPy tile: any tile, or in few passes a finite one that `rounds_plainly`.

The quick way finds all errors roughly, and exactly only the few on which a figure turns. Rounding
never changes which of two numbers is the larger, so a rough error can mislead only where it ties
with a limit or is next to a maximum.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._engine.summary import (
    HISTOGRAM_EDGES,
    WORST_KEPT,
    Contribution,
    Element,
    Summary,
    rank,
)
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._floats.rounding import Store, spacing
from numtoolkit._interpreters.lazy_bound import Pending, resolved
from numtoolkit._interpreters.values import Estimate

_FEW = 8  # one element in this many is quicker picked out than computed with the rest
_SMALL_TILE = 1 << 12  # elements, up to which float32 saves nothing
_RUN = 1 << 10  # elements added in one go: few for float32's sake, and lest BLAS wake its threads
# Times this, a number rounds to a float32 in its own binade and never up into the next.
_INWARD = 1 - 2.0**-25
_LEAST_BINADE = 2.0**-60  # of a float64 reference whose errors float32 still holds in full
_EXPONENTS: dict[int, Any] = {4: np.int32(0xFF << 23), 8: np.int64(0x7FF << 52)}
_NEARLY = 1 - 2.0**-21  # covers the few roundings of a float32 figure


def summarise(judged: Judged, fmt: Format) -> Summary:
    """Return the summary of one NumPy tile. Indices are flat within the tile."""
    flags, ulps, error, reference = Contribution.of(judged, fmt)
    return Summary.counting(
        ulps.size,
        map(np.count_nonzero, flags),
        absolute_ulp_sum=float(abs(ulps).sum()),
        signed_ulp_sum=float(ulps.sum()),
        max_absolute_error=float(error.max(initial=0)),
        max_relative_error=float((error / reference).max(initial=0, where=reference != 0)),
        error_norm=_norm(error),
        reference_norm=_norm(reference),
        worst=_worst_of(*map(np.ravel, (judged.actual, judged.reference, judged.ulps))),
        suspects=_suspects_of(np.ravel(judged.outside)),
    )


def places_of_largest(sizes: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    """Return where the largest few are, of those that a mask picks. The first wins a tie."""
    places = np.flatnonzero(among)
    if places.size > count:
        picked = sizes[places]
        cut = np.partition(picked, -count)[-count]
        places = np.concatenate([places[picked > cut], places[picked == cut][:count]])
    return places[:count]


def _worst_of(actual: np.ndarray, reference: np.ndarray, ulps: np.ndarray) -> tuple[Element, ...]:
    """Return the worst elements of a flat tile, among those that have any error."""
    places = places_of_largest(size := abs(ulps), size > 0, WORST_KEPT).tolist()
    worst = (Element(i, actual[i], reference[i], float(ulps[i])) for i in places)
    return tuple(sorted(worst, key=rank))


def _suspects_of(outside: np.ndarray) -> tuple[int, ...]:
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


def is_sparse(wanted: np.ndarray) -> bool:
    return bool(np.count_nonzero(wanted) * _FEW < wanted.size)


class Picker:
    """It takes the `wanted` elements from what broadcasts to a tile, or all unless they are few."""

    def __init__(self, shape: Shape, wanted: np.ndarray | None = None) -> None:
        self.shape = shape
        self.places: Any = slice(None)  # flat
        self.is_sparse = wanted is not None and bool(shape) and is_sparse(wanted)
        if wanted is not None and self.is_sparse:
            self.places = wanted.nonzero()[0]
            self._index = np.unravel_index(self.places, shape)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        array = array if array.shape == self.shape else np.broadcast_to(array, self.shape)
        return array[self._index] if self.is_sparse else array.ravel()


class Errors:
    """A tile's, in flat arrays. `error` and `share` are free to be overwritten."""

    def __init__(self, fmt: Format, stored: np.ndarray, value: np.ndarray, rough: bool) -> None:
        """`value` is float64, or float32 if it is exactly that. `rough` allows float32 errors."""
        self.fmt, self.shape, self.stored = fmt, stored.shape, stored.ravel()
        self.value = value = Picker(stored.shape)(value)
        is_short = value.dtype == np.float32
        self.is_rough = rough and value.size > _SMALL_TILE and (is_short or fmt is not FLOAT32)
        if not self.is_rough:
            self.reference = value = value.astype(np.float64, copy=False)
        elif is_short:
            self.reference = value
        else:
            self.reference = np.multiply(value, _INWARD, out=np.empty(value.size, np.float32))
        binade = _binades(self.reference)
        least = binade.min(initial=np.inf)
        if self.is_rough and not (is_short or (least >= _LEAST_BINADE and binade.max() < np.inf)):
            self.is_rough, self.reference, binade = False, value, _binades(value)
        if least < fmt.smallest_normal:
            binade.clip(fmt.smallest_normal, np.inf, out=binade)
        self.error = np.subtract(self.stored, value, out=np.empty_like(binade), dtype=value.dtype)
        # Each error's share of its binade is its ULPs times epsilon, which saves a pass.
        self.share = np.divide(self.error, binade, out=binade)

    def at(self, places: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the output and the reference, in float64."""
        actual, value = self.stored[places], self.value[places]
        return actual.astype(np.float64), value.astype(np.float64, copy=False)

    def ulps_at(self, places: np.ndarray) -> np.ndarray:
        actual, reference = self.at(places)
        return np.asarray((actual - reference) / spacing(reference, self.fmt))

    def is_exact_at(self, ulps: float) -> bool:
        """Two float32 numbers that are this near have an exact difference."""
        is_near = self.value.dtype == np.float32 and ulps * self.fmt.epsilon <= 0.5
        return is_near or not self.is_rough


def _binades(values: np.ndarray) -> np.ndarray:
    mask = _EXPONENTS[values.itemsize]
    return (values.view(mask.dtype) & mask).view(values.dtype)  # type: ignore[no-any-return]


def sum_of(values: np.ndarray, squared: bool = False) -> float:
    cut = values.size - values.size % _RUN
    runs, rest = values[:cut].reshape(-1, _RUN), values[cut:]
    if squared:
        return float(np.vecdot(runs, runs).sum(dtype=np.float64) + rest @ rest)
    return float(np.einsum("ij->i", runs).sum(dtype=np.float64) + rest.sum(dtype=np.float64))


def summarise_finite(
    store: Store,
    estimate: Pending | Estimate,
    stored: np.ndarray,
    so_far: Summary,
    first: int,
    rough: bool = True,
) -> Summary | None:
    """Return None for a tile with extreme values, or with none.

    Maxima and worst elements that cannot beat those `so_far` are left out. `first` is the flat
    index at which the tile starts.
    """
    if not stored.size or (isinstance(estimate, Estimate) and estimate.is_unbounded):
        return None
    errors, ulp = Errors(store.format, stored, estimate.value, rough), store.format.epsilon
    signed_sum = sum_of(errors.share)
    size = np.abs(errors.share, out=errors.share)
    largest, absolute_sum = float(size.max()) / ulp, sum_of(size)
    error_squares = sum_of(errors.error, squared=True)
    reference_squares = sum_of(errors.reference, squared=True)
    least = 1e-24 if errors.is_rough else 1e-280  # sum of squares that has lost none to underflow
    in_range = least < reference_squares < np.inf and error_squares + absolute_sum < np.inf
    if not in_range or (largest and error_squares < least):
        again = store, estimate, stored, so_far, first
        return summarise_finite(*again, rough=False) if errors.is_rough else None

    wrong = size >= ulp / 2
    above = _counts_above(errors, size, wrong, largest)
    if np.count_nonzero(wrong) > above[0]:
        ties = np.flatnonzero(size == ulp / 2)
        wrong[ties] = ~store.matches(*errors.at(ties))
    misrounded = int(np.count_nonzero(wrong))
    outside = _outside(store, estimate, errors, wrong) if misrounded else wrong
    to_beat = so_far.to_beat(first)
    may_be_worst = largest >= to_beat * (1 if errors.is_exact_at(largest) else _NEARLY)
    signed_zeros, flushed = _zeros(errors, wrong)
    return Summary(
        size=size.size,
        outside=int(np.count_nonzero(outside)),
        correctly_rounded=size.size - misrounded,
        signed_zero_mismatches=signed_zeros,
        flushed=flushed,
        absolute_ulp_sum=absolute_sum / ulp,
        signed_ulp_sum=signed_sum / ulp,
        max_absolute_error=largest and _largest(errors, so_far.max_absolute_error, relative=False),
        max_relative_error=largest and _largest(errors, so_far.max_relative_error, relative=True),
        error_norm=math.sqrt(error_squares),
        reference_norm=math.sqrt(reference_squares),
        histogram=(*map(operator.sub, [size.size, *above], [*above, 0]), 0),
        worst=_worst(errors, size, to_beat) if may_be_worst else (),
        suspects=_suspects_of(outside),
    )


def _counts_above(
    errors: Errors, size: np.ndarray, from_half: np.ndarray, largest: float
) -> list[int]:
    if is_sparse(from_half):
        exact = abs(errors.ulps_at(from_half.nonzero()[0]))
        return [int(np.count_nonzero(exact > edge)) for edge in HISTOGRAM_EDGES]

    def count(edge: float) -> int:
        limit = edge * errors.fmt.epsilon
        if errors.is_exact_at(edge):
            return int(np.count_nonzero(size > limit))
        ties = abs(errors.ulps_at(np.flatnonzero(size == limit)))
        return int(np.count_nonzero(size > limit) + np.count_nonzero(ties > edge))

    return [count(edge) if edge <= largest else 0 for edge in HISTOGRAM_EDGES]


def _outside(
    store: Store, estimate: Pending | Estimate, errors: Errors, wrong: np.ndarray
) -> np.ndarray:
    if isinstance(estimate, Estimate) and estimate.bound is None and not estimate.also:
        return wrong
    outside, pick = wrong.copy(), Picker(errors.shape, wrong)
    _, bound, also = resolved(estimate, pick)
    places, doubtful = pick.places, outside[pick.places]
    if bound is not None:
        doubtful &= ~(abs(errors.error[places]) < (_NEARLY * bound if errors.is_rough else bound))
    if doubtful.any():
        left = doubtful.nonzero()[0] if is_sparse(doubtful) else slice(None)
        actual, value = errors.at(places[left] if pick.is_sparse else left)
        answers = [other[left] for other in also]
        if bound is not None:
            error, reach = actual - value, bound[left]
            if errors.is_rough:  # then a doubtful error may lie just inside its bound
                reach = np.minimum(reach, abs(error))
            answers.append(value + np.copysign(reach, error, out=error))
        for answer in answers:
            doubtful[left] &= store.round(answer) != actual
    outside[places] = doubtful
    return outside


def _worst(errors: Errors, size: np.ndarray, to_beat: float) -> tuple[Element, ...]:
    places = np.flatnonzero(size >= _NEARLY * to_beat * errors.fmt.epsilon)
    if places.size > WORST_KEPT:
        size = size[places]
        last = np.partition(size, -WORST_KEPT)[-WORST_KEPT]
        places = places[(size >= _NEARLY * last) & (size > 0)]
    worst = _worst_of(*errors.at(places), errors.ulps_at(places))
    return tuple(replace(each, flat_index=int(places[each.flat_index])) for each in worst)


def _zeros(errors: Errors, wrong: np.ndarray) -> tuple[int, int]:
    """Return how many zeros have the wrong sign, and how many stand for subnormals."""
    bits = errors.stored.view(f"u{errors.stored.itemsize}") << 1
    if bits.min():
        return 0, 0
    places = np.flatnonzero(bits == 0)
    (actual, reference), wrong = errors.at(places), wrong[places]
    other_sign = np.signbit(actual) != np.signbit(reference)
    flushed = wrong & (abs(reference) < errors.fmt.smallest_normal)
    return int(np.count_nonzero(other_sign & ~wrong)), int(np.count_nonzero(flushed))


def _largest(errors: Errors, to_beat: float, relative: bool) -> float:
    """Return the largest error. Relative ones overwrite the absolute, so they come last."""
    rough = (
        np.divide(errors.error, errors.reference, out=errors.error) if relative else errors.error
    )
    top = float(np.fmax(rough.max(), -rough.min()))
    if not top < np.inf:
        rough[errors.value == 0] = 0
        top = float(abs(rough).max())
    if top <= _NEARLY * to_beat:
        return 0.0
    if not errors.is_rough:
        return top
    actual, reference = errors.at(abs(rough) >= _NEARLY * top)
    return float(abs((actual - reference) / (reference if relative else 1)).max())
