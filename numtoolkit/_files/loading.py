"""`load` and `load_all`: choose the reader and the tensor, then apply the caller's description."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import npy, npz, onnx_tensor, polygraphy, pytorch, raw, safetensors, text
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import MAPPED_FROM_BYTES, Tensors, contents, damaged, listing, naming
from numtoolkit._files.layout import Layout, holds_bits_of, retyped
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.printed import with_uncertainty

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
) -> np.ndarray:
    """Read one tensor, in its true dtype, from a file or from pasted text.

    Reads `.npy`, `.npz`, safetensors, PyTorch's `.pt`, ONNX tensors, Polygraphy's JSON, raw bytes
    and printed numbers. No code in a file is ever run. A large file is mapped, read-only.

    `name` picks among several tensors. `dtype` says what raw bytes, bit patterns or printed
    numbers are. `shape` arranges the elements, and with `strides` and `offset`, which count
    elements, takes a view of them.

    Warns if printed digits do not pin down the bits; a case made from the result allows for that.
    """
    label = _label(path)
    with naming(label):
        fmt = _format(dtype)
        layout = Layout.checked(shape, strides, offset)
        stored = _choose(_open(path, fmt, layout), name)()
        return _finished(layout.apply(retyped(stored, fmt)), stored, label)


def load_all(path: str | os.PathLike[str], *, dtype: object = None) -> dict[str, np.ndarray]:
    """Read every tensor in a file or in pasted text, by name. See `load` for the formats.

    `dtype` applies to the tensors stored as bit patterns of its size, or with no type; the others
    keep their own. A lone tensor without a name takes the file's.
    """
    label = _label(path)
    loaded = {}
    with naming(label):
        fmt = _format(dtype)
        for name, fetch in _open(path, fmt, Layout()).items():
            with naming(f"tensor {name!r}"):
                stored = fetch()
                typed = retyped(stored, fmt if fmt and holds_bits_of(stored, fmt) else None)
            loaded[name] = _finished(typed, stored, f"{label}, tensor {name!r}")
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
        raise InputError(
            f"Cannot load a {type(path).__name__}. Give a file's path, or printed numbers as a str."
        )
    return "Pasted text" if _is_pasted(path) else os.fsdecode(path)


def _is_pasted(path: object) -> bool:
    return isinstance(path, str) and not os.path.exists(path) and text.is_printout(path)


def _open(path: str | os.PathLike[str], fmt: Format | None, layout: Layout) -> Tensors:
    read_text = partial(text.read, fmt=fmt, shape=layout.shape)
    if _is_pasted(path):
        tensors, stem = read_text(str(path)), "0"
    else:
        file = Path(os.fsdecode(path))
        tensors, stem = _read(contents(file), file.suffix.lower(), fmt, read_text), file.stem
    if not tensors:
        raise InputError("There is no tensor in it. Check that this is the file the run saved.")
    return {name or stem: fetch for name, fetch in tensors.items()}


def _read(
    data: memoryview, suffix: str, fmt: Format | None, read_text: Callable[[str], Tensors]
) -> Tensors:
    """Go by a signature where there is one, then by the suffix, then by the look of the bytes."""
    if npy.recognises(data):
        return npy.read(data)
    if Archive.recognises(data):
        archive = Archive(data)
        return pytorch.read(archive) if pytorch.recognises(archive) else npz.read(archive)
    if safetensors.recognises(data) or suffix == ".safetensors":
        return safetensors.read(data)
    if pytorch.is_legacy(data) or suffix in (".pkl", ".pickle"):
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
        return raw.read(data, fmt)
    return polygraphy.read(data) if polygraphy.recognises(data) else read_text(text.decoded(data))


def _choose(tensors: Tensors, name: object) -> Callable[[], np.ndarray]:
    if name is None and len(tensors) == 1:
        return next(iter(tensors.values()))
    if name is None:
        raise InputError(
            f"There are {len(tensors)} tensors: {listing(tensors)}. Choose one with name=, or "
            "read them all with load_all."
        )
    if str(name) not in tensors:
        raise InputError(f"No tensor has the name {name!r}. Choose from: {listing(tensors)}.")
    return tensors[str(name)]


def _finished(array: np.ndarray, stored: np.ndarray, label: str) -> np.ndarray:
    if array.nbytes < MAPPED_FROM_BYTES:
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
