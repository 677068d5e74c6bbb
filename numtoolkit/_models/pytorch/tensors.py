"""A run's tensors: copies of them, in memory or in a temporary file, and how far off they are."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of

_A_MASK = -1e8  # a number below this only shuts an element out of a softmax


@dataclass(eq=False)
class Kept:
    """A tensor that is fetched when it is needed. To the engine, it is an array."""

    shape: tuple[int, ...]
    kind: torch.dtype
    fetch: Callable[[], torch.Tensor]  # not to be written to

    @classmethod
    def of(cls, tensor: torch.Tensor, kind: torch.dtype | None = None) -> "Kept":
        """Return it without a copy, for a tensor that will not change."""
        kind = kind or tensor.dtype
        return cls(tuple(tensor.shape), kind, lambda: tensor.detach().to(kind))

    @property
    def dtype(self) -> np.dtype:
        return format_of(self.kind).dtype

    def array(self) -> np.ndarray:
        return np.asarray(as_tensor(self.fetch().cpu(), "a tensor of the model"))

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.array()[index])

    def fits(self, tensor: torch.Tensor) -> bool:
        """Return whether it can stand in the tensor's place."""
        return self.shape == tuple(tensor.shape) and _sort(self.kind) == _sort(tensor.dtype)


def _sort(kind: torch.dtype) -> tuple[bool, ...]:
    return kind.is_floating_point, kind.is_complex, kind == torch.bool


class Keeper:
    def __init__(self, limit: int) -> None:
        self._room = limit  # bytes
        self._earlier = WeakIdKeyDictionary()

    def __enter__(self) -> Self:
        with _needing_room():
            self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # it tries again to write what there was no room for
            self._file.close()

    def keep(self, tensor: torch.Tensor) -> Kept:
        """Return the same `Kept` as before, if the tensor has not changed since."""
        mark = _mark(tensor)
        if self._earlier.get(tensor, (None,))[0] != mark:
            self._earlier[tensor] = mark, self.copy(tensor)
        kept: Kept = self._earlier[tensor][1]
        return kept

    def share(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        if tensor in self._earlier:
            self._earlier[alias] = _mark(alias), self.keep(tensor)

    def copy(self, tensor: torch.Tensor) -> Kept:
        held = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if held.nbytes <= self._room:
            self._room -= held.nbytes
            return Kept.of(held)
        start = self._file.seek(0, 2)
        with _needing_room():
            self._file.write(held.reshape(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        read = functools.partial(self._read, start, held.shape, held.dtype)
        return Kept(tuple(held.shape), held.dtype, read)

    def _read(self, start: int, shape: torch.Size, kind: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=kind, device="cpu")
        self._file.seek(start)
        self._file.readinto(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return tensor


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep the run's tensors in {tempfile.tempdir or 'a file'}: {error.strerror}. "
            "Set TMPDIR to a folder with more room, or use a smaller input."
        ) from error


def _mark(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return a sum of its bits too, since a write through a pointer leaves the version."""
    return tensor.is_inference() or tensor._version, tensor.shape, int(bits_of(tensor).sum())


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as integers, once every CUDA stream has finished with them."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    bits = tensor.detach().resolve_conj().resolve_neg()
    bits = torch.view_as_real(bits) if bits.is_complex() else bits
    return bits.view(getattr(torch, f"int{8 * bits.element_size()}"))


@dataclass(frozen=True)
class Difference:
    error: torch.Tensor  # zero at masks, and where the reference is not finite
    truth: torch.Tensor  # likewise

    @classmethod
    def of(cls, actual: torch.Tensor, truth: torch.Tensor) -> "Difference":
        lowest = torch.finfo(actual.dtype).min
        truth = truth.detach().to(torch.promote_types(truth.dtype, torch.float32))
        error = actual.to(truth.device).to(truth.dtype) - truth
        low, high = truth.aminmax() if truth.numel() else (0, 0)
        if not max(lowest / 2, _A_MASK) < low <= high < math.inf:
            is_mask = (truth < _A_MASK) | ((truth / lowest - 1).abs() < 0.01)
            is_idle = (is_mask & (error + truth < truth.clamp(min=-2e4) / 4)) | ~truth.isfinite()
            error, truth = error.masked_fill(is_idle, 0), truth.masked_fill(is_idle, 0)
        return cls(error, truth)

    @property
    def size(self) -> float:
        """Relative to the reference's norm, or to 1 if that is zero. NaN counts as infinite."""
        error, truth = (float(x.norm()) for x in (self.error, self.truth))
        if math.isinf(error + truth):  # the squares may have overflowed
            error, truth = (float(x.double().norm()) for x in (self.error, self.truth))
        return math.inf if math.isnan(error) else error / (truth or 1)

    def suspects(self) -> list[tuple[int, ...]]:
        """Return the elements furthest off: outright, and for their own size and their row's."""
        if not self.error.ndim or not self.error.numel():
            return []
        error, size = self.error.abs().nan_to_num(math.inf), self.truth.abs()
        scale = size + size.mean(-1, keepdim=True) / 4 + torch.finfo(size.dtype).tiny
        places = (int(x.argmax()) for x in (error, error / scale))
        return [tuple(map(int, np.unravel_index(place, error.shape))) for place in places]
