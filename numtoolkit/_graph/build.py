"""Make nodes. Axes may be negative, and a wrong shape is a ValueError, as in NumPy."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._graph.nodes import (
    NEW,
    REDUCTIONS,
    Node,
    Operand,
    as_node,
    broadcast,
    compact,
    constant,
    permute,
    walk,
)

Axes = int | Sequence[int] | None
Reduction = Literal["sum", "prod", "max", "min"]
Ties = Literal["first", "any", "unordered"]
_FINEST_QUANTISED = 5  # significant bits; a cast to a float this coarse is meant, not just allowed


def axes_of(x: Node, axes: Axes) -> tuple[int, ...]:
    if axes is None or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axes, x.ndim)))


def with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def with_ones(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def arranged(x: Node, labels: Sequence[Hashable], wanted: Iterable[Hashable]) -> Node:
    """Return `x`, whose axes have `labels`, with the `wanted` ones. Any other has length 1."""
    return permute(x, [labels.index(label) if label in labels else NEW for label in wanted])


def along(x: Node, axis: int, ndim: int) -> Node:
    """A vector, laid along one of `ndim` axes."""
    return arranged(x, [axis % ndim], range(ndim))


def positions(length: int, axis: int = 0, ndim: int = 1, start: int = 0) -> Node:
    return along(Node("positions", (), (length,), value=start), axis, ndim)


def cast(x: Node, fmt: Format) -> Node:
    """The function holds `x` in `fmt`. Integers truncate and wrap; for bool, compare with 0."""
    if x.kind in ("permute", "reshape"):
        return x.but(args=(cast(x.args[0], fmt),))
    if fmt is FLOAT64 or (x.kind in ("input", "constant", "cast", "convert") and x.format is fmt):
        return x
    is_meant = fmt.is_integer or fmt.precision <= _FINEST_QUANTISED
    return Node("convert" if is_meant else "cast", (x,), x.shape, format=fmt)


def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


def unsqueeze(x: Node, axis: int) -> Node:
    axis = normalize_axis_index(axis, x.ndim + 1)
    return permute(x, [*range(axis), NEW, *range(axis, x.ndim)])


def squeeze(x: Node, axes: Axes) -> Node:
    dropped = axes_of(x, axes)
    return permute(x, [a for a in range(x.ndim) if a not in dropped or x.shape[a] != 1])


def reshape(x: Node, shape: Sequence[int]) -> Node:
    if x.shape == tuple(shape):
        return x
    shape = np.broadcast_to(False, x.shape).reshape(shape).shape
    x = x.args[0] if x.kind == "reshape" else x
    if x.size <= 1 or compact(x).size == 1:
        return permute(compact(x), [NEW] * len(shape), shape) if x.size else broadcast(0, shape)
    long = [axis for axis, length in enumerate(x.shape) if length != 1]
    if [x.shape[axis] for axis in long] == [length for length in shape if length != 1]:
        return permute(x, [NEW if length == 1 else long.pop(0) for length in shape])
    return Node("reshape", (x,), shape)


def gather(x: Node, index: Node, axis: int) -> Node:
    """As `np.take_along_axis`: both have one rank, and broadcast along the other axes."""
    axis = normalize_axis_index(axis, x.ndim)
    shape = np.broadcast_shapes(with_length(x.shape, axis, 1), index.shape)
    x, index = compact(x, keep=[axis]), compact(index, x.ndim)
    inner = np.broadcast_shapes(with_length(x.shape, axis, 1), index.shape)
    return broadcast(Node("gather", (x, index), inner, axes=(axis,)), shape)


def take(x: Node, index: Node | Array, axis: int) -> Node:
    """As `np.take`: the axes of `index` stand in the place of `axis`."""
    index = index if isinstance(index, Node) else constant(np.asarray(index, np.int64))
    axis = normalize_axis_index(axis, x.ndim)
    if not index.ndim:
        return squeeze(take(x, unsqueeze(index, 0), axis), axis)
    after = range(axis + 1, x.ndim)
    spread = permute(x, [*range(axis + 1), *[NEW] * (index.ndim - 1), *after])
    placed = permute(index, [*[NEW] * axis, *range(index.ndim), *[NEW] * len(after)])
    return gather(spread, placed, axis)


def sliced(x: Node, axis: int, part: slice) -> Node:
    picked = range(*part.indices(x.shape[axis]))
    if picked == range(x.shape[axis]):
        return x
    if picked and picked.step == 1 and x.kind == "concatenate" and x.axis == axis % x.ndim:
        return concatenate(list(_parts_within(x, picked)), axis)
    if picked.step == 1:
        return take(x, positions(len(picked), start=picked.start), axis)
    return take(x, np.array(picked), axis)


def selected(x: Node, axis: int, index: int) -> Node:
    start = range(x.shape[axis])[index]
    return squeeze(sliced(x, axis, slice(start, start + 1)), axis)


def _parts_within(joined: Node, picked: range) -> Iterator[Node]:
    stop = 0
    for part in joined.args:
        start, stop = stop, stop + part.shape[joined.axis]
        if picked.start <= start and stop <= picked.stop:
            yield part
        elif picked.start < stop and start < picked.stop:
            within = slice(max(picked.start - start, 0), picked.stop - start)
            yield sliced(part, joined.axis, within)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({with_length(part.shape, axis, 1) for part in parts}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} do not join along axis {axis}")
    args = tuple(part for part in parts if part.shape[axis]) or (parts[0],)
    shape = with_length(args[0].shape, axis, sum(part.shape[axis] for part in args))
    return args[0] if len(args) == 1 else Node("concatenate", args, shape, axes=(axis,))


def pad(x: Node, axis: int, before: int, after: int, fill: Operand = 0.0) -> Node:
    """A negative amount cuts."""
    axis = normalize_axis_index(axis, x.ndim)
    ends = [broadcast(fill, with_length(x.shape, axis, max(n, 0))) for n in (before, after)]
    kept = sliced(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
    return concatenate([ends[0], kept, ends[1]], axis)


def reduce(op: Reduction, x: Node, axes: Axes = None, keep: bool = True) -> Node:
    axes = axes_of(x, axes)
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    # A lone row of one element is still reduced: a kernel may start it from a wrong value.
    is_idle = not long and (
        not axes or any(n.kind in REDUCTIONS and n.length != 1 for n in walk([x]))
    )
    result = x if is_idle else Node("reduce", (x,), with_ones(x.shape, axes), op, long or axes)
    return result if keep else squeeze(result, axes)


def contract(a: Node, b: Node, axes: Axes) -> Node:
    """The sum of `a * b` over `axes`, which keep length 1."""
    joint = np.broadcast_shapes(a.shape, b.shape)
    axes = axes_of(broadcast(0, joint), axes)
    a, b = (compact(broadcast(operand, joint), keep=axes) for operand in (a, b))
    shape = with_ones(np.broadcast_shapes(a.shape, b.shape), axes)
    return broadcast(Node("contract", (a, b), shape, "dot", axes), with_ones(joint, axes))


def scan(op: Reduction, x: Node, axis: int) -> Node:
    return Node("scan", (x,), x.shape, op, axes_of(x, axis)) if x.ndim else x


def scatter(op: Reduction, values: Operand, index: Node, axis: int, length: int) -> Node:
    """Combine the values that `index` sends to each of `length` places along `axis`.

    Values and index broadcast. A place that gets nothing holds the op's identity.
    """
    joint = np.broadcast_shapes(as_node(values).shape, index.shape)
    axis = normalize_axis_index(axis, len(joint))
    args = broadcast(values, joint), compact(broadcast(index, joint), keep=[axis])
    return Node("scatter", args, with_length(joint, axis, length), op, (axis,))


def argsort(x: Node, axis: int, count: int | None = None, ties: Ties = "any") -> Node:
    """The positions of the `count` smallest values, in order, with NaN last. Negate for largest."""
    axis = normalize_axis_index(axis, x.ndim)
    shape = with_length(x.shape, axis, x.shape[axis] if count is None else count)
    return Node("argsort", (x,), shape, ties, (axis,))


def opaque(name: str, value: np.ndarray, deviation: np.ndarray) -> Node:
    return Node("opaque", (constant(value), constant(deviation)), value.shape, name=name)


def flat_positions(shape: Sequence[int]) -> Node:
    return reshape(positions(math.prod(shape)), shape)
