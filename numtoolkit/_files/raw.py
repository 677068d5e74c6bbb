"""Raw buffers: little-endian elements and nothing else."""

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import Tensors, unpack_nibbles
from numtoolkit._files.layout import formats_of_size
from numtoolkit._floats.formats import Format


def read(data: memoryview, fmt: Format | None) -> Tensors:
    if fmt is None:
        raise InputError(
            f"These are {len(data)} raw bytes, in no format that says what they are. Give dtype= "
            'and shape=, such as dtype="float16", shape=(8, 512).'
        )
    if len(data) % fmt.dtype.itemsize:
        size = max(size for size in (1, 2, 4) if len(data) % size == 0)
        raise InputError(
            f"{len(data)} bytes are not a whole number of {fmt} elements, of "
            f"{fmt.dtype.itemsize} bytes each. The file is cut short, or its dtype is one of: "
            f"{', '.join(formats_of_size(size))}."
        )
    if fmt.is_bool and np.frombuffer(data, np.uint8).max() > 1:
        raise InputError('Some bytes are neither 0 nor 1. Load them with dtype="uint8".')
    # A byte whose high half is in use cannot be one four-bit value: such a buffer holds pairs.
    if not (fmt.is_integer or fmt.has_nan) and np.frombuffer(data, np.uint8).max() > 15:
        data = unpack_nibbles(data)
    return {"": lambda: np.frombuffer(data, fmt.dtype)}
