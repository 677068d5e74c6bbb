"""Read and write parts of a tensor: by brackets, as NumPy and PyTorch do, and in windows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._graph import build
from numtoolkit._graph.composites import Sweep, flattened, position_of
from numtoolkit._graph.nodes import Node, Operand, apply, broadcast, constant, permute
from numtoolkit._graph.primitives import IDENTITY, JOINS
from numtoolkit._graph.structure import is_within

Indices = Sequence[Node | None]  # for the leading axes; None takes one whole
_PADDING, _BEYOND = -1, -2  # the taps that pick no element: in the padding, and past it


def wrapped(index: Node, length: int) -> Node:
    """Return an index in which negative numbers count from the end."""
    is_positive = is_within(index, 0, math.inf)
    return index if is_positive else apply("where", index < 0, index + length, index)


def indexed(x: Node, indices: Indices) -> Node:
    rows, flat, _, result = _as_rows(x, indices)
    return permute(build.take(rows, flat, 0), result)


def assigned(x: Node, indices: Indices, values: Node, op: str | None = None) -> Node:
    """`x[indices] = values`, or their combination by the reduction `op`."""
    rows, flat, order, result = _as_rows(x, indices)
    sent = build.arranged(broadcast(values, indexed(x, indices).shape), result, sorted(result))
    sent = build.reshape(sent, (flat.size, *rows.shape[1:]))
    rows = put_along(rows, build.along(flattened(flat), 0, rows.ndim), sent, 0, op)
    return build.arranged(build.reshape(rows, permute(x, order).shape), order, range(x.ndim))


def _as_rows(x: Node, indices: Indices) -> tuple[Node, Node, list[int], list[int]]:
    """Return `x` with its indexed axes first and as one, and the index into that axis.

    Then come the order that puts those axes first, and the order of the result's axes.
    """
    given = {axis: wrapped(index, x.shape[axis]) for axis, index in enumerate(indices) if index}
    axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
    flat = functools.reduce(lambda flat, a: flat * x.shape[a] + given[a], axes[1:], given[axes[0]])
    shape = math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in others)
    ahead = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # neighbours keep their place
    rest = range(flat.ndim, flat.ndim + len(others))
    result = [*rest[:ahead], *range(flat.ndim), *rest[ahead:]]
    return build.reshape(permute(x, axes + others), shape), flat, axes + others, result


def put_along(x: Node, index: Node, values: Operand, axis: int, op: str | None) -> Node:
    """`x` with values sent along `axis`: combined by a reduction, or else the last one written."""
    axis, length = axis % x.ndim, x.shape[axis]
    if op is not None:
        return apply(JOINS[op], x, build.scatter(op, values, index, axis, length))  # type: ignore[arg-type]
    if not index.size:
        return x
    order = build.positions(index.shape[axis], axis, x.ndim)
    writer = build.scatter("max", order, index, axis, length)
    sent = broadcast(values, build.with_length(x.shape, axis, index.shape[axis]))
    return apply("where", writer < 0, x, build.gather(sent, apply("maximum", writer, 0), axis))


def spliced(x: Node, part: Node, axis: int, start: int) -> Node:
    """With `part` in place of as many elements along `axis`. A loop of these stays one node."""
    axis %= x.ndim
    ends = slice(start), slice(start + part.shape[axis], None)
    before, after = (
        end.args if end.kind == "concatenate" and end.axis == axis else [end]
        for end in (build.sliced(x, axis, one) for one in ends)
    )
    return build.concatenate([*before, part, *after], axis)


def moved(x: Node, picks: Node | np.ndarray) -> Node:
    """Return the elements with these numbers, counted in row-major order from 1. 0 gives a zero."""
    return build.take(build.pad(flattened(x), 0, 1, 0), picks, 0)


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
    return put_along(x, index, values, along, op)


def sliding(length: int, size: int, sweep: Sweep, ceil_mode: bool = False) -> np.ndarray:
    """Return the taps of windows along an axis.

    With `ceil_mode`, a last window may hang over the padding, but must start before it.
    """
    stride, ends, dilation = sweep
    last = length + ends[1] - dilation * (size - 1) - 1
    starts = np.arange(-ends[0], last + (stride if ceil_mode else 1), stride)
    taps = starts[(starts <= last) | (starts < length), None] + dilation * np.arange(size)
    inside = np.where((taps >= 0) & (taps < length), taps, _PADDING)
    return np.where(taps < length + ends[1], inside, _BEYOND)


def adaptive(length: int, count: int) -> np.ndarray:
    """The taps of `count` windows that cover an axis evenly."""
    starts = np.arange(count) * length // count
    stops = -(-np.arange(1, count + 1) * length // count)
    taps = starts[:, None] + np.arange((stops - starts).max())
    return np.where(taps < stops[:, None], taps, _PADDING)


@dataclass(frozen=True)
class Pool:
    x: Node
    taps: Sequence[np.ndarray]  # for each of its last axes, a row of positions for each window

    def reduced(self, op: build.Reduction) -> Node:
        return build.reduce(op, self._windows(self.x, IDENTITY[op]), -1, keep=False)

    def mean(self, counts_padding: bool = False) -> Node:
        counts = [(taps >= (_PADDING if counts_padding else 0)).sum(1) for taps in self.taps]
        sizes = functools.reduce(np.multiply.outer, counts)
        return self.reduced("sum") / (constant(sizes) if np.ptp(sizes) else float(sizes.max()))

    def positions(self, op: build.Reduction) -> Node:
        """Of each window's first "max" or "min", counted over the pooled axes as one."""
        found = self._windows(self.x, IDENTITY[op])
        places = self._windows(build.flat_positions(self.x.shape[-len(self.taps) :]), 0)
        chosen = position_of(op, found, -1, keep=True, ties="first")
        return build.squeeze(build.gather(broadcast(places, found.shape), chosen, -1), -1)

    def _windows(self, x: Node, fill: float) -> Node:
        """With one more axis, the last, for the place within a window."""
        rank, first = x.ndim, x.ndim - len(self.taps)
        for axis, taps in reversed(list(enumerate(self.taps, first))):
            is_padded = int((taps < 0).any())
            places = np.maximum(taps, _PADDING) + is_padded
            x = build.take(build.pad(x, axis, is_padded, 0, fill), places, axis)
        x = permute(x, [*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)])
        return flattened(x, rank)


def unpooled(rank: int, values: Node, x: Node, positions: Node) -> Node:
    """Return the sum of the values whose `positions` are each place of the last axes of `x`."""
    sent, index = flattened(values, -rank), flattened(positions, -rank)
    return build.reshape(build.scatter("sum", sent, index, -1, math.prod(x.shape[-rank:])), x.shape)
