"""Apply what the caller says of stored elements: their type and their arrangement."""

import math
import operator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import MAX_RANK, are_counts, strided
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FORMATS, Format, from_codes, is_one_to_a_byte, nibbles
from numtoolkit._floats.rounding import encode, round_to

_ELEMENTS_PER_STEP = 1 << 16


def _formats_of_size(itemsize: float) -> str:
    return " or ".join(fmt.name for fmt in FORMATS.values() if fmt.dtype.itemsize == itemsize)


def holds_bits_of(array: np.ndarray, fmt: Format) -> bool:
    """Whether `array` is a usual way to store the bit patterns of `fmt`."""
    if array.itemsize != fmt.dtype.itemsize:
        return False
    # Signed too for the types that NumPy lacks: `t.view(torch.int16)` is how they leave PyTorch.
    kinds = "" if fmt.is_integer else "ui" if _numpy_lacks(fmt) else "u"
    return array.dtype.type is np.void or array.dtype.kind in kinds


def retyped(array: np.ndarray, fmt: Format | None) -> np.ndarray:
    """`array` as the format that it stands for. No value is ever rounded."""
    if fmt is not None and holds_bits_of(array, fmt):
        return from_codes(array.astype(array.dtype.newbyteorder("="), copy=False), fmt)
    if array.dtype.type is np.void:
        raise InputError(
            f"The elements are {array.itemsize}-byte patterns with no type, as NumPy saves "
            f"bfloat16 and float8. Give their dtype=: {_formats_of_size(array.itemsize)}."
        )
    if fmt is None or array.dtype.newbyteorder("=") == fmt.dtype:
        return array
    is_alike = array.dtype.kind in ("iu" if fmt.is_integer else "f")
    if _numpy_lacks(fmt) and is_alike and 8 * array.itemsize > fmt.bits:
        return _narrowed(array, fmt)
    raise InputError(
        f"The tensor is {array.dtype.name}, but dtype= says {fmt}. Leave dtype out, and convert "
        "the result if you mean to."
    )


def _numpy_lacks(fmt: Format) -> bool:
    return not issubclass(fmt.dtype.type, np.number)


def _narrowed(array: np.ndarray, fmt: Format) -> np.ndarray:
    """Undo the widening, such as `t.float().numpy()`, by which a tensor got into a file."""
    narrow = np.empty(array.size, fmt.dtype)
    for start in range(0, array.size, _ELEMENTS_PER_STEP):
        part = slice(start, start + _ELEMENTS_PER_STEP)
        with np.errstate(invalid="ignore"):
            wide = array.flat[part].astype(np.float64)
        narrow[part] = encode(round_to(wide, fmt), fmt)
        changed = ~same_value(narrow[part].astype(np.float64), wide)
        if changed.any():
            raise InputError(
                f"The tensor is {array.dtype.name}, and its value {wide[changed][0]} is not a "
                f"{fmt} number. Leave dtype out, and round the result if you mean to."
            )
    return narrow.reshape(array.shape)


@dataclass(frozen=True)
class Layout:
    """Which of the stored elements, taken in row-major order, make up the tensor."""

    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    offset: int = 0

    @classmethod
    def checked(cls, shape: Any, strides: Any, offset: Any) -> "Layout":
        shape, strides = _whole_numbers("shape", shape), _whole_numbers("strides", strides)
        if not isinstance(offset, int | np.integer) or offset < 0:
            raise InputError(f"offset is {offset!r}. Give a count of elements, from 0 up.")
        if shape and (shape.count(-1) > 1 or not are_counts([n for n in shape if n != -1])):
            raise InputError(
                f"shape is {shape}. Give at most {MAX_RANK} lengths, of which one may be -1."
            )
        if strides is not None and (shape is None or len(shape) != len(strides) or -1 in shape):
            raise InputError(
                f"strides is {strides} but shape is {shape}. Give a length for each stride."
            )
        return cls(shape, strides, int(offset))

    def apply(self, array: np.ndarray) -> np.ndarray:
        if self in (Layout(), Layout(array.shape)):
            return array
        flat = array.reshape(-1)
        if self.shape is not None and self.strides is not None:
            return strided(flat, self.shape, self.strides, self.offset)
        if self.offset > flat.size:
            raise InputError(
                f"offset is {self.offset}, but there are only {flat.size} elements "
                f"({flat.nbytes} bytes). The offset counts elements, not bytes."
            )
        rest = flat[self.offset :]
        shape = (-1,) if self.shape is None else self.shape
        if self.offset and -1 not in shape:
            rest = rest[: math.prod(shape)]  # a view inside a larger buffer
        try:
            return rest.reshape(shape)
        except ValueError:
            raise self._misfit(rest, shape) from None

    def _misfit(self, rest: np.ndarray, shape: tuple[int, ...]) -> InputError:
        count = abs(math.prod(shape))
        nearby = []  # the shapes that fit, and differ in one length
        for axis in range(len(shape)):
            with suppress(ValueError):
                nearby.append(rest.reshape(*shape[:axis], -1, *shape[axis + 1 :]).shape)
        dtypes = _formats_of_size(rest.nbytes / count) if count else ""
        return InputError(
            f"The shape {shape} takes {'a multiple of ' if -1 in shape else ''}{count} elements "
            f"({count * rest.itemsize} bytes of {rest.dtype.name}), but there are {rest.size} "
            f"({rest.nbytes} bytes){' after the offset' if self.offset else ''}. Shapes that "
            f"would fit: {', '.join(map(str, dict.fromkeys([*nearby, rest.shape])))}."
            + (f" As raw bytes they fit that shape with dtype {dtypes}." if dtypes else "")
            + (" For a view inside a larger buffer, give strides." if rest.size > count else "")
        )


def _whole_numbers(argument: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise InputError(f"{argument} is {given!r}. Give whole numbers, as in (8, 512).") from None


def read_raw(data: memoryview, fmt: Format | None, layout: Layout) -> np.ndarray:
    """Return the one tensor of a buffer that holds little-endian elements and nothing else."""
    if fmt is None:
        raise InputError(
            f"These are {len(data)} raw bytes, in no format that says what they are. Give dtype= "
            'and shape=, such as dtype="float16", shape=(8, 512).'
        )
    if len(data) % fmt.dtype.itemsize:
        size = max(size for size in (1, 2, 4) if len(data) % size == 0)
        raise InputError(
            f"{len(data)} bytes are not a whole number of {fmt} elements, of "
            f"{fmt.dtype.itemsize} bytes each. The file is cut short, or its dtype is "
            f"{_formats_of_size(size)}."
        )
    codes = np.frombuffer(data, fmt.bit_pattern)
    is_view = layout.offset or layout.strides
    fills_pairs = not is_view and math.prod(layout.shape or ()) == 2 * len(data)
    if fmt.bits == 4 and (fills_pairs or not is_one_to_a_byte(codes, fmt)):
        codes = nibbles(codes)
    return from_codes(codes, fmt)
