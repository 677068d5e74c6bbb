"""The package's own kernels: the modelled arithmetic, jitted."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._engine.device import load_jax, own_jax_settings, suits_xla
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Placed
from numtoolkit._engine.tensors import is_resident, native
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, INT64, Format, format_of
from numtoolkit._floats.rounding import encode, round_to, spacing
from numtoolkit._floats.store import Store
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._interpreters.evaluate import Frame, evaluate
from numtoolkit._interpreters.modelled import Modelled
from numtoolkit._interpreters.multiply_add import add_to_odd
from numtoolkit._interpreters.unbounded import Unbounded


def run_on_jax(problem: Problem, *, unbounded: bool = False) -> np.ndarray:
    """The output of the kernel that the formula's annotations describe, in `output_shape`.

    With `unbounded`, its steps neither overflow nor underflow.
    """
    sources: dict[str, Any] = {
        n.name: problem.inputs[n.name] for n in problem.formula.find("input")
    }
    places = tuple((name, source.axes, source.shape) for name, source in sources.items())
    tensors = [_for_xla(source.tensor) for source in sources.values()]
    store, fmt = problem.store, problem.store.format
    if not suits_xla(fmt):  # its numbers come back in float64
        store = replace(store, format=replace(fmt, storage="float64"))
    geometry = (problem.shape, problem.axes, problem.row_length, problem.output_shape)
    kernel = _compile(problem.formula, problem.working, store, places, geometry, unbounded)
    with own_jax_settings():
        output = np.array(kernel(np.int64(0), *tensors))
    return output if suits_xla(fmt) else encode(output, fmt)


def _for_xla(tensor: Array) -> Array:
    if not suits_xla(format_of(tensor.dtype)):
        return native(tensor).astype(np.float32)
    return tensor if is_resident(tensor) else native(tensor)


@functools.lru_cache(maxsize=256)
def _compile(
    formula: FormulaNode,
    working: Format,
    store: Store,
    places: tuple[Any, ...],
    geometry: tuple[Any, ...],
    unbounded: bool,
) -> Callable[..., Array]:
    jax = load_jax()
    shape, axes, row_length, output_shape = geometry

    def kernel(runtime_zero: Array, *tensors: Array) -> Array:
        inputs = {
            name: Placed(tensor, own_axes, placed_shape).place(tensor, jax.numpy)
            for (name, own_axes, placed_shape), tensor in zip(places, tensors, strict=True)
        }
        carrier = _carrier(formula, working, [tensor.dtype for tensor in tensors])
        model = Modelled(formula, working, carrier, jax.numpy, runtime_zero)
        frame = Frame(inputs, shape, axes, row_length)
        if unbounded:
            value = evaluate(formula, Unbounded(model), frame, {}).over(0)
        else:
            value = evaluate(formula, model, frame, {})
        return jax.numpy.broadcast_to(_stored(value, store, jax.numpy), output_shape)

    return jax.jit(kernel)  # type: ignore[no-any-return]


def _carrier(formula: FormulaNode, working: Format, dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    is_exact = working.is_integer or not any(node.rounds for node in formula.nodes)
    if not (is_exact and all(dtype.kind in "iu" for dtype in dtypes)):
        return np.dtype(np.float64)
    return np.dtype(np.uint64 if np.dtype(np.uint64) in dtypes else np.int64)


def _stored(value: Array, store: Store, xp: Any) -> Array:
    fmt = store.format
    if fmt.is_bool:
        return value != 0
    if value.dtype.kind != "f" and fmt.is_integer:
        if store.overflow != "wrap":
            limits, scalar = np.iinfo(value.dtype), value.dtype.type
            ends = max(int(fmt.lowest), limits.min), min(int(fmt.largest), limits.max)
            value = xp.clip(value, *map(scalar, ends))
        return value.astype(fmt.dtype)
    if value.dtype.kind != "f":
        value = _from_long_integer(value, store, xp)
    saturate = fmt.is_integer or store.overflow == "clamp"
    return encode(round_to(value, fmt, store.rounding_mode, saturate=saturate), fmt)


def _from_long_integer(value: Array, store: Store, xp: Any) -> Array:
    """A float64 that rounds to the output's format as the 64-bit integer itself would."""
    low = value & 0xFFF
    base, rest = (value - low).astype(np.float64), low.astype(np.float64)
    odd = add_to_odd(base, rest)
    if store.format is not FLOAT64:
        return odd
    # Give both parts one sign, so that rounding the small one rounds the whole.
    borrow = xp.where(value < 0, 4096.0, 0.0)
    gap = xp.maximum(spacing(odd, FLOAT64), 1.0)
    return (base + borrow) + round_to((rest - borrow) / gap, INT64, store.rounding_mode) * gap
