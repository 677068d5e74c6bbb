"""How errors are spread: by size, by the reference's magnitude, and along an axis.

Each class is called with every tile, from several threads, and keeps a few counts.
"""

import threading

import numpy as np

from numtoolkit._measure.elements import Tile, whole
from numtoolkit._measure.pooling import Grid, View

TOP_OCTAVE = 66  # the last finite bin of a histogram takes all above 2**64 ULP
_FRACTION_BITS, _BIAS = 52, 1023


def _binades(sizes: np.ndarray, parts: int) -> np.ndarray:
    """A float64's exponent and leading bits: a logarithm in steps of 1 / 2**parts."""
    bits = np.ascontiguousarray(sizes, np.float64).view(np.int64)
    return bits >> (_FRACTION_BITS - parts)


def _octaves(ulps: np.ndarray) -> np.ndarray:
    """0 up to half a ULP, 1 up to one, 2 up to two, 3 up to four, and so on."""
    bits = np.ascontiguousarray(np.abs(ulps)).view(np.int64)
    return np.clip(((bits - 1) >> _FRACTION_BITS) - (_BIAS - 2), 0, TOP_OCTAVE)


class Histogram:
    """Counts by signed octave from -TOP_OCTAVE up, then of infinite errors, then of NaN."""

    _BINS = 2 * TOP_OCTAVE + 3

    def __init__(self, of_expected: bool = False) -> None:
        self._counts = np.zeros((2, self._BINS), np.int64)
        self._of_expected, self._lock = of_expected, threading.Lock()

    def __call__(self, tile: Tile) -> None:
        values = tile.expected if self._of_expected else tile.actual
        ulps = tile.ulps_of(values) if self._of_expected else tile.ulps
        bins = _octaves(ulps)
        bins = TOP_OCTAVE + np.where(ulps < 0, -bins, bins)
        if (broken := np.isinf(ulps)).any():
            is_nan = np.isnan(values) | np.isnan(tile.reference)
            bins = np.where(broken, self._BINS - 2 + is_nan, bins)
        counts = np.bincount((bins + self._BINS * tile.outside).ravel(), minlength=2 * self._BINS)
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

    def __call__(self, tile: Tile) -> None:
        size = np.abs(tile.reference).astype(np.float64, copy=False)
        shown = (size > 0) & (size < np.inf) & np.isfinite(tile.ulps)
        x = _binades(size[shown], self._PARTS)
        y = _binades(np.abs(tile.ulps[shown]), self._PARTS) - self._FIRST
        first, last = (int(x.min()), int(x.max())) if x.size else (0, 0)
        cell = ((x - first) * self._HEIGHT + y.clip(0, self._HEIGHT - 1)) * 2 + tile.outside[shown]
        counts = np.bincount(cell, minlength=(last - first + 1) * self._HEIGHT * 2)
        counts = counts.reshape(-1, self._HEIGHT, 2)
        with self._lock:
            self.left_out += shown.size - x.size
            for offset in np.flatnonzero(counts.any(axis=(1, 2))).tolist():
                self._columns[first + offset] = counts[offset] + self._columns.get(
                    first + offset, 0
                )

    def dots(self, most: tuple[int, int]) -> tuple[np.ndarray, ...]:
        """(magnitude, ULPs, is outside, count) for each occupied cell of at most `most` cells."""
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

    def __init__(self, shape: tuple[int, ...], axis: int, most: int = 256) -> None:
        view, self.axis = View(whole(shape), None, axis), axis
        self._worst = Grid(view, (1, most), np.maximum, float)
        self._total, self._finite = (Grid(view, (1, most), np.add, float) for _ in range(2))
        self._broken = Grid(view, (1, most), np.logical_or, bool)
        self.length, self.step = shape[axis], self._worst.steps[axis]

    def __call__(self, tile: Tile) -> None:
        finite = np.isfinite(tile.ulps)
        size = np.where(finite, np.abs(tile.ulps), 0)
        self._worst.add(tile.box, size)
        self._total.add(tile.box, size)
        self._finite.add(tile.box, finite.astype(float))
        if not finite.all():
            self._broken.add(tile.box, ~finite)

    def lines(self) -> tuple[np.ndarray, ...]:
        """(position, worst, mean, holds an infinite error). NaN where no error is finite."""
        count = np.where(self._finite.cells[0] > 0, self._finite.cells[0], np.nan)
        worst = np.where(np.isnan(count), np.nan, self._worst.cells[0])
        return (
            self._worst.middles,
            worst,
            np.minimum(self._total.cells[0] / count, worst),
            self._broken.cells[0],
        )
