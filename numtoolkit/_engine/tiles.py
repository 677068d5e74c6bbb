"""Cut a problem into tiles that fit the cache, and evaluate them on threads."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from numtoolkit._arithmetic.evaluate import Arithmetic, Frame, Value, evaluate, reduce_in_pieces
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, read, row_major_strides

Result = TypeVar("Result")

TILE_ELEMENTS = 1 << 16
_CONTIGUOUS_RUN = 256  # elements to read side by side where rows run across memory
_MATRIX_TILE = (512, 512, 2048)


@dataclass(frozen=True)
class Tiling:
    """A panel is some whole rows. It is one tile if they fit, and else a run of tiles."""

    problem: Problem
    tile: tuple[int, ...]

    @classmethod
    def of(cls, problem: Problem, elements: int | None = None) -> "Tiling":
        room, shape = elements or TILE_ELEMENTS, [max(size, 1) for size in problem.shape]
        tile = [1] * len(shape)
        needs_whole_rows = any(n.order and not n.order.streams for n in problem.formula.nodes)
        if problem.is_matrix_product:
            tile[-3:] = map(min, shape[-3:], _MATRIX_TILE)
            tile[-1] = shape[-1] if needs_whole_rows else tile[-1]
            return cls(problem, tuple(tile))

        def widen(axes: tuple[int, ...], limit: int) -> None:
            for axis in reversed(axes):
                tile[axis] = min(shape[axis], max(1, limit // (math.prod(tile) // tile[axis])))
                if tile[axis] < shape[axis]:
                    break

        innermost = max(problem.axes, default=-1)
        if needs_whole_rows:
            room = max(room, problem.row_length)
        else:
            widen(tuple(a for a in problem.kept_axes if a > innermost), min(room, _CONTIGUOUS_RUN))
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

    def _frame(self, box: Box) -> Frame:
        problem = self.problem
        strides = row_major_strides([problem.shape[axis] for axis in problem.axes])
        return Frame(
            {
                node.name: read(problem.inputs[node.name], box)
                for node in problem.formula.find("input")
            },
            tuple(part.stop - part.start for part in box),
            problem.axes,
            problem.row_length,
            sum(
                box[axis].start * stride for axis, stride in zip(problem.axes, strides, strict=True)
            ),
        )

    def evaluate(self, panel: Box, arithmetic: Arithmetic[Value]) -> Iterator[tuple[Box, Value]]:
        """Each box of the output that the panel covers, with the formula's value there."""
        problem, formula = self.problem, arithmetic.formula
        boxes = list(self._cut(panel, problem.axes))
        known = {}
        if len(boxes) > 1:
            known = reduce_in_pieces(formula, arithmetic, lambda: map(self._frame, boxes))
        for box in boxes if formula.varies else boxes[:1]:
            value = evaluate(formula, arithmetic, self._frame(box), dict(known))
            reduced = () if formula.varies else problem.axes
            yield tuple(slice(0, 1) if a in reduced else part for a, part in enumerate(box)), value

    def map(self, work: Callable[[Box], Result]) -> Iterator[Result]:
        """`work(panel)` for each panel, in order, with floating-point warnings off."""

        def quietly(panel: Box) -> Result:
            with np.errstate(all="ignore"):
                return work(panel)

        rows_per_panel = math.prod(self.tile[axis] for axis in self.problem.kept_axes)
        # A matrix product already runs on BLAS's threads.
        if self.problem.is_matrix_product or self.problem.row_count <= 2 * rows_per_panel:
            yield from map(quietly, self.panels())
            return
        workers = min(os.cpu_count() or 1, 8)
        with ThreadPoolExecutor(workers) as pool:
            running: deque[Future[Result]] = deque()
            for panel in self.panels():
                running.append(pool.submit(quietly, panel))
                if len(running) > 4 * workers:
                    yield running.popleft().result()
            yield from (future.result() for future in running)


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
