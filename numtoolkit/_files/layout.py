"""Applying what the caller says of stored elements: their type and their arrangement."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import MAX_RANK, are_counts, strided
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FORMATS, Format
from numtoolkit._floats.packing import from_codes
from numtoolkit._floats.rounding import encode, round_to

_ELEMENTS_PER_STEP = 1 << 16


def is_untyped(array: np.ndarray) -> bool:
    return array.dtype.type is np.void


def formats_of_size(itemsize: float) -> list[str]:
    return [fmt.name for fmt in FORMATS.values() if fmt.dtype.itemsize == itemsize]


def holds_bits_of(array: np.ndarray, fmt: Format) -> bool:
    """Whether `array` is a usual way to store the bit patterns of `fmt`."""
    if array.itemsize != fmt.dtype.itemsize:
        return False
    # Signed too for the types that NumPy lacks: `t.view(torch.int16)` is how they leave PyTorch.
    kinds = "" if fmt.is_integer else "ui" if _numpy_lacks(fmt) else "u"
    return is_untyped(array) or array.dtype.kind in kinds


def retyped(array: np.ndarray, fmt: Format | None) -> np.ndarray:
    """`array` as the format that it stands for. No value is ever rounded."""
    if fmt is not None and holds_bits_of(array, fmt):
        return from_codes(array.astype(array.dtype.newbyteorder("="), copy=False), fmt)
    if is_untyped(array):
        raise InputError(
            f"The elements are {array.itemsize}-byte patterns with no type, as NumPy saves "
            "bfloat16 and float8. Say what they are with dtype=, one of: "
            f"{', '.join(formats_of_size(array.itemsize))}."
        )
    if fmt is None or array.dtype.newbyteorder("=") == fmt.dtype:
        return array
    is_wider = (
        array.dtype.kind in ("iu" if fmt.is_integer else "f") and 8 * array.itemsize > fmt.bits
    )
    if _numpy_lacks(fmt) and is_wider:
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
        shapes = dict.fromkeys([*_nearby_shapes(shape, rest.size), (rest.size,)])
        dtypes = formats_of_size(rest.nbytes / count) if count else []
        hints = {
            f" As raw bytes they fit that shape with dtype {' or '.join(dtypes)}.": bool(dtypes),
            " For a view inside a larger buffer, give strides.": rest.size > count,
        }
        return InputError(
            f"The shape {shape} takes {'a multiple of ' if -1 in shape else ''}{count} elements "
            f"({count * rest.itemsize} bytes of {rest.dtype.name}), but there are {rest.size} "
            f"({rest.nbytes} bytes){' after the offset' if self.offset else ''}. Shapes that "
            f"would fit: {', '.join(map(str, shapes))}.{''.join(filter(hints.get, hints))}"
        )


def _nearby_shapes(shape: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    """The shapes of `size` elements that differ from `shape` in one length."""
    nearby = []
    for axis in range(len(shape)):
        before, after = shape[:axis], shape[axis + 1 :]
        others = math.prod(before + after)
        if others > 0 and size % others == 0:
            nearby.append((*before, size // others, *after))
    return nearby


def _whole_numbers(argument: str, given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise InputError(
            f"{argument} is {given!r}. Give whole numbers, such as (8, 512)."
        ) from None
