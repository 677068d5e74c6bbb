"""Shrink a tensor of errors to a grid of cells, each of which keeps its worst."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from numtoolkit._engine.boxes import Box, flat_indices, hull, lengths, slices, whole
from numtoolkit._engine.delivery import deliver
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._measure.elements import Elements, Verdicts, in_parts
from numtoolkit._measure.measures import Measure

_POOLED = 1 << 20  # elements pooled at a time, which keeps temporary arrays small
_SHORT_RUN = 64  # NumPy reduces slowly when its inner loop is shorter than this


def bits_of(values: Array) -> Array:
    """Return the bits of float64 values, as int64."""
    convert = np.ascontiguousarray if (xp := namespace(values)) is np else xp.asarray
    return convert(values, np.float64).view(np.int64)


def to_keys(values: Array) -> Array:
    """Return errors as 32-bit keys, of which the largest is the worst: NaN, infinity, then size.

    A key is the top half of a float64, with the sign moved to the end. It keeps the whole range
    and six digits, and is rounded to odd, so that a value just above 0.5 or 1 stays above it.
    """
    bits = bits_of(values).view(np.uint64)
    top = (bits >> np.uint64(32)).astype(np.uint32) | (bits.astype(np.uint32) != 0)
    return top << np.uint32(1) | top >> np.uint32(31)


def from_keys(keys: np.ndarray) -> np.ndarray:
    top = keys >> np.uint32(1) | keys << np.uint32(31)
    return np.asarray(top.astype(np.uint64) << np.uint64(32)).view(np.float64)


@dataclass(frozen=True)
class View:
    """A box of a tensor, seen along two axes. Without `rows` it is a strip."""

    box: tuple[range, ...]
    rows: int | None
    columns: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "View":
        """Return all of it: the last axis across, and the longest of the others down."""
        long = [axis for axis, size in enumerate(shape) if size > 1] or [len(shape) - 1]
        rows = max(reversed(long[:-1]), key=shape.__getitem__, default=None)
        return cls.over(shape, rows, long[-1])

    @classmethod
    def over(cls, shape: tuple[int, ...], rows: int | None, columns: int) -> "View":
        return cls(tuple(map(range, shape)), rows, columns)

    @property
    def shown(self) -> tuple[int, ...]:
        return (self.columns,) if self.rows is None else (self.rows, self.columns)

    def along(self, axis: int, part: range) -> "View":
        return replace(self, box=(*self.box[:axis], part, *self.box[axis + 1 :]))


class Grid:
    """Cells of `steps` elements over a view, in which `combine` gathers what is added."""

    def __init__(self, view: View, most: tuple[int, int], combine: np.ufunc, dtype: type) -> None:
        limits = {view.rows: most[0], view.columns: most[1]}
        sizes = lengths(view.box)
        self.view = view
        self.steps = [max(1, -(-size // limits.get(axis, 1))) for axis, size in enumerate(sizes)]
        self._cells: np.ndarray = np.zeros(
            [-(-size // step) for size, step in zip(sizes, self.steps, strict=True)], dtype
        )
        self._combine, self._lock = combine, threading.Lock()

    def add(self, box: Box, values: Array) -> None:
        """On a device, `box` must be the whole view."""
        if namespace(values) is not np:
            deliver(partial(self._merge, ()), self._pool_on_device(values))
            return
        place = []
        for axis, part in enumerate(slices(box, self.view.box)):
            step = self.steps[axis]
            values = self._pool(values, axis, -part.start % step, step)
            place.append(slice(part.start // step, part.start // step + values.shape[axis]))
        self._merge(tuple(place), values)

    def _merge(self, place: tuple[slice, ...], values: np.ndarray) -> None:
        with self._lock:
            cells = self._cells[place]
            self._combine(cells, values, out=cells)

    def _pool_on_device(self, values: Array) -> Array:
        xp = namespace(values)
        reduce = {"maximum": xp.max, "add": xp.sum, "logical_or": xp.any}[self._combine.__name__]
        pairs = list(zip(self._cells.shape, self.steps, strict=True))
        ends = [(0, n * step - size) for (n, step), size in zip(pairs, values.shape, strict=True)]
        values = xp.pad(values, ends).reshape([side for pair in pairs for side in pair])
        return reduce(values, tuple(range(1, values.ndim, 2)))

    def _pool(self, values: np.ndarray, axis: int, head: int, step: int) -> np.ndarray:
        """Combine runs of `step` along `axis`, after a first run of `head`."""
        size = values.shape[axis]
        if step == 1 or size == 1:
            return values
        head = min(head, size)
        first, middle, last = np.split(values, [head, size - (size - head) % step], axis)
        pieces = ((first, head), (middle, step), (last, last.shape[axis]))
        return np.concatenate([self._runs(p, axis, run) for p, run in pieces if p.size], axis)

    def _runs(self, values: np.ndarray, axis: int, run: int) -> np.ndarray:
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        runs = values.reshape(*before, -1, run, *after)
        if 1 < math.prod(after) < _SHORT_RUN:
            # Folding a run in half keeps the inner loop long.
            while runs.shape[axis + 1] > 2:
                half = runs.shape[axis + 1] // 2
                one, other, odd = np.split(runs, [half, 2 * half], axis + 1)
                runs = self._combine(one, other)
                start = runs[(slice(None),) * (axis + 1) + (slice(odd.shape[axis + 1]),)]
                self._combine(start, odd, out=start)
        return np.asarray(self._combine.reduce(runs, axis + 1))

    @property
    def middles(self) -> np.ndarray:
        """The index at the middle of each column of cells."""
        part, step = hull(self.view.box[self.view.columns]), self.steps[self.view.columns]
        starts = np.arange(part.start, part.stop, step)
        return np.asarray(starts + np.minimum(starts + step, part.stop) - 1) / 2

    @property
    def cells(self) -> np.ndarray:
        """As (rows, columns)."""
        moved = np.moveaxis(self._cells, self.view.shown, range(len(self.view.shown)))
        return moved.reshape(math.prod(moved.shape[: len(self.view.shown) - 1]), -1)


class WorstGrid(Grid):
    """The worst error in each cell."""

    def __init__(self, view: View, measure: Measure, most: tuple[int, int]) -> None:
        super().__init__(view, most, np.maximum, np.uint32)
        self.measure = measure

    def __call__(self, tile: Verdicts) -> None:
        self.add(tile.box, to_keys(self.measure.of(tile)))

    @property
    def worst(self) -> np.ndarray:
        return from_keys(self.cells)


class Layer:
    """Keeps each element's key, unless they are too many: then every question is a pass."""

    def __init__(self, elements: Elements, measure: Measure) -> None:
        self.elements, self.measure = elements, measure
        self._keys = keys = np.empty(elements.shape, np.uint32) if elements.is_small else None
        if keys is not None:
            elements.visit(lambda t: keys.__setitem__(slices(t.box), to_keys(measure.of(t))))

    def _feed(self, box: Box, take: Callable[[Box, np.ndarray], object]) -> None:
        if (keys := self._keys) is None:
            self.elements.visit(lambda t: take(t.box, to_keys(self.measure.of(t))), box=box)
        else:
            in_parts(box, lambda part: take(part, keys[slices(part)]), _POOLED)

    def pool(self, view: View, most: tuple[int, int]) -> WorstGrid:
        pool = WorstGrid(view, self.measure, most)
        self._feed(view.box, pool.add)
        return pool

    def count_above(self, size: float) -> int:
        """Return how many errors are larger than `size`. NaN is above everything."""
        counts, limit = [], to_keys(np.array([-size]))[0]
        self._feed(
            whole(self.elements.shape), lambda _, k: counts.append(np.count_nonzero(k > limit))
        )
        return int(sum(counts))

    def worst(self, box: Box, count: int) -> list[tuple[tuple[int, ...], float]]:
        """Return the index and error of the worst elements in `box`, none of them exact."""
        shape, lock = self.elements.shape, threading.Lock()
        found: list[tuple[int, int]] = []  # (-key, flat index), in order

        def take(part: Box, keys: np.ndarray) -> None:
            flat = keys.ravel()
            picked = np.flatnonzero(flat >= (-found[-1][0] if len(found) == count else 2))
            if len(picked) > count:
                sizes = flat[picked]
                cut = np.partition(sizes, -count)[-count]
                picked = np.append(picked[sizes > cut], picked[sizes == cut][:count])
            places = flat_indices(part, picked, shape).tolist()
            more = [(-key, i) for key, i in zip(flat[picked].tolist(), places, strict=True)]
            with lock:
                found[:] = sorted(found + more)[:count]

        self._feed(box, take)
        errors = from_keys(np.array([-key for key, _ in found], np.uint32)).tolist()
        indices = [tuple(map(int, np.unravel_index(place, shape))) for _, place in found]
        return list(zip(indices, errors, strict=True))
