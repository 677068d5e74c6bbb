"""What a fault does differently in an op that picks an element, by value or by index."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._graph.formulas import COUNT, FormulaNode, step
from numtoolkit._graph.primitives import SELECTIONS
from numtoolkit._hypotheses import masks, subsets
from numtoolkit._hypotheses.sampled_problem import SampledProblem, data_reductions
from numtoolkit._hypotheses.subsets import Subset
from numtoolkit._results.hypothesis import Hypothesis


def gives_values(problem: Problem) -> bool:
    return not problem.formula.gives_positions


def lone_selection(formula: FormulaNode) -> FormulaNode | None:
    """The formula's reduction, if all it does is select."""
    reductions = data_reductions(formula)
    return reductions[0] if len(reductions) == 1 and reductions[0].op in SELECTIONS else None


def is_extreme(selection: FormulaNode) -> FormulaNode:
    return step("equal", selection.args[0], selection)


def position_of(sampled: SampledProblem, extreme: FormulaNode) -> np.ndarray:
    """In each sampled row; infinite where there is none."""
    return sampled.exact(masks.first_position(is_extreme(extreme)))


def _or_else(index: FormulaNode, other: FormulaNode | int) -> FormulaNode:
    """An index formula is infinite where no element of the row equals the extreme."""
    return step("where", step("equal", step("finite", index), index), index, other)


def with_initial_indices(sampled: SampledProblem, formula: FormulaNode) -> list[FormulaNode]:
    """When no element beats a wrong start value, an index keeps its own first value."""
    if not sampled.formula.gives_positions:
        return [formula]
    return [_or_else(formula, index) for index in (0, -1, sampled.length)]


def counting_on(
    sampled: SampledProblem, formula: FormulaNode, extreme: FormulaNode, following: FormulaNode
) -> FormulaNode:
    """When the extreme is among the `following` elements, an index points past the row's end."""
    if not sampled.formula.gives_positions:
        return formula
    beyond = step("add", COUNT, masks.first_position(step("equal", following, extreme)))
    return _or_else(formula, step("where", step("equal", extreme, masks.NAN), masks.NAN, beyond))


def holding_the_missed_extremes(sampled: SampledProblem) -> Iterator[Subset]:
    """What the positions of the extremes that were missed have in common."""
    if (extreme := lone_selection(sampled.formula)) is None:
        return
    missed = np.unique(position_of(sampled, extreme)[sampled.failing.any(1)])
    missed = missed[np.isfinite(missed)].astype(int)
    if not len(missed):
        return
    failures = np.count_nonzero(sampled.failing.any(1))
    # Any guess that covers the missed positions replays, so only their agreement is evidence.
    for lanes in (lanes for lanes in masks.TILES if lanes <= min(1024, sampled.length - 1)):
        if len(set(missed % lanes)) == 1:
            agreement = (failures - 1) * math.log2(lanes)
            yield subsets.lane_of_elements(
                missed[0] % lanes, lanes, 4 if agreement >= 6 else math.inf
            )
    start, stop = int(missed[0]), int(missed[-1]) + 1
    is_agreed = (failures - 1) * math.log2(sampled.length / (stop - start)) >= 6
    yield subsets.run_of_elements(start, stop, 6 if is_agreed else math.inf)


def other_origins(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """The right element is found, but its index is counted from elsewhere."""
    problem, index = sampled.problem, sampled.formula
    if not index.gives_positions:
        return
    fix = "Count the index from the start of the row."
    yield Hypothesis("the index counts from 1", step("add", index, 1), 4, fix=fix)
    for tile in (tile for tile in masks.TILES if 16 <= tile < sampled.length):
        detail = f"the index counts from the start of its tile of {tile}"
        yield Hypothesis(detail, step("mod", index, tile), 4, guessed=3, fix=fix)
    if len(problem.axes) == 1:
        packed = row_major_strides(problem.shape)
        start, changes = sampled.with_input("start", Strided(None, problem.output_shape, packed))
        flat = step("add", start, step("mul", index, packed[problem.axes[0]]))
        yield Hypothesis("the index counts from the tensor's start", flat, 4, 0, fix, changes)
