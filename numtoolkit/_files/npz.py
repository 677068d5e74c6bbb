"""NumPy's `.npz`: a zip archive of `.npy` files."""

from functools import partial

import numpy as np

from numtoolkit._files import npy
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import Tensors


def read(archive: Archive) -> Tensors:
    return {
        name.removesuffix(".npy"): partial(_array, archive, name)
        for name in archive.names
        if name.endswith(".npy") and not _holds_strings(archive, name)
    }


def _array(archive: Archive, name: str) -> np.ndarray:
    return npy.array(archive.member(name))


def _holds_strings(archive: Archive, name: str) -> bool:
    """Whether the member is a remark saved beside the tensors, as in `savez(op="sum", x=x)`."""
    descr = npy.header(archive.head(name, npy.MAX_HEADER_BYTES + 12))[0]
    return str(descr)[1:2] in ("U", "S")
