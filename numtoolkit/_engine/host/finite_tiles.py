"""`summarise(judge(...))` in few NumPy passes, for a finite tile that `rounds_plainly`."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from numtoolkit._engine.host.tile_errors import (
    TileErrors,
    is_sparse,
    picking,
    squares_of,
    sum_of,
)
from numtoolkit._engine.summary import (
    HISTOGRAM_EDGES,
    WORST_KEPT,
    Element,
    Summary,
    suspects_of,
    worst_of,
)
from numtoolkit._floats.rounding import spacing
from numtoolkit._floats.store import Store
from numtoolkit._interpreters.interpreter import Estimate
from numtoolkit._interpreters.lazy_bound import Pending, resolved

_NEARLY = 1 - 2.0**-21  # covers the few roundings of a float32 figure
# The least sum of squares that has lost nothing to underflow, by whether it is rough.
_LEAST_SQUARES = {True: 1e-24, False: 1e-280}


def summarise_finite(
    store: Store, estimate: Pending | Estimate, stored: np.ndarray, so_far: Summary, first: int
) -> Summary | None:
    """None for a tile with extreme values, or with none.

    Maxima and worst elements that cannot beat those `so_far` are left out. `first` is the flat
    index at which the tile starts.
    """
    if not stored.size or (isinstance(estimate, Estimate) and estimate.is_unbounded):
        return None
    for rough in (True, False):
        errors = TileErrors.of(store.format, stored, estimate.value, rough)
        found = _summarise(store, estimate, errors, stored.shape, so_far, first)
        if found is not None or not errors.is_rough:
            break
    return found


def _summarise(
    store: Store,
    estimate: Pending | Estimate,
    errors: TileErrors,
    shape: tuple[int, ...],
    so_far: Summary,
    first: int,
) -> Summary | None:
    ulp, least = store.format.epsilon, _LEAST_SQUARES[errors.is_rough]
    signed_sum = sum_of(errors.share)
    size = np.abs(errors.share, out=errors.share)
    largest, absolute_sum = float(size.max()) / ulp, sum_of(size)
    error_squares, reference_squares = squares_of(errors.error), squares_of(errors.reference)
    in_range = least < reference_squares < np.inf and error_squares + absolute_sum < np.inf
    if not in_range or (largest and error_squares < least):
        return None

    wrong = size >= ulp / 2
    above = _counts_above(errors, size, wrong, largest)
    if np.count_nonzero(wrong) > above[0]:
        ties = np.flatnonzero(size == ulp / 2)
        wrong[ties] = ~store.matches(*errors.at(ties))
    misrounded = int(np.count_nonzero(wrong))
    outside = _outside(store, estimate, errors, wrong, shape) if misrounded else wrong
    to_beat = so_far.to_beat(first)
    may_be_worst = largest >= to_beat * (1 if errors.is_exact_at(largest) else _NEARLY)
    signed_zeros, flushed = _zeros(errors, wrong)
    largest_error, largest_relative = _maxima(errors, so_far) if largest else (0.0, 0.0)
    return Summary(
        size=size.size,
        outside=int(np.count_nonzero(outside)),
        correctly_rounded=size.size - misrounded,
        signed_zero_mismatches=signed_zeros,
        flushed=flushed,
        absolute_ulp_sum=absolute_sum / ulp,
        signed_ulp_sum=signed_sum / ulp,
        max_absolute_error=largest_error,
        max_relative_error=largest_relative,
        error_norm=math.sqrt(error_squares),
        reference_norm=math.sqrt(reference_squares),
        histogram=(*map(operator.sub, [size.size, *above], [*above, 0]), 0),
        worst=_worst(errors, size, to_beat) if may_be_worst else (),
        suspects=suspects_of(outside),
    )


def _exact_ulps(errors: TileErrors, places: np.ndarray) -> np.ndarray:
    actual, reference = errors.at(places)
    return np.asarray((actual - reference) / spacing(reference, errors.fmt))


def _counts_above(
    errors: TileErrors, size: np.ndarray, from_half: np.ndarray, largest: float
) -> list[int]:
    if is_sparse(from_half):
        exact = abs(_exact_ulps(errors, from_half.nonzero()[0]))
        return [int(np.count_nonzero(exact > edge)) for edge in HISTOGRAM_EDGES]

    def count(edge: float) -> int:
        limit = edge * errors.fmt.epsilon
        if largest < edge:
            return 0
        if errors.is_exact_at(edge):
            return int(np.count_nonzero(size > limit))
        ties = abs(_exact_ulps(errors, np.flatnonzero(size == limit)))
        return int(np.count_nonzero(size > limit) + np.count_nonzero(ties > edge))

    return list(map(count, HISTOGRAM_EDGES))


def _outside(
    store: Store,
    estimate: Pending | Estimate,
    errors: TileErrors,
    wrong: np.ndarray,
    shape: tuple[int, ...],
) -> np.ndarray:
    if isinstance(estimate, Estimate) and estimate.bound is None and not estimate.also:
        return wrong
    outside = wrong.copy()
    places, pick = picking(wrong, shape)
    _, bound, also = resolved(estimate, pick)
    doubtful = outside[places]
    if bound is not None:
        doubtful &= ~(abs(errors.error[places]) < (_NEARLY * bound if errors.is_rough else bound))
    if doubtful.any():
        left = doubtful.nonzero()[0] if is_sparse(doubtful) else slice(None)
        actual, value = errors.at(left if isinstance(places, slice) else places[left])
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


def _worst(errors: TileErrors, size: np.ndarray, to_beat: float) -> tuple[Element, ...]:
    places = np.flatnonzero(size >= _NEARLY * to_beat * errors.fmt.epsilon)
    if places.size > WORST_KEPT:
        size = size[places]
        places = places[
            (size >= _NEARLY * np.partition(size, -WORST_KEPT)[-WORST_KEPT]) & (size > 0)
        ]
    worst = worst_of(*errors.at(places), _exact_ulps(errors, places), to_beat)
    return tuple(replace(each, flat_index=int(places[each.flat_index])) for each in worst)


def _zeros(errors: TileErrors, wrong: np.ndarray) -> tuple[int, int]:
    """How many zeros have the wrong sign, and how many stand for subnormals."""
    bits = errors.stored.view(f"u{errors.stored.itemsize}") << 1
    if bits.min():
        return 0, 0
    places = np.flatnonzero(bits == 0)
    (actual, reference), wrong = errors.at(places), wrong[places]
    other_sign = np.signbit(actual) != np.signbit(reference)
    flushed = wrong & (abs(reference) < errors.fmt.smallest_normal)
    return int(np.count_nonzero(other_sign & ~wrong)), int(np.count_nonzero(flushed))


def _maxima(errors: TileErrors, so_far: Summary) -> tuple[float, float]:
    """The largest absolute and relative errors. This overwrites the rough ones."""

    def largest(rough: np.ndarray, to_beat: float, scale: Callable[..., np.ndarray]) -> float:
        top = float(np.fmax(rough.max(), -rough.min()))
        if not top < np.inf:
            rough[errors.value == 0] = 0
            top = float(abs(rough).max())
        if top <= _NEARLY * to_beat:
            return 0.0
        if not errors.is_rough:
            return top
        actual, reference = errors.at(abs(rough) >= _NEARLY * top)
        return float(abs((actual - reference) / scale(reference)).max())

    absolute = largest(errors.error, so_far.max_absolute_error, np.ones_like)
    relative = np.divide(errors.error, errors.reference, out=errors.error)
    return absolute, largest(relative, so_far.max_relative_error, np.asarray)
