"""The three places a candidate's output can come from: the dump, a model, or the kernel."""

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.live import Kernel, with_output_of, with_outputs
from numtoolkit._diagnosis.diagnosis import has_cause
from numtoolkit._engine.host.passes import replay
from numtoolkit._errors import InputError
from numtoolkit._results.check import Check
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._results.investigation import Investigation
from numtoolkit._shrinking.candidate import Candidate

LARGEST_COPIED = 1 << 23  # input elements; more stay in the dump's file, and are not rerun


def recorded(original: Case, candidate: Candidate) -> Case:
    def own(tensor: np.ndarray) -> np.ndarray:
        return tensor.copy() if candidate.elements <= LARGEST_COPIED else tensor

    inputs = {name: own(tensor) for name, tensor in candidate.inputs.items()}
    outputs = {name: own(tensor) for name, tensor in candidate.outputs.items()}
    return original._replace(inputs=inputs, destination=None, **outputs)


def modelled(original: Case, model: Hypothesis, candidate: Candidate) -> Case:
    case = _awaiting_output(original, candidate)
    actual = replay(model.applied_to(case._plan.problem)).reshape(case._plan.shape)
    case = with_outputs(case, actual)
    return case._replace(origin=case.origin | {"actual": "model"})


def live(original: Case, kernel: Kernel, candidate: Candidate) -> Case:
    case = _awaiting_output(original, candidate)
    if (view := original.destination) is not None:
        smaller = Destination(view.before, view.before, case._plan.shape, view.strides, view.offset)
        case = case._replace(actual=None, destination=smaller)
    case = with_output_of(kernel, case)
    before, now = original._plan.problem.store.format, case._plan.problem.store.format
    if now != before:
        raise InputError(f"The kernel gave {now} on {case}, but {before} on the original.")
    return case


def fails_alike(original: Investigation, check: Check) -> bool:
    rivals = (other.cause for other in original.alternatives)
    return has_cause(check.case, {str(original.cause), *rivals})


def _awaiting_output(original: Case, candidate: Candidate) -> Case:
    """The candidate as a case, with zeros that say only each output's type and shape."""

    def blank(name: str) -> np.ndarray | None:
        if (tensor := getattr(original, name)) is None:
            return None
        lengths = zip(candidate.places[name], tensor.shape, strict=True)
        return np.zeros(
            [candidate.shape[axis] if n > 1 else n for axis, n in lengths], tensor.dtype
        )

    return original._replace(
        inputs={name: tensor.copy() for name, tensor in candidate.inputs.items()},
        actual=blank("actual"),
        indices=blank("indices"),
        expected=None,
        destination=None,
    )
