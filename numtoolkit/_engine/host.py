"""The passes over a problem in NumPy tiles."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, read
from numtoolkit._engine.summary import Summary, summarise
from numtoolkit._engine.tiles import Tiling, flat_indices
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._floats.rounding import encode

Result = TypeVar("Result")


def over_verdicts(problem: Problem, visit: Callable[[Box, Judged], Result]) -> Iterator[Result]:
    """`visit(box, judged)` for every box of the output. It may be called from several threads."""
    problem = problem.on_host()
    tiling, budget, actual = Tiling.of(problem), problem.budget(), problem.actual
    assert actual is not None

    def work(panel: Box) -> list[Result]:
        estimates = tiling.evaluate(panel, budget)
        return [visit(box, judge(problem, value, read(actual, box))) for box, value in estimates]

    for results in tiling.map(work):
        yield from results


def summarise_on_host(problem: Problem) -> Summary:
    def visit(box: Box, judged: Judged) -> Summary:
        def place(local: list[int] | tuple[int, ...]) -> list[int]:
            return list(flat_indices(box, np.array(local, np.intp), problem.output_shape).tolist())

        tile = summarise(judged, problem.store.format)
        places = place([element.flat_index for element in tile.worst])
        worst = (replace(e, flat_index=i) for e, i in zip(tile.worst, places, strict=True))
        return replace(tile, worst=tuple(worst), suspects=tuple(place(tile.suspects)))

    return sum(over_verdicts(problem, visit), Summary())


def collect(problem: Problem, pick: Callable[[Judged], np.ndarray], dtype: type) -> np.ndarray:
    """One value for each output element, as a whole array of the problem's `output_shape`."""
    whole: np.ndarray = np.empty(problem.output_shape, dtype)
    for _ in over_verdicts(problem, lambda box, judged: whole.__setitem__(box, pick(judged))):
        pass
    return whole


def reference_of(problem: Problem, as_output: bool) -> np.ndarray:
    """The reference in float64, or with `as_output` rounded to the output's format."""
    problem = problem.on_host()
    tiling, budget, store = Tiling.of(problem), problem.budget(), problem.store
    whole = np.empty(problem.output_shape, store.format.dtype if as_output else np.float64)

    def work(panel: Box) -> None:
        for box, (value, *_) in tiling.evaluate(panel, budget):
            whole[box] = (
                encode(store.round(value), store.format) if as_output else store.confine(value)
            )

    list(tiling.map(work))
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
