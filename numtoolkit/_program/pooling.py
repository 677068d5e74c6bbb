"""Reductions over sliding windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._program import build, composites
from numtoolkit._program.stages import Stage, arrange
from numtoolkit._program.steps import IDENTITY


@dataclass(frozen=True)
class Pool:
    """Windows along `axes`, each of which has an entry in the other fields."""

    axes: Sequence[int]
    sizes: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dilations: Sequence[int]

    def reduced(self, step: build.Reduction, x: Stage) -> Stage:
        found = self._windows(self._last(x), IDENTITY[step])
        return self._back(build.reduce(step, found, -1, keep=False))

    def positions(self, step: build.Reduction, x: Stage) -> Stage:
        """Of each window's first "max" or "min", counted over the pooled axes as one."""
        x = self._last(x)
        found = self._windows(x, IDENTITY[step])
        places = self._windows(build.flat_positions(x.shape[-len(self.axes) :]), 0)
        chosen = composites.position_of(step, found, -1, keep=True, ties="first")
        picked = build.gather(build.reshape(places, _ranked(places, found.ndim)), chosen, -1)
        return self._back(build.squeeze(picked, -1))

    def sent_back(self, values: Stage, positions: Stage, shape: Sequence[int]) -> Stage:
        """The sum of the values whose `positions` are each place of a tensor of this shape."""
        others = [length for axis, length in enumerate(shape) if axis not in self.axes]
        pooled = [shape[axis] for axis in self.axes]
        count = math.prod(values.shape[axis] for axis in self.axes)
        sent, index = (build.reshape(self._last(x), (*others, count)) for x in (values, positions))
        sums = build.scatter("sum", sent, index, -1, math.prod(pooled))
        return self._back(build.reshape(sums, (*others, *pooled)))

    def _order(self, ndim: int) -> list[int]:
        return [*(axis for axis in range(ndim) if axis not in self.axes), *self.axes]

    def _last(self, x: Stage) -> Stage:
        return arrange(x, self._order(x.ndim))

    def _back(self, x: Stage) -> Stage:
        return arrange(x, np.argsort(self._order(x.ndim)).tolist())

    def _windows(self, x: Stage, fill: float) -> Stage:
        """With one more axis, the last, for the place within a window."""
        found = composites.windows(x, self.sizes, self.strides, self.padding, self.dilations, fill)
        first, last = x.ndim - len(self.axes), found.ndim
        found = arrange(found, [*range(first), *range(first, last, 2), *range(first + 1, last, 2)])
        return build.reshape(found, (*found.shape[: x.ndim], math.prod(self.sizes)))


def _ranked(x: Stage, ndim: int) -> tuple[int, ...]:
    return (1,) * (ndim - x.ndim) + x.shape
