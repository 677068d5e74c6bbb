"""Gather a tensor's errors into a few cells or counts: by place, by size and by magnitude.

Each gatherer is called with every tile, from several threads.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from numtoolkit._engine.boxes import Box, flat_indices, hull, lengths, slices, whole
from numtoolkit._engine.evaluation import deliver
from numtoolkit._engine.host.summary import places_of_largest
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._measure.elements import ULPS, Elements, Measure, Verdicts, in_parts

_POOLED = 1 << 20  # elements pooled at a time, which keeps temporary arrays small
_LONG_ROW = 256  # elements, across which `reduceat` is several times slower than `reduce`
TOP_OCTAVE = 66  # the last finite bin of a histogram takes all above 2**64 ULP
_FRACTION_BITS, _BIAS = 52, 1023
_COUNTERS = 1 << 18
_LOCK = threading.Lock()  # on what any gatherer has so far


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


class Grid:
    """Cells of `steps` elements over a view, in which `combine` gathers what is added."""

    def __init__(self, view: View, most: tuple[int, int], combine: np.ufunc, dtype: type) -> None:
        limits = {view.rows: most[0], view.columns: most[1]}
        self.view, self._combine, sizes = view, combine, lengths(view.box)
        self.steps = [max(1, -(-size // limits.get(axis, 1))) for axis, size in enumerate(sizes)]
        self._cells: np.ndarray = np.zeros(-(-np.array(sizes) // self.steps), dtype)

    def add(self, box: Box, values: Array) -> None:
        """On a device, `box` must be the whole view."""
        if namespace(values) is not np:
            deliver(partial(self._merge, ()), self._pool_on_device(values))
            return
        parts, place = slices(box, self.view.box), [slice(0)] * len(box)
        # Outer axes go first, since their runs are combined a whole row at a time.
        for axis, (part, step) in enumerate(zip(parts, self.steps, strict=True)):
            starts = np.arange(-(part.start % step), values.shape[axis], step).clip(0)
            if len(starts) < values.shape[axis]:
                values = self._in_runs(values, starts, axis)
            place[axis] = slice(part.start // step, part.start // step + len(starts))
        self._merge(tuple(place), values)

    def _in_runs(self, values: np.ndarray, starts: np.ndarray, axis: int) -> np.ndarray:
        if math.prod(values.shape[axis + 1 :]) < _LONG_ROW:
            return self._combine.reduceat(values, starts, axis)
        runs = np.split(values, starts[1:], axis)
        return np.stack([self._combine.reduce(run, axis) for run in runs], axis)

    def _merge(self, place: tuple[slice, ...], values: np.ndarray) -> None:
        with _LOCK:
            self._cells[place] = self._combine(self._cells[place], values)

    def _pool_on_device(self, values: Array) -> Array:
        xp = namespace(values)
        reduce = {"maximum": xp.max, "add": xp.sum, "logical_or": xp.any}[self._combine.__name__]
        pairs = list(zip(self._cells.shape, self.steps, strict=True))
        ends = [(0, n * step - size) for (n, step), size in zip(pairs, values.shape, strict=True)]
        values = xp.pad(values, ends).reshape([side for pair in pairs for side in pair])
        return reduce(values, tuple(range(1, values.ndim, 2)))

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
        counts, limit, box = [], to_keys(np.array([-size]))[0], whole(self.elements.shape)
        self._feed(box, lambda _, keys: counts.append(np.count_nonzero(keys > limit)))
        return int(sum(counts))

    def worst(self, box: Box, count: int) -> list[tuple[tuple[int, ...], float]]:
        """Return the index and error of the worst elements in `box`, none of them exact."""
        shape = self.elements.shape
        found: list[tuple[int, int]] = []  # (-key, flat index), in order

        def take(part: Box, keys: np.ndarray) -> None:
            flat = keys.ravel()
            to_beat = -found[-1][0] if len(found) == count else 2
            picked = places_of_largest(flat, flat >= to_beat, count)
            places = flat_indices(part, picked, shape).tolist()
            more = [(-key, i) for key, i in zip(flat[picked].tolist(), places, strict=True)]
            with _LOCK:
                found[:] = sorted(found + more)[:count]

        self._feed(box, take)
        errors = from_keys(np.array([-key for key, _ in found], np.uint32)).tolist()
        indices = [tuple(map(int, np.unravel_index(place, shape))) for _, place in found]
        return list(zip(indices, errors, strict=True))


def _binades(sizes: Array, parts: int) -> Array:
    """Return each float64's exponent and leading bits: a logarithm in steps of 1 / 2**parts."""
    return bits_of(sizes) >> (_FRACTION_BITS - parts)


def _octaves(ulps: Array) -> Array:
    """Return 0 up to half a ULP, 1 up to one, 2 up to two, 3 up to four, and so on."""
    return (((bits_of(abs(ulps)) - 1) >> _FRACTION_BITS) - (_BIAS - 2)).clip(0, TOP_OCTAVE)


