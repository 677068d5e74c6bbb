"""Whether nodes that come from a file are ones that `build` could have made, and not too many."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import get_args

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.rounding import ROUNDING_MODES
from numtoolkit._graph.build import Reduction, Ties, with_length
from numtoolkit._graph.nodes import NEW, VIEWS, Node, walk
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

_REDUCTIONS = get_args(Reduction)
# For each kind: how many operands, which ops, and how many axes; None for any number.
_FORMS: dict[str, tuple[int | None, Collection[str], int | None]] = {
    **dict.fromkeys(("input", "constant", "number", "positions"), (0, ("",), 0)),
    "map": (None, ELEMENTWISE, 0),
    "cast": (1, ("", "held"), 0),
    "convert": (1, ("", *ROUNDING_MODES), 0),
    "reduce": (1, _REDUCTIONS, None),
    "contract": (2, ("dot",), None),
    "scan": (1, _REDUCTIONS, 1),
    "scatter": (2, _REDUCTIONS, 1),
    "argsort": (1, get_args(Ties), 1),
    "opaque": (2, ("",), 0),
    "permute": (1, ("",), None),
    "reshape": (1, ("",), 0),
    "gather": (2, ("",), 1),
    "concatenate": (None, ("",), 1),
}


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def check_node(node: Node) -> None:
    """Raise ValueError unless it follows from its operands, which must have been checked."""
    require(node.kind in _FORMS, "its kind is unknown")
    operands, ops, axes = _FORMS[node.kind]
    require(node.op in ops, "its op is unknown; if a later numtoolkit saved it, upgrade")
    operands = ELEMENTWISE[node.op].arity if node.kind == "map" else operands
    is_counted = node.args if operands is None else len(node.args) == operands
    require(is_counted, "it has the wrong number of operands")
    require(node.ndim <= _MOST_AXES, f"it has more than {_MOST_AXES} axes")
    require(all(type(n) is int and 0 <= n < 2**53 for n in node.shape), "its shape is no shape")
    require(all(type(axis) is int for axis in node.axes), "its axes are not whole numbers")
    require(axes in (None, len(node.axes)), "it has the wrong number of axes")
    if node.kind != "permute":
        require(_are_axes(node.axes, node.ndim), "its axes repeat or are out of range")
    if node.kind not in ("permute", "reshape"):
        require(all(arg.ndim == node.ndim for arg in node.args), "its operands differ in rank")
    is_typed = node.kind in ("input", "constant", "cast", "convert")
    require(node.format is not None or not is_typed, "it has no type")
    require(_fits(node), "its shape does not follow from its operands")


def _are_axes(axes: Sequence[int], ndim: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < ndim for axis in axes)


def _joint(*shapes: Shape) -> Shape | None:
    lengths = [set(along) - {1} for along in zip(*shapes, strict=True)]
    return None if any(len(n) > 1 for n in lengths) else tuple(min(n, default=1) for n in lengths)


def _without(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def _fits(node: Node) -> bool:
    shape, axes, given = node.shape, node.axes, [arg.shape for arg in node.args]
    match node.kind:
        case "number":
            return node.size == 1
        case "positions":
            return node.ndim == 1 and type(node.value) is int and abs(node.value) < 2**53
        case "map":
            return shape == _joint(*given)
        case "reduce":
            return shape == _without(given[0], axes)
        case "contract":
            are_paired = all(given[0][axis] == given[1][axis] for axis in axes)
            return are_paired and shape == _joint(*(_without(one, axes) for one in given))
        case "scatter":
            is_indexed = _joint(*given) == given[0] and given[0][axes[0]] == given[1][axes[0]]
            return is_indexed and _without(shape, axes) == _without(given[0], axes)
        case "argsort":
            is_part = shape[node.axis] <= given[0][node.axis]
            return is_part and _without(shape, axes) == _without(given[0], axes)
        case "permute":
            kept = {axis: n for axis, n in zip(axes, shape, strict=True) if axis != NEW}
            is_whole = given[0] == tuple(kept.get(axis, 1) for axis in range(len(given[0])))
            return is_whole and _are_axes([axis for axis in axes if axis != NEW], len(given[0]))
        case "reshape":
            return node.size == node.args[0].size > 0
        case "gather":
            return shape == _joint(_without(given[0], axes), given[1]) and _stays_inside(node)
        case "concatenate":
            length = sum(one[node.axis] for one in given)
            return all(with_length(one, node.axis, length) == shape for one in given)
    return all(one == shape for one in given)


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
