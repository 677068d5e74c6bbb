"""Hold a case's output to its error budget."""

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._measure.compare import measure
from numtoolkit._results.check import Check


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
    )


def stray_addresses(destination: Destination) -> np.ndarray:
    """The flat indices of the buffer whose bits changed outside the view."""
    bits = f"u{destination.after.itemsize}"
    changed = (destination.before.view(bits) != destination.after.view(bits)).reshape(-1)
    destination._view(changed)[...] = False
    return np.flatnonzero(changed)
