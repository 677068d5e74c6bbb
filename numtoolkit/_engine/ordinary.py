"""`summarise(judge(...))` in few NumPy passes, for a finite tile that `rounds_plainly`."""

import math
import operator

import numpy as np

from numtoolkit._arithmetic.budget import Estimate
from numtoolkit._engine.summary import HISTOGRAM_EDGES, Summary, suspects_of, worst_of
from numtoolkit._floats.arrays import widen
from numtoolkit._floats.rounding import spacing
from numtoolkit._floats.store import Store

_FEW = 8  # one element in this many is quicker picked out than computed with the rest


def summarise_ordinary(
    store: Store, estimate: Estimate, stored: np.ndarray, to_beat: float
) -> Summary | None:
    """None if the tile is not ordinary. Errors below `to_beat` are left out of the worst."""

    def flat(array: np.ndarray) -> np.ndarray:
        return (
            array if array.shape == stored.shape else np.broadcast_to(array, stored.shape)
        ).ravel()

    fmt = store.format
    actual, reference = flat(widen(stored, np.dtype(np.float64))), flat(estimate.value)
    error = actual - reference
    error_squares, reference_squares = _squares(error), _squares(reference)
    if not (1e-280 < reference_squares < np.inf and error_squares < np.inf):
        return None
    ulps = spacing(reference, fmt)
    np.divide(error, ulps, out=ulps)
    np.abs(error, out=error)
    size = np.abs(ulps)
    largest, largest_error = float(size.max()), float(error.max())
    if 0 < largest_error < 1e-140:  # its square has underflowed
        return None

    above = [int(np.count_nonzero(size > e)) if largest > e else 0 for e in HISTOGRAM_EDGES]
    wrong = size >= 0.5
    if np.count_nonzero(wrong) > above[0]:
        ties = np.flatnonzero(size == 0.5)
        wrong[ties] = store.round(reference[ties]) != actual[ties]
    absolute_ulp_sum = float(size.sum())

    outside = wrong
    if estimate.bound is not None and wrong.any():
        bound = flat(estimate.bound)
        outside = _beyond(store, actual, reference, bound, wrong & ~(error < bound))
    for other in estimate.also:
        outside = outside & (store.round(flat(other)) != actual)
    places = np.flatnonzero(outside)

    signed_zeros = flushed = 0
    if (zero := actual == 0).any():
        other_sign = np.signbit(actual) != np.signbit(reference)
        signed_zeros = int(np.count_nonzero(zero & other_sign & ~wrong))
        flushed = int(np.count_nonzero(zero & wrong & (error < fmt.smallest_normal)))

    relative = np.abs(np.divide(error, reference, out=size), out=size)
    largest_relative = relative.max()
    if not largest_relative < np.inf:
        largest_relative = np.where(reference == 0, 0.0, relative).max()
    return Summary(
        size=actual.size,
        outside=places.size,
        correctly_rounded=actual.size - int(np.count_nonzero(wrong)),
        signed_zero_mismatches=signed_zeros,
        flushed=flushed,
        absolute_ulp_sum=absolute_ulp_sum,
        signed_ulp_sum=float(ulps.sum()),
        max_absolute_error=largest_error,
        max_relative_error=float(largest_relative),
        error_norm=math.sqrt(error_squares),
        reference_norm=math.sqrt(reference_squares),
        histogram=(*map(operator.sub, [actual.size, *above], [*above, 0]), 0),
        worst=worst_of(actual, reference, ulps, to_beat) if largest >= to_beat else (),
        suspects=suspects_of(places),
    )


def _squares(values: np.ndarray) -> float:
    return float(np.einsum("i,i", values, values))  # np.dot would wake BLAS's threads


def _beyond(
    store: Store, actual: np.ndarray, value: np.ndarray, bound: np.ndarray, doubtful: np.ndarray
) -> np.ndarray:
    """Which doubtful elements the nearer end of their budget does not round to."""
    count = np.count_nonzero(doubtful)
    if count:
        at = np.flatnonzero(doubtful) if count * _FEW < doubtful.size else slice(None)
        actual, value = actual[at], value[at]
        doubtful[at] &= store.round(value + np.copysign(bound[at], actual - value)) != actual
    return doubtful
