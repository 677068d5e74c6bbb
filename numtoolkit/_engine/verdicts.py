"""Judge or screen each element of a tile. The same code runs on NumPy and under JAX."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.arrays import Array, namespace, same_value, total, widen
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._floats.rounding import Store, spacing, ulp_error
from numtoolkit._interpreters.lazy_bound import GUARD
from numtoolkit._interpreters.values import Estimate

_ELEMENTS = 8192  # enough for a replay to tell models apart, and still inside the cache
_ELEMENTS_REDUCED = 1 << 15  # more where each row gives just one output
# An error must exceed this many ULPs to lean. A tie can fall either side of a half by path.
LEANING = 0.5 + 2.0**-16


class Judged(NamedTuple):
    """Arrays of one shape, in the problem's carrier or boolean."""

    actual: Array
    reference: Array  # clamped or wrapped as the case says; equal to `actual` where unjudged
    bound: Array | None
    ulps: Array
    correctly_rounded: Array
    outside: Array  # the budget
    unjudged: Array | None  # where there is no right answer; None if there always is one


class PlainStore(Store):
    """For an output that `rounds_plainly`: the same answers, in few of a GPU's instructions."""

    def per_ulp(self, value: Array) -> Array:
        """Return one over the spacing, from the top half of the bits. It is always finite."""
        exponent = (value.view(np.int64) >> 32).astype(np.uint32) & 0x7FF << 20
        exponent = namespace(value).maximum(exponent, (1023 + self.format.min_exponent) << 20)
        inverted = np.uint32((2045 + self.format.precision) << 20) - exponent
        return (inverted.astype(np.uint64) << 32).view(np.float64)

    def matches(self, actual: Array, value: Array) -> Array:
        fmt, scale = self.format, self.per_ulp(value)
        overflow = fmt.largest + float(spacing(np.float64(fmt.largest), fmt)) / 2
        overflows = (abs(value) >= overflow) & (actual == value * np.inf)
        return same_value(namespace(value).rint(value * scale), actual * scale) | overflows

    def admits(self, actual: Array, value: Array, bound: Array) -> Array:
        xp, low, high = namespace(value), value - bound, value + bound
        nearest = xp.where(actual > high, high, xp.where(actual >= low, actual, low))
        return self.matches(actual, nearest) & (bound > 0) & xp.isfinite(value)


def judge(problem: Problem, estimate: Estimate, stored: Array) -> Judged:
    """Return the verdicts on `stored`, the kernel's output over the same box as `estimate`."""
    xp, store = namespace(stored, estimate.value), problem.store
    if xp is not np and problem.rounds_plainly:
        store = PlainStore(store.format)
    actual = widen(stored, problem.carrier)
    value = xp.broadcast_to(estimate.value, actual.shape)
    printed = problem.printed.get(ACTUAL)
    bound = total(estimate.bound, printed.around(xp.nan_to_num(actual)) if printed else None)
    if bound is not None:
        # A doubt about a whole number is a whole number, and truncation must not add one to it.
        is_whole = store.format.is_integer and not problem.is_bounded
        bound = xp.broadcast_to(xp.floor(bound) if is_whole else bound, actual.shape)

    correctly_rounded = inside = store.matches(actual, value)
    if bound is not None and not (xp is np and inside.all()):
        inside = inside | (store.admits(actual, value, bound) & _is_sane(problem, actual, value))
    unjudged = None if problem.is_comparison else store.has_no_answer(value, bound)
    if bound is not None and not (xp is np and np.isfinite(bound).all()):
        unbounded = ~xp.isfinite(bound) & xp.isfinite(value) & _is_sane(problem, actual, value)
        unjudged = unbounded if unjudged is None else unjudged | unbounded
    for other in estimate.also:
        inside = inside | store.matches(actual, other)
        if unjudged is not None and not store.format.has_nan:
            unjudged = unjudged | store.has_no_answer(other, None)

    reference = store.confine(value)
    ulps = _ulps(actual, reference, store)
    if unjudged is not None:
        reference, ulps = xp.where(unjudged, actual, reference), xp.where(unjudged, 0.0, ulps)
        inside, correctly_rounded = inside | unjudged, correctly_rounded & ~unjudged
    return Judged(actual, reference, bound, ulps, correctly_rounded, ~inside, unjudged)


