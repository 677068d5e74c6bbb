"""A finite tile's errors: all of them roughly, and exactly the few on which a figure turns.

Rounding never changes which of two numbers is the larger, so a rough error can mislead only where
it ties with a limit or is next to a maximum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._floats.formats import FLOAT32, Format

_FEW = 8  # one element in this many is quicker picked out than computed with the rest
_SMALL_TILE = 1 << 12  # elements, up to which float32 saves nothing
_RUN = 1 << 10  # elements added in one go: few for float32's sake, and lest BLAS wake its threads
# Times this, a number rounds to a float32 in its own binade and never up into the next.
_INWARD = 1 - 2.0**-25
_LEAST_BINADE = 2.0**-60  # of a float64 reference whose errors float32 still holds in full
_EXPONENTS: dict[int, Any] = {4: np.int32(0xFF << 23), 8: np.int64(0x7FF << 52)}


@dataclass(frozen=True)
class TileErrors:
    """Flat arrays. The last three are rough, in float32 or float64, and free to be overwritten."""

    fmt: Format
    stored: np.ndarray
    value: np.ndarray
    reference: np.ndarray  # not to be overwritten
    error: np.ndarray
    share: np.ndarray  # of its binade that each error is: ULPs times epsilon, which saves a pass

    @classmethod
    def of(cls, fmt: Format, stored: np.ndarray, value: np.ndarray, rough: bool) -> "TileErrors":
        """`value` is float64, or float32 if it is exactly that. `rough` allows float32 errors."""
        shape, stored = stored.shape, stored.ravel()
        value = flat(value, shape)
        is_short = value.dtype == np.float32
        rough = rough and value.size > _SMALL_TILE and (is_short or fmt is not FLOAT32)
        if not rough:
            reference = value.astype(np.float64, copy=False)
        elif is_short:
            reference = value
        else:
            reference = np.multiply(value, _INWARD, out=np.empty(value.size, np.float32))
        mask = _EXPONENTS[reference.itemsize]
        share = (reference.view(mask.dtype) & mask).view(reference.dtype)
        least = share.min(initial=np.inf)
        if rough and not is_short and not (least >= _LEAST_BINADE and share.max() < np.inf):
            return cls.of(fmt, stored, value, rough=False)
        if least < fmt.smallest_normal:
            share.clip(fmt.smallest_normal, np.inf, out=share)
        exact = value if rough else reference
        error = np.subtract(stored, exact, out=np.empty_like(share), dtype=exact.dtype)
        return cls(fmt, stored, value, reference, error, np.divide(error, share, out=share))

    @property
    def is_rough(self) -> bool:
        return bool(self.error.dtype == np.float32)

    def is_exact_at(self, ulps: float) -> bool:
        """Two float32 numbers that are this near have an exact difference."""
        is_near = self.value.dtype == np.float32 and ulps * self.fmt.epsilon <= 0.5
        return is_near or not self.is_rough

    def at(self, places: Any) -> tuple[np.ndarray, np.ndarray]:
        """The output and the reference, in float64."""
        actual, value = self.stored[places], self.value[places]
        return actual.astype(np.float64), value.astype(np.float64, copy=False)


def sum_of(values: np.ndarray) -> float:
    rows, rest = _in_runs(values)
    return float(np.einsum("ij->i", rows).sum(dtype=np.float64) + rest.sum(dtype=np.float64))


def squares_of(values: np.ndarray) -> float:
    rows, rest = _in_runs(values)
    return float(np.vecdot(rows, rows).sum(dtype=np.float64) + rest @ rest)


def _in_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cut = values.size - values.size % _RUN
    return values[:cut].reshape(-1, _RUN), values[cut:]


def is_sparse(wanted: np.ndarray) -> bool:
    return bool(np.count_nonzero(wanted) * _FEW < wanted.size)


def flat(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return (array if array.shape == shape else np.broadcast_to(array, shape)).ravel()


def picking(
    wanted: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray | slice, Callable[[np.ndarray], np.ndarray]]:
    """Flat places that cover `wanted`, and how to take them from what broadcasts to `shape`."""
    if not shape or not is_sparse(wanted):
        return slice(None), lambda array: flat(array, shape)
    places = wanted.nonzero()[0]
    return places, picker(places, shape)


def picker(places: np.ndarray, shape: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    index, zeros = np.unravel_index(places, shape), np.zeros(places.size, np.intp)

    def pick(array: np.ndarray) -> np.ndarray:
        if array.ndim < len(shape):
            array = np.broadcast_to(array, shape)
        return array[tuple(i if n > 1 else zeros for i, n in zip(index, array.shape, strict=True))]

    return pick
