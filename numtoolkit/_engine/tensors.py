"""Take in NumPy, JAX and PyTorch tensors without copying or converting them."""

import sys

import numpy as np

from numtoolkit._engine.device import has_gpu, load_jax
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT4, format_of
from numtoolkit._floats.packing import from_codes, nibbles


def as_tensor(value: object, name: str) -> Array:
    """A NumPy array, or a JAX array if the data are on a GPU that JAX can use."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    is_jax = jax is not None and isinstance(value, jax.Array)
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    if not (is_jax or is_torch or isinstance(value, np.ndarray | np.generic)):
        raise InputError(
            f"`{name}` is a {type(value).__name__}, but must be a NumPy, JAX or PyTorch array, "
            "whose dtype says what precision to expect. Use np.array(values, dtype=...), "
            "or nt.load for a file or pasted text."
        )
    if isinstance(value, np.ma.MaskedArray):
        raise InputError(f"`{name}` is a masked array. Fill or drop the masked values first.")
    tensor: Array = value
    if torch is not None and is_torch and str(tensor.dtype) == "torch.float4_e2m1fn_x2":
        return nibbles(tensor.detach().view(torch.uint8).cpu().numpy()).view(FLOAT4.dtype)
    try:
        format_of(tensor.dtype)
    except InputError as error:
        raise InputError(f"`{name}` has dtype {tensor.dtype}. {error}") from None
    if is_torch:
        return _from_torch(tensor, name)
    if is_jax and isinstance(tensor, load_jax().core.Tracer):
        raise InputError(f"`{name}` is being traced. Call numtoolkit outside jax.jit.")
    if is_jax and [device.platform for device in tensor.devices()] == ["gpu"]:
        return tensor
    return np.asarray(tensor)


def _from_torch(tensor: Array, name: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_meta:
        raise InputError(f"`{name}` has no dense values. Pass a dense tensor, as from .to_dense().")
    tensor = tensor.detach().resolve_neg()
    fmt = format_of(tensor.dtype)
    if tensor.is_cuda and tensor.numel() and fmt.bits != 4 and has_gpu():
        jax = load_jax()
        tensor = tensor.contiguous()
        if tensor.data_ptr() % 256:  # XLA assumes the alignment of a fresh allocation
            tensor = tensor.clone()
        # PyTorch exports only from its current device.
        with jax.enable_x64(True), torch.cuda.device(tensor.device):
            return jax.dlpack.from_dlpack(tensor)
    same_size = getattr(torch, f"int{8 * tensor.element_size()}")
    return from_codes(tensor.view(same_size).cpu().numpy(), fmt)


def is_resident(tensor: Array) -> bool:
    """Whether the tensor is a JAX array, and so on a device."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(tensor, jax.Array)


def download(result: Array) -> list[float]:
    """A small JAX vector, as soon as it is computed.

    JAX hands a download from thread to thread, which can take longer than the pass itself. If
    PyTorch is using the GPU, it waits in this thread.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and has_gpu():
        return list(torch.from_dlpack(result).tolist())
    return list(np.asarray(result).tolist())


def native(tensor: Array) -> np.ndarray:
    """The tensor on the host, in the machine's byte order."""
    array = np.asarray(tensor)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
