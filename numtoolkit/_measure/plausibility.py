"""Whether an output inside a wide budget deserves to pass, and how bad a failing one is."""

import math
from collections.abc import Callable

import numpy as np

from numtoolkit._engine import passes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._results.comparison import Comparison

FEW_TELLING = 0.1  # the share of non-zero elements at which a useless budget still rejects zero
RUINED = 0.25  # a row's error, relative to its size
_MANY_ROWS = 0.25  # the share of rows that shows at which level a kernel works


def admits_zeros(errors: Comparison) -> bool:
    """Return whether the budget is so wide that it would take zero for nearly every element."""
    least = errors._problem.store.format.smallest_subnormal / 2

    def count(_: Box, judged: Judged) -> tuple[int, int]:
        size, bound = abs(judged.reference), 0 if judged.bound is None else judged.bound
        return (size > bound + least).sum(), (size > least).sum()

    counts = np.zeros(2)
    for more in passes.over_verdicts(errors._problem, count):
        counts += more
        if counts[0] > FEW_TELLING * errors.size:
            break
    return bool(counts[0] <= FEW_TELLING * counts[1])


def has_unbounded(errors: Comparison) -> bool:
    """Return whether some element that has a right answer has an infinite budget."""
    problem, fmt = errors._problem, errors._problem.store.format
    if not errors.unjudged or (fmt.has_nan and fmt.has_zero):
        return errors.unjudged > 0
    return any(passes.over_verdicts(problem, lambda _, judged: np.any(judged.bound == np.inf)))


def _by_row(errors: Comparison, pick: Callable[[Judged], Array], dtype: type) -> np.ndarray:
    length = errors.shape[-1] if errors.shape else 1
    return passes.collect(errors._problem, pick, dtype).reshape(-1, length)


def ruined_rows(errors: Comparison) -> np.ndarray:
    """Return whether each row's error is a good part of its size, or of the typical row's."""
    typical = errors._summary.reference_norm / max(errors.size, 1) ** 0.5
    if errors.max_absolute_error <= RUINED * typical:
        return np.zeros(1, bool)
    size = _by_row(errors, lambda judged: judged.reference**2, float).mean(1)
    error = _by_row(errors, lambda judged: (judged.actual - judged.reference) ** 2, float).mean(1)
    return np.asarray(error > RUINED**2 * np.maximum(size, typical**2))


def shows_the_level(tighter: Comparison, ruined: np.ndarray) -> bool:
    """Return whether many rows meet this tighter budget, while a ruined one does not."""
    fails = _by_row(tighter, lambda judged: judged.outside, bool).any(1)
    is_telling = _by_row(tighter, lambda judged: judged.reference != 0, bool).any(1)
    is_met = (~fails & is_telling).sum() >= _MANY_ROWS * is_telling.sum() > 0
    return bool(is_met and np.any(fails & ruined))


def gross_errors(problem: Problem, judged: Judged) -> Array:
    """Return where failing elements have lost half their digits. A wrong index has none to keep.

    An element near zero, where cancellation may have put it, is measured against its neighbours.
    """
    xp = namespace(judged.outside)
    if problem.gives_positions or (xp is np and not judged.outside.any()):
        return xp.asarray(judged.outside)
    size = xp.nan_to_num(abs(judged.reference), posinf=0)
    limit = math.sqrt(problem.store.format.epsilon) * xp.maximum(size, size.mean())
    return xp.asarray(judged.outside & ~(abs(judged.actual - judged.reference) < limit))


def has_gross_errors(problem: Problem) -> bool:
    return any(marks.any() for _, marks in passes.over_marks(problem, gross_errors))
