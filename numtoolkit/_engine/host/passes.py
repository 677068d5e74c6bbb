"""The passes over a problem in NumPy tiles."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from numtoolkit._engine.host.finite_tiles import summarise_finite
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, read
from numtoolkit._engine.summary import Summary, summarise
from numtoolkit._engine.tiles import Tiling, relocated
from numtoolkit._engine.verdicts import Judged, judge, rounds_plainly
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.formats import FLOAT32, format_of
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._interpreters.budget import Budget, Estimate
from numtoolkit._interpreters.deferred import Deferring, Pending, resolved

Result = TypeVar("Result")


def over_verdicts(problem: Problem, visit: Callable[[Box, Judged], Result]) -> Iterator[Result]:
    """`visit(box, judged)` for every box of the output. It may be called from several threads."""
    problem = problem.on_host()
    actual = problem.actual
    assert actual is not None
    return Tiling.of(problem).estimates(
        lambda box, estimate: visit(box, judge(problem, estimate, read(actual, box)))
    )


def summarise_on_host(problem: Problem) -> Summary:
    problem = problem.on_host()
    actual, shape, so_far = problem.actual, problem.output_shape, Summary()
    assert actual is not None
    strides, budget = row_major_strides(shape), problem.budget()
    # In the working precision, few outputs are correctly rounded, and every bound is needed.
    if rounds_plainly(problem) and problem.store.format.precision < problem.working.precision:
        budget = Deferring.of(budget)
    if rounds_plainly(problem) and _is_float32_copy(problem):
        budget = _Copying.of(budget)

    def visit(box: Box, estimate: Pending | Estimate) -> Summary:
        stored, tile = read(actual, box), None
        if rounds_plainly(problem):
            first = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
            tile = summarise_finite(problem.store, estimate, stored, so_far, first)
        if tile is None:
            whole = resolved(estimate)
            whole = whole._replace(value=np.asarray(whole.value, problem.carrier))
            tile = summarise(judge(problem, whole, stored), problem.store.format)
        return relocated(tile, box, shape)

    # Merging costs less in batches, and the first ones soon show the others what to beat.
    tiles, batch = Tiling.of(problem).estimates(visit, budget), 1
    while summaries := list(islice(tiles, batch)):
        so_far, batch = Summary.of([so_far, *summaries]), min(2 * batch, 64)
    return so_far


def _is_float32_copy(problem: Problem) -> bool:
    formula = problem.formula
    is_copy = formula.op == "input" and not (formula.held_in or problem.uncertainty)
    return is_copy and FLOAT32.holds(format_of(problem.inputs[formula.name].dtype))


class _Copying(Budget):
    """For a comparison or a cast, whose reference need not be widened to be exact."""

    def leaf(self, node: FormulaNode, array: np.ndarray) -> Estimate:
        return Estimate(array.astype(np.float32, copy=False))


def collect(problem: Problem, pick: Callable[[Judged], np.ndarray], dtype: type) -> np.ndarray:
    """One value for each output element, as a whole array of the problem's `output_shape`."""
    whole: np.ndarray = np.empty(problem.output_shape, dtype)
    for _ in over_verdicts(problem, lambda box, judged: whole.__setitem__(box, pick(judged))):
        pass
    return whole


def reference_of(problem: Problem, as_output: bool) -> np.ndarray:
    """The reference in float64, or with `as_output` rounded to the output's format."""
    problem = problem.on_host()
    store = problem.store
    whole = np.empty(problem.output_shape, store.format.dtype if as_output else np.float64)

    def write(box: Box, estimate: Estimate) -> None:
        value = estimate.value
        whole[box] = encode(store.round(value), store.format) if as_output else store.confine(value)

    for _ in Tiling.of(problem).estimates(write):
        pass
    return whole


def replay(problem: Problem) -> np.ndarray:
    """The output of the kernel that the formula's annotations describe, computed in NumPy."""
    problem = problem.on_host()
    tiling, model, store = Tiling.of(problem), problem.model(), problem.store
    whole = np.empty(problem.output_shape, store.format.dtype)

    def work(panel: Box) -> None:
        for box, value in tiling.evaluate(panel, model):
            whole[box] = encode(store.round(np.asarray(value, problem.carrier)), store.format)

    list(tiling.map(work))
    return whole
