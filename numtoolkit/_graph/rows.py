"""The normal form of a graph that has one kind of row, as a softmax, a norm or a product has.

In that form every op works in one frame, and only leaves are permuted or reshaped. So an op is the
same graph however it was spelt, and any set of its rows can be computed without the others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build
from numtoolkit._graph.nodes import (
    LENGTH,
    NEW,
    REDUCTIONS,
    Node,
    Operand,
    apply,
    broadcast,
    compact,
    number,
    permute,
    walk,
    written_at,
)
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._graph.structure import ranked_by, sources_of, unviewed

_MOST_NODES = 200  # the search replays faults at every one
_LAYOUTS = ("permute", "reshape")
_KINDS = ("input", "constant", "number", "positions", "map", "cast", "convert", *REDUCTIONS)
_KEEP_POSITIONS = ("where", "add", "sub", "mul", "mod", "min", "max")


@dataclass(frozen=True)
class Rows:
    """A frame, and the axes along which its rows run. Without them, each element is a row.

    The frame of a matrix product is (..., M, N, K), and no tensor has all of it.
    """

    shape: Shape
    axes: Shape

    @classmethod
    def of(cls, reduction: Node) -> "Rows":
        return cls(np.broadcast_shapes(*(arg.shape for arg in reduction.args)), reduction.axes)

    @property
    def kept_axes(self) -> Shape:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.kept_axes)

    @property
    def reduced_shape(self) -> Shape:
        return build.with_ones(self.shape, self.axes)

    def varies(self, node: Node) -> bool:
        """Whether a node's value changes along a row."""
        return any(node.shape[axis] != 1 for axis in self.axes)

    def positions(self) -> Node:
        """Return each element's place in its row, row-major over the row's axes."""
        return build.flat_positions(build.with_ones(self.shape, self.kept_axes))

    def counted(self) -> Node:
        """Return the length of a row, as the number that follows a resizing."""
        return number(self.length, len(self.shape), LENGTH)

    def stretched(self, x: Operand) -> Node:
        """Return `x` at the frame's rank, and broadcast along a whole row."""
        own = compact(x if isinstance(x, Node) else number(x), len(self.shape))
        pairs = enumerate(zip(self.shape, own.shape, strict=True))
        return broadcast(own, [whole if axis in self.axes else n for axis, (whole, n) in pairs])

    def reduce(self, op: build.Reduction, x: Operand) -> Node:
        terms = self.stretched(x)
        return Node("reduce", (terms,), build.with_ones(terms.shape, self.axes), op, self.axes)

    def first(self, is_picked: Node, end: build.Reduction = "min") -> Node:
        """Return the first position that is picked, or with "max" the last; infinite if none."""
        return self.reduce(end, apply("where", is_picked, self.positions(), IDENTITY[end]))


class _NotInRows(Exception):
    """A node cannot be written in the frame."""


def in_rows(root: Node) -> tuple[Node, Rows] | None:
    """Return the normal form and its rows, or None. A reshape of it is `root`."""
    while root.kind == "reshape" or only_adds_ones(root):
        root = root.args[0]
    if root.height >= _MOST_NODES:
        return None
    root = _with_index_as_reduction(root)
    nodes = walk([root])
    if len(nodes) > _MOST_NODES or any(node.kind not in (*_KINDS, *_LAYOUTS) for node in nodes):
        return None
    found = {Rows.of(node) for node in nodes if node.kind in REDUCTIONS}
    rows, *others = {one for one in found if one.length != 1} or found or {Rows(root.shape, ())}
    shape = next((s for s in (rows.shape, rows.reduced_shape) if math.prod(s) == root.size), None)
    shape = root.shape if root.shape in (rows.shape, rows.reduced_shape) else shape
    if others or shape is None:
        return None
    views = (n for n in nodes if n.kind in _LAYOUTS or (n.op == "div" and _is_mean(rows, *n.args)))
    if len(found) <= 1 and shape == root.shape and not any(views):
        return root, rows  # as it stands
    try:
        placed = _Frame(rows).place(root, lambda x: build.reshape(x, shape))
    except _NotInRows:
        return None
    return broadcast(placed, shape), rows


def only_adds_ones(view: Node) -> bool:
    if view.kind != "permute":
        return False
    long = [axis for axis in view.axes if axis != NEW]
    return long == sorted(long) and view.size == view.args[0].size


