"""Boxes, which pick positions along each axis, and the box of its operands that a node needs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, row_major_strides
from numtoolkit._graph.nodes import NEW, Node

# Rising positions. A range has a step of 1; a tuple picks scattered ones, as a sample of rows does.
Span: TypeAlias = range | tuple[int, ...]
Box: TypeAlias = tuple[Span, ...]
Entry = TypeVar("Entry")


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def span_of(positions: Sequence[int] | np.ndarray) -> Span:
    """Return distinct positions in order, as a range if they leave no gap."""
    rising = tuple(np.unique(np.asarray(positions, np.intp)).tolist())
    return hull(rising) if rising and len(hull(rising)) == len(rising) else rising


def hull(span: Span) -> range:
    return span if isinstance(span, range) else range(span[0], span[-1] + 1)


def lengths(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def replaced(entries: tuple[Entry, ...], axis: int, entry: Entry) -> tuple[Entry, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])


def is_solid(box: Box) -> bool:
    return all(isinstance(span, range) for span in box)


def contains(outer: Box, inner: Box) -> bool:
    return outer == inner or all(map(_covers, outer, inner))


def _covers(outer: Span, inner: Span) -> bool:
    if isinstance(outer, range):
        return not inner or (outer.start <= inner[0] and inner[-1] < outer.stop)
    return outer is inner or set(outer).issuperset(inner)


def joined(a: Box, b: Box) -> Box:
    """Return a small box that holds both."""
    return a if a == b else tuple(map(_joined, a, b))


def _joined(a: Span, b: Span) -> Span:
    if a is b or not b or not a:
        return a or b
    if isinstance(a, range) and isinstance(b, range):
        return range(min(a.start, b.start), max(a.stop, b.stop))
    return a if _covers(a, b) else b if _covers(b, a) else span_of([*a, *b])


def slices(inner: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """Return the index of the solid `inner` in an array that holds `outer`, or everything."""
    starts = [0] * len(inner) if outer is None else [hull(span).start for span in outer]
    spans = map(hull, inner)
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(spans, starts, strict=True))


def cropped(array: Array, held: Box, box: Box) -> Array:
    """Return the part `box` of an array that holds the box `held`."""
    if is_solid(held) and is_solid(box):
        return array[slices(box, held)]
    for axis, (have, want) in enumerate(zip(held, box, strict=True)):
        if have != want:
            is_run = isinstance(have, range)
            places = np.subtract(want, have[0]) if is_run else np.searchsorted(have, want)
            array = array.take(places, axis)
    return array


def coordinates(box: Box) -> tuple[np.ndarray, ...]:
    """Return an index array for each axis. They broadcast to the box."""
    arrays = (np.arange(s.start, s.stop) if isinstance(s, range) else np.array(s) for s in box)
    return np.ix_(*arrays)


def flat_indices(box: Box, local: np.ndarray, shape: Shape) -> np.ndarray:
    """Return flat indices into a box as flat indices into the `shape` that it was cut from.

    If `shape` has been reduced along some axes, they are the indices of rows.
    """
    if not shape:
        return local
    inside = zip(np.unravel_index(local, lengths(box)), box, strict=True)
    index = [i + s.start if isinstance(s, range) else np.array(s)[i] for i, s in inside]
    return np.asarray(np.ravel_multi_index(index, shape, mode="clip"))


def around(shape: Shape, index: Sequence[int], elements: int) -> Box:
    """Return a box of about so many elements that holds `index`, and is one run in memory."""
    box: list[range] = []
    for length, place in zip(reversed(shape), reversed(index), strict=True):
        count = max(min(length, elements), 1)
        start = min(place // count * count, length - count)
        box.insert(0, range(start, start + count))
        elements //= count
    return tuple(box)


def pieces(box: Box, elements: int) -> Iterator[Box]:
    """Yield, in order, the parts of a box that have about so many elements and are each one run."""
    steps = lengths(around(lengths(box), [0] * len(box), elements))
    pairs = zip(box, steps, strict=True)
    return itertools.product(*([s[i : i + n] for i in range(0, len(s), n)] for s, n in pairs))


def computed_box(node: Node, box: Box) -> Box:
    """Return the box that is made when `box` is asked for. Some nodes give only whole runs."""
    if node.kind == "concatenate":
        return replaced(box, node.axis, hull(box[node.axis]))
    if node.kind in ("scan", "scatter", "argsort"):
        return replaced(box, node.axis, range(node.shape[node.axis]))
    return box


def operand_boxes(node: Node, box: Box) -> list[tuple[Node, Box]]:
    first, kind = node.args[0], node.kind
    if kind == "permute":
        spans = {axis: span for axis, span in zip(node.axes, box, strict=True) if axis != NEW}
        return [(first, tuple(spans.get(axis, range(1)) for axis in range(first.ndim)))]
    if kind == "reshape":
        groups = axis_groups(first.shape, node.shape)
        runs = (_source_run(first.shape[old], node.shape[new], box[new]) for old, new in groups)
        return [(first, tuple(span for run in runs for span in run))]
    if kind == "concatenate":
        return list(_parts(node, box))
    along = () if kind == "gather" else node.axes
    boxes = [
        (arg, box if arg.shape == node.shape and not along else _broadcast(arg, box, along))
        for arg in node.args
    ]
    if kind == "gather":
        reach = _reach(*boxes[1], first.shape[node.axis])
        boxes[0] = first, replaced(boxes[0][1], node.axis, reach)
    return boxes


def _broadcast(arg: Node, box: Box, entire: Shape) -> Box:
    pairs = enumerate(zip(arg.shape, box, strict=True))
    return tuple(range(n) if n == 1 or axis in entire else span for axis, (n, span) in pairs)


def _parts(node: Node, box: Box) -> Iterator[tuple[Node, Box]]:
    wanted, start = hull(box[node.axis]), 0
    for arg in node.args:
        length = arg.shape[node.axis]
        if span := range(max(wanted.start - start, 0), min(wanted.stop - start, length)):
            yield arg, replaced(box, node.axis, span)
        start += length


def _reach(index: Node, box: Box, length: int) -> range:
    """Return the positions that a part of an index can pick: all, unless it is fixed."""
    if index.kind == "permute":
        ((index, box),) = operand_boxes(index, box)
    if index.kind == "positions":
        return range(index.value + box[0][0], index.value + box[0][-1] + 1)
    if index.kind == "constant" and isinstance(index.value, np.ndarray):
        picked = index.value[slices(box)]
        if picked.size and picked.min() >= 0 and picked.max() < length:
            return range(int(picked.min()), int(picked.max()) + 1)
    return range(length)


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield the shortest runs of axes that a reshape turns into one another."""
    i = j = 0
    while i < len(old) or j < len(new):
        stop_i, stop_j = min(i + 1, len(old)), min(j + 1, len(new))
        while (a := math.prod(old[i:stop_i])) != (b := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (a < b), stop_j + (a > b)
        yield slice(i, stop_i), slice(j, stop_j)
        i, j = stop_i, stop_j


def offset_of(shape: Shape, index: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, row_major_strides(shape), strict=True))


def _source_run(old: Shape, new: Shape, box: Box) -> Box:
    """Return the smallest box of `old` that is one unbroken run, and holds `box` of `new`."""
    if old == new:
        return box
    first, last = (offset_of(new, [span[end] for span in box]) for end in (0, -1))
    run: list[Span] = []
    for axis, inner in enumerate(row_major_strides(old)):
        run.append(range(first // inner, last // inner + 1))
        if len(run[-1]) > 1:
            return (*run, *whole(old[axis + 1 :]))
        first, last = first % inner, last % inner
    return tuple(run)


def reshape_picks(node: Node, box: Box, held: Box) -> list[tuple[int, np.ndarray | None]]:
    """Return, for each run of axes, how many elements `held` has there, and which `box` takes."""
    picks = []
    for old, new in axis_groups(node.args[0].shape, node.shape):
        count, wanted = volume(held[old]), None
        if count != volume(box[new]):
            start = offset_of(node.args[0].shape[old], [span[0] for span in held[old]])
            places = np.ravel_multi_index(coordinates(box[new]), node.shape[new])
            wanted = places.reshape(-1) - start
        picks.append((count, wanted))
    return picks
