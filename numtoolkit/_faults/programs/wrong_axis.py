"""The kernel reduces along other axes."""

from collections.abc import Iterator
from functools import partial

from numtoolkit._hypotheses.programs.change import Change, ProgramFault, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program import build, composites
from numtoolkit._program.stages import Stage
from numtoolkit._program.structure import (
    softmaxes,
)


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    totals = [s for s in sampled.stages if s.kind == "reduce" and sampled.computes(s)]
    for shape, axes in dict.fromkeys((total.args[0].shape, total.axes) for total in totals):
        group = [s for s in totals if (s.args[0].shape, s.axes) == (shape, axes)]
        long = [axis for axis, length in enumerate(shape) if length > 1]
        others = [axis for axis in long if axis not in axes]
        what = formula(group[0]) if len(group) == 1 else "each reduction"
        for extra in dict.fromkeys(
            [*((axis,) for axis in others), tuple(others)] if others else []
        ):
            detail = f"{what} also runs along axes {list(extra)}"
            yield at(group, partial(_widened, extra), detail, 3)
    for found in softmaxes(sampled.stages):
        for axis in (
            a for a, n in enumerate(found.scores.shape) if n > 1 and a != found.total.axis
        ):
            other = composites.softmax(found.scores, axis, guarded=True)
            yield at([found.result], lambda _, s=other: s, f"the softmax runs along axis {axis}", 3)
    for group in sampled.sites(lambda s: s.kind == "scan"):
        for axis in (axis for axis in range(group[0].ndim) if axis != group[0].axis):
            detail = f"{formula(group[0])} runs along axis {axis}"
            yield at(group, lambda s, axis=axis: s.but(axes=(axis,)), detail, 3)


def _widened(extra: tuple[int, ...], total: Stage) -> Stage:
    """A sum stays a mean of as many terms, as the kernel would divide by its own count."""
    if total.step == "sum":
        return composites.mean(total, extra)
    return build.reduce(total.step, total, extra)  # type: ignore[arg-type]


FAULT = ProgramFault(
    "wrong_axis",
    "wrong",
    "Make the kernel and that step agree on the axes: for each row, group or whole tensor.",
    _propose,
)
