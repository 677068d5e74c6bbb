"""PyTorch functions, and so Triton launchers, as kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._case.live import Kernel
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._importers.tracing import with_leaves
from numtoolkit.kernels._wrapping import adapt, call_with, split


def from_torch(function: Kernel, *, device: object = None) -> Kernel:
    """A kernel that calls `function` on PyTorch tensors, bfloat16 and float8 included.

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
