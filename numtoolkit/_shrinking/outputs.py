"""The three places a candidate's output can come from: the dump, a model, or the kernel."""

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.live import Kernel, with_output_of, with_outputs
from numtoolkit._engine.host.passes import replay
from numtoolkit._errors import InputError
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._shrinking.candidate import Candidate

LARGEST_COPIED = 1 << 23  # input elements; more stay in the dump's file, and are not rerun


def recorded(original: Case, sample: Candidate) -> Case:
    def own(tensor: np.ndarray) -> np.ndarray:
        return tensor.copy() if sample.elements <= LARGEST_COPIED else tensor

    inputs = {name: own(tensor) for name, tensor in sample.inputs.items()}
    outputs = {name: own(tensor) for name, tensor in sample.outputs.items()}
    return original._replace(inputs=inputs, destination=None, **outputs)


def modelled(original: Case, model: Hypothesis, sample: Candidate) -> Case:
    case = _awaiting_output(original, sample)
    actual = replay(model.applied_to(case._plan.problem)).reshape(case._plan.shape)
    case = with_outputs(case, actual)
    return case._replace(origin=case.origin | {"actual": "model"})


def live(original: Case, kernel: Kernel, sample: Candidate) -> Case:
    case = _awaiting_output(original, sample)
    if (view := original.destination) is not None:
        smaller = Destination(view.before, view.before, case._plan.shape, view.strides, view.offset)
        case = case._replace(actual=None, destination=smaller)
    case = with_output_of(kernel, case)
    before, now = original._plan.problem.store.format, case._plan.problem.store.format
    if now != before:
        raise InputError(f"The kernel gave {now} on {case}, but {before} on the original.")
    return case


def _awaiting_output(original: Case, sample: Candidate) -> Case:
    """The sample as a case, with zeros that say only each output's type and shape."""

    def blank(name: str) -> np.ndarray | None:
        if (tensor := getattr(original, name)) is None:
            return None
        lengths = zip(sample.places[name], tensor.shape, strict=True)
        return np.zeros([sample.shape[axis] if n > 1 else n for axis, n in lengths], tensor.dtype)

    return original._replace(
        inputs={name: tensor.copy() for name, tensor in sample.inputs.items()},
        actual=blank("actual"),
        indices=blank("indices"),
        expected=None,
        destination=None,
    )
