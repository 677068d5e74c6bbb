"""Where a function's candidate gets its output, and whether that fails as the original did."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._diagnosis.diagnosis import DEFAULT_SECONDS
from numtoolkit._diagnosis.programs.findings import find
from numtoolkit._errors import InputError
from numtoolkit._faults import FAULTS
from numtoolkit._floats.arrays import Shape
from numtoolkit._program.program import Program
from numtoolkit._program.stages import Stage, broadcast, compact
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._shrinking.candidate import Candidate
from numtoolkit._shrinking.programs.axes import Axes, shape_of
from numtoolkit._shrinking.programs.candidate import ACTUAL, TRUE, FunctionCandidate, true_values
from numtoolkit._shrinking.programs.retracing import awaiting_output, with_inputs

_SAME = 1e-11  # of the largest value: two float64 results that differ only in the order of sums


def recorded(candidate: Candidate) -> Case | None:
    """With a part of the failing output. None unless its true values are what they were."""
    assert isinstance(candidate, FunctionCandidate)
    if (case := _case_of(candidate)) is None:
        return None
    output, actual = candidate.output, candidate.outputs[ACTUAL]
    if output not in case._program.outputs or case._program.outputs[output].shape != actual.shape:
        return None
    made = case._replace(actual=case._structured({output: actual.copy()}))
    assert isinstance(made, FunctionCase)
    before, now = candidate.outputs[TRUE], true_values(made, output)
    size = np.abs(before).max(initial=0, where=np.isfinite(before))
    return made if np.allclose(now, before, 0, _SAME * size, equal_nan=True) else None


def live(kernel: Kernel, candidate: Candidate) -> Case | None:
    assert isinstance(candidate, FunctionCandidate)
    if (case := _case_of(candidate)) is None:
        return None
    original = candidate.axes.case
    made = with_output_of(kernel, awaiting_output(case, original, original.destination))
    assert isinstance(made, FunctionCase)
    for name, tensor in made._outputs.items():
        if name in original._outputs and tensor.dtype != (before := original._outputs[name].dtype):
            raise InputError(f"The kernel gave {tensor.dtype} on {made}, but {before} at first.")
    return made


def _case_of(candidate: FunctionCandidate) -> FunctionCase | None:
    case = candidate.axes.case
    inputs = {name: tensor.copy() for name, tensor in candidate.inputs.items()}
    if case._has_code:
        return with_inputs(case, inputs)
    return with_inputs(case, inputs, _resized(candidate.axes, candidate.output, candidate.shape))


def _resized(axes: Axes, output: str, lengths: Shape) -> Program:
    """The program for other lengths of its independent factors."""
    program = axes.case._program
    if axes.case._function._is_backward:
        program = replace(program, outputs={output: program.outputs[output]})

    def change(old: Stage, new: Stage) -> Stage:
        if (own := axes.of_stage(old)) is None:
            return new
        shape = shape_of(own, lengths)

        def fitted(before: Stage, arg: Stage) -> Stage:
            """A constant does not vary along what is cut, but may have been broadcast along it."""
            if axes.of_stage(before) is not None:
                return arg
            sizes = enumerate(zip(arg.shape, shape, strict=True))
            return broadcast(
                compact(arg), [n if p in old.axes else min(n, m) for p, (n, m) in sizes]
            )

        return new.but(shape=shape, args=tuple(map(fitted, old.args, new.args)))

    return program.rewritten(change)


def explained(check: Check, output: str, causes: Collection[str]) -> Investigation | None:
    """The finding for one output, if one of these causes explains it. The rest are not tried."""
    assert isinstance(check.case, FunctionCase)
    alone = replace(check, _outputs={output: check._outputs[output]}, _output=output)
    findings = find(check.case, alone, DEFAULT_SECONDS, [c for c in causes if c in FAULTS])
    return next((finding for finding in findings if finding.cause in causes), None)


def fails_alike(original: Investigation, check: Check) -> bool:
    """In the same output, for the same cause, and at the same step of the function."""
    output, rivals = original._check._output, [other.cause for other in original.alternatives]
    if original.cause == "stray_write":
        return bool(check.stray_writes)
    if output not in check._outputs or not check._has_errors:
        return False
    if original.cause == "unexplained":
        return bool(check._outputs[output].outside)
    found = explained(check, output, [str(original.cause), *rivals])
    return found is not None and (found.cause in rivals or found.step == original.step)
