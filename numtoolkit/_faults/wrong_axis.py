"""The kernel reduces over other axes."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.formulas import formula_constant
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import softmaxes
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_EVERY_SUBSET_UP_TO = 6  # axes; beyond that, only neighbouring ones are tried together
_LONGEST_NEW_ROW = 1 << 22


def _subsets(axes: list[int]) -> Iterator[tuple[int, ...]]:
    for count in range(1, len(axes) + 1):
        if len(axes) <= _EVERY_SUBSET_UP_TO:
            yield from itertools.combinations(axes, count)
        else:
            yield from (tuple(axes[i : i + count]) for i in range(len(axes) - count + 1))


def _words(axes: tuple[int, ...]) -> str:
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"


def _one_maximum(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """A maximum over the whole tensor serves as each row's, until a low row underflows."""
    for node in sampled.formula.find("max") if any(sampled.formula.find("exp")) else ():
        if node.args[0] in sampled.inputs and sampled.problem.row_count > 1:
            largest = formula_constant(float(sampled.tensor(node.args[0].name).max()))
            detail = f"{node} is taken over the whole tensor, not over each row"
            yield Hypothesis(detail, sampled.formula.substitute({node: largest}), rarity=4)


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    problem = sampled.problem
    if not sampled.reductions or not problem.has_stored_rows:
        return
    yield from _one_maximum(sampled)
    own = tuple(axis for axis in problem.axes if problem.shape[axis] > 1)
    for axes in _subsets([axis for axis, size in enumerate(problem.shape) if size > 1]):
        other = problem.but(axes=axes)
        is_same_size = math.prod(other.output_shape) == math.prod(problem.output_shape)
        if (
            axes == own
            or not is_same_size
            or other.row_length > max(_LONGEST_NEW_ROW, sampled.length)
        ):
            continue
        inputs = {
            node.name: np.broadcast_to(sampled.tensor(node.name), problem.shape)
            if node.varies or sampled.formula.varies
            else np.reshape(sampled.tensor(node.name), other.output_shape)
            for node in sampled.inputs
        }
        actual = np.reshape(sampled.tensor(), other.output_shape)
        yield Hypothesis(
            f"the kernel reduces over {_words(axes)}, where the case says {_words(problem.axes)}",
            sampled.formula,
            rarity=3,
            changes={"axes": axes, "inputs": inputs, "actual": actual},
        )


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    totals = [s for s in sampled.nodes if s.kind == "reduce" and sampled.computes(s)]
    for shape, axes in dict.fromkeys((total.args[0].shape, total.axes) for total in totals):
        group = [s for s in totals if (s.args[0].shape, s.axes) == (shape, axes)]
        long = [axis for axis, length in enumerate(shape) if length > 1]
        others = [axis for axis in long if axis not in axes]
        what = as_written(group[0]) if len(group) == 1 else "each reduction"
        for extra in dict.fromkeys(
            [*((axis,) for axis in others), tuple(others)] if others else []
        ):
            detail = f"{what} also runs along axes {list(extra)}"
            yield at(group, partial(_widened, extra), detail, 3)
    for found in softmaxes(sampled.nodes):
        for axis in (
            a for a, n in enumerate(found.scores.shape) if n > 1 and a != found.total.axis
        ):
            other = composites.softmax(found.scores, axis, guarded=True)
            yield at([found.result], lambda _, s=other: s, f"the softmax runs along axis {axis}", 3)
    for group in sampled.sites(lambda s: s.kind == "scan"):
        for axis in (axis for axis in range(group[0].ndim) if axis != group[0].axis):
            detail = f"{as_written(group[0])} runs along axis {axis}"
            yield at(group, lambda s, axis=axis: s.but(axes=(axis,)), detail, 3)


def _widened(extra: tuple[int, ...], total: Node) -> Node:
    """A sum stays a mean of as many terms, as the kernel would divide by its own count."""
    if total.op == "sum":
        return composites.mean(total, extra)
    return build.reduce(total.op, total, extra)  # type: ignore[arg-type]


FAULT = Fault(
    "wrong_axis",
    "wrong",
    "Check what the kernel means by `axis`: some flatten everything from it onwards. If its "
    "meaning is the intended one, give the case those axes.",
    fix_in_a_function="Make the kernel and the function agree on the axes: for each row, group or"
    " whole tensor.",
    changes=_changes,
    replays=_replays,
    is_about_places=True,
)
