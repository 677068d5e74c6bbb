"""Whether errors have only cost digits, or have destroyed values."""

import math

import numpy as np

from numtoolkit._engine.host.passes import over_verdicts
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import Judged


def gross_errors(problem: Problem, judged: Judged) -> np.ndarray:
    """The failing elements that have lost half their digits. A wrong index has none to keep.

    An element near zero, where cancellation may have put it, is measured against its neighbours.
    """
    if problem.returns_indices or not judged.outside.any():
        return np.asarray(judged.outside)
    size = np.nan_to_num(abs(judged.reference), posinf=0)
    limit = math.sqrt(problem.store.format.epsilon) * np.maximum(size, size.mean())
    return np.asarray(judged.outside & ~(abs(judged.actual - judged.reference) < limit))


def has_gross_errors(problem: Problem) -> bool:
    return any(over_verdicts(problem, lambda _, judged: gross_errors(problem, judged).any()))
