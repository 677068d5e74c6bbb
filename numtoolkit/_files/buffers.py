"""What every format shares: a file's path and bytes, and checked arrays over them."""

import math
import mmap
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from numtoolkit._errors import InputError

# A file's tensors by name. Each is read only when called, so one bad or huge tensor does not
# stand in the way of its neighbours.
Tensors: TypeAlias = dict[str, Callable[[], np.ndarray]]

# A mapped array changes when its file is overwritten, so small files are read.
MAPPED_FROM_BYTES = 16 << 20
MAX_RANK = 32
MAX_NESTING = 64
# What a broadcast view or a compressed member may grow to regardless of the bytes behind it.
FREE_EXPANSION_BYTES = 256 << 20
MAX_EXPANSION = 100
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def checked_path(path: object, subject: str = "A file or folder") -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{subject} is named by a path, not a {type(path).__name__}.")
    return os.path.expanduser(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` once the block ends without error."""
    target = Path(os.path.realpath(os.path.expanduser(path)))  # write through a symbolic link
    # Not `tempfile`, whose files only their owner may read.
    draft = target.parent / f".numtoolkit-{secrets.token_hex(8)}.part"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
        with open(draft, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. "
            f"Check that the folder {target.parent} exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


@dataclass(frozen=True)
class Unread:
    """Among a file's tensors, an object that may be or hold one, and cannot be read."""

    kind: str

    def __call__(self) -> np.ndarray:
        raise InputError(
            f"It holds a {self.kind:.100}, which is not a dense tensor of real numbers; unpickling "
            "it could run code. Save only tensors, alone or in dicts, lists and tuples."
        )


class _Mapping(mmap.mmap):
    def seekable(self) -> bool:  # which zipfile asks, and Python has only from 3.13
        return True


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Put `source` at the head of any refusal in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error.__cause__


def damaged(cause: str) -> InputError:
    return InputError(f"{cause}. The file is cut short or corrupt; save or copy it again.")


@contextmanager
def parsing(subject: str) -> Iterator[None]:
    """Refuse the file as damaged if the block fails: parsers raise many kinds of error."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise damaged(f"{subject} cannot be read ({error!s:.200})") from error


def contents(path: str | os.PathLike[str], mapped_from: int = MAPPED_FROM_BYTES) -> memoryview:
    """The bytes of a file that is not empty, read-only, and mapped if there are many."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if os.fstat(file.fileno()).st_size >= mapped_from:
                return memoryview(_Mapping(file.fileno(), 0, access=mmap.ACCESS_READ))
            data = file.read(MAPPED_FROM_BYTES)
            is_endless = bool(file.read(1))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{cause}. Check the path.") from error
    if is_endless:
        raise InputError("This is a long stream, not a file. Save it to a file first.")
    if not data:
        raise InputError("The file is empty (0 bytes). Check that the run finished writing it.")
    return memoryview(data)


def check_expansion(stored: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise InputError(
            f"Its {stored} bytes unpack to {unpacked} or more, like a zip bomb. The limit is "
            f"{FREE_EXPANSION_BYTES >> 20} MiB or {MAX_EXPANSION} times its size. Save it "
            "uncompressed, as np.savez does, or load views of one buffer one at a time."
        )


def are_counts(values: object) -> bool:
    """Whether `values` can be a shape: a short list of whole numbers, none negative."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= MAX_RANK
        and all(type(value) is int and value >= 0 for value in values)
        and math.prod(max(value, 1) for value in values) < 2**59  # NumPy's bound, even when empty
    )


def packed(data: memoryview, dtype: np.dtype[Any], shape: Sequence[int]) -> np.ndarray:
    """The row-major array that a header describes, which must fill `data`."""
    if not are_counts(shape):
        raise damaged(f"The header gives the impossible shape {shape!r:.80}")
    needed = math.prod(shape) * dtype.itemsize
    if needed != len(data):
        raise damaged(
            f"The header promises {dtype.name} of shape {tuple(shape)}, which takes {needed} "
            f"bytes, but {len(data)} are there"
        )
    return np.frombuffer(data, dtype).reshape(shape)


def strided(
    flat: np.ndarray, shape: Sequence[int], strides: Sequence[int], offset: int
) -> np.ndarray:
    """A view of `flat`, with strides and offset in elements, that is sure to stay inside it."""
    if 0 in shape:
        return np.empty(shape, flat.dtype)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first = offset + sum(reach for reach in reaches if reach < 0)
    last = offset + sum(reach for reach in reaches if reach > 0)
    if first < 0 or last >= flat.size:
        raise InputError(
            f"A view of shape {tuple(shape)} with strides {tuple(strides)} and offset {offset} "
            f"reaches elements {first} to {last}, but there are {flat.size} ({flat.nbytes} bytes "
            f"of {flat.dtype.name}). Strides and offset count elements, not bytes."
        )
    if math.prod(shape) * flat.itemsize > max(flat.nbytes, FREE_EXPANSION_BYTES):
        raise InputError(
            f"A view of shape {tuple(shape)} repeats {flat.size} elements past the limit of "
            f"{FREE_EXPANSION_BYTES >> 20} MiB. Save the tensor before it is expanded, or a copy."
        )
    steps = [s * flat.strides[0] if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]
    # As bit patterns, because the array interface cannot name the ml_dtypes types.
    start = flat[offset:].view(f"V{flat.itemsize}")
    return np.lib.stride_tricks.as_strided(start, shape, steps, writeable=False).view(flat.dtype)


def is_mapped(array: np.ndarray) -> bool:
    owner: object = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner is not None


def machine_bytes() -> float:
    """The machine's memory, or its container's. Infinite on Windows, which has no `sysconf`."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
