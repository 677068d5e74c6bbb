"""Give a candidate an output that the dump does not hold: a model's, or the kernel's."""

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.live import Kernel, with_output_of, with_outputs
from numtoolkit._engine.host.passes import replay
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._shrinking.candidate import Candidate


def modelled(model: Hypothesis, candidate: Candidate) -> Case | None:
    if (case := candidate.awaiting_output()) is None:
        return None
    actual = replay(model.applied_to(case._plan.problem)).reshape(case._plan.shape)
    case = with_outputs(case, actual)
    return case._replace(origin=case.origin | {"actual": "model"})


def live(kernel: Kernel, candidate: Candidate) -> Case | None:
    if (case := candidate.awaiting_output()) is None:
        return None
    original = candidate.case
    if (view := original.destination) is not None:
        (shape,) = (blank.shape for blank in case._values.values())
        smaller = Destination(view.before, view.before, shape, view.strides, view.offset)
        case = case._replace(actual=None, destination=smaller)
    case = with_output_of(kernel, case)
    for name in case._values.keys() & original._values.keys():
        before, now = (format_of(one._values[name].dtype) for one in (original, case))
        if now != before:
            raise InputError(f"The kernel gave {now} on {case}, but {before} on the original.")
    return case
