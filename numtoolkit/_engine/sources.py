"""Tensors as the engine reads them: by box or by index, and only the part asked for."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from numtoolkit._engine.borrowed import Borrowed
from numtoolkit._engine.device import load_jax
from numtoolkit._engine.tensors import is_resident, lent, native
from numtoolkit._floats.arrays import Array

Box: TypeAlias = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Placed:
    """A tensor whose own axes lie along `axes` of a larger `shape`. Nothing is copied."""

    tensor: Array
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.tensor.dtype)

    @property
    def is_as_stored(self) -> bool:
        return self.axes == tuple(range(len(self.shape))) and self.tensor.shape == self.shape

    def place(self, tensor: Array, xp: Any) -> Array:
        """`tensor`, which is this one or a stand-in for it, as an array of `shape`."""
        if self.axes == tuple(range(len(self.shape))):
            return xp.broadcast_to(tensor, self.shape)  # which cannot be written to
        ordered = xp.transpose(tensor, tuple(np.argsort(self.axes).tolist()))
        missing = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        return xp.broadcast_to(xp.expand_dims(ordered, missing), self.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        if not is_resident(self.tensor):
            return np.asarray(self.place(self.tensor, np)[index])
        grid = _as_grid(index, self.shape)
        sizes = zip(self.axes, self.tensor.shape, strict=True)
        own = tuple(np.minimum(grid[axis], size - 1) for axis, size in sizes)
        if isinstance(tensor := lent(self.tensor), Borrowed):
            picked = tensor[own]
        else:
            with load_jax().enable_x64(True):
                picked = np.asarray(tensor[own])
        return np.broadcast_to(picked, np.broadcast_shapes(*(g.shape for g in grid)))

    def on_host(self) -> np.ndarray:
        return np.asarray(self.place(np.asarray(self.tensor), np))


@dataclass(frozen=True, eq=False)
class Strided:
    """What a kernel finds if it reads `buffer` with other strides: NaN where it reads outside.

    Without a buffer, each element is its own address.
    """

    buffer: np.ndarray | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64 if self.buffer is None else np.float64)

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        grid = _as_grid(index, self.shape)
        steps = (coordinate * stride for coordinate, stride in zip(grid, self.strides, strict=True))
        address = np.asarray(sum(steps, self.offset))
        if self.buffer is None:
            return address
        inside = (address >= 0) & (address < self.buffer.size)
        found = np.asarray(self.buffer.flat[np.where(inside, address, 0)]).astype(np.float64)
        return np.where(inside, found, np.nan)


Source: TypeAlias = np.ndarray | Placed | Strided


def _as_grid(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    if all(isinstance(part, slice) for part in index):
        ranges = (np.arange(*part.indices(size)) for part, size in zip(index, shape, strict=True))
        return np.ix_(*ranges)
    return index


def read(source: Source, box: Box) -> np.ndarray:
    """The part of `source` in `box`; whole along the axes where it has length 1."""
    clipped = (
        slice(0, 1) if size == 1 else part for part, size in zip(box, source.shape, strict=True)
    )
    return native(source[tuple(clipped)])


def gather(source: Source, grid: tuple[np.ndarray, ...]) -> np.ndarray:
    """The elements of `source` at broadcast index arrays, one for each axis."""
    zero = np.zeros((1,) * max((part.ndim for part in grid), default=0), np.intp)
    clipped = (zero if size == 1 else part for part, size in zip(grid, source.shape, strict=True))
    return native(source[tuple(clipped)])


def part_of(tensor: Array, index: tuple[Any, ...]) -> Array:
    """`tensor[index]` on the host. Of a tensor on a device, a box is all that is downloaded."""
    if not is_resident(tensor):
        return tensor[index]
    if not (index and all(isinstance(part, slice) for part in index)):
        return native(tensor)[index]
    box = (*index, *[slice(None)] * (tensor.ndim - len(index)))
    return Placed(tensor, tuple(range(tensor.ndim)), tensor.shape)[box]
