"""NumPy's `.npy` and `.npz`, read in place. `np.load` cannot read the header of an e5m2 array."""

import io
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import Tensors, packed, parsing
from numtoolkit._process import silenced

_HEAD_BYTES = 10_012  # NumPy refuses a longer header


def read_archive(archive: Archive) -> Tensors:
    """Return its arrays, but for remarks that are saved beside them, as in `savez(op="sum")`."""
    return {
        name.removesuffix(".npy"): partial(lambda one: array(archive.member(one)), name)
        for name in archive.names
        if name.endswith(".npy") and _header(archive.head(name, _HEAD_BYTES))[2].kind not in "US"
    }


def array(data: memoryview) -> np.ndarray:
    """Return the array in `data`. Elements whose type was lost in saving come back as void."""
    shape, is_fortran, dtype, start = _header(data)
    is_number = dtype.kind in "biufV" and dtype.itemsize in (1, 2, 4, 8)
    if not is_number or dtype.names or dtype.shape:
        kind = "pickled objects, which could run code" if dtype.hasobject else f"dtype {dtype.str}"
        raise InputError(f"The array holds {kind}. Save a plain array of real numbers.")
    stored = packed(data[start:], dtype, shape)
    return stored.reshape(shape[::-1]).T if is_fortran else stored


def _header(data: memoryview) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """Return the shape, whether the order is Fortran's, the dtype, and the data's start."""
    file = io.BytesIO(bytes(data[:_HEAD_BYTES]).replace(b"f1'", b"V1'"))
    with parsing("The .npy header"), silenced():  # of bad escapes in a corrupt one
        if np.lib.format.read_magic(file) == (1, 0):
            return *np.lib.format.read_array_header_1_0(file), file.tell()
        return *np.lib.format.read_array_header_2_0(file), file.tell()
