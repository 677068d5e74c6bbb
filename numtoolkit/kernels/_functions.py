"""JAX and PyTorch functions, and so Triton launchers, and ONNX Runtime sessions as kernels."""

import ctypes
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._engine.tensors import as_tensor, load_jax
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import format_of
from numtoolkit._importers.tracing import GRAD_OUTPUT, with_leaves

# TensorProto's numbers for the types that ONNX Runtime does not take from NumPy.
_TYPE_NUMBERS = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
}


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


def _adapted(function: Kernel, adapter: str, call: Callable[..., Any]) -> Kernel:
    """Return a kernel that asks for what `function` does, and is `call(inputs, settings)`."""
    name = f"{adapter}({getattr(function, '__name__', type(function).__name__)})"
    kernel = Adapter(lambda **arguments: call(*split(arguments)), parameters_of(function), name)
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


def _call(function: Kernel, inputs: Any, settings: Any, download: Callable[[Any], Any]) -> Any:
    by_name = takes_names(function, inputs)
    output = function(**inputs, **settings) if by_name else function(*inputs.values(), **settings)
    return tuple(map(download, output)) if isinstance(output, tuple) else download(output)


def from_jax(function: Kernel) -> Kernel:
    """Return a kernel that calls `function` on JAX arrays, on JAX's default device.

    It is not jitted for you, since that changes the arithmetic. 64-bit mode is on during a call
    only if an input or `to` needs it, for the same reason.
    """
    if "destination" in parameters_of(function):
        raise InputError("A JAX function cannot write to `destination`. Return the output.")

    def download(output: Any) -> Any:
        return np.asarray(output) if isinstance(output, load_jax().Array) else output

    def call(inputs: dict[str, Any], settings: dict[str, Any]) -> Any:
        jax = load_jax()
        needs_x64 = any(getattr(one, "itemsize", 0) == 8 for one in (inputs | settings).values())
        with jax.enable_x64(True) if needs_x64 else nullcontext():
            arrays = with_leaves(inputs, lambda _, tensor: jax.numpy.array(tensor))
            return _call(function, arrays, settings, download)

    return _adapted(function, "from_jax", call)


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

    def call(inputs: dict[str, Any], settings: dict[str, Any]) -> Any:
        if "to" in settings:
            settings["to"] = getattr(torch, settings["to"].name)
        if (target := settings.get("destination")) is not None:
            buffer = upload(target.buffer)
            view = buffer.as_strided(target.view.shape, target.strides, target.offset)
            settings["destination"] = replace(target, buffer=buffer, view=view)
        output = _call(function, with_leaves(inputs, lambda _, x: upload(x)), settings, download)
        if target is not None:
            target.buffer[...] = download(buffer)
        return output

    return _adapted(function, "from_torch", call)


def from_onnxruntime(session: Any, *, feed: Mapping[str, np.ndarray] | None = None) -> Kernel:
    """Return a kernel that runs an `onnxruntime.InferenceSession` and gives its first output.

    Inputs are matched by name, in any letter case, or else by order. `feed` holds the graph's
    other inputs, such as `axes`. Shapes can shrink only along the model's symbolic dimensions.
    """
    if not hasattr(session, "run_with_ort_values"):
        raise InputError(
            f"from_onnxruntime takes a session, not a {type(session).__name__}. "
            "Make one with onnxruntime.InferenceSession(model)."
        )
    fixed, declared = dict(feed or {}), [graph_input.name for graph_input in session.get_inputs()]
    for stranger in fixed.keys() - set(declared):
        raise unknown("graph input in feed", stranger, declared)
    names = [name for name in declared if name not in fixed]

    def call(**inputs: np.ndarray) -> np.ndarray:
        inputs = {name: tensor for name, tensor in inputs.items() if name not in fixed}
        if len(inputs) != len(names):
            raise InputError(
                f"The model takes {names}, but the case has {list(inputs)}. "
                "Give the model's other inputs as feed={name: array}."
            )
        by_name = {name.lower(): tensor for name, tensor in inputs.items()}
        same_names = by_name.keys() == {name.lower() for name in names}
        tensors = [by_name[name.lower()] for name in names] if same_names else inputs.values()
        first = session.get_outputs()[0].name
        return run_session(session, dict(zip(names, tensors, strict=True)) | fixed, [first])[first]

    return Adapter(call, (), "from_onnxruntime(session)")


def run_session(
    session: Any, feed: Mapping[str, np.ndarray], outputs: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return those named, or else every output that is a tensor of numbers."""
    are_numbers = (o for o in session.get_outputs() if re.match(r"tensor\((?!string)", o.type))
    names = list(outputs or (output.name for output in are_numbers))
    # An OrtValue borrows its array's memory, so the arrays are kept until the run ends.
    packed = {name: np.array(array, order="C") for name, array in feed.items()}
    values = {name: _to_value(array) for name, array in packed.items()}
    return dict(zip(names, map(_to_array, session.run_with_ort_values(names, values)), strict=True))


def _to_value(array: np.ndarray) -> Any:
    from onnxruntime import OrtValue

    if (number := _TYPE_NUMBERS.get(array.dtype.name)) is None:
        return OrtValue.ortvalue_from_numpy(array)
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), number)


def _to_array(value: Any) -> np.ndarray:
    for name, number in _TYPE_NUMBERS.items():
        if value.element_type() == number:
            array = np.empty(value.shape(), format_of(name).dtype)
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
            return array
    return np.array(value.numpy())
