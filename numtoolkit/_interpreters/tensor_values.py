"""The float64 value of each kind of node that computes, in NumPy or JAX."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape, namespace
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import round_to
from numtoolkit._floats.store import Store
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY

_UFUNCS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
# XLA's own reductions cannot be trusted with NaN.
_EXTREMES = {
    "max": lambda a, b: namespace(a).where((a > b) | (a != a), a, b),
    "min": lambda a, b: namespace(a).where((a < b) | (a != a), a, b),
}


def value_of(xp: Any, node: Node, args: list[Array]) -> Array:
    """Axes that the node works along are whole in its operands."""
    x = args[0]
    match node.kind:
        case "map":
            return ELEMENTWISE[node.op].compute(xp, *args)
        case "cast" | "opaque":
            return x
        case "convert":
            assert node.format is not None
            return converted(x, node.format, node.op)
        case "contract":
            return contracted(x, args[1], node.axes)
        case "reduce":
            return reduced(node.op, x, node.axes)
        case "scan":
            return scanned(node.op, x, node.axis)
        case "scatter":
            return scattered(node.op, x, args[1], node.axis, node.shape[node.axis])
        case "argsort":
            order = xp.argsort(x, node.axis, stable=True)
            return xp.take(order, xp.arange(node.shape[node.axis]), node.axis).astype(float)
    raise ValueError(f"{node.kind} is not a kind of stage that computes")


def converted(x: Array, fmt: Format, mode: Any = "") -> Array:
    if not fmt.is_integer:
        return round_to(x, fmt, mode or "nearest_even")
    # A 64-bit integer that float64 holds exactly cannot have wrapped.
    wrap = Store(fmt, "toward_zero", "wrap")
    return namespace(x).trunc(x) if fmt.precision > 53 else wrap.round(x)


def contracted(
    a: Array, b: Array, axes: Shape, matmul: Callable[[Array, Array], Array] = operator.matmul
) -> Array:
    """The sum of `a * b` over `axes`, as one batched matrix product."""
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    rows = [axis for axis in kept if b.shape[axis] == 1 != a.shape[axis]]
    columns = [axis for axis in kept if a.shape[axis] == 1 != b.shape[axis]]
    batch = [axis for axis in kept if axis not in rows and axis not in columns]

    def matrices(x: Array, *groups: list[int]) -> Array:
        order = [axis for group in groups for axis in group]
        lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose(order + [a for a in range(x.ndim) if a not in order]).reshape(lengths)

    product = matmul(matrices(a, batch, rows, list(axes)), matrices(b, batch, list(axes), columns))
    lengths = [*(a.shape[axis] for axis in batch + rows), *(b.shape[axis] for axis in columns)]
    order = np.argsort([*batch, *rows, *columns, *axes]).tolist()
    return product.reshape(lengths + [1] * len(axes)).transpose(order)


def reduced(step: str, x: Array, axes: Shape) -> Array:
    if (xp := namespace(x)) is np:
        return getattr(np, _UFUNCS[step]).reduce(x, axes, keepdims=True, initial=IDENTITY[step])
    from jax import lax

    if step in _EXTREMES:
        result = xp.expand_dims(lax.reduce(x, IDENTITY[step], _EXTREMES[step], axes), axes)
    else:
        result = getattr(x, step)(axes, keepdims=True)
    # XLA would make a whole softmax one kernel, which in float64 is slower than three.
    return lax.optimization_barrier(result)


def scanned(step: str, x: Array, axis: int) -> Array:
    if namespace(x) is np:
        return getattr(np, _UFUNCS[step]).accumulate(x, axis)
    import jax

    return getattr(jax.lax, f"cum{step}")(x, axis)


def _grid(xp: Any, shape: Shape, index: Array, axis: int) -> tuple[Array, ...]:
    others = xp.indices(shape, sparse=True)
    return (*others[:axis], index.astype(np.int64), *others[axis + 1 :])


def scattered(step: str, values: Array, index: Array, axis: int, length: int) -> Array:
    xp = namespace(values, index)
    shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
    if index.size and not (index.min() >= 0 and index.max() < length):
        raise InputError(f"An index is out of range for a length of {length}. Check the inputs.")
    result, grid = xp.full(shape, IDENTITY[step]), _grid(xp, shape, index, axis)
    if xp is not np:
        return getattr(result.at[grid], {"sum": "add", "prod": "multiply"}.get(step, step))(values)
    getattr(np, _UFUNCS[step]).at(result, grid, values)
    return result


def gathered(x: Array, index: Array, axis: int) -> Array:
    xp = namespace(x, index)
    if index.size == index.shape[axis]:
        return xp.take(x, index.reshape(-1).astype(np.int64), axis)
    return xp.take_along_axis(x, index.astype(np.int64), axis)
