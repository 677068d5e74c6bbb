"""A node is one operation on whole tensors. A program is an immutable graph of them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, Union

import numpy as np

from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._graph.numerics import USUAL, Numerics
from numtoolkit._graph.primitives import ACCUMULATIONS, ELEMENTWISE

Kind = Literal[
    # Leaves.
    "input",  # the case's tensor `name`
    "constant",  # the tensor `value`, which the function closed over or built
    "number",  # `value`; a parameter has its `name`
    "positions",  # `value`, `value` + 1 and so on, along one axis
    # Arithmetic. Operands have the node's rank, and broadcast; reduced axes keep length 1.
    "map",  # the elementwise `op`
    "cast",  # the function holds this in `format`, so a kernel may round it
    "convert",  # a rounding to `format`, in the mode `op`, that is part of the result
    "reduce",  # by `op`, over `axes`
    "contract",  # the sum over `axes` of two operands' product
    "scan",  # the running `op`
    "scatter",  # the `op` of the values that an index sends to each place
    "argsort",  # the positions of the smallest values, in order; ties as `op` says
    "opaque",  # what the library computed for the primitive `name`, and its deviation
    # Views.
    "permute",  # `axes` gives the operand's axis for each of ours, or NEW; also broadcasts
    "reshape",
    "gather",  # the elements that an index picks
    "concatenate",
]
NEW = -1
VIEWS = ("permute", "reshape", "gather", "concatenate")
REDUCTIONS = ("reduce", "contract")
LENGTH = "n"  # the name of the number that counts a row's elements, and so follows a resizing
Operand: TypeAlias = Union["Node", float]

_INDEX_OPS = ("add", "sub", "mul", "mod", "floor_div", "minimum", "maximum")
_SERIAL_NUMBERS = itertools.count()
_joint_shape = functools.lru_cache(1024)(np.broadcast_shapes)


@dataclass(frozen=True)
class Origin:
    """A step of a reference function: its `text`, and the `file` and `line` where it stands."""

    text: str
    file: str
    line: int
    is_gradient: bool = False  # whether this is the step's part in a backward pass

    def __str__(self) -> str:
        step = f"the gradient of `{self.text}`" if self.is_gradient else f"`{self.text}`"
        return f"line {self.line}: {step}" if self.line else step


_ORIGIN: ContextVar[Origin | None] = ContextVar("origin", default=None)


@contextmanager
def written_at(origin: Origin | None) -> Iterator[None]:
    """Nodes made inside come from this step of the user's function."""
    token = _ORIGIN.set(origin)
    try:
        yield
    finally:
        _ORIGIN.reset(token)


def operators(op: str) -> tuple[Any, Any]:
    """Return the method of an `Arithmetic` for a binary operator, and its reflection."""
    return (lambda a, b: a._apply(op, a, b)), (lambda a, b: a._apply(op, b, a))


class Arithmetic:
    """Python's operators for nodes, and for what stands in for them."""

    __add__, __radd__ = operators("add")
    __sub__, __rsub__ = operators("sub")
    __mul__, __rmul__ = operators("mul")
    __truediv__, __rtruediv__ = operators("div")
    __lt__, __gt__ = operators("less")
    __le__, __ge__ = operators("less_equal")

    def __neg__(self) -> Any:
        return self._apply("neg", self)

    def _apply(self, op: str, *operands: Any) -> Any:
        return apply(op, *operands)


