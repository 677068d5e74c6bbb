"""Copies of a run's tensors: in memory up to a limit, and beyond it in a temporary file."""

import functools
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


@dataclass(eq=False)
class Kept:
    """A tensor that is fetched when it is needed. To the engine, it is an array."""

    shape: tuple[int, ...]
    kind: torch.dtype
    fetch: Callable[[], torch.Tensor]  # not to be written to

    @classmethod
    def of(cls, tensor: torch.Tensor, kind: torch.dtype | None = None) -> "Kept":
        """Without a copy, for a tensor that will not change."""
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
        """Whether it can stand in the tensor's place."""
        return self.shape == tuple(tensor.shape) and _sort(self.kind) == _sort(tensor.dtype)


def _sort(kind: torch.dtype) -> tuple[bool, ...]:
    return kind.is_floating_point, kind.is_complex, kind == torch.bool


class Store:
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
        """The same `Kept` as before, if the tensor has not changed since."""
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
    """With a sum of its bits, since a kernel that writes through a pointer leaves the version."""
    return tensor.is_inference() or tensor._version, tensor.shape, int(bits_of(tensor).sum())


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as integers, once every CUDA stream has finished with them."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    bits = tensor.detach().resolve_conj().resolve_neg()
    bits = torch.view_as_real(bits) if bits.is_complex() else bits
    return bits.view(getattr(torch, f"int{8 * bits.element_size()}"))
