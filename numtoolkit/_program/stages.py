"""A stage is one operation on whole tensors. A program is an immutable graph of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, Union

import numpy as np

from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._program.steps import ELEMENTWISE

Kind = Literal[
    # Leaves.
    "input",  # the case's tensor `name`
    "table",  # the tensor `value`, which the function closed over or built
    "number",  # `value`
    "positions",  # `value`, `value` + 1 and so on, along one axis
    # Arithmetic. Operands have the stage's rank, and broadcast; reduced axes keep length 1.
    "map",  # the elementwise `step`
    "declare",  # the function holds this in `format`, so a kernel may round it
    "convert",  # a rounding to `format` that is part of the result: to integers, or 8 bits or less
    "reduce",  # by `step`, over `axes`
    "contract",  # the sum over `axes` of two operands' product
    "scan",  # the running `step`
    "scatter",  # the `step` of the values that an index sends to each place
    "rank",  # the positions of the smallest values, in order; ties as `step` says
    "opaque",  # what the library computed for the primitive `name`, and its deviation
    # Views.
    "arrange",  # `axes` gives the operand's axis for each of ours, or NEW; also broadcasts
    "reshape",
    "gather",  # the elements that an index picks
    "concatenate",
]
NEW = -1
VIEWS = ("arrange", "reshape", "gather", "concatenate")
Operand: TypeAlias = Union["Stage", float]


@dataclass(frozen=True)
class Origin:
    """A step of a reference function: its `text`, and the `file` and `line` where it stands."""

    text: str
    file: str
    line: int
    is_gradient: bool = False  # whether this is the step's part in a backward pass

    def __str__(self) -> str:
        step = f"{'the gradient of ' * self.is_gradient}`{self.text}`"
        return f"line {self.line}: {step}" if self.line else step


_ORIGIN: ContextVar[Origin | None] = ContextVar("origin", default=None)


@contextmanager
def written_at(origin: Origin | None) -> Iterator[None]:
    """Stages made inside come from this step of the user's function."""
    token = _ORIGIN.set(origin)
    try:
        yield
    finally:
        _ORIGIN.reset(token)


def _operator(step: str, swapped: bool = False) -> Any:
    return lambda a, b: apply(step, b, a) if swapped else apply(step, a, b)


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """Make stages with the functions here and in `build`. Integers and truth values are numbers."""

    kind: Kind
    args: tuple["Stage", ...]
    shape: Shape
    step: str = ""
    axes: Shape = ()
    name: str = ""
    value: Any = 0
    # Also the type of an input or table, of a narrow accumulator, and of an activation's own steps.
    format: Format | None = None
    origin: Origin | None = field(default_factory=_ORIGIN.get)

    __array_ufunc__ = None  # so that a NumPy scalar leaves an operator to us
    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __neg__(self) -> "Stage":
        return apply("neg", self)

    def __repr__(self) -> str:
        return f"{self.kind}({self.step or self.name}){list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int:
        """Of a scan, scatter, rank, gather or concatenation."""
        return self.axes[0]

    def but(self, **changes: Any) -> "Stage":
        copy = object.__new__(Stage)
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def is_map(self, *steps: str) -> bool:
        return self.kind == "map" and self.step in steps


def walk(roots: Iterable[Stage], stop: Callable[[Stage], bool] | None = None) -> list[Stage]:
    """Every stage that `roots` need, each after its operands. `stop` says where to go no deeper."""
    done: dict[Stage, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        stage, is_ready = pending.pop()
        if stage in done:
            continue
        if is_ready or not stage.args or (stop is not None and stop(stage)):
            done[stage] = None
        else:
            pending.append((stage, True))
            pending += [(arg, False) for arg in reversed(stage.args)]
    return list(done)


def rewrite(roots: Sequence[Stage], change: Callable[[Stage, Stage], Stage]) -> list[Stage]:
    """Rebuild from the leaves up: `change(old, new)` gets `new` with rebuilt operands."""
    done: dict[Stage, Stage] = {}
    for old in walk(roots):
        args = tuple(done[arg] for arg in old.args)
        is_same = all(new is arg for new, arg in zip(args, old.args, strict=True))
        done[old] = change(old, old if is_same else old.but(args=args))
    return [done[root] for root in roots]


def substitute(roots: Sequence[Stage], replacements: Mapping[Stage, Stage]) -> list[Stage]:
    return rewrite(roots, lambda old, new: replacements.get(old, new))


def given(name: str, shape: Sequence[int], fmt: Format) -> Stage:
    return Stage("input", (), tuple(shape), name=name, format=fmt)


def table(values: Array, name: str = "") -> Stage:
    return Stage(
        "table", (), tuple(values.shape), name=name, value=values, format=format_of(values.dtype)
    )


def number(value: float, ndim: int = 0) -> Stage:
    return Stage("number", (), (1,) * ndim, value=float(value))


def as_stage(operand: Operand) -> Stage:
    return operand if isinstance(operand, Stage) else number(operand)


def arrange(x: Stage, axes: Sequence[int], shape: Sequence[int] | None = None) -> Stage:
    """Transpose, add or drop axes of length 1, and broadcast to `shape`."""
    if shape is None:
        shape = [1 if axis == NEW else x.shape[axis] for axis in axes]
    shape = tuple(shape)
    if x.kind == "arrange":
        axes, x = [NEW if axis == NEW else x.axes[axis] for axis in axes], x.args[0]
    axes = tuple(NEW if axis == NEW or x.shape[axis] == 1 else axis for axis in axes)
    if shape == x.shape and all(axis in (NEW, place) for place, axis in enumerate(axes)):
        return x
    if x.kind == "number" and math.prod(shape) == 1:
        return x.but(shape=shape)
    return Stage("arrange", (x,), shape, axes=axes)


def broadcast(x: Operand, shape: Sequence[int]) -> Stage:
    x = as_stage(x)
    if x.shape == tuple(shape):
        return x
    if np.broadcast_shapes(x.shape, tuple(shape)) != tuple(shape):
        raise ValueError(f"shape {x.shape} does not broadcast to {tuple(shape)}")
    return arrange(x, [NEW] * (len(shape) - x.ndim) + list(range(x.ndim)), shape)


def compact(x: Stage, ndim: int | None = None, keep: Sequence[int] = ()) -> Stage:
    """With length 1 where it is only broadcast, except along `keep`, and with `ndim` axes."""
    x = broadcast(x, (1,) * ((ndim or x.ndim) - x.ndim) + x.shape)
    if x.kind != "arrange":
        return x
    shape = [1 if a == NEW and p not in keep else x.shape[p] for p, a in enumerate(x.axes)]
    return x if tuple(shape) == x.shape else arrange(x.args[0], x.axes, shape)


def apply(step: str, *operands: Operand) -> Stage:
    """An elementwise step. Operands broadcast as in NumPy."""
    if len(operands) != ELEMENTWISE[step].arity:
        raise ValueError(f"{step} takes {ELEMENTWISE[step].arity} operands, not {len(operands)}")
    stages = [as_stage(operand) for operand in operands]
    shape = np.broadcast_shapes(*(stage.shape for stage in stages))
    args = tuple(compact(stage, len(shape)) for stage in stages)
    inner = np.broadcast_shapes(*(arg.shape for arg in args))
    return broadcast(Stage("map", args, inner, step), shape)
