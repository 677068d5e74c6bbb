"""Whether nodes that come from a file are ones that `build` could have made, and not too many."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import get_args

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.rounding import ROUNDING_MODES
from numtoolkit._graph.build import Reduction, Ties, with_length, with_ones
from numtoolkit._graph.nodes import NEW, VIEWS, Kind, Node, walk
from numtoolkit._graph.primitives import ELEMENTWISE

MOST_NODES = 250_000
_MOST_AXES = 32
# Each limit is a base, and so much more for each element that the file holds.
_WORK = 1 << 28, 1 << 16  # elementwise operations, over all nodes
_MEMORY = 1 << 26, 1 << 9  # elements held at once, each about 16 bytes
_LARGEST_TILE = 1 << 20
_PRODUCTS_AN_OPERATION, _MOVES_AN_OPERATION = 64, 8
# What no tiling cuts is held several times over: an output, and a row that a node reads whole.
_COPIES, _COPIES_TO_ORDER = 3, 12
_ORDERING = ("argsort", "scan", "scatter")

_OPS: dict[str, Collection[str]] = {
    **dict.fromkeys(get_args(Kind), ("",)),
    **dict.fromkeys(("reduce", "scan", "scatter"), get_args(Reduction)),
    "map": ELEMENTWISE,
    "cast": ("", "held"),
    "convert": ("", *ROUNDING_MODES),
    "contract": ("dot",),
    "argsort": get_args(Ties),
}


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def check_node(node: Node) -> None:
    """Raise ValueError unless it follows from its operands, which must have been checked."""
    require(node.kind in _OPS, "its kind is unknown")
    is_known = node.op in _OPS[node.kind]
    require(is_known, "its op is unknown; if a later numtoolkit saved it, upgrade")
    require(node.ndim <= _MOST_AXES, f"it has more than {_MOST_AXES} axes")
    require(all(type(n) is int and 0 <= n < 2**53 for n in node.shape), "its shape is no shape")
    require(all(type(axis) is int for axis in node.axes), "its axes are not whole numbers")
    if node.kind != "permute":
        require(_are_axes(node.axes, node.ndim), "its axes repeat or are out of range")
    if node.kind not in ("permute", "reshape"):
        require(all(arg.ndim == node.ndim for arg in node.args), "its operands differ in rank")
    is_typed = node.kind in ("input", "constant", "cast", "convert")
    require(node.format is not None or not is_typed, "it has no type")
    require(_fits(node), "it does not follow from its operands")


def _are_axes(axes: Sequence[int], ndim: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < ndim for axis in axes)


def _joint(*shapes: Shape) -> Shape | None:
    lengths = [set(along) - {1} for along in zip(*shapes, strict=True)]
    return None if any(len(n) > 1 for n in lengths) else tuple(min(n, default=1) for n in lengths)


def _fits(node: Node) -> bool:
    """Return whether it has the operands and axes that its kind takes, and the shape they give."""
    shape, axes, given = node.shape, node.axes, [arg.shape for arg in node.args]
    match node.kind, given, axes:
        case "input" | "constant", [], []:
            return True
        case "number", [], []:
            return node.size == 1
        case "positions", [], []:
            return node.ndim == 1 and type(node.value) is int and abs(node.value) < 2**53
        case "map", _, []:
            return len(given) == ELEMENTWISE[node.op].arity and shape == _joint(*given)
        case ("cast" | "convert", [_], []) | ("scan", [_], [_]) | ("opaque", [_, _], []):
            return all(one == shape for one in given)
        case "reduce", [x], _:
            return shape == with_ones(x, axes)
        case "contract", [a, b], _:
            are_paired = all(a[axis] == b[axis] for axis in axes)
            return are_paired and shape == _joint(with_ones(a, axes), with_ones(b, axes))
        case "scatter", [x, index], [axis]:
            is_indexed = _joint(x, index) == x and x[axis] == index[axis]
            return is_indexed and shape == with_length(x, axis, shape[axis])
        case "argsort", [x], [axis]:
            return shape == with_length(x, axis, min(shape[axis], x[axis]))
        case "permute", [x], _:
            kept = {axis: n for axis, n in zip(axes, shape, strict=True) if axis != NEW}
            is_whole = x == tuple(kept.get(axis, 1) for axis in range(len(x)))
            return is_whole and _are_axes([axis for axis in axes if axis != NEW], len(x))
        case "reshape", [x], []:
            return node.size == math.prod(x) > 0
        case "gather", [x, index], [_]:
            return shape == _joint(with_ones(x, axes), index) and _stays_inside(node)
        case "concatenate", [_, *_], [axis]:
            length = sum(one[axis] for one in given)
            return all(with_length(one, axis, length) == shape for one in given)
    return False


def _stays_inside(gather: Node) -> bool:
    """A slice is read without a look at its positions. Other indices are checked as they run."""
    x, index = gather.args
    index = index.args[0] if index.kind == "permute" else index
    is_slice = index.kind == "positions" and index.size
    return not is_slice or 0 <= index.value <= x.shape[gather.axis] - index.size


def check_count(nodes: int) -> None:
    if nodes > MOST_NODES:
        raise InputError(
            f"The program has {nodes:,} nodes, and a case file may hold {MOST_NODES:,}. "
            "Make a case of fewer steps of the function's loop."
        )


def check_size(nodes: Collection[Node], outputs: Iterable[Node], stored: int) -> None:
    """Refuse a program that asks for far more than the `stored` elements beside it could need."""
    outputs = list(outputs)
    order = walk([*outputs, *nodes])
    needs = (
        ("holds", _most_held(order, outputs), "elements at once", _MEMORY),
        ("takes", sum(map(_operations, order)), "operations", _WORK),
    )
    for what, needed, unit, (base, rate) in needs:
        if needed > (limit := base + rate * stored):
            raise InputError(
                f"The program {what} {needed:,} {unit}, and the limit for a case file of "
                f"{stored:,} elements is {limit:,}. Make a case of smaller tensors."
            )


def _row(node: Node) -> int:
    """Return how many elements of its first operand one element of the node may read."""
    return 1 if node.kind == "permute" else _volume(node.args[0].shape[a] for a in node.axes)


def _operations(node: Node) -> int:
    size = _volume(node.shape)
    if node.kind == "contract":
        return size + size * _row(node) // _PRODUCTS_AN_OPERATION
    if node.kind in VIEWS:
        return size // _MOVES_AN_OPERATION
    size = max([size, *(_volume(arg.shape) for arg in node.args)])
    return size * _COPIES_TO_ORDER if node.kind in _ORDERING else size


def _most_held(order: Sequence[Node], outputs: Collection[Node]) -> int:
    """Return the peak of a run in which a tile of each node is kept until its last reader."""
    kept = {node: min(_volume(node.shape), _LARGEST_TILE) for node in order}
    last_reader = {arg: node for node in order for arg in node.args}
    for node in order:
        copies = _COPIES_TO_ORDER if node.kind in _ORDERING else _COPIES
        if node.axes and node.kind not in ("permute", "concatenate"):
            kept[node.args[0]] = max(kept[node.args[0]], copies * _row(node))
    most, held = 0, _COPIES * sum(_volume(output.shape) for output in outputs)
    for node in order:
        held += kept[node]
        most = max(most, held, *node.shape)
        held -= sum(kept[arg] for arg in set(node.args) if last_reader[arg] is node)
    return most


def _volume(shape: Iterable[int]) -> int:
    return math.prod(max(length, 1) for length in shape)
