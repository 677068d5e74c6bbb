"""What a screen keeps: where an error may be unusual, and the sums that would show a bias."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import PlainStore, judge
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._interpreters.interpreter import Estimate
from numtoolkit._interpreters.lazy_bound import GUARD

_ELEMENTS = 8192  # enough for a replay to tell models apart, and still inside the cache
_ELEMENTS_REDUCED = 1 << 15  # more where each row gives just one output
# An error must exceed this many ULPs to lean. A tie can fall either side of a half by path.
LEANING = 0.5 + 2.0**-16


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
