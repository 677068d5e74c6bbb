"""How errors are spread: by size, by the reference's magnitude, and along an axis.

Each class is called with every tile, from several threads, and keeps a few counts.
"""

import threading
from functools import partial

import numpy as np

from numtoolkit._engine.delivery import deliver
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._measure.elements import Verdicts
from numtoolkit._measure.measures import ULPS, Measure
from numtoolkit._measure.pooling import Grid, View, bits_of

TOP_OCTAVE = 66  # the last finite bin of a histogram takes all above 2**64 ULP
_FRACTION_BITS, _BIAS = 52, 1023
_COUNTERS = 1 << 18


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
        self._counts = np.zeros((2, self._BINS), np.int64)
        self._of_expected, self._lock = of_expected, threading.Lock()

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
        with self._lock:
            self._counts += counts.reshape(2, -1)

    @property
    def everything(self) -> np.ndarray:
        return np.asarray(self._counts.sum(axis=0))

    @property
    def outside(self) -> np.ndarray:
        return self._counts[1]


class ByMagnitude:
    """Counts by |reference| and |error in ULPs|, for elements inside and outside the budget."""

    FLOOR = 2.0**-3
    _PARTS = 2
    _FIRST, _HEIGHT = (_BIAS - 3) << _PARTS, (TOP_OCTAVE + 2) << _PARTS

    def __init__(self) -> None:
        self._columns: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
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
        with self._lock:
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
