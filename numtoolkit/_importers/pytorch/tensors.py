"""Tensors that hold a node in place of values, and how those that share memory see its writes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from numtoolkit._engine.tensors import as_tensor
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import indexing
from numtoolkit._graph.nodes import Node, apply, constant
from numtoolkit._importers.tracing import Tracing, refusal
from numtoolkit._importers.views import Slot, offsets


def _of_memory(name: str) -> Any:
    def method(self: "TracedTensor", *args: Any, **kwargs: Any) -> Any:
        if _get_current_dispatch_mode() is not None:
            advice = "Write the reference in PyTorch's own operators; a kernel cannot be its own."
            raise refusal("hands a tensor's memory to other code", advice)
        return getattr(self.settled(), name)(*args, **kwargs)

    return method


class TracedTensor(torch.Tensor):
    slot: Slot
    tracing: Tracing
    _settled: torch.Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tracing: Tracing, slot: Slot, **layout: Any) -> "TracedTensor":
        made: TracedTensor = torch.Tensor._make_wrapper_subclass(cls, slot.node.shape, **layout)
        made.slot, made.tracing = slot, tracing
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Outside tracing, as when the function has cached one, it is an ordinary tensor."""
        args, kwargs = tree_map_only(cls, cls.settled, (args, kwargs or {}))
        return func(*args, **kwargs)

    def computed(self) -> torch.Tensor:
        with _disable_current_modes():
            return tensor_of(self.tracing.values(self.slot.read()), self.dtype).to(self.device)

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


@dataclass(eq=False, kw_only=True)
class Outside(Slot):
    """The slot of a real tensor, which sees what the function writes to others on its storage."""

    tensor: torch.Tensor
    writes: list[tuple[torch.Tensor, Node]]  # to any tensor on that storage, in order
    applied: int = 0

    def read(self) -> Node:
        x = self.tensor
        for other, written in self.writes[self.applied :]:
            if other.dtype != x.dtype:
                what = "writes to memory that it reads in another type"
                raise refusal(what, "Give each of them memory of its own, with .clone().")
            if (picks := numbers_in(other, x.shape, x.stride(), x.storage_offset())).any():
                moved = indexing.moved(written, picks)
                self.node = apply("where", constant(picks == 0), self.node, moved)
        self.applied = len(self.writes)
        return self.node

    def write(self, node: Node) -> None:
        self.writes.append((self.tensor, node))
        self.node, self.applied = node, len(self.writes)


def numbers_in(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> np.ndarray:
    """Return each element's number in `x`, from 1, or 0, for another layout of the same storage."""
    own = offsets(x.shape, x.stride(), x.storage_offset()).reshape(-1)
    wanted = offsets(size, stride, x.storage_offset() if storage_offset is None else storage_offset)
    numbers = np.zeros(max(own.max(initial=0), wanted.max(initial=0)) + 1, np.int64)
    numbers[own] = np.arange(1, own.size + 1)
    return np.asarray(numbers[wanted])


def read_as(tracing: Tracing, x: Node, old: torch.dtype, new: torch.dtype) -> Node:
    """Return a tensor's bits, as they are on these inputs, in another type."""
    if old == new:
        return x
    values = tracing.values(x)
    if not old.is_floating_point and (abs(values) > 2**53).any():
        raise refusal("reads the bits of integers past 2**53", "View them as 32-bit integers.")
    with _disable_current_modes():
        return constant(as_tensor(tensor_of(values, old).contiguous().view(new), "its bits"))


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
