"""Read and write parts of a tensor, as NumPy's and PyTorch's brackets do."""

from collections.abc import Sequence

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, broadcast, permute

Indices = Sequence[Node | None]  # for the leading axes; None takes one whole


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
