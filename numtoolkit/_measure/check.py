"""Hold a case's output to its error budget."""

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.summary import Summary
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._measure.compare import measure
from numtoolkit._measure.outputs import check_outputs, zeros_would_pass
from numtoolkit._results.check import Check


def check_case(case: Case) -> Check:
    """The case must have an `actual`."""
    if isinstance(case, FunctionCase):
        return _check_function(case)
    errors = measure(case._plan.problem, case._plan.shape)
    twin = case._index_plan
    indices = None if twin is None else measure(twin.problem, twin.shape)
    return Check(
        case,
        errors,
        errors._summary.outside,
        0 if indices is None else indices._summary.outside,
        _stray_writes(case),
        _indices=indices,
        inconclusive=not errors._summary.outside and _proves_nothing(case, errors._summary),
    )


def _check_function(case: FunctionCase) -> Check:
    outputs = check_outputs(case._problem)

    def gravity(name: str) -> tuple[float, bool, int]:
        one = outputs[name]
        return one.outside / max(one.comparison.size, 1), one.inconclusive, one.level

    worst, outside = max(outputs, key=gravity), sum(one.outside for one in outputs.values())
    return Check(
        case,
        outputs[worst].comparison,
        outside,
        0,
        _stray_writes(case),
        _indices=None,
        inconclusive=not outside and outputs[worst].inconclusive,
        _outputs=outputs,
        _output=worst,
    )


def _stray_writes(case: Case) -> int:
    return 0 if case.destination is None else len(stray_addresses(case.destination))


def _proves_nothing(case: Case, summary: Summary) -> bool:
    """Whether an output that is inside its budget could as well have been zeros."""
    problem = case._plan.problem
    if summary.size == summary.unjudged:
        return bool(summary.size and problem.store.format.has_nan)
    if problem.working.precision >= FLOAT32.precision:
        return False
    if not zeros_would_pass(problem):
        return False
    return bool(summarise_problem(problem.but(working=FLOAT32)).outside)


def stray_addresses(destination: Destination) -> np.ndarray:
    """The flat indices of the buffer whose bits changed outside the view."""
    bits = f"u{destination.after.itemsize}"
    changed = (destination.before.view(bits) != destination.after.view(bits)).reshape(-1)
    destination._view(changed)[...] = False
    return np.flatnonzero(changed)
