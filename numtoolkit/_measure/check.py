"""Hold a case's output to its error budget."""

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.summary import Summary
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._measure.compare import measure
from numtoolkit._results.check import Check

_FEW_TELLING = 0.1  # the share of non-zero elements at which a useless budget still rejects zero


def check_case(case: Case) -> Check:
    """The case must have an `actual`."""
    errors = measure(case._plan.problem, case._plan.shape)
    twin = case._index_plan
    indices = None if twin is None else measure(twin.problem, twin.shape)
    return Check(
        case,
        errors,
        errors._summary.outside,
        0 if indices is None else indices._summary.outside,
        0 if case.destination is None else len(stray_addresses(case.destination)),
        _indices=indices,
        inconclusive=not errors._summary.outside and _proves_nothing(case, errors._summary),
    )


def _proves_nothing(case: Case, summary: Summary) -> bool:
    """Whether an output that is inside its budget could as well have been zeros."""
    problem = case._plan.problem
    if summary.size == summary.unjudged:
        return bool(summary.size and problem.store.format.has_nan)
    if problem.working.precision >= FLOAT32.precision:
        return False
    zero = np.zeros((), problem.store.format.dtype)
    zeros = summarise_problem(problem.but(actual=np.broadcast_to(zero, problem.output_shape)))
    if zeros.outside > _FEW_TELLING * (zeros.size - zeros.correctly_rounded):
        return False
    return bool(summarise_problem(problem.but(working=FLOAT32)).outside)


def stray_addresses(destination: Destination) -> np.ndarray:
    """The flat indices of the buffer whose bits changed outside the view."""
    bits = f"u{destination.after.itemsize}"
    changed = (destination.before.view(bits) != destination.after.view(bits)).reshape(-1)
    destination._view(changed)[...] = False
    return np.flatnonzero(changed)
