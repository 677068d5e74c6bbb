"""`load` and `load_all`: choose the reader and the tensor, then apply the caller's description."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import buffers, npy, onnx_tensor, polygraphy, pytorch, safetensors, text
from numtoolkit._files.archive import SIGNATURES
from numtoolkit._files.buffers import Tensors, Unread, damaged, naming
from numtoolkit._files.layout import Layout, holds_bits_of, read_raw, retyped
from numtoolkit._floats.arrays import with_uncertainty
from numtoolkit._floats.formats import Format, format_of

_SIGNED_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_FOREIGN_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".h5", ".hdf5", ".mat", ".onnx", ".parquet")
_RAW_SUFFIXES = (".bin", ".raw")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".json")


def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    dtype: object = None,
    shape: int | Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    offset: int = 0,
    mmap: bool = False,
) -> np.ndarray:
    """Read one tensor, in its true dtype, from a file or from pasted text.

    Reads `.npy`, `.npz`, safetensors, PyTorch's `.pt`, ONNX tensors, Polygraphy's JSON, raw bytes
    and printed numbers. No code in a file is ever run.

    `name` picks among several tensors. `dtype` says what raw bytes, bit patterns or printed
    numbers are. `shape` arranges the elements, and with `strides` and `offset`, which count
    elements, takes a view of them.

    With `mmap`, the file is mapped, read-only, and must not be overwritten while the array is in
    use. So it is, with a warning, if the tensor would take over a quarter of the machine's memory.

    Warns if printed digits do not pin down the bits; a case made from the result allows for that.
    """
    label = _label(path)
    with naming(label):
        fmt = _format(dtype)
        layout = Layout.checked(shape, strides, offset)
        tensors, _ = _open(path, fmt, layout, mmap)
        stored = _choose(tensors, name)()
        array = layout.apply(retyped(stored, fmt))
    return _finished(array, stored, label, mmap or _crowds_memory([array], label))


def load_all(
    path: str | os.PathLike[str], *, dtype: object = None, mmap: bool = False
) -> dict[str, np.ndarray]:
    """Read every tensor in a file or in pasted text, by name. See `load` for the formats.

    `dtype` applies to the tensors stored as bit patterns of its size, or with no type; the others
    keep their own. A lone tensor without a name takes the file's. Objects that cannot be read are
    left out, with a warning. The limit on memory is for all the tensors together.
    """
    label = _label(path)
    stored, typed, loaded, total = {}, {}, {}, 0
    with naming(label):
        fmt = _format(dtype)
        tensors, size = _open(path, fmt, Layout(), mmap)
        for name, fetch in _readable(tensors).items():
            with naming(f"tensor {name!r}"):
                stored[name] = array = fetch()
                typed[name] = retyped(array, fmt if fmt and holds_bits_of(array, fmt) else None)
            buffers.check_expansion(size, total := total + array.nbytes)
    if unread := _unread(tensors):
        warnings.warn(f"{label}: {unread} left out. Only dense tensors are read.", stacklevel=2)
    in_place = mmap or _crowds_memory(typed.values(), label)
    for name, array in typed.items():
        loaded[name] = _finished(array, stored[name], f"{label}, tensor {name!r}", in_place)
    return loaded


def _format(dtype: object) -> Format | None:
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        raise InputError(
            f"dtype is the big-endian {dtype.str}. Give {dtype.name}, and if the bytes are raw, "
            "call .byteswap() on the result."
        )
    return None if dtype is None else format_of(dtype)


def _label(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Cannot load a {type(path).__name__}. Give a path, or printed numbers.")
    return "Pasted text" if _is_pasted(path) else os.fsdecode(path)


def _is_pasted(path: object) -> bool:
    return isinstance(path, str) and not os.path.exists(path) and text.is_printout(path)


def _open(path: Any, fmt: Format | None, layout: Layout, mmap: bool) -> tuple[Tensors, int]:
    """Return the tensors, and the size of the file or text."""
    if _is_pasted(path):
        tensors, stem, size = text.read(path, fmt=fmt, shape=layout.shape), "0", len(path)
    else:
        file = Path(os.fsdecode(path))
        data = buffers.contents(file, 1 if mmap else buffers.MAPPED_FROM_BYTES)
        tensors, stem, size = _read(data, file.suffix.lower(), fmt, layout), file.stem, len(data)
    if not _readable(tensors):
        for refuse in tensors.values():
            refuse()
        raise InputError("There is no tensor in it. Check that this is the file the run saved.")
    return {name or stem: fetch for name, fetch in tensors.items()}, size


def _read(data: memoryview, suffix: str, fmt: Format | None, layout: Layout) -> Tensors:
    """Go by a signature where there is one, then by the suffix, then by the look of the bytes."""
    if data[:6] == np.lib.format.MAGIC_PREFIX:
        return {"": lambda: npy.array(data)}
    if data[:4] in SIGNATURES:
        return pytorch.read_archive(data)
    if safetensors.recognises(data) or suffix == ".safetensors":
        return safetensors.parse(data)[0]
    if pytorch.LEGACY_MAGIC in bytes(data[:32]) or suffix in (".pkl", ".pickle"):
        raise InputError(
            "This is a bare pickle, as from pickle.dump or PyTorch before 1.6, which could run "
            "code. Save the tensors again with today's torch.save, or with np.savez."
        )
    if suffix in _SIGNED_SUFFIXES:
        raise damaged(f"It starts with {bytes(data[:12])!r}, as no {suffix} file does")
    if suffix in _FOREIGN_SUFFIXES:  # not to be taken for raw elements
        raise InputError(f"A {suffix} file is not read. Unpack it, or save its tensors as .npz.")
    if suffix in onnx_tensor.SUFFIXES:
        return onnx_tensor.read(data)
    if suffix in _RAW_SUFFIXES or not (suffix in _TEXT_SUFFIXES or text.recognises(data)):
        return {"": lambda: read_raw(data, fmt, layout)}
    if polygraphy.TAG.search(data):
        return polygraphy.read(data)
    return text.read(text.decoded(data), fmt=fmt, shape=layout.shape)


def _readable(tensors: Tensors) -> Tensors:
    return {name: fetch for name, fetch in tensors.items() if not isinstance(fetch, Unread)}


def _unread(tensors: Tensors) -> str:
    """The subject and verb of a sentence on the objects that are not read, if there are any."""
    names = [f"{name} ({f.kind})" for name, f in tensors.items() if isinstance(f, Unread)]
    return f"{_listing(names, 8)} {'is' if len(names) == 1 else 'are'}" if names else ""


def _listing(names: list[str], most: int) -> str:
    shown = ", ".join(f"{name!r:.100}" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _choose(tensors: Tensors, name: object) -> Callable[[], np.ndarray]:
    if name is None and len(tensors) == 1:
        return next(iter(tensors.values()))
    if name is not None and str(name) in tensors:
        return tensors[str(name)]
    if name is not None:
        cause = f"No tensor has the name {name!r}"
    elif unread := _unread(tensors):
        cause = f"{unread} not read, and may hold the tensor that you mean"
    else:
        cause = f"There are {len(tensors)} tensors, which load_all reads together"
    raise InputError(f"{cause}. Choose one with name=: {_listing(list(_readable(tensors)), 40)}.")


def _crowds_memory(arrays: Iterable[np.ndarray], label: str) -> bool:
    needed = sum(array.nbytes for array in arrays if buffers.is_mapped(array))
    if not needed or needed <= buffers.machine_bytes() / 4:
        return False
    warnings.warn(
        f"{label}: {needed / 2**30:.3g} GiB is over a quarter of this machine's memory, so the "
        "file is mapped, read-only. Do not overwrite it while you use the result. mmap=True does "
        "this without a warning.",
        stacklevel=3,
    )
    return True


def _finished(array: np.ndarray, stored: np.ndarray, label: str, in_place: bool) -> np.ndarray:
    if not (in_place and buffers.is_mapped(array)):
        array = np.array(array, array.dtype.newbyteorder("="))
    uncertainty = getattr(stored, "uncertainty", None)
    if uncertainty is None:
        return array
    bounds = {"": uncertainty.absolute, " of their size": uncertainty.relative}
    amount = " plus ".join(f"{bound:.2g}{unit}" for unit, bound in bounds.items() if bound)
    warnings.warn(
        f"{label}: the printed digits do not pin down the bits of {array.dtype.name}; values may "
        f"be off by {amount}. A finding allows for that, and so cannot see smaller errors. For "
        "exact values save the tensor with np.save or torch.save, or print hex floats.",
        stacklevel=3,
    )
    return with_uncertainty(array, uncertainty)
