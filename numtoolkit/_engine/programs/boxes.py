"""Which part of each node a part of an output needs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph.nodes import NEW, Node, walk

Box: TypeAlias = tuple[range, ...]
_PRODUCTS_AN_ELEMENT = 64  # that BLAS does in the time of one elementwise step


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def lengths(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def with_part(box: Box, axis: int, part: range) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])


def contains(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def slices(inner: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """To take `inner` from an array that holds `outer`, or everything."""
    starts = [0] * len(inner) if outer is None else [part.start for part in outer]
    return tuple(slice(p.start - s, p.stop - s) for p, s in zip(inner, starts, strict=True))


def demands(root: Node, box: Box, is_known: Callable[[Node, Box], bool]) -> dict[Node, Box]:
    return joint_demands({root: box}, is_known)


def joint_demands(
    wanted: Mapping[Node, Box], is_known: Callable[[Node, Box], bool] = lambda *_: False
) -> dict[Node, Box]:
    """The box that each node must give, operands first. Nothing is asked of what is known."""
    asked, order = dict(wanted), walk(wanted)
    for node in reversed(order):
        if node not in asked or not node.args or is_known(node, asked[node]):
            continue
        for arg, part in operand_boxes(node, asked[node]):
            asked[arg] = _around(asked[arg], part) if arg in asked else part
    return {node: asked[node] for node in order if node in asked}


def work(asked: Mapping[Node, Box]) -> int:
    """The elements that must be made, with products counted as some too."""
    products = (
        volume(part) * math.prod(one.args[0].shape[axis] for axis in one.axes)
        for one, part in asked.items()
        if one.kind == "contract"
    )
    return sum(sizes(asked)) + sum(products) // _PRODUCTS_AN_ELEMENT


def sizes(asked: Mapping[Node, Box]) -> Iterator[int]:
    """Of the nodes that take memory."""
    return (volume(part) for one, part in asked.items() if one.kind != "permute")


def _around(a: Box, b: Box) -> Box:
    pairs = zip(a, b, strict=True)
    return (
        a if a == b else tuple(range(min(p.start, q.start), max(p.stop, q.stop)) for p, q in pairs)
    )


def operand_boxes(node: Node, box: Box) -> list[tuple[Node, Box]]:
    first = node.args[0]
    if node.kind == "permute":
        parts = {axis: part for axis, part in zip(node.axes, box, strict=True) if axis != NEW}
        return [(first, tuple(parts.get(axis, range(1)) for axis in range(first.ndim)))]
    if node.kind == "reshape":
        runs = (_covering(first.shape[old], offsets) for old, offsets in _reshaped(node, box))
        return [(first, tuple(part for run in runs for part in run))]
    if node.kind == "concatenate":
        return list(_joined(node, box))
    along = () if node.kind == "gather" else node.axes
    boxes = [(arg, _broadcast(arg, box, along)) for arg in node.args]
    if node.kind == "gather":
        reach = _reach(*boxes[1], first.shape[node.axis])
        boxes[0] = first, with_part(boxes[0][1], node.axis, reach)
    return boxes


def _broadcast(arg: Node, box: Box, entire: Shape) -> Box:
    pairs = enumerate(zip(arg.shape, box, strict=True))
    return tuple(range(n) if n == 1 or axis in entire else part for axis, (n, part) in pairs)


def _joined(node: Node, box: Box) -> Iterator[tuple[Node, Box]]:
    wanted, start = box[node.axis], 0
    for arg in node.args:
        length = arg.shape[node.axis]
        if part := range(max(wanted.start - start, 0), min(wanted.stop - start, length)):
            yield arg, with_part(box, node.axis, part)
        start += length


def _reach(index: Node, box: Box, length: int) -> range:
    """The positions that a part of an index can pick: all, unless it is fixed."""
    if index.kind == "permute":
        ((index, box),) = operand_boxes(index, box)
    if index.kind == "positions":
        return range(index.value + box[0].start, index.value + box[0].stop)
    if index.kind == "constant" and isinstance(index.value, np.ndarray):
        picked = index.value[slices(box)]
        if picked.size and picked.min() >= 0 and picked.max() < length:
            return range(int(picked.min()), int(picked.max()) + 1)
    return range(length)


def axis_groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that a reshape turns into one another."""
    i = j = 0
    while i < len(old) or j < len(new):
        stop_i, stop_j = min(i + 1, len(old)), min(j + 1, len(new))
        while (a := math.prod(old[i:stop_i])) != (b := math.prod(new[j:stop_j])):
            stop_i, stop_j = stop_i + (a < b), stop_j + (a > b)
        yield slice(i, stop_i), slice(j, stop_j)
        i, j = stop_i, stop_j


def _reshaped(node: Node, box: Box) -> Iterator[tuple[slice, range]]:
    """For each run of the operand's axes, the flat offsets from the box's first to its last."""
    for old, new in axis_groups(node.args[0].shape, node.shape):
        first, last = (
            _offset(node.shape[new], [part[end] for part in box[new]]) for end in (0, -1)
        )
        yield old, range(first, last + 1)


def _offset(shape: Shape, index: list[int]) -> int:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def _covering(shape: Shape, offsets: range) -> Box:
    """The smallest box that is one unbroken run, and holds these offsets."""
    box, first, last = [], offsets[0], offsets[-1]
    for axis in range(len(shape)):
        inner = math.prod(shape[axis + 1 :])
        box.append(range(first // inner, last // inner + 1))
        if len(box[-1]) > 1:
            return (*box, *whole(shape[axis + 1 :]))
        first, last = first % inner, last % inner
    return tuple(box)


def reshape_picks(node: Node, box: Box, held: Box) -> Mapping[int, tuple[int, np.ndarray | None]]:
    """For each run of axes: how many elements `held` has there, and which of them `box` takes."""
    picks = {}
    for place, (old, new) in enumerate(axis_groups(node.args[0].shape, node.shape)):
        count, wanted = volume(held[old]), None
        if count != volume(box[new]):
            start = _offset(node.args[0].shape[old], [part.start for part in held[old]])
            grid = np.ix_(*(np.arange(part.start, part.stop) for part in box[new]))
            wanted = np.ravel_multi_index(grid, node.shape[new]).reshape(-1) - start
        picks[place] = count, wanted
    return picks


def around(shape: Shape, index: Sequence[int], elements: int) -> Box:
    """A box of about so many elements that holds `index`, and is as long as can be at the end."""
    box: list[range] = []
    for length, place in zip(reversed(shape), reversed(index), strict=True):
        count = max(min(length, elements), 1)
        start = min(place // count * count, length - count)
        box.insert(0, range(start, start + count))
        elements //= count
    return tuple(box)
