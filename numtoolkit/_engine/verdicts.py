"""Judge each element of a tile. The same code runs on NumPy and under JAX."""

from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.arrays import Array, namespace, total, widen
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


def judge(problem: Problem, estimate: Estimate, stored: Array) -> Judged:
    """`stored` is the kernel's output over the same box as `estimate`."""
    xp, store = namespace(stored, estimate.value), problem.store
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
        inside = inside | (store.admits(actual, value, bound) & is_sane(problem, actual, value))
    unjudged = None if problem.is_comparison else store.has_no_answer(value, bound)
    if bound is not None and not (xp is np and np.isfinite(bound).all()):
        unbounded = ~xp.isfinite(bound) & xp.isfinite(value) & is_sane(problem, actual, value)
        unjudged = unbounded if unjudged is None else unjudged | unbounded
    for other in estimate.also:
        inside = inside | store.matches(actual, other)
        if unjudged is not None and not store.format.has_nan:
            unjudged = unjudged | store.has_no_answer(other, None)

    reference = store.confine(value)
    if unjudged is not None:
        reference = xp.where(unjudged, actual, reference)
        inside, correctly_rounded = inside | unjudged, correctly_rounded & ~unjudged
    ulps = ulp_error(actual, reference, store)
    return Judged(actual, reference, bound, ulps, correctly_rounded, ~inside, unjudged)


def is_sane(problem: Problem, actual: Array, value: Array) -> Array:
    """However wide the budget, NaN and infinity need an op that could have made them."""
    xp, limit = namespace(actual, value), problem.store.format.largest / 2
    return xp.isfinite(actual) | ~(abs(value) < limit) | problem.may_divide_by_zero
