"""A run's tensors: found by path, such as "position_embeddings.0", and kept for later.

A *port* is a tensor that one module hands to another. *State* is any other tensor that an argument
or an attribute holds, as a cache of keys and values does: whoever is handed it may change it.
"""

import copy
import enum
import functools
import inspect
import tempfile
import types
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from io import BufferedRandom
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._importers.pytorch.untraced import are_same
from numtoolkit._models.judging import OUTPUT

Change = Callable[[str, torch.Tensor], Any]


class Arguments(dict[str, Any]):
    """A call's arguments by the names of a module's parameters, so a position matches a keyword."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        kind: Any = type(module)
        names = dict(enumerate(name for name in _parameters(kind) if name not in kwargs))
        super().__init__({names.get(n, f"args.{n}"): arg for n, arg in enumerate(args)} | kwargs)
        self._keywords = list(kwargs)

    def passed_to(self, function: Callable[..., Any]) -> Any:
        args = (arg for name, arg in self.items() if name not in self._keywords)
        return function(*args, **{name: self[name] for name in self._keywords})


@functools.cache
def _parameters(kind: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):  # scripted, with no signature to read
        return []
    return [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def mapped(tree: Any, change: Change, name: str = OUTPUT, *, state: bool = False) -> Any:
    """Return `Arguments`, or what has that name, with `change(path, tensor)` for each port.

    With `state`, that is changed too, in a copy throughout. Without, its holders stay themselves.
    """
    copies: dict[int, Any] = {}
    are_arguments = isinstance(tree, Arguments)

    def is_entered(item: Any) -> bool:
        if callable(item) or isinstance(item, enum.Enum | types.ModuleType):
            return False
        if isinstance(item, dict):  # as an argument, it may be a cache
            return state or is_dataclass(item) or item is tree or not are_arguments
        return hasattr(item, "__dict__") and (state or is_dataclass(item))

    def walk(item: Any, path: str) -> Any:
        if isinstance(item, torch.Tensor):
            is_dense = item.layout == torch.strided and not item.is_nested
            return change(path, item) if is_dense else item
        if isinstance(item, tuple | list):
            parts = [walk(part, f"{path}.{n}") for n, part in enumerate(item)]
            is_new = state or not are_same(parts, list(item))
            return getattr(item, "_make", type(item))(parts) if is_new else item
        if is_entered(item) and id(item) not in copies:
            made = copies[id(item)] = copy.copy(item)
            old, new = (item, made) if isinstance(item, dict) else (vars(item), vars(made))
            is_new = state
            for key, part in list(old.items()):
                if (changed := walk(part, joined(path, str(key)))) is not part:
                    new[key], is_new = changed, True
            copies[id(item)] = made if is_new else item
        return copies.get(id(item), item)

    return walk(tree, "" if are_arguments else name)


def tensors_in(tree: Any, name: str = OUTPUT, *, state: bool = False) -> dict[str, torch.Tensor]:
    """Return what `mapped` would change, by path."""
    found: dict[str, torch.Tensor] = {}
    mapped(tree, found.setdefault, name, state=state)
    return found


def has_values(item: Any) -> bool:
    """Return whether it is a tensor whose memory holds its elements as its strides say."""
    return (
        isinstance(item, torch.Tensor)
        and type(item).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and item.layout == torch.strided
        and not (item.is_meta or item.is_nested or item.is_quantized)
    )


def digest(tensor: torch.Tensor) -> int:
    """Return a checksum of the bits, since a write through a pointer leaves the version alone."""
    if not has_values(tensor):
        return 0
    bits = tensor.detach().resolve_conj().resolve_neg()
    bits = torch.view_as_real(bits) if bits.is_complex() else bits
    bits = bits.view(getattr(torch, f"int{8 * bits.element_size()}"))
    if bits.is_cuda:
        torch.cuda.synchronize(bits.device)  # the kernel may be on any stream
    if not bits.is_cpu:  # downloading it would take far longer
        rows = torch.atleast_2d(bits).flatten(0, -2)
        bits = torch.cat([rows.sum(0), rows.sum(1)]).cpu()
    return zlib.crc32(bits.contiguous().view(-1).numpy().data)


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
    """Copies of tensors: `room` bytes of them in memory, and the rest in a temporary file."""

    def __init__(self, room: int) -> None:
        self._room, self._earlier = room, WeakIdKeyDictionary()
        self._file: BufferedRandom | None = None

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # it tries again to write what there was no room for
                self._file.close()

    def keep(self, tensor: torch.Tensor) -> Kept:
        """Return the same `Kept` as before, if the tensor has not changed since."""
        mark, kept = self._earlier.get(tensor, (None, None))
        if (now := _mark(tensor)) != mark or not isinstance(kept, Kept):
            self._earlier[tensor] = now, (kept := self.copy(tensor))
        return kept

    def share(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        if tensor in self._earlier:
            self._earlier[alias] = _mark(alias), self.keep(tensor)

    def copy(self, tensor: torch.Tensor) -> Kept:
        held = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if held.nbytes <= self._room:
            self._room -= held.nbytes
            return Kept.of(held)
        try:
            file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            start, shape, kind = file.seek(0, 2), tuple(held.shape), held.dtype
            file.write(_bytes_of(held))
            file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep the run's tensors in {tempfile.tempdir or 'a file'}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room, or use a smaller input."
            ) from error

        def read() -> torch.Tensor:
            file.seek(start)
            file.readinto(_bytes_of(fetched := torch.empty(shape, dtype=kind, device="cpu")))
            return fetched

        return Kept(shape, kind, read)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _mark(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.is_inference() or tensor._version, tensor.shape, digest(tensor)
