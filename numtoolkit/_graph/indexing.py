"""Read and write parts of a tensor: by brackets, as NumPy and PyTorch do, and in windows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, broadcast, constant, permute
from numtoolkit._graph.primitives import IDENTITY

Indices = Sequence[Node | None]  # for the leading axes; None takes one whole
PADDING, _BEYOND = -1, -2  # the taps that pick no element: in the padding, and past it


def indexed(x: Node, indices: Indices) -> Node:
    order, given, result = _fronted(x, indices)
    return permute(composites.pick(permute(x, order), given), result)


def assigned(x: Node, indices: Indices, values: Node, op: str | None = None) -> Node:
    """`x[indices] = values`, or their combination by the reduction `op`."""
    order, given, result = _fronted(x, indices)
    sent = build.arranged(broadcast(values, indexed(x, indices).shape), result, sorted(result))
    return build.arranged(composites.put(permute(x, order), given, sent, op), order, range(x.ndim))


def spliced(x: Node, part: Node, axis: int, start: int) -> Node:
    """With `part` in place of as many elements along `axis`. A loop of these stays one node."""
    axis %= x.ndim
    ends = slice(start), slice(start + part.shape[axis], None)
    before, after = (
        end.args if end.kind == "concatenate" and end.axis == axis else [end]
        for end in (build.sliced(x, axis, one) for one in ends)
    )
    return build.concatenate([*before, part, *after], axis)


def _fronted(x: Node, indices: Indices) -> tuple[list[int], list[Node], list[int]]:
    """The order that puts the indexed axes first, their indices, and the result's own order."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    count = len(np.broadcast_shapes(*(index.shape for index in given)))
    ahead = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # neighbours keep their place
    rest = range(count + ahead, count + x.ndim - len(axes))
    result = [*range(count, count + ahead), *range(count), *rest]
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)], given, result


def moved(x: Node, picks: np.ndarray) -> Node:
    """Return the elements with these numbers, counted in row-major order from 1. 0 gives a zero."""
    return build.take(build.pad(build.reshape(x, (x.size,)), 0, 1, 0), picks, 0)


def cut_to(x: Node, shape: Sequence[int], but: int | None = None) -> Node:
    for axis, length in enumerate(shape):
        x = x if axis == but else build.sliced(x, axis, slice(length))
    return x


def scattered(x: Node, index: Node, values: Node, along: int, op: str | None) -> Node:
    """Return `put_along`, for an index that may cover only the start of the other axes."""
    for axis, length in enumerate(index.shape):
        if axis != along % x.ndim and length < x.shape[axis]:
            part = scattered(build.sliced(x, axis, slice(length)), index, values, along, op)
            return spliced(x, part, axis, 0)
    return composites.put_along(x, index, values, along, op)


def sliding(
    length: int, size: int, stride: int, ends: Sequence[int], dilation: int, ceil_mode: bool = False
) -> np.ndarray:
    """Return the taps of windows along an axis that is padded by `ends`.

    With `ceil_mode`, a last window may hang over the padding, but must start before it.
    """
    last = length + ends[1] - dilation * (size - 1) - 1
    starts = np.arange(-ends[0], last + (stride if ceil_mode else 1), stride)
    taps = starts[(starts <= last) | (starts < length), None] + dilation * np.arange(size)
    inside = np.where((taps >= 0) & (taps < length), taps, PADDING)
    return np.where(taps < length + ends[1], inside, _BEYOND)


def adaptive(length: int, count: int) -> np.ndarray:
    """The taps of `count` windows that cover an axis evenly."""
    starts = np.arange(count) * length // count
    stops = -(-np.arange(1, count + 1) * length // count)
    taps = starts[:, None] + np.arange((stops - starts).max())
    return np.where(taps < stops[:, None], taps, PADDING)


@dataclass(frozen=True)
class Pool:
    axes: Sequence[int]
    taps: Sequence[np.ndarray]  # for each of `axes`, a row of positions for each window

    def reduced(self, op: build.Reduction, x: Node) -> Node:
        found = self._windows(self._last(x), IDENTITY[op])
        return self._back(build.reduce(op, found, -1, keep=False))

    def mean(self, x: Node, counts_padding: bool = False) -> Node:
        counts = [(taps >= (PADDING if counts_padding else 0)).sum(1) for taps in self.taps]
        sizes = functools.reduce(np.multiply.outer, counts)
        divisor = constant(sizes) if np.ptp(sizes) else float(sizes.max())
        return apply("div", self.reduced("sum", x), divisor)

    def positions(self, op: build.Reduction, x: Node) -> Node:
        """Of each window's first "max" or "min", counted over the pooled axes as one."""
        x = self._last(x)
        found = self._windows(x, IDENTITY[op])
        places = self._windows(build.flat_positions(x.shape[-len(self.axes) :]), 0)
        chosen = composites.position_of(op, found, -1, keep=True, ties="first")
        picked = build.gather(broadcast(places, found.shape), chosen, -1)
        return self._back(build.squeeze(picked, -1))

    def sent_back(self, values: Node, positions: Node, shape: Sequence[int]) -> Node:
        """The sum of the values whose `positions` are each place of a tensor of this shape."""
        others = [length for axis, length in enumerate(shape) if axis not in self.axes]
        pooled = [shape[axis] for axis in self.axes]
        count = math.prod(values.shape[axis] for axis in self.axes)
        sent, index = (build.reshape(self._last(x), (*others, count)) for x in (values, positions))
        sums = build.scatter("sum", sent, index, -1, math.prod(pooled))
        return self._back(build.reshape(sums, (*others, *pooled)))

    def _order(self, ndim: int) -> list[int]:
        return [*(axis for axis in range(ndim) if axis not in self.axes), *self.axes]

    def _last(self, x: Node) -> Node:
        return permute(x, self._order(x.ndim))

    def _back(self, x: Node) -> Node:
        return build.arranged(x, self._order(x.ndim), range(x.ndim))

    def _windows(self, x: Node, fill: float) -> Node:
        """With one more axis, the last, for the place within a window."""
        rank, first = x.ndim, x.ndim - len(self.axes)
        for axis, taps in reversed(list(enumerate(self.taps, first))):
            is_padded = int((taps < 0).any())
            places = np.maximum(taps, PADDING) + is_padded
            x = build.take(build.pad(x, axis, is_padded, 0, fill), places, axis)
        x = permute(x, [*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)])
        return build.reshape(x, (*x.shape[:rank], math.prod(x.shape[rank:])))
