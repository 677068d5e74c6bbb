"""JAX functions as kernels."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._engine.device import load_jax
from numtoolkit._errors import InputError
from numtoolkit._importers.tracing import with_leaves
from numtoolkit.kernels._wrapping import adapt, call_with, split


def from_jax(function: Kernel) -> Kernel:
    """A kernel that calls `function` on JAX arrays, on JAX's default device.

    It is not jitted for you, since that changes the arithmetic. 64-bit mode is on during a call
    only if an input or `to` needs it, for the same reason.
    """
    if "destination" in parameters_of(function):
        raise InputError("A JAX function cannot write to `destination`. Return the output.")

    def call(**arguments: Any) -> Any:
        jax = load_jax()
        inputs, settings = split(arguments)
        needs_x64 = any(getattr(argument, "itemsize", 0) == 8 for argument in arguments.values())
        with jax.enable_x64(True) if needs_x64 else nullcontext():
            arrays = with_leaves(inputs, lambda _, tensor: jax.numpy.array(tensor))
            output = call_with(function, arrays, settings)
            return tuple(map(_host, output)) if isinstance(output, tuple) else _host(output)

    return adapt(function, call, "from_jax")


def _host(output: Any) -> Any:
    return np.asarray(output) if isinstance(output, load_jax().Array) else output
