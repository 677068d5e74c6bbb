"""What a screen keeps: where an error may be unusual, and the sums that would show a bias."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._interpreters.lazy_bound import GUARD

MOST_REJUDGED = 1 << 22  # elements of doubtful rows; beyond that a full check is as quick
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


def screened(judged: Judged) -> Screened:
    xp = namespace(judged.ulps)
    ulps = xp.where(xp.isfinite(judged.ulps), judged.ulps, 0)
    leans = ~judged.correctly_rounded & ((abs(ulps) > LEANING) | (abs(ulps) < 1 - LEANING))
    outward = xp.signbit(ulps) == xp.signbit(judged.reference)
    doubtful = judged.outside
    if judged.unjudged is not None and judged.bound is not None:
        doubtful = doubtful | (judged.unjudged & ~xp.isfinite(judged.bound))
    return Screened(doubtful, xp.where(leans, xp.where(outward, 1, -1), 0), ulps)


def nearest_allowed(actual: Array, value: Array, lower: Array | None) -> Array:
    """Return the number nearest to a finite `actual` that a correct kernel is surely allowed."""
    if lower is None:
        return value
    xp, error = namespace(actual, value), actual - value
    reach = xp.where(lower > 0, GUARD * lower, 0.0)
    return xp.where(abs(error) < np.inf, value + xp.clip(error, -reach, reach), value)


def takes_lower_bound(problem: Problem) -> bool:
    """Whether plain float64 sums are so much finer than the kernel's that they can judge it."""
    return problem.working is FLOAT32 and problem.carrier == np.float64


def rows_wanted(problem: Problem) -> int:
    """Return how many rows a sample of a problem in normal form has."""
    assert problem.rows is not None
    length, is_reduced = problem.rows.length, problem.shape != problem.rows.shape
    room = (_ELEMENTS_REDUCED if is_reduced else _ELEMENTS) // max(length, 1)
    fewest = 2 if length > _ELEMENTS_REDUCED else 8 if is_reduced else 4
    return min(max(room, fewest), _ELEMENTS)


def most_doubtful_rows(problem: Problem) -> int:
    assert problem.rows is not None
    return MOST_REJUDGED // max(problem.rows.length, 1)
