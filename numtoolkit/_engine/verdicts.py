"""Judge each element of a tile. The same code runs on NumPy and under JAX."""

from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.arrays import Array, namespace, same_value, total, widen
from numtoolkit._floats.rounding import spacing
from numtoolkit._floats.store import Store
from numtoolkit._floats.ulps import ulp_error
from numtoolkit._interpreters.interpreter import Estimate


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
