"""Tensors that hold a node in place of values, and the way between the two."""

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._importers.slots import Slot
from numtoolkit._importers.tracing import Tracing, current_origin, refusal


def _of_memory(name: str) -> Any:
    def method(self: "TracedTensor", *args: Any, **kwargs: Any) -> Any:
        if _get_current_dispatch_mode() is not None:
            advice = "Write the reference in PyTorch's own operators; a kernel cannot be its own."
            raise refusal("hands a tensor's memory to other code", current_origin(), advice)
        return getattr(self.settled(), name)(*args, **kwargs)

    return method


class TracedTensor(torch.Tensor):
    slot: Slot
    tracing: Tracing
    _settled: torch.Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, layout: torch.Tensor, device: Any, slot: Slot, tracing: Tracing) -> "TracedTensor":
        made: TracedTensor = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), None, layout.dtype,
            torch.strided, device,
        )  # fmt: skip
        made.slot, made.tracing = slot, tracing
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside tracing, as when the function has cached one, it is an ordinary tensor."""
        args, kwargs = tree_map_only(cls, cls.settled, (args, kwargs or {}))
        return func(*args, **kwargs)

    def computed(self) -> torch.Tensor:
        value = np.asarray(self.tracing.estimate(self.slot.read()).value)
        with _disable_current_modes():
            return tensor_of(value, self.dtype).to(self.device)

    def settled(self) -> torch.Tensor:
        """The tensor that stands for this one, once tracing is over."""
        if self._settled is None:
            self._settled = self.computed()
        return self._settled

    def tolist(self) -> Any:
        with _disable_current_modes():
            return (self.computed() if self._settled is None else self._settled).tolist()

    def __repr__(self, *_: Any, **__: Any) -> str:
        return f"tensor(traced, size={tuple(self.shape)}, dtype={self.dtype})"

    numpy, data_ptr = _of_memory("numpy"), _of_memory("data_ptr")
    __array__, __dlpack__ = _of_memory("__array__"), _of_memory("__dlpack__")


def dtype_of(fmt: Format) -> torch.dtype:
    """float32, or int8, stands in for a format that PyTorch cannot compute in."""
    found: Any = getattr(torch, fmt.storage, None)
    is_usable = found is not None and fmt.storage not in ("int4", "uint4")
    return found if is_usable else torch.int8 if fmt.is_integer else torch.float32


def tensor_of(value: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Rounded once. PyTorch rounds float64 to a narrow type by way of float32."""
    if dtype.is_floating_point:
        value = round_to(value, format_of(dtype))
    return torch.tensor(np.array(value), device="cpu").to(dtype)


def layout_of(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor with the same shape, strides and type."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n)
    storage = torch.empty(tensor.storage_offset() + reach + 1, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
