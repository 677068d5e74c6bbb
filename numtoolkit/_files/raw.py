"""Raw buffers: little-endian elements and nothing else."""

import math

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import Tensors
from numtoolkit._files.layout import Layout, formats_of_size
from numtoolkit._floats.formats import Format
from numtoolkit._floats.packing import from_codes, is_one_to_a_byte, nibbles


def read(data: memoryview, fmt: Format | None, layout: Layout) -> Tensors:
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
    codes = np.frombuffer(data, fmt.bit_pattern)
    if fmt.bits == 4 and _holds_pairs(codes, fmt, layout):
        codes = nibbles(codes)
    return {"": lambda: from_codes(codes, fmt)}


def _holds_pairs(codes: np.ndarray, fmt: Format, layout: Layout) -> bool:
    """By the shape, or else by bytes that cannot be one value each."""
    is_view = layout.offset or layout.strides
    fills_pairs = not is_view and math.prod(layout.shape or ()) == 2 * codes.size
    return fills_pairs or not is_one_to_a_byte(codes, fmt)
