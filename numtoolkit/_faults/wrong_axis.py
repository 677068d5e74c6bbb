"""The kernel reduces over other axes."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._program.nodes import constant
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
            largest = constant(float(sampled.tensor(node.args[0].name).max()))
            detail = f"{node} is taken over the whole tensor, not over each row"
            yield Hypothesis(detail, sampled.formula.substitute({node: largest}), rarity=4)


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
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


FAULT = Fault(
    "wrong_axis",
    "wrong",
    "Check what the kernel means by `axis`: some flatten everything from it onwards. If its "
    "meaning is the intended one, give the case those axes.",
    _propose,
    is_about_places=True,
)
