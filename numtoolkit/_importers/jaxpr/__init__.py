"""Trace a JAX function to a jaxpr, and read its equations as nodes."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import jax
import numpy as np

from numtoolkit._engine.tensors import load_jax
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node
from numtoolkit._importers.jaxpr.equations import JaxprReader, float_literals
from numtoolkit._importers.tracing import Tracing, named_leaves, raised_at, refusal
from numtoolkit._process import exclusive, silenced

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def trace(tracing: Tracing) -> dict[str, Node]:
    load_jax()
    types = {name: format_of(tensor.dtype).dtype for name, tensor in tracing.inputs.items()}
    floats = {name: one for name, one in types.items() if not format_of(one).is_integer}
    with exclusive(), silenced(), _wide_enough(tracing):
        try:
            try:
                jaxpr, names = _traced(tracing, types)
            except (*_NEEDS_VALUES, IndexError, TypeError):  # those two for slices and shapes
                if floats == types:
                    raise
                # Code that needs its integers' values, such as sequences' lengths, is given them.
                tracing.follows_values, types = True, floats
                jaxpr, names = _traced(tracing, types)
        except _NEEDS_VALUES as error:
            advice = "Use jnp.where or lax.cond, and jax.numpy in place of NumPy, as under jax.jit."
            raise refusal("needs the values of a float array", advice, raised_at(error)) from error
        except Exception as error:
            raise tracing.failure(error, "JAX") from error
        reader = JaxprReader(tracing, _unrounded(tracing, jaxpr, types))
    tracing.formats = {n: format_of(x.dtype) for n, x in zip(names, jaxpr.out_avals, strict=True)}
    return dict(zip(names, reader.run(jaxpr, [tracing.nodes[n] for n in types]), strict=True))


def run(call: Tracing) -> dict[str, Any]:
    """Return the function's own outputs by name, or for a backward pass the gradients."""
    load_jax()
    with _wide_enough(call), jax.default_matmul_precision("highest"):
        given = {name: jax.numpy.asarray(tensor) for name, tensor in call.inputs.items()}
        return (_forward if call.gradients is None else _backward)(call, given)


def _wide_enough(call: Tracing) -> Any:
    is_double = any(tensor.dtype == np.float64 for tensor in call.inputs.values())
    return jax.enable_x64(True) if is_double else nullcontext()


def _traced(tracing: Tracing, types: Mapping[str, np.dtype]) -> tuple[Any, list[str]]:
    """The jaxpr and the names of its outputs. Inputs that `types` lacks are constants."""
    fixed = {n: jax.numpy.asarray(x) for n, x in tracing.inputs.items() if n not in types}
    names: list[str] = []

    def flat(*tensors: Any) -> list[Any]:
        given = fixed | dict(zip(types, tensors, strict=True))
        with jax.ensure_compile_time_eval() if fixed else nullcontext():
            outputs = (_forward if tracing.gradients is None else _backward)(tracing, given)
        names[:] = outputs
        return list(outputs.values())

    shapes = (jax.ShapeDtypeStruct(tracing.inputs[n].shape, one) for n, one in types.items())
    return jax.make_jaxpr(flat)(*shapes), names


def _forward(tracing: Tracing, given: Mapping[str, Any]) -> dict[str, Any]:
    result = tracing.call({name: given[name] for name in tracing.arguments})
    return {name: x for name, x in named_leaves(result) if isinstance(x, jax.Array | np.ndarray)}


def _backward(tracing: Tracing, given: Mapping[str, Any]) -> dict[str, Any]:
    wanted = tracing.checked_gradients()
    seeds: list[Any] = []

    def seeded(*sources: Any) -> list[Any]:
        outputs = _forward(tracing, {**given, **dict(zip(wanted, sources, strict=True))})
        floats = {n: x for n, x in outputs.items() if not format_of(x.dtype).is_integer}
        chosen = {n: seed for n, seed in tracing.seeds(outputs).items() if n in floats}
        seeds[:] = [given[seed.name].astype(floats[name].dtype) for name, seed in chosen.items()]
        return [floats[name] for name in chosen]

    _, pull = jax.vjp(seeded, *(given[name] for name in wanted))
    return dict(zip(wanted, pull(seeds), strict=True))


def _unrounded(tracing: Tracing, jaxpr: Any, types: Mapping[str, np.dtype]) -> set[float]:
    """The numbers that the function was written with.

    JAX rounds a Python number to the type of the 16-bit array that it meets, and a kernel need not.
    Tracing again with float32 inputs shows what the numbers were.
    """
    if all(literal.aval.dtype.itemsize > 2 for literal in float_literals(jaxpr)):
        return set()
    narrow = (n for n, one in types.items() if one.itemsize == 2 and not format_of(one).is_integer)
    with suppress(Exception):  # the function may insist on its types
        wide, _ = _traced(tracing, {**types, **dict.fromkeys(narrow, np.dtype(np.float32))})
        return {float(literal.val) for literal in float_literals(wide)}
    return set()
