"""PyTorch's tensors, left in its hands. It cuts any shape at once, where XLA would compile."""

import functools
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from numtoolkit._engine.device import load_jax
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.packing import from_codes

_ALIGNMENT = 256  # bytes; XLA assumes that of a fresh allocation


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