class _Frame:
    """Pushes views down to the leaves. `view` takes a tensor of a node's shape to the frame."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._placed: dict[tuple[Node, int], Node] = {}
        self._seen: dict[tuple[object, Shape], Node] = {}  # what each view makes of a shape

    def place(self, node: Node, view: Callable[[Node], Node]) -> Node:
        if (seen := self._seen.get((view, node.shape))) is None:
            seen = self._seen[view, node.shape] = compact(view(Node("input", (), node.shape)))
        if (key := (node, seen.key)) not in self._placed:
            with written_at(node.origin):
                self._placed[key] = self._rebuilt(node, view, seen)
        return self._placed[key]

    def _rebuilt(self, node: Node, view: Callable[[Node], Node], seen: Node) -> Node:
        rows = self.rows
        if node.kind == "permute":
            return self.place(node.args[0], lambda x: view(permute(x, node.axes, node.shape)))
        if node.kind == "reshape":
            return self.place(node.args[0], lambda x: view(build.reshape(x, node.shape)))
        if not node.args:
            placed = compact(view(node))
            inner = placed.args[0] if placed.kind == "permute" else placed
            if inner.args and (inner.kind != "reshape" or inner.args[0].args):
                raise _NotInRows  # a reshape of what is broadcast or permuted
            return placed
        if node.kind in REDUCTIONS and Rows.of(node) == rows:
            if seen.shape != node.shape or (seen.args and not only_adds_ones(seen)):
                raise _NotInRows  # its result moves to other rows
            args = [self.place(arg, lambda x: broadcast(x, rows.shape)) for arg in node.args]
            return node.but(args=tuple(map(rows.stretched, args)))
        if node.kind == "contract":
            raise _NotInRows

        def widened(x: Node) -> Node:
            return view(broadcast(x, node.shape))

        args = [self.place(arg, view if arg.shape == node.shape else widened) for arg in node.args]
        if node.kind == "reduce":  # over axes of length 1
            return args[0]
        if node.is_map("div") and _is_mean(rows, *args):
            args[1] = args[1].but(name=LENGTH)
        return node.but(args=tuple(args), shape=np.broadcast_shapes(*(arg.shape for arg in args)))


def _is_mean(rows: Rows, total: Node, divisor: Node) -> bool:
    is_length = divisor.kind == "number" and not divisor.name and divisor.value == rows.length
    return is_length and unviewed(total).op in ("sum", "dot")


def _with_index_as_reduction(root: Node) -> Node:
    """An argmax of exact keys is the first position whose key equals the maximum."""
    if root.kind != "argsort" or root.shape[root.axis] != 1:
        return root
    signed = ranked_by(root)
    puts_nan_first = root.args[0].is_map("where") and signed is not root.args[0]
    if not puts_nan_first or any(node.rounds for node in walk([signed])):
        return root
    rows = Rows(signed.shape, root.axes)
    with written_at(root.origin):
        keys, extreme = (signed.args[0], "max") if signed.is_map("neg") else (signed, "min")
        is_extreme = apply("equal", keys, rows.reduce(extreme, keys))  # type: ignore[arg-type]
        return rows.first(is_extreme).but(name=root.op)


def takes_any_tie(index: Node) -> bool:
    """Whether an argmax in normal form came from a library that promises no particular tie."""
    return index.kind == "reduce" and index.name in ("any", "unordered")


def accepting(index: Node, chosen: Node) -> Node:
    """Return an argmax that answers `chosen` wherever that is one of the equal extremes."""
    rows, is_extreme = Rows.of(index), index.args[0].args[0]
    is_right = apply("where", apply("equal", rows.positions(), chosen), is_extreme, 0)
    return apply("where", apply("equal", rows.first(is_right), chosen), chosen, index)


def finds_a_position(reduction: Node) -> bool:
    """Whether it looks for a place in a row, and not for a value."""
    terms = reduction.args[0]
    is_choice = reduction.op in SELECTIONS and terms.is_map("where")
    return is_choice and any(unviewed(arg).kind == "positions" for arg in terms.args[1:])


def gives_positions(root: Node) -> bool:
    """Whether the data only choose among places in a row, as in an argmax."""

    def choices(node: Node) -> Sequence[Node]:
        node = unviewed(node)
        return node.args[node.op == "where" :] if node.op in _KEEP_POSITIONS else ()

    sources = map(unviewed, sources_of(root, choices))
    kinds = {node.kind for node in sources if not node.name.startswith("@")}  # the kernel's output
    return bool(kinds - {"number"}) and kinds <= {"number", "positions", "argsort"}


def resized(root: Node, new: Rows, place: Callable[[Node], Node]) -> Node:
    """Return a normal form in another frame. Positions and the row's length follow the frame.

    `place` gets each tensor as it lies in the old frame, and gives it as it lies in the new one.
    """
    done: dict[Node, Node] = {}
    for node in walk([root], stop=lambda node: node.is_stored):
        source, args = unviewed(node), tuple(done.get(arg, arg) for arg in node.args)
        if node.is_stored and source.kind == "number":
            is_length = source.name == LENGTH
            done[node] = new.counted() if is_length else source.but(shape=(1,) * len(new.shape))
        elif node.is_stored and source.kind == "positions":
            done[node] = new.positions() + source.value if source.value else new.positions()
        elif node.is_stored:
            done[node] = place(compact(node))
        elif node.kind == "permute":
            done[node] = args[0]
        elif node.kind in REDUCTIONS:
            moved = node.but(args=tuple(map(new.stretched, args)), axes=new.axes)
            done[node] = moved.but(shape=Rows.of(moved).reduced_shape)
        else:
            done[node] = node.but(args=args, shape=np.broadcast_shapes(*(a.shape for a in args)))
    return done[root]
