"""The package's own kernels: the modelled arithmetic, jitted."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._engine.boxes import whole
from numtoolkit._engine.memo import Memo
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import is_resident, load_jax, native, own_jax_settings, suits_xla
from numtoolkit._engine.views import viewed
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, INT64, format_of
from numtoolkit._floats.rounding import Store, encode, round_to, spacing
from numtoolkit._graph.nodes import VIEWS, Node
from numtoolkit._interpreters.emulation import Emulation, Unbounded
from numtoolkit._interpreters.exact import add_to_odd

_recall = Memo(256)


def run_on_jax(problem: Problem, *, unbounded: bool = False) -> np.ndarray:
    """Return the output of the kernel that a formula's numerics describe.

    With `unbounded`, its steps neither overflow nor underflow.
    """
    tensors = {n.name: _for_xla(problem.inputs[n.name]) for n in problem.nodes if n.kind == "input"}
    store, fmt = problem.store, problem.store.format
    if not suits_xla(fmt):  # its numbers come back in float64
        store = replace(store, format=replace(fmt, storage="float64"))
    bare = Problem(problem.root, {}, None, store, problem.working)
    key = bare.root.key, bare.working, store, unbounded
    kernel = _recall(key, lambda: load_jax().jit(partial(_kernel, bare, unbounded)))
    with own_jax_settings():
        output = np.array(kernel(np.int64(0), tensors))
    return output if suits_xla(fmt) else encode(output, fmt)


def _for_xla(tensor: Array) -> Array:
    if not suits_xla(format_of(tensor.dtype)):
        return native(tensor).astype(np.float32)
    return tensor if is_resident(tensor) else native(tensor)


def _kernel(problem: Problem, unbounded: bool, zero: Array, tensors: dict[str, Array]) -> Array:
    xp, carrier = load_jax().numpy, _carrier(problem, [x.dtype for x in tensors.values()])
    model = Emulation(problem.working, problem.computes, xp, carrier, zero)
    interpreter: Any = Unbounded(model) if unbounded else model
    done: dict[Node, Any] = {}
    for node in problem.nodes:
        args = [done[arg] for arg in node.args]
        if node.kind in VIEWS:
            held = [whole(arg.shape) for arg in node.args]
            done[node] = viewed(interpreter, node, whole(node.shape), args, held)
        elif args:
            done[node] = interpreter.apply(node, args)
        elif node.kind == "input":
            done[node] = interpreter.leaf(node, tensors[node.name])
        elif node.kind == "positions":
            done[node] = interpreter.leaf(node, xp.arange(node.size) + node.value)
        else:
            done[node] = interpreter.leaf(node, xp.full(node.shape, node.value))
    result = done[problem.root]
    return _stored(result.over(0) if unbounded else result.value, problem.store, xp)


def _carrier(problem: Problem, dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    is_exact = problem.working.is_integer or not problem.computes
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
