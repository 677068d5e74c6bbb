"""`summarise(judge(...))` in few NumPy passes, for a finite tile that `rounds_plainly`."""

import math
import operator
from collections.abc import Callable

import numpy as np

from numtoolkit._arithmetic.budget import Estimate
from numtoolkit._arithmetic.deferred import Pending, resolved
from numtoolkit._engine.summary import HISTOGRAM_EDGES, Summary, suspects_of, worst_of
from numtoolkit._floats.arrays import widen
from numtoolkit._floats.rounding import binade
from numtoolkit._floats.store import Store

_DOT_LENGTH = 4096
_FEW = 8  # one element in this many is quicker picked out than computed with the rest


def summarise_finite(
    store: Store, estimate: Pending | Estimate, stored: np.ndarray, to_beat: float
) -> Summary | None:
    """None for a tile with extreme values. Errors below `to_beat` are left out of the worst."""
    fmt = store.format
    actual = widen(stored, np.dtype(np.float64)).ravel()
    reference = _flat(estimate.value, stored.shape)
    error = actual - reference
    error_squares, reference_squares = _squares(error), _squares(reference)
    if not (1e-280 < reference_squares < np.inf and error_squares < np.inf):
        return None
    # Errors are kept as shares of their binade. Scaling them all to ULPs would cost a pass.
    share = binade(reference)
    np.divide(error, share.clip(fmt.smallest_normal, np.inf, out=share), out=share)
    np.abs(error, out=error)
    size, ulp = np.abs(share), fmt.epsilon
    largest, largest_error = float(size.max()) / ulp, float(error.max())
    if 0 < largest_error < 1e-140:  # its square has underflowed
        return None

    above = [int(np.count_nonzero(size > e * ulp)) if largest > e else 0 for e in HISTOGRAM_EDGES]
    wrong = size >= ulp / 2
    if np.count_nonzero(wrong) > above[0]:
        ties = np.flatnonzero(size == ulp / 2)
        wrong[ties] = store.round(reference[ties]) != actual[ties]
    absolute_ulp_sum = float(np.einsum("i->", size)) / ulp

    outside = wrong.copy()
    if isinstance(estimate, Estimate) and estimate.is_unbounded:
        return None
    if misrounded := np.count_nonzero(wrong):
        places, pick = _picking(wrong, stored.shape)
        _, bound, also = resolved(estimate, pick)
        seen, doubtful = actual[places], outside[places]
        if bound is not None:
            doubtful &= ~(error[places] < bound)
            doubtful = _beyond(store, seen, reference[places], bound, doubtful)
        for other in also:
            doubtful &= store.round(other) != seen
        outside[places] = doubtful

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
        outside=int(np.count_nonzero(outside)),
        correctly_rounded=actual.size - int(misrounded),
        signed_zero_mismatches=signed_zeros,
        flushed=flushed,
        absolute_ulp_sum=absolute_ulp_sum,
        signed_ulp_sum=float(np.einsum("i->", share)) / ulp,
        max_absolute_error=largest_error,
        max_relative_error=float(largest_relative),
        error_norm=math.sqrt(error_squares),
        reference_norm=math.sqrt(reference_squares),
        histogram=(*map(operator.sub, [actual.size, *above], [*above, 0]), 0),
        worst=worst_of(actual, reference, share / ulp, to_beat) if largest >= to_beat else (),
        suspects=suspects_of(outside),
    )


def _flat(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return (array if array.shape == shape else np.broadcast_to(array, shape)).ravel()


def _picking(
    wanted: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray | slice, Callable[[np.ndarray], np.ndarray]]:
    """Flat places that cover `wanted`, and how to take them from what broadcasts to `shape`."""
    if not shape or np.count_nonzero(wanted) * _FEW >= wanted.size:
        return slice(None), lambda array: _flat(array, shape)
    places = np.flatnonzero(wanted)
    index = np.unravel_index(places, shape)
    return places, lambda array: np.broadcast_to(array, shape)[index]


def _squares(values: np.ndarray) -> float:
    """In rows so short that BLAS does not wake its own threads."""
    cut = values.size - values.size % _DOT_LENGTH
    rows, rest = values[:cut].reshape(-1, _DOT_LENGTH), values[cut:]
    return float(np.vecdot(rows, rows).sum() + rest @ rest)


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
