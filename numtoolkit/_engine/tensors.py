"""Take in NumPy, JAX and PyTorch tensors without copying or converting them."""

import contextlib
import sys
from typing import Any

import numpy as np

from numtoolkit._engine.borrowed import Borrowed
from numtoolkit._engine.device import has_gpu, load_jax
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT4, format_of
from numtoolkit._floats.packing import nibbles


def as_tensor(value: object, name: str) -> Array:
    """A NumPy array, or a JAX array if the data are on a GPU that JAX can use."""
    if isinstance(value, Borrowed):
        return value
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
        return nibbles(np.asarray(borrowed(tensor.detach().view(torch.uint8)))).view(FLOAT4.dtype)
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
    if tensor.layout != sys.modules["torch"].strided or tensor.is_meta:
        raise InputError(f"`{name}` has no dense values. Pass a dense tensor, as from .to_dense().")
    stays = isinstance(own := borrowed(tensor), Borrowed) and has_gpu()
    return own.cut().for_jax() if stays else np.asarray(Borrowed.of(tensor))


def borrowed(value: Any) -> Any:
    """The value, or if PyTorch has it on a GPU, a stand-in that needs neither JAX nor DLPack."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and value.is_cuda:
        torch.cuda.synchronize(value.device)  # the kernel may be on any stream
        with contextlib.suppress(InputError):  # `as_tensor` will say it better
            is_dense = value.layout == torch.strided and value.numel()
            if is_dense and not format_of(value.dtype).spare_bits:
                return Borrowed.of(value)
    return value


def is_resident(tensor: Array) -> bool:
    """Whether the tensor is a JAX array or a borrowed one, and so on a device."""
    jax = sys.modules.get("jax")
    return isinstance(tensor, Borrowed) or (jax is not None and isinstance(tensor, jax.Array))


def device_number(tensor: Array) -> int:
    """Of a resident tensor."""
    if isinstance(tensor, Borrowed):
        return tensor.bits.device.index or 0
    return tensor.device.local_hardware_id or 0


def _torch_beside(tensor: Array) -> Any:
    """PyTorch, if it is using the GPU on which JAX has this tensor, and has its type."""
    torch = sys.modules.get("torch")
    if torch is None or isinstance(tensor, Borrowed) or not is_resident(tensor):
        return None
    is_shared = torch.cuda.is_initialized() and tensor.device.platform == "gpu"
    is_known = is_shared and not format_of(tensor.dtype).spare_bits
    return torch if is_known and hasattr(torch, tensor.dtype.name) else None


def lent(tensor: Array) -> Array:
    """The same tensor, borrowed from JAX by way of PyTorch if it can be."""
    torch = _torch_beside(tensor)
    return tensor if torch is None else Borrowed.of(torch.from_dlpack(tensor))


def download(result: Array) -> np.ndarray:
    """A JAX array of one of NumPy's own types, as soon as it is computed.

    JAX hands a download from thread to thread, which can take longer than the pass itself.
    PyTorch waits in this thread.
    """
    torch = _torch_beside(result)
    return np.asarray(result if torch is None else torch.from_dlpack(result).cpu().numpy())


def native(tensor: Array) -> np.ndarray:
    """The tensor on the host, in the machine's byte order."""
    array = np.asarray(tensor)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def elements_at(tensor: Array, index: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return the elements at index arrays that broadcast together. Only those are downloaded."""
    if not (index and is_resident(tensor)):
        return native(tensor if not index else tensor[index])
    if isinstance(tensor := lent(tensor), Borrowed):
        return tensor[index]
    with load_jax().enable_x64(True):
        return np.asarray(tensor[index])
