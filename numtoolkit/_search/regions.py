"""The parts of an output that a code path of their own may have written: tails, edges, lanes."""

import math
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._measure.pattern import Pattern

_LARGEST_SHARE = 0.75  # of the rows


class Region(NamedTuple):
    problem: Problem
    words: str  # completes "only at ..."


def around_failures(problem: Problem, pattern: Pattern) -> list[Region]:
    """Whole rows, evenly spaced, that hold every failing element. The problem is on the host."""
    box, places = list(problem.everything), []
    # The user's shape has the same axes as the problem's, but for those of length 1.
    own = [axis for axis, size in enumerate(problem.output_shape) if size > 1]
    users = [axis for axis, size in enumerate(pattern.shape) if size > 1]
    for axis, shown in zip(own, users, strict=True):
        if axis not in problem.axes and shown in pattern.hit:
            hit = pattern.hit[shown]
            period = int(np.gcd.reduce(np.diff(hit))) if len(hit) > 2 else 1
            box[axis] = slice(int(hit[0]), int(hit[-1]) + 1, period)
            if len(chosen := range(problem.shape[axis])[box[axis]]) < problem.shape[axis]:
                places.append(f"{_indices(chosen)} on axis {shown}")
    regions = [Region(problem.within(tuple(box)), " and ".join(places))]
    if len(own) > 1 and (flat := _flattened(problem)):
        chosen = range(pattern.first, pattern.last + 1, pattern.period if pattern.count > 2 else 1)
        part = flat.within((slice(chosen.start, chosen.stop, chosen.step),))
        if part.row_count < regions[0].problem.row_count:
            regions.append(Region(part, f"flat {_indices(chosen)}"))
    return [r for r in regions if r.problem.row_count <= _LARGEST_SHARE * problem.row_count]


def _flattened(problem: Problem) -> Problem | None:
    """An elementwise problem as a kernel sees it, where that needs no copy."""
    tensors = {name: t for name, t in problem.inputs.items() if isinstance(t, np.ndarray)}
    output = problem.actual
    if problem.axes or not isinstance(output, np.ndarray):
        return None
    if not all(
        t.shape == problem.shape and t.flags.c_contiguous for t in (output, *tensors.values())
    ):
        return None
    inputs = {name: tensor.ravel() for name, tensor in tensors.items()}
    return problem.but(inputs=inputs, actual=output.ravel(), shape=(math.prod(problem.shape),))


def _indices(chosen: range) -> str:
    if len(chosen) == 1:
        return f"index {chosen[0]:,}"
    return f"indices {chosen[0]:,} to {chosen[-1]:,}" + f" in steps of {chosen.step:,}" * (
        chosen.step > 1
    )
