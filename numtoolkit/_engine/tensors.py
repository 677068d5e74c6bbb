"""Take in NumPy, JAX and PyTorch tensors without copying or converting them."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import FLOAT4, Format, format_of, from_codes, nibbles

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_ALIGNMENT = 256  # bytes; XLA assumes that of a fresh allocation


@functools.cache
def load_jax() -> Any:
    """JAX with its back end started. If we start it, it takes GPU memory only as needed."""
    import jax

    ours = _PREALLOCATE not in os.environ
    try:
        os.environ.setdefault(_PREALLOCATE, "false")
        jax.devices()
    finally:
        if ours:
            os.environ.pop(_PREALLOCATE, None)  # another thread may have done so
    return jax


def has_gpu() -> bool:
    return bool(load_jax().default_backend() == "gpu")


def suits_xla(fmt: Format) -> bool:
    """XLA has no six-bit types, and reaches E8M0's least number only through a subnormal."""
    return fmt.bits != 6 and fmt.has_zero


@contextmanager
def own_jax_settings() -> Iterator[None]:
    """64-bit types, and none of the user's strictness, which is not meant for this code."""
    jax = load_jax()
    with (
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@dataclass(frozen=True, eq=False)
class Borrowed:
    """A dense tensor. It is moved as integers, since PyTorch can index few narrow types."""

    bits: Array
    own_dtype: Any  # PyTorch's
    dtype: np.dtype[Any]
    shape: Shape

    @classmethod
    def of(cls, tensor: Array) -> "Borrowed":
        same_size = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        bits = tensor.detach().resolve_neg().view(same_size)
        return cls(bits, tensor.dtype, format_of(tensor.dtype).dtype, tuple(tensor.shape))

    def reshape(self, shape: Shape) -> "Borrowed":
        return Borrowed(self.bits.reshape(shape), self.own_dtype, self.dtype, shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = from_codes(self.bits.cpu().numpy(), format_of(self.dtype))
        return np.asarray(values, dtype, copy=copy)

    def __getitem__(self, index: tuple[np.ndarray, ...]) -> np.ndarray:
        """Download the elements at broadcast index arrays."""
        torch, device = sys.modules["torch"], self.bits.device
        places = tuple(torch.tensor(part, dtype=torch.int64, device=device) for part in index)
        return np.asarray(self.bits[places].cpu().numpy().view(self.dtype))

    def cut(self, box: tuple[slice, ...] = (), shape: Shape | None = None) -> "Borrowed":
        """The part in `box`, padded with anything to `shape`. It shares memory if XLA can."""
        part = self.bits[box]
        if shape is not None and part.shape != shape:
            padded = part.new_empty(shape)
            padded[tuple(map(slice, part.shape))] = part
            part = padded
        elif not part.is_contiguous() or part.data_ptr() % _ALIGNMENT:
            part = part.new_empty(part.shape).copy_(part)
        return Borrowed(part, self.own_dtype, self.dtype, tuple(part.shape))

    def for_jax(self) -> Array:
        """Of a tensor that has been `cut`."""
        return _exported(self.bits, self.own_dtype)

    def glimpse(self) -> Array:
        """The same in a tenth of the time, but only valid for as long as this object is kept."""
        if not self.bits.is_cuda:
            return self.for_jax()
        device = self.bits.get_device()
        sys.modules["torch"].cuda.current_stream(device).synchronize()
        return _at_address(self.bits.data_ptr(), self.shape, self.own_dtype, device)


def _exported(bits: Array, dtype: Any) -> Array:
    jax = load_jax()
    # PyTorch exports only from its current device.
    with jax.enable_x64(True), sys.modules["torch"].cuda.device(bits.get_device()):
        return jax.dlpack.from_dlpack(bits.view(dtype))


@functools.lru_cache(maxsize=256)
def _at_address(address: int, shape: Shape, dtype: Any, device: int) -> Array:
    """A JAX array that does not own its memory. PyTorch uses the same addresses over and over."""
    layout = {"shape": shape, "typestr": f"<i{dtype.itemsize}", "data": (address, False)}
    memory = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
    array = _exported(sys.modules["torch"].as_tensor(memory, device=f"cuda:{device}"), dtype)
    assert array.unsafe_buffer_pointer() == address, "a copy would go stale"
    return array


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
