"""Primitives that have no rule, and so are left to JAX to run."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from numtoolkit._engine.device import own_jax_settings
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph.nodes import Node, Origin, constant
from numtoolkit._importers.tracing import Tracing, cannot_judge, refusal

_READ_BITS = ("bitcast_convert_type", "nextafter")
_FOREIGN = ("pallas_call", "ffi_call", "pure_callback", "io_callback")


def formats(equation: Any, origin: Origin | None) -> list[Format]:
    """Of the operands, and then of the results."""
    try:
        return [format_of(atom.aval.dtype) for atom in (*equation.invars, *equation.outvars)]
    except (InputError, AttributeError) as error:
        raise cannot_judge(equation.primitive.name, origin, "JAX", error) from None


def opaque(
    tracing: Tracing, equation: Any, operands: Sequence[Node], origin: Origin | None
) -> list[Node]:
    primitive, types = equation.primitive, formats(equation, origin)[: len(operands)]
    if primitive.name in _FOREIGN:
        advice = "Write the reference in JAX's own operations; a kernel cannot be its own."
        raise refusal(f"hands its arrays to other code, by {primitive.name}", origin, advice)

    def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
        given = [
            round_to(x, fmt).astype(fmt.dtype) if fmt.is_integer or not dtype else x.astype(dtype)
            for x, fmt in zip(values, types, strict=True)
        ]
        params = dict(equation.params)
        if params.get("preferred_element_type") and not types[0].is_integer:
            params["preferred_element_type"] = np.dtype(dtype)
        with own_jax_settings():
            results = primitive.bind(*map(jax.numpy.asarray, given), **params)
            return [np.asarray(x) for x in (results if primitive.multiple_results else [results])]

    try:
        if primitive.name not in _READ_BITS:
            return tracing.opaque(primitive.name, run, operands)
        values = [np.asarray(tracing.estimate(operand).value) for operand in operands]
        return [constant(result) for result in run(None, *values)]
    except Exception as error:
        raise cannot_judge(primitive.name, origin, "JAX", error) from None