@dataclass(frozen=True, eq=False, repr=False)
class Node(Arithmetic):
    """Make nodes with the functions here and in `build`. Integers and truth values are numbers.

    Nodes compare by identity, since a kernel can get one of two equal constants wrong.
    """

    kind: Kind
    args: tuple["Node", ...]
    shape: Shape
    op: str = ""
    axes: Shape = ()
    name: str = ""
    value: Any = 0
    format: Format | None = None  # also a tensor's type, and that of an activation's inner ops
    origin: Origin | None = field(default_factory=_ORIGIN.get)
    numerics: Numerics = USUAL
    # These follow from the rest.
    key: int = field(init=False)  # the same for nodes that compute the same in the same way
    height: int = field(init=False)  # the longest path to a leaf
    is_index: bool = field(init=False)  # exact arithmetic on positions and lengths
    is_stored: bool = field(init=False)  # a leaf, or a view of leaves at fixed or stored places
    has_constants: bool = field(init=False)  # whether it or a node below it holds a tensor

    __array_ufunc__ = None  # so that a NumPy scalar leaves an operator to us

    def __post_init__(self) -> None:
        kind, args, value = self.kind, self.args, self.value
        keys, height, has_constants = [], 0, kind == "constant"
        for arg in args:
            keys.append(arg.key)
            height, has_constants = max(height, arg.height + 1), has_constants or arg.has_constants
        if not args:
            is_whole = kind == "number" and self.name in ("", LENGTH) and value % 1 == 0
            is_index, is_stored = kind == "positions" or is_whole, True
            # As text, NaN equals itself and the two zeros differ.
            value = next(_SERIAL_NUMBERS) if kind == "constant" else repr(value)
        else:
            is_view = kind in VIEWS
            is_index = (is_view or self.op in _INDEX_OPS) and all(arg.is_index for arg in args)
            is_stored = is_view and all(arg.is_stored or arg.is_index for arg in args)
        own = kind, self.op, self.shape, self.axes, self.name, value, self.format, self.numerics
        self.__dict__.update(
            key=hash((own, *keys)),
            height=height,
            is_index=is_index,
            is_stored=is_stored,
            has_constants=has_constants,
        )

    def __repr__(self) -> str:
        return f"{self.kind}({self.op or self.name}){list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int:
        """The one axis of a scan, scatter, argsort, gather or concatenation."""
        return self.axes[0]

    @property
    def length(self) -> int:
        """The number of terms that a reduction, contraction or scan takes."""
        return math.prod(self.args[0].shape[axis] for axis in self.axes)

    @property
    def rounds(self) -> bool:
        """Whether floating-point arithmetic can give anything but its exact value."""
        if self.kind == "map":
            return ELEMENTWISE[self.op].rounds and not self.is_index
        return self.op in ACCUMULATIONS

    def but(self, **changes: Any) -> "Node":
        # The search makes nodes by the ten thousand, and dataclasses.replace would be most of that.
        copy = object.__new__(Node)
        object.__setattr__(copy, "__dict__", self.__dict__ | changes)
        copy.__post_init__()
        return copy

    def using(self, **numerics: Any) -> "Node":
        """Return the node as a kernel with these `Numerics` computes it."""
        return self.but(numerics=self.numerics._replace(**numerics))

    def is_map(self, *ops: str) -> bool:
        return self.kind == "map" and self.op in ops


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that `roots` need, each after its operands. `stop` says where to go no deeper."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, is_ready = pending.pop()
        if node in done:
            continue
        if is_ready or not node.args or (stop is not None and stop(node)):
            done[node] = None
        else:
            pending.append((node, True))
            pending += [(arg, False) for arg in reversed(node.args)]
    return list(done)


def rewrite(roots: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """Rebuild from the leaves up: `change(old, new)` gets `new` with rebuilt operands."""
    done: dict[Node, Node] = {}
    for old in walk(roots):
        args = tuple(map(done.__getitem__, old.args))
        done[old] = change(old, old if args == old.args else old.but(args=args))
    return [done[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return rewrite(roots, lambda old, new: replacements.get(old, new))


def given(name: str, shape: Sequence[int], fmt: Format) -> Node:
    return Node("input", (), tuple(shape), name=name, format=fmt)


def constant(values: Array, name: str = "") -> Node:
    fmt = format_of(values.dtype)
    return Node("constant", (), tuple(values.shape), name=name, value=values, format=fmt)


def number(value: float, ndim: int = 0, name: str = "") -> Node:
    return Node("number", (), (1,) * ndim, name=name, value=float(value))


def as_node(operand: Operand) -> Node:
    return operand if isinstance(operand, Node) else number(operand)


def permute(x: Node, axes: Sequence[int], shape: Sequence[int] | None = None) -> Node:
    """Transpose, add or drop axes of length 1, and broadcast to `shape`."""
    if shape is None:
        shape = [1 if axis == NEW else x.shape[axis] for axis in axes]
    shape = tuple(shape)
    if x.kind == "permute":
        axes, x = [NEW if axis == NEW else x.axes[axis] for axis in axes], x.args[0]
    axes = tuple(NEW if axis == NEW or x.shape[axis] == 1 else axis for axis in axes)
    if shape == x.shape and all(axis in (NEW, place) for place, axis in enumerate(axes)):
        return x
    if x.kind == "number" and math.prod(shape) == 1:
        return x.but(shape=shape)
    return Node("permute", (x,), shape, axes=axes)


def broadcast(x: Operand, shape: Sequence[int]) -> Node:
    x = as_node(x)
    if x.shape == tuple(shape):
        return x
    if _joint_shape(x.shape, tuple(shape)) != tuple(shape):
        raise ValueError(f"shape {x.shape} does not broadcast to {tuple(shape)}")
    return permute(x, [NEW] * (len(shape) - x.ndim) + list(range(x.ndim)), shape)


def compact(x: Node, ndim: int | None = None, keep: Sequence[int] = ()) -> Node:
    """With length 1 where it is only broadcast, except along `keep`, and with `ndim` axes."""
    x = broadcast(x, (1,) * ((ndim or x.ndim) - x.ndim) + x.shape)
    if x.kind != "permute":
        return x
    shape = [1 if a == NEW and p not in keep else x.shape[p] for p, a in enumerate(x.axes)]
    return x if tuple(shape) == x.shape else permute(x.args[0], x.axes, shape)


def apply(op: str, *operands: Operand) -> Node:
    """Return an elementwise op. Operands broadcast as in NumPy."""
    if len(operands) != ELEMENTWISE[op].arity:
        raise ValueError(f"{op} takes {ELEMENTWISE[op].arity} operands, not {len(operands)}")
    nodes = [as_node(operand) for operand in operands]
    shape = _joint_shape(*(node.shape for node in nodes))
    args = tuple(compact(node, len(shape)) for node in nodes)
    return broadcast(Node("map", args, _joint_shape(*(arg.shape for arg in args)), op), shape)
