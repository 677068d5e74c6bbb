"""NumPy's `.npy` and `.npz`. `np.load` cannot read the header that NumPy writes for e5m2."""

import ast
import re
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import Tensors, are_counts, damaged, packed
from numtoolkit._process import silenced

MAX_HEADER_BYTES = 10_000  # NumPy's own limit
_SIGNATURE = b"\x93NUMPY"
_NUMERIC = re.compile(r"[<>|=]?(b1|[iuV][1248]|f[1248])")


def recognises(data: memoryview) -> bool:
    return data[: len(_SIGNATURE)] == _SIGNATURE


def read_archive(archive: Archive) -> Tensors:
    """Return its arrays, but for remarks that are saved beside them, as in `savez(op="sum")`."""
    names = (name for name in archive.names if name.endswith(".npy"))
    types = {name: str(header(archive.head(name, MAX_HEADER_BYTES + 12))[0]) for name in names}
    return {
        name.removesuffix(".npy"): partial(lambda one: array(archive.member(one)), name)
        for name, descr in types.items()
        if descr[1:2] not in ("U", "S")
    }


def array(data: memoryview) -> np.ndarray:
    """The array in `data`. Elements whose type was lost in saving come back as void."""
    descr, is_fortran, shape, start = header(data)
    if not isinstance(descr, str) or not _NUMERIC.fullmatch(descr):
        kind = "pickled objects, which could run code" if descr == "|O" else f"dtype {descr!r:.80}"
        raise InputError(f"The array holds {kind}. Save a plain array of real numbers.")
    dtype = np.dtype("V1" if descr.endswith("f1") else descr)
    if is_fortran:
        return packed(data[start:], dtype, shape).reshape(shape[::-1]).T
    return packed(data[start:], dtype, shape)


def header(data: memoryview) -> tuple[Any, bool, tuple[int, ...], int]:
    """The dtype's description, whether the order is Fortran's, the shape, and the data's start."""
    if not recognises(data) or len(data) < 10 or data[6] not in (1, 2, 3):
        raise damaged("The .npy signature is incomplete or unknown")
    text_start = 10 if data[6] == 1 else 12
    length = int.from_bytes(data[8:text_start], "little")
    if length > min(MAX_HEADER_BYTES, len(data) - text_start):
        raise damaged(f"The .npy header claims to be {length} bytes long, in {len(data)} in all")
    try:
        with silenced():  # of bad escapes in a corrupt header
            fields = ast.literal_eval(str(data[text_start : text_start + length], "latin-1"))
        descr, is_fortran, shape = fields["descr"], fields["fortran_order"], fields["shape"]
    except (SyntaxError, ValueError, TypeError, KeyError, MemoryError, RecursionError) as error:
        raise damaged("The .npy header cannot be read") from error
    if not isinstance(is_fortran, bool) or not are_counts(shape):
        raise damaged(f"The .npy header gives an impossible shape or order: {fields!r:.120}")
    return descr, is_fortran, shape, text_start + length
