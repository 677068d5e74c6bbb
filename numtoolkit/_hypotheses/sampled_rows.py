"""A few rows of a problem, on which hundreds of models can be tried in a second."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Source, gather
from numtoolkit._engine.tiles import Tiling
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._interpreters.budget import Estimate
from numtoolkit._interpreters.evaluate import Frame, evaluate
from numtoolkit._interpreters.modelled import Modelled
from numtoolkit._results.hypothesis import OBSERVED

LONGEST_WHOLE_ROW = 1 << 18
_WINDOW = 1 << 13
_ELEMENTS = 8192  # enough for the replay to tell models apart, and still inside the cache
_ELEMENTS_REDUCED = 1 << 15  # more where each row gives just one output
_REMEMBERED_BYTES = 1 << 27


def spread(count: int, wanted: int) -> np.ndarray:
    """Up to `wanted` of range(count), evenly over it, without falling in step with a period."""
    if count <= wanted:
        return np.arange(count)
    edges = np.arange(wanted + 1) * count // wanted
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def rows_wanted(problem: Problem) -> int:
    length = problem.row_length
    room = (_ELEMENTS if problem.formula.varies else _ELEMENTS_REDUCED) // max(length, 1)
    fewest = 2 if length > _ELEMENTS_REDUCED else 4 if problem.formula.varies else 8
    return min(max(room, fewest), _ELEMENTS)


class SampledRows:
    """Rows as a two-dimensional frame. Of a very long row the frame holds only a window, and
    reductions stream over the rest.
    """

    def __init__(self, problem: Problem, suspects: np.ndarray, extra: np.ndarray) -> None:
        """Up to half of the rows are those of `suspects`; those of `extra` are added. Both are
        flat output indices.
        """
        assert problem.actual is not None
        self.problem = problem = problem.but(inputs={**problem.inputs, OBSERVED: problem.actual})
        length = problem.row_length
        self.has_whole_rows = length <= LONGEST_WHOLE_ROW
        wanted = rows_wanted(problem)
        suspected = list(dict.fromkeys(problem.rows_of(suspects).tolist()))[: (wanted + 1) // 2]
        others = spread(problem.row_count, wanted - len(suspected) * (problem.row_count > wanted))
        chosen = [*suspected, *others.tolist(), *problem.rows_of(extra).tolist()]
        rows = np.array(list(dict.fromkeys(chosen)), np.intp)
        self.numbers = rows if self.has_whole_rows else rows[:1]
        # The rows that were not picked for their errors, and so show what is usual.
        self.unbiased = np.isin(self.numbers, others) | (not self.has_whole_rows)

        start = 0 if self.has_whole_rows else self._window_start(suspects)
        self._along = np.arange(start, length if self.has_whole_rows else start + _WINDOW)
        inputs = {name: self.gather(source) for name, source in problem.inputs.items()}
        self.frame = Frame(inputs, (len(self.numbers), len(self._along)), (1,), length, start)
        self.stored = inputs[OBSERVED]
        self.actual = self.stored.astype(problem.carrier)
        self._replayed: dict[FormulaNode, Any] = {}
        self._lanes: dict[FormulaNode, Any] = {}
        self._streamed: dict[tuple[str | None, FormulaNode], Any] = {}

    def _window_start(self, suspects: np.ndarray) -> int:
        problem = self.problem
        if not (len(suspects) and problem.formula.varies):
            return 0
        index = np.unravel_index(suspects[0], problem.shape)
        lengths = [problem.shape[axis] for axis in problem.axes]
        position = int(np.ravel_multi_index([index[axis] for axis in problem.axes], lengths))
        return max(0, min(position - _WINDOW // 2, problem.row_length - _WINDOW))

    def gather(self, source: Source) -> np.ndarray:
        if self.has_whole_rows:
            return self.problem.gather_rows(source, self.numbers)
        return gather(source, self.index_of(0, self._along[None, :])).reshape(1, -1)

    def index_of(self, row: int, position: Any) -> tuple[Any, ...]:
        """Where in the problem's shape `position` of this sample's `row` lies."""
        problem, index = self.problem, dict[int, Any]()
        for axes, number in ((problem.kept_axes, self.numbers[row]), (problem.axes, position)):
            parts = np.unravel_index(number, [problem.shape[a] for a in axes]) if axes else ()
            index |= dict(zip(axes, parts, strict=True))
        return tuple(np.asarray(index[axis]) for axis in sorted(index))

    def run(self, arithmetic: Any, node: FormulaNode, known: dict[FormulaNode, Any]) -> Any:
        """`node` in any arithmetic. `known` holds the values to reuse, and gains the new ones."""
        if not self.has_whole_rows:
            for inner in node.nodes:
                if inner.reduces and inner not in known:
                    known[inner] = self._stream(arithmetic, inner)
        return evaluate(node, arithmetic, self.frame, known)

    def _stream(self, arithmetic: Any, node: FormulaNode) -> Any:
        key = (getattr(arithmetic, "outlook", None), node)  # only a budget has an outlook
        if key not in self._streamed:
            box = tuple(slice(int(i), int(i) + 1) for i in self.index_of(0, 0))
            row = self.problem.within(box).but(formula=node)
            ((_, value),) = Tiling.of(row).evaluate(
                row.everything, replace(arithmetic, formula=node)
            )
            if isinstance(value, Estimate):
                bound = None if value.bound is None else np.reshape(value.bound, (1, 1))
                self._streamed[key] = Estimate(np.reshape(value.value, (1, 1)), bound)
            else:
                self._streamed[key] = np.reshape(value, (1, 1))
        return self._streamed[key]

    def replay(self, problem: Problem) -> np.ndarray:
        """What `problem`, which has these inputs, computes before it stores. Steps are shared
        between calls.
        """
        model = problem.model()
        if len(self._replayed) * 8 * np.prod(self.frame.shape) > _REMEMBERED_BYTES:
            self._replayed.clear()
            self._lanes.clear()
        # A formula without roundings reads its inputs as they are, so it shares nothing.
        shares = any(node.rounds for node in problem.formula.nodes) and model.carrier == np.float64
        arithmetic = _SharingLanes(model, self._lanes) if shares and self.has_whole_rows else model
        value = self.run(arithmetic, problem.formula, self._replayed if shares else {})
        carrier = problem.carrier if problem.store.format.is_integer else model.carrier
        return np.broadcast_to(np.asarray(value, carrier), self.actual.shape)


class _SharingLanes:
    """A model that adds up each lane once, for all the orders that differ only afterwards."""

    def __init__(self, model: Modelled, known: dict[FormulaNode, Any]) -> None:
        self.formula, self.xp, self._model, self._known = model.formula, model.xp, model, known
        self.leaf, self.apply, self.finish = model.leaf, model.apply, model.finish

    def fold(self, node: FormulaNode, args: list[Any], frame: Frame, carry: None) -> Any:
        order = node.order and replace(node.order, warp=0, combine="halving", across="halving")
        key = node.but(order=order, held_in=None)
        if key not in self._known:
            self._known[key] = self._model.fold(node, args, frame, carry)
        return self._known[key]


def portion(problem: Problem, elements: int) -> Problem:
    """The problem, or if it is larger than `elements`, rows from all over it."""
    if problem.row_count <= 1 or math.prod(problem.shape) <= elements:
        return problem
    if problem.row_length > LONGEST_WHOLE_ROW:
        return problem.within(tuple(slice(0, 1) for _ in problem.shape))
    return problem.rows(spread(problem.row_count, max(1, elements // problem.row_length)))
