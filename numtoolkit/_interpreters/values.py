"""The interpreter that carries true values alone."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape, namespace
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import round_to
from numtoolkit._floats.store import Store
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY, JOINS
from numtoolkit._interpreters.exact import contracted
from numtoolkit._interpreters.interpreter import FLOAT64_CARRIER, Estimate, Interpreter

_UFUNCS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
# XLA's own reductions cannot be trusted with NaN.
_EXTREMES = {
    "max": lambda a, b: namespace(a).where((a > b) | (a != a), a, b),
    "min": lambda a, b: namespace(a).where((a < b) | (a != a), a, b),
}


def value_of(xp: Any, node: Node, args: list[Array]) -> Array:
    """Return a node's value. The axes that it works along are whole in its operands."""
    return _VALUES[node.kind](xp, node, *args)


def _reduce(xp: Any, node: Node, x: Array) -> Array:
    if node.numerics.skips_nan:
        x = xp.where(x != x, IDENTITY[node.op], x)
    return reduced(node.op, x, node.axes)


def _argsort(xp: Any, node: Node, x: Array) -> Array:
    order = xp.argsort(x, node.axis, stable=True)
    return xp.take(order, xp.arange(node.shape[node.axis]), node.axis).astype(x.dtype)


_VALUES: dict[str, Any] = {
    "map": lambda xp, node, *args: ELEMENTWISE[node.op].compute(xp, *args),
    "cast": lambda xp, node, x: x,
    "convert": lambda xp, node, x: converted(x, node.format, node.op),
    "reduce": _reduce,
    "contract": lambda xp, node, a, b: contracted(a, b, node.axes),
    "scan": lambda xp, node, x: scanned(node.op, x, node.axis),
    "scatter": lambda xp, node, x, at: scattered(node.op, x, at, node.axis, node.shape[node.axis]),
    "argsort": _argsort,
    "opaque": lambda xp, node, value, deviation: value,
}


@dataclass(frozen=True, eq=False)
class Values(Interpreter[Estimate]):
    """Tensors stay in their own type until an op reads them, as most of a table is never read."""

    xp: Any = np
    carrier: np.dtype[Any] = FLOAT64_CARRIER

    def leaf(self, node: Node, array: Array) -> Estimate:
        return Estimate(array)

    def exactly(self, node: Node, *args: Estimate) -> Estimate:
        return Estimate(value_of(self.xp, node, [arg.value for arg in args]))

    RULES = dict.fromkeys(_VALUES, exactly)  # type: ignore[arg-type]

    def partial(self, node: Node, args: list[Estimate]) -> Estimate:
        return self.exactly(node, *args)

    def merge(self, node: Node, earlier: Estimate, later: Estimate) -> Estimate:
        return Estimate(ELEMENTWISE[JOINS[node.op]].compute(self.xp, earlier.value, later.value))

    def finish(self, node: Node, carry: Estimate) -> Estimate:
        return carry

    def key(self, nodes: Iterable[Node]) -> Hashable:
        return type(self).__name__


def converted(x: Array, fmt: Format, mode: Any = "") -> Array:
    if not fmt.is_integer:
        return round_to(x, fmt, mode or "nearest_even")
    # A 64-bit integer that float64 holds exactly cannot have wrapped.
    wrap = Store(fmt, "toward_zero", "wrap")
    return namespace(x).trunc(x) if fmt.precision > 53 else wrap.round(x)


def reduced(op: str, x: Array, axes: Shape) -> Array:
    if (xp := namespace(x)) is np:
        return getattr(np, _UFUNCS[op]).reduce(x, axes, keepdims=True, initial=IDENTITY[op])
    from jax import lax

    if op in _EXTREMES:
        result = xp.expand_dims(lax.reduce(x, IDENTITY[op], _EXTREMES[op], axes), axes)
    else:
        result = getattr(x, op)(axes, keepdims=True)
    # XLA would make a whole softmax one kernel, which in float64 is slower than three.
    return lax.optimization_barrier(result)


def scanned(op: str, x: Array, axis: int) -> Array:
    if namespace(x) is np:
        return getattr(np, _UFUNCS[op]).accumulate(x, axis)
    import jax

    return getattr(jax.lax, f"cum{op}")(x, axis)


def _grid(xp: Any, shape: Shape, index: Array, axis: int) -> tuple[Array, ...]:
    others = xp.indices(shape, sparse=True)
    return (*others[:axis], index.astype(np.int64), *others[axis + 1 :])


def scattered(op: str, values: Array, index: Array, axis: int, length: int) -> Array:
    xp = namespace(values, index)
    shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
    if index.size and not (index.min() >= 0 and index.max() < length):
        raise InputError(f"An index is out of range for a length of {length}. Check the inputs.")
    result, grid = xp.full(shape, IDENTITY[op]), _grid(xp, shape, index, axis)
    if xp is not np:
        return getattr(result.at[grid], {"sum": "add", "prod": "multiply"}.get(op, op))(values)
    getattr(np, _UFUNCS[op]).at(result, grid, values)
    return result


def gathered(x: Array, index: Array, axis: int) -> Array:
    xp = namespace(x, index)
    if index.size == index.shape[axis]:
        return xp.take(x, index.reshape(-1).astype(np.int64), axis)
    return xp.take_along_axis(x, index.astype(np.int64), axis)