def _ulps(actual: Array, reference: Array, store: Store) -> Array:
    if (xp := namespace(actual, reference)) is np:
        return ulp_error(actual, reference, store)
    if not isinstance(store, PlainStore):  # on a CPU, XLA reads float64's spacing at zero as zero
        return xp.where(actual == reference, 0.0, ulp_error(actual, reference, store))
    error, infinite = actual - reference, xp.where(actual < reference, -np.inf, np.inf)
    special = xp.where(store.matches(actual, reference), 0.0, infinite)
    return xp.where(abs(error) < np.inf, error * store.per_ulp(reference), special)


def _is_sane(problem: Problem, actual: Array, value: Array) -> Array:
    """However wide the budget, NaN and infinity need an op that could have made them."""
    xp, limit = namespace(actual, value), problem.store.format.largest / 2
    return xp.isfinite(actual) | ~(abs(value) < limit) | problem.may_divide_by_zero


@dataclass(frozen=True)
class Bias:
    """A row leans if more of its misrounded elements are too large than too small, or fewer."""

    leaning_rows: int = 0
    net_lean: int = 0  # those that lean outward, less those that lean inward
    absolute_ulp_sum: float = 0.0  # both sums may leave out correctly rounded elements
    signed_ulp_sum: float = 0.0

    def __add__(self, other: "Bias") -> "Bias":
        return Bias(*map(operator.add, vars(self).values(), vars(other).values()))


class Screening(NamedTuple):
    doubtful_rows: np.ndarray  # flat in `reduced_shape`; every other is inside the typical bound,
    bias: Bias
    is_complete: bool = True  # unless there were too many to list


class Screened(NamedTuple):
    """Arrays of a tile's shape."""

    doubtful: Array
    lean: Array  # 1 where a misrounded element is too large in size, and -1 where too small
    ulps: Array  # 0 where they are not finite


def screened(problem: Problem, lower: Estimate, stored: Array) -> Screened:
    """Return what the screen's budget makes of each element, on NumPy or under JAX."""
    if lower.bound is not None and takes_lower_bound(problem):
        lower = lower._replace(bound=GUARD * lower.bound)
    if problem.rounds_plainly:
        return _screened_plainly(PlainStore(problem.store.format), lower, stored)
    _, reference, bound, ulps, right, doubtful, unjudged = judge(problem, lower, stored)
    xp = namespace(ulps)
    ulps = xp.where(xp.isfinite(ulps), ulps, 0)
    leans = ~right & ((abs(ulps) > LEANING) | (abs(ulps) < 1 - LEANING))
    outward = xp.signbit(ulps) == xp.signbit(reference)
    if unjudged is not None and bound is not None:
        doubtful = doubtful | (unjudged & ~xp.isfinite(bound))
    return Screened(doubtful, xp.where(leans, xp.where(outward, 1, -1), 0), ulps)


def _screened_plainly(store: PlainStore, lower: Estimate, stored: Array) -> Screened:
    """The bound is used only for finite elements."""
    (value, bound, also), actual = lower, stored.astype(np.float64)
    xp, error, nearest = namespace(value), actual - value, value
    ulps = error * store.per_ulp(value)
    is_finite = abs(ulps) < np.inf
    if bound is not None:
        reach = xp.where(is_finite & (bound > 0), bound, 0.0)
        nearest = xp.where(abs(error) < reach, actual, value + xp.copysign(reach, error))
    sure = store.matches(actual, nearest)
    for other in also:
        sure |= store.matches(actual, other)
    ulps = xp.where(is_finite, ulps, 0)
    outward = xp.where(xp.signbit(value), -ulps, ulps)
    lean = (outward > LEANING).astype(np.int32) - (outward < -LEANING).astype(np.int32)
    return Screened(~sure, lean, ulps)


def takes_lower_bound(problem: Problem) -> bool:
    """Whether plain float64 sums are so much finer than the kernel's that they can judge it."""
    return problem.working is FLOAT32 and problem.carrier == np.float64


def rows_wanted(problem: Problem) -> int:
    """Return how many rows a sample of a problem in normal form has."""
    length, is_reduced = problem.frame.length, problem.shape != problem.frame.shape
    room = (_ELEMENTS_REDUCED if is_reduced else _ELEMENTS) // max(length, 1)
    fewest = 2 if length > _ELEMENTS_REDUCED else 8 if is_reduced else 4
    return min(max(room, fewest), _ELEMENTS)
