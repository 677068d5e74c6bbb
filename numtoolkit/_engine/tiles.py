"""Cut a problem into tiles that fit the cache, and evaluate them on threads."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TypeVar

import numpy as np

from numtoolkit._engine.host import threaded
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.progress import Progress
from numtoolkit._engine.sources import Box, Source, read
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._interpreters.budget import Budget, Estimate, Partial
from numtoolkit._interpreters.evaluate import Arithmetic, Frame, Value, evaluate, reduce_in_pieces

Result = TypeVar("Result")

# Smaller tiles suit the cache better, but threads then spend their time passing Python's lock.
TILE_ELEMENTS = 1 << 17
ROWS_ACROSS = 128  # where rows run across memory, a tile has this much of each, and is wide
_LONG_PANEL = 16  # tiles, from which the threads share a panel


@dataclass(frozen=True)
class Tiling:
    """A panel is some whole rows. It is one tile if they fit, and else a run of tiles."""

    problem: Problem
    tile: tuple[int, ...]
    is_threaded: bool = False  # whether PyTorch's threads share each tile, in place of our own

    @classmethod
    def soonest(cls, problem: Problem) -> "Tiling":
        """For a pass that needs no particular order of summation."""
        if math.prod(problem.shape) < threaded.LARGE or not threaded.has_threads():
            return cls.of(problem)
        return cls(problem, cls.of(problem, threaded.TILE_ELEMENTS).tile, is_threaded=True)

    @classmethod
    def of(cls, problem: Problem, elements: int | None = None) -> "Tiling":
        room, shape = elements or TILE_ELEMENTS, [max(size, 1) for size in problem.shape]
        tile = [1] * len(shape)
        needs_whole_rows = any(n.order and not n.order.streams for n in problem.formula.nodes)

        def widen(axes: tuple[int, ...], limit: int) -> None:
            for axis in reversed(axes):
                tile[axis] = min(shape[axis], max(1, limit // (math.prod(tile) // tile[axis])))
                if tile[axis] < shape[axis]:
                    break

        if problem.is_contraction:
            # A product does much work for each element that it reads, so its tiles are larger.
            side = math.isqrt(2 * room)
            m, n, k = tile[-3:] = list(map(min, shape[-3:], (side, side, 4 * side)))
            tile[-1] = shape[-1] if needs_whole_rows else k
            together = room // max(m * n, m * k, n * k)
            widen(tuple(range(len(shape) - 3)), together * math.prod(tile))
            return cls(problem, tuple(tile))
        innermost = max(problem.axes, default=-1)
        if needs_whole_rows:
            room = max(room, problem.row_length)
        else:
            widen(tuple(a for a in problem.kept_axes if a > innermost), room // ROWS_ACROSS)
        widen(problem.axes, room)
        widen(problem.kept_axes, room)
        return cls(problem, tuple(tile))

    def _cut(self, box: Box, axes: tuple[int, ...]) -> Iterator[Box]:
        def parts(axis: int) -> list[slice]:
            size, step = self.problem.shape[axis], self.tile[axis]
            if axis not in axes or (size == 0 and axis in self.problem.axes):
                return [box[axis]]
            return [slice(start, min(start + step, size)) for start in range(0, size, step)]

        return itertools.product(*map(parts, range(len(box))))

    def panels(self) -> Iterator[Box]:
        return self._cut(self.problem.everything, self.problem.kept_axes)

    def tiles(self, panel: Box) -> Iterator[Box]:
        return self._cut(panel, self.problem.axes)

    @cached_property
    def tiles_per_panel(self) -> int:
        return math.prod(
            max(-(-self.problem.shape[a] // self.tile[a]), 1) for a in self.problem.axes
        )

    @property
    def passes(self) -> int:
        """How many times each tile is read."""
        formula = self.problem.formula
        return 1 if self.tiles_per_panel == 1 else formula.depth + formula.varies

    @cached_property
    def progress(self) -> Progress:
        """Of one pass at a time, in elements read."""
        return Progress(self.passes * math.prod(self.problem.shape))

    def start_of(self, box: Box) -> int:
        """The position in its row of the box's first element."""
        axes = self.problem.axes
        strides = row_major_strides([self.problem.shape[axis] for axis in axes])
        return sum(box[axis].start * stride for axis, stride in zip(axes, strides, strict=True))

    def in_output(self, box: Box) -> Box:
        if self.problem.formula.varies:
            return box
        return tuple(slice(0, 1) if a in self.problem.axes else part for a, part in enumerate(box))

    def read(self, source: Source, box: Box) -> np.ndarray:
        return threaded.threaded(read(source, box)) if self.is_threaded else read(source, box)

    def _frame(self, box: Box) -> Frame:
        problem, shape = self.problem, box_shape(box)
        self.progress.advance(math.prod(shape))
        names = (node.name for node in problem.formula.find("input"))
        inputs = {name: self.read(problem.inputs[name], box) for name in names}
        return Frame(inputs, shape, problem.axes, problem.row_length, self.start_of(box))

    def evaluate(self, panel: Box, arithmetic: Arithmetic[Value]) -> Iterator[tuple[Box, Value]]:
        """Each box of the output that the panel covers, with the formula's value there."""
        formula, boxes, known = arithmetic.formula, list(self.tiles(panel)), {}
        if len(boxes) > 1:
            known = reduce_in_pieces(formula, arithmetic, lambda: map(self._frame, boxes))
        for box in boxes if formula.varies else boxes[:1]:
            yield self.in_output(box), evaluate(formula, arithmetic, self._frame(box), dict(known))

    def map(self, work: Callable[[Box], Result]) -> Iterator[Result]:
        """`work(panel)` for each panel, in order, with floating-point warnings off."""
        with self.progress:
            yield from in_order(work, self.panels(), self._workers)

    @property
    def _workers(self) -> int:
        _keep_freed_memory()
        has_threads = self.is_threaded or self.problem.is_contraction  # BLAS has its own
        return 1 if has_threads else host_workers()

    def estimates(
        self, visit: Callable[[Box, Estimate], Result], budget: Budget | None = None
    ) -> Iterator[Result]:
        """`visit` each box of the output, in order and on threads, however long the rows are."""
        budget = budget or self.problem.budget()
        if self.tiles_per_panel < _LONG_PANEL:
            panels = self.map(lambda panel: [visit(*at) for at in self.evaluate(panel, budget)])
            yield from itertools.chain.from_iterable(panels)
            return

        def work(known: dict[FormulaNode, Estimate], box: Box) -> Result:
            estimate = evaluate(budget.formula, budget, self._frame(box), dict(known))
            return visit(self.in_output(box), estimate)

        with self.progress:
            for panel in self.panels():
                known = self._reduce_on_threads(panel, budget)
                boxes = itertools.islice(self.tiles(panel), None if budget.formula.varies else 1)
                yield from in_order(partial(work, known), boxes, self._workers)

    def _reduce_on_threads(self, panel: Box, budget: Budget) -> dict[FormulaNode, Estimate]:
        known: dict[FormulaNode, Estimate] = {}

        def fold(nodes: list[FormulaNode], box: Box) -> tuple[Frame, list[Partial]]:
            frame, scratch = self._frame(box), dict(known)
            args = [[evaluate(arg, budget, frame, scratch) for arg in node.args] for node in nodes]
            return frame, [
                budget.fold(*pair, frame, None) for pair in zip(nodes, args, strict=True)
            ]

        for depth in range(1, budget.formula.depth + 1):
            nodes = [node for node in budget.formula.nodes if node.reduces and node.depth == depth]
            pieces = in_order(partial(fold, nodes), self.tiles(panel), self._workers)
            frame, carries = next(pieces)
            with np.errstate(all="ignore"):
                for _, later in pieces:
                    carries = list(map(budget.merge, nodes, carries, later))
                for node, carry in zip(nodes, carries, strict=True):
                    known[node] = budget.finish(node, carry, frame)
        return known


@cache
def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it stops returning smaller ones to the system.

    Otherwise each tile's arrays are faulted in afresh, which takes longer than the arithmetic.
    """
    np.empty(30 << 20, np.uint8)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def flat_indices(box: Box, local: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Flat indices into a box, as flat indices into the `shape` that it was cut from."""
    if not shape:
        return local
    inside = np.unravel_index(local, box_shape(box))
    return np.ravel_multi_index(
        [i + part.start for i, part in zip(inside, box, strict=True)], shape
    )


def relocated(summary: Summary, box: Box, shape: tuple[int, ...]) -> Summary:
    """The summary of a box, with its indices into the `shape` that it was cut from."""
    local = [element.flat_index for element in summary.worst] + list(summary.suspects)
    if not local or (box_shape(box)[1:] == shape[1:] and not any(part.start for part in box)):
        return summary
    places = iter(flat_indices(box, np.array(local, np.intp), shape).tolist())
    worst = tuple(replace(element, flat_index=next(places)) for element in summary.worst)
    return replace(summary, worst=worst, suspects=tuple(places))
