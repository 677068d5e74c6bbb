"""Where a Pallas program's block lies in the tensors, and how it is read and written."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import triton

from numtoolkit._engine.fused.blocks import Blocks
from numtoolkit._engine.sources import row_major_strides
from numtoolkit._floats.arrays import Array


def unravel(number: Array, grid: Sequence[int]) -> list[Array]:
    """`number` must be within the grid."""
    rest, steps = jnp.asarray(number, np.uint32), []  # unsigned, it divides in fewer instructions
    for stride in row_major_strides(grid):
        step = rest // stride
        rest = rest - step * stride
        steps.append(step.astype(np.int32))
    return steps


class Place:
    """Its arrays drop the axes along which the block has one element. Tensors are flat."""

    def __init__(self, blocks: Blocks, steps: Sequence[Array]) -> None:
        self.blocks = blocks
        long = [axis for axis, side in enumerate(blocks.block) if side > 1] or [0]
        self.shape = tuple(blocks.block[axis] for axis in long)
        self.axes = tuple(long.index(axis) for axis in blocks.axes if axis in long)
        self.coordinates = [step * side for step, side in zip(steps, blocks.block, strict=True)]
        self.first = self.offset(blocks.shape)
        for dimension, axis in enumerate(long):
            line = [blocks.block[axis] if other == axis else 1 for other in long]
            self.coordinates[axis] += jax.lax.broadcasted_iota(np.int32, line, dimension)

    def offset(self, shape: Sequence[int]) -> Array:
        """Into a row-major array of `shape`, which is broadcast where it has length 1."""
        steps = zip(self.coordinates, row_major_strides(shape), shape, strict=True)
        return sum((at * stride for at, stride, size in steps if size > 1), jnp.int32(0))

    def inside(self, axes: Iterable[int]) -> Array | None:
        """False where the block overhangs along `axes`. None if it never does."""
        shape, block = self.blocks.shape, self.blocks.block
        tests = [self.coordinates[a] < shape[a] for a in axes if shape[a] % block[a]]
        return functools.reduce(operator.and_, tests) if tests else None

    def flat(self, values: Array) -> Array:
        """One value for each element of the block, in a line."""
        return jnp.broadcast_to(values, self.shape).ravel()

    def load(self, ref: Any, shape: Sequence[int]) -> Array:
        """Zero where the block overhangs."""
        offset = self.offset(shape)
        inside = self.inside(axis for axis, size in enumerate(shape) if size > 1)
        if inside is None:
            return ref[offset]
        mask = jnp.broadcast_to(inside, offset.shape)
        return triton.load(ref.at[offset], mask=mask, other=jnp.zeros(offset.shape, ref.dtype))
