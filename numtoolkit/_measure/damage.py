"""Whether errors have only cost digits, or have destroyed values."""

import math

import numpy as np

from numtoolkit._engine.passes import over_marks
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, namespace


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
    return any(marks.any() for _, marks in over_marks(problem, gross_errors))
