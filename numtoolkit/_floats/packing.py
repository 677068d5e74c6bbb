"""Elements narrower than a byte: packed in words, or given a byte each as NumPy needs."""

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import Format


def nibbles(words: np.ndarray) -> np.ndarray:
    """Each word's groups of four bits, lowest first, as bytes along a longer last axis."""
    pairs = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    *rows, length = pairs.shape
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*rows, 2 * length)


def is_one_to_a_byte(codes: np.ndarray, fmt: Format) -> bool:
    """Whether the bytes' spare bits are all zero, or all repeat an integer's sign."""
    if not fmt.spare_bits or not codes.size or codes.max() < 1 << fmt.bits:
        return True
    signed = codes.view(np.int8)
    return fmt.is_integer and fmt.lowest <= int(signed.min()) and int(signed.max()) <= fmt.largest


def from_codes(codes: np.ndarray, fmt: Format) -> np.ndarray:
    """Bit patterns as elements. NumPy would misread or ignore spare bits that are in use."""
    codes = codes.view(fmt.bit_pattern)
    if not fmt.spare_bits or not codes.size or codes.max() < 1 << fmt.bits:
        return codes.view(fmt.dtype)
    if is_one_to_a_byte(codes, fmt):
        return codes.view(np.int8).astype(fmt.dtype)
    unpacking = ", and if they hold two values each, call nt.quantised.unpack"
    raise InputError(
        f"The byte {int(codes.max()):#04x} is not one {fmt} value. Take the bytes as "
        f'dtype="uint8"{unpacking if fmt.bits == 4 else ""}.'
    )
