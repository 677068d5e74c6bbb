"""JAX and PyTorch functions, and so Triton launchers, as kernels."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._engine.device import load_jax
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._importers.tracing import GRAD_OUTPUT, with_leaves


class Adapter:
    """A kernel that asks for `names`, as a function does in its signature."""

    adapts: tuple[str, Kernel] | None = None  # the adapter's name, and the user's function

    def __init__(self, call: Callable[..., Any], names: Iterable[str], description: str) -> None:
        self._call, self._description = call, description
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in dict.fromkeys(names)]
        )

    def __call__(self, **arguments: Any) -> Any:
        return self._call(**arguments)

    def __repr__(self) -> str:
        return self._description


def adapt(function: Kernel, call: Callable[..., Any], adapter: str) -> Kernel:
    name = getattr(function, "__name__", type(function).__name__)
    kernel = Adapter(call, parameters_of(function), f"{adapter}({name})")
    kernel.adapts = adapter, function
    return kernel


def takes_names(function: Kernel, inputs: Collection[str]) -> bool:
    """Return whether it takes the inputs by name. A library's function gets them in order."""
    return any(
        parameter.kind is parameter.VAR_KEYWORD
        or (name in inputs and parameter.kind is not parameter.POSITIONAL_ONLY)
        for name, parameter in parameters_of(function).items()
    )


def split(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs and the settings. The gradients of several outputs are one input."""
    inputs = {n: a for n, a in arguments.items() if isinstance(a, np.ndarray) or n == GRAD_OUTPUT}
    return inputs, {name: value for name, value in arguments.items() if name not in inputs}


def call_with(function: Kernel, inputs: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    if takes_names(function, inputs):
        return function(**inputs, **settings)
    return function(*inputs.values(), **settings)


def from_jax(function: Kernel) -> Kernel:
    """Return a kernel that calls `function` on JAX arrays, on JAX's default device.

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


def from_torch(function: Kernel, *, device: object = None) -> Kernel:
    """Return a kernel that calls `function` on PyTorch tensors, bfloat16 and float8 included.

    `device` defaults to the GPU if there is one. `to` arrives as a PyTorch dtype, and a
    `destination` holds tensors on the device.
    """
    try:
        import torch
    except ImportError:
        raise InputError("from_torch needs PyTorch, which is not installed. Install it.") from None

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"

    def upload(array: np.ndarray) -> Any:
        if not hasattr(torch, array.dtype.name):
            raise InputError(f"PyTorch has no dtype {array.dtype.name}. Widen that input first.")
        # NumPy's narrow types are unknown to PyTorch, so the bits travel as integers.
        bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
        return bits.to(device).view(getattr(torch, array.dtype.name))

    def download(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if tensor.is_cuda:
            torch.cuda.synchronize(tensor.device)  # the kernel may be on any stream
        return as_tensor(tensor.cpu(), "output")

    def call(**arguments: Any) -> Any:
        arrays, settings = split(arguments)
        inputs = with_leaves(arrays, lambda _, array: upload(array))
        if "to" in settings:
            settings["to"] = getattr(torch, settings["to"].name)
        if (target := settings.get("destination")) is not None:
            buffer = upload(target.buffer)
            view = buffer.as_strided(target.view.shape, target.strides, target.offset)
            settings["destination"] = replace(target, buffer=buffer, view=view)
        output = call_with(function, inputs, settings)
        if target is not None:
            target.buffer[...] = download(buffer)
        return tuple(map(download, output)) if isinstance(output, tuple) else download(output)

    return adapt(function, call, "from_torch")