def _counted(bins: Array, length: int) -> Array:
    if (xp := namespace(bins)) is np:
        return np.bincount(bins.ravel(), minlength=length)
    # Threads that add to one counter take turns, so a short table is kept many times over.
    copies = max(_COUNTERS // length, 1)
    which = xp.arange(bins.size, dtype=np.int32) % copies * length + bins.ravel().astype(np.int32)
    return xp.zeros(copies * length, np.int32).at[which].add(1).reshape(copies, length).sum(0)


class Histogram:
    """Counts by signed octave from -TOP_OCTAVE up, then of infinite errors, then of NaN."""

    _BINS = 2 * TOP_OCTAVE + 3

    def __init__(self, of_expected: bool = False) -> None:
        self.everything, self.outside = np.zeros((2, self._BINS), np.int64)
        self._of_expected = of_expected

    def __call__(self, tile: Verdicts) -> None:
        values = tile.expected if self._of_expected else tile.actual
        ulps = tile.ulps_of(values) if self._of_expected else tile.ulps
        xp, bins = namespace(ulps), _octaves(ulps)
        bins, broken = TOP_OCTAVE + xp.where(ulps < 0, -bins, bins), xp.isinf(ulps)
        if xp is not np or broken.any():
            is_nan = xp.isnan(values) | xp.isnan(tile.reference)
            bins = xp.where(broken, self._BINS - 2 + is_nan, bins)
        deliver(self._add, _counted(bins + self._BINS * tile.outside, 2 * self._BINS))

    def _add(self, counts: np.ndarray) -> None:
        inside, outside = counts.reshape(2, -1)
        with _LOCK:
            self.everything += inside + outside
            self.outside += outside


class ByMagnitude:
    """Counts by |reference| and |error in ULPs|, for elements inside and outside the budget."""

    FLOOR = 2.0**-3
    _PARTS = 2
    _FIRST, _HEIGHT = (_BIAS - 3) << _PARTS, (TOP_OCTAVE + 2) << _PARTS

    def __init__(self) -> None:
        self._columns: dict[int, np.ndarray] = {}
        self.left_out = 0  # with a reference of zero, or anything not finite

    def __call__(self, tile: Verdicts) -> None:
        xp, size = namespace(tile.ulps), abs(tile.reference).astype(np.float64, copy=False)
        shown = (size > 0) & (size < np.inf) & xp.isfinite(tile.ulps)
        x, y = _binades(size, self._PARTS), _binades(abs(tile.ulps), self._PARTS) - self._FIRST
        first, last = 0, (2 * _BIAS + 1) << self._PARTS
        if xp is np:
            last = int(x.max(initial=0, where=shown))
            first = int(x.min(initial=last, where=shown))
        cell = ((x - first) * self._HEIGHT + y.clip(0, self._HEIGHT - 1)) * 2 + tile.outside
        cells = (last - first + 1) * self._HEIGHT * 2
        deliver(partial(self._add, first), _counted(xp.where(shown, cell, cells), cells + 1))

    def _add(self, first: int, cells: np.ndarray) -> None:
        """The last cell counts what is left out."""
        counts = cells[:-1].reshape(-1, self._HEIGHT, 2)
        with _LOCK:
            self.left_out += int(cells[-1])
            for offset in np.flatnonzero(counts.any(axis=(1, 2))).tolist():
                column = first + offset
                self._columns[column] = counts[offset] + self._columns.get(column, 0)

    def dots(self, most: tuple[int, int]) -> tuple[np.ndarray, ...]:
        """Return (magnitude, ULPs, is outside, count) for the occupied cells of a `most` grid."""
        if not self._columns:
            return np.empty(0), np.empty(0), np.empty(0, bool), np.empty(0)
        counts = np.stack(list(self._columns.values()))
        column, y, outside = np.nonzero(counts)
        found, x = counts[column, y, outside], np.array(list(self._columns))[column]
        places = np.stack([x, y + self._FIRST])
        steps = np.ptp(places, axis=1, keepdims=True) // np.array(most)[:, None] + 1
        corner = places.min(axis=1, keepdims=True)
        places = corner + (places - corner) // steps * steps
        cells, which = np.unique(np.vstack([places, outside]), axis=1, return_inverse=True)
        logs = np.minimum((cells[:2] + (steps - 1) / 2) / (1 << self._PARTS) - _BIAS, _BIAS)
        return *np.exp2(logs), cells[2].astype(bool), np.bincount(which.ravel(), found)


class Profile:
    """The worst and the mean size of the finite errors along an axis, and where others are."""

    def __init__(
        self, shape: tuple[int, ...], axis: int, most: int = 256, measure: Measure = ULPS
    ) -> None:
        view, self.axis, self.measure = View.over(shape, None, axis), axis, measure
        self._worst = Grid(view, (1, most), np.maximum, float)
        self._total, self._finite = (Grid(view, (1, most), np.add, float) for _ in range(2))
        self._broken = Grid(view, (1, most), np.logical_or, bool)
        self.length, self.step = shape[axis], self._worst.steps[axis]

    def __call__(self, tile: Verdicts) -> None:
        errors = tile.ulps if self.measure is ULPS else self.measure.of(tile)
        xp = namespace(errors)
        finite = xp.isfinite(errors)
        size = xp.where(finite, abs(errors), 0)
        self._worst.add(tile.box, size)
        self._total.add(tile.box, size)
        self._finite.add(tile.box, finite.astype(float))
        if xp is not np or not finite.all():
            self._broken.add(tile.box, ~finite)

    def lines(self) -> tuple[np.ndarray, ...]:
        """Return (position, worst, mean, has an infinite error), with NaN where none is finite."""
        count = np.where(self._finite.cells[0] > 0, self._finite.cells[0], np.nan)
        worst = np.where(np.isnan(count), np.nan, self._worst.cells[0])
        mean = np.minimum(self._total.cells[0] / count, worst)
        return self._worst.middles, worst, mean, self._broken.cells[0]
