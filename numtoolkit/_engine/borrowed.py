"""PyTorch's tensors, left in its hands. It cuts any shape at once, where XLA would compile."""

import sys
from dataclasses import dataclass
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

    def for_jax(self, box: tuple[slice, ...] = (), shape: Shape | None = None) -> Array:
        """The part in `box`, padded with anything to `shape`. It shares memory if it can."""
        part = self.bits[box]
        if shape is not None and part.shape != shape:
            padded = part.new_empty(shape)
            padded[tuple(map(slice, part.shape))] = part
            part = padded
        elif not part.is_contiguous() or part.data_ptr() % _ALIGNMENT:
            part = part.new_empty(part.shape).copy_(part)
        jax = load_jax()
        # PyTorch exports only from its current device.
        with jax.enable_x64(True), sys.modules["torch"].cuda.device(part.get_device()):
            return jax.dlpack.from_dlpack(part.view(self.own_dtype))
