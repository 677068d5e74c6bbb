"""The number formats, each a small record. Code branches on properties, never on names."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from numtoolkit._errors import InputError, unknown


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Importing ml_dtypes can take longer than a small comparison, so it waits until needed."""
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


@dataclass(frozen=True, repr=False)
class Format:
    """A floating-point or integer format."""

    name: str
    storage: str  # the dtype's name: TF32 lives in float32, and the narrowest take a byte
    precision: int  # significant bits, the implicit one included
    lowest: float
    largest: float
    min_exponent: int = 0  # of the smallest normal number
    is_integer: bool = False
    has_infinity: bool = True
    has_nan: bool = True
    has_negative_zero: bool = True
    spare_bits: int = 0  # the high ones of a byte that an element does not fill

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self.storage)

    @property
    def is_bool(self) -> bool:
        return self.is_integer and self.largest == 1

    @property
    def has_zero(self) -> bool:
        """E8M0 holds only powers of two, and so has no sign either."""
        return self.lowest <= 0

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize - self.spare_bits

    @cached_property
    def epsilon(self) -> float:
        """The spacing at 1."""
        return 2.0 ** (1 - self.precision)

    @cached_property
    def unit_roundoff(self) -> float:
        """The largest relative error of one rounding to nearest. Integer arithmetic has none."""
        return 0.0 if self.is_integer else self.epsilon / 2

    @cached_property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @cached_property
    def smallest_subnormal(self) -> float:
        return 0.0 if self.is_integer else self.smallest_normal * self.epsilon

    @cached_property
    def bit_pattern(self) -> np.dtype[Any]:
        """The unsigned type of the same size."""
        return np.dtype(f"u{self.dtype.itemsize}")

    def reaching(self, largest: float) -> "Format":
        """A format with these digits and another upper end."""
        return replace(self, lowest=-largest, largest=largest, has_infinity=True, has_nan=True)

    def holds(self, other: "Format") -> bool:
        """Whether every finite number of `other` is also a number of this format."""
        in_range = self.lowest <= other.lowest and other.largest <= self.largest
        if self.is_integer:
            return other.is_integer and in_range
        as_fine = other.is_integer or self.smallest_subnormal <= other.smallest_subnormal
        return in_range and as_fine and self.precision >= other.precision


def _floating(name: str, precision: int, min_exponent: int, top: float, **traits: Any) -> Format:
    return Format(name, name, precision, -top, top, min_exponent, **traits)


def _integer(bits: int, is_signed: bool) -> Format:
    name, precision = f"{'' if is_signed else 'u'}int{bits}", bits - is_signed
    lowest, largest = -(1 << precision) if is_signed else 0, (1 << precision) - 1
    traits: dict[str, Any] = {"is_integer": True, "spare_bits": -bits % 8, **_FNUZ, **_FINITE}
    return Format(name, name, precision, lowest, largest, **traits)


_FNUZ = {"has_infinity": False, "has_negative_zero": False}
_FINITE = {"has_infinity": False, "has_nan": False}
FLOAT64 = _floating("float64", 53, -1022, (2 - 2.0**-52) * 2.0**1023)
FLOAT32 = _floating("float32", 24, -126, (2 - 2.0**-23) * 2.0**127)
TF32 = replace(_floating("tf32", 11, -126, (2 - 2.0**-10) * 2.0**127), storage="float32")
FLOAT16 = _floating("float16", 11, -14, 65504.0)
BFLOAT16 = _floating("bfloat16", 8, -126, (2 - 2.0**-7) * 2.0**127)
INT64 = _integer(64, True)
BOOL = replace(_integer(1, False), name="bool", storage="bool")

FLOAT4 = _floating("float4_e2m1fn", 2, 0, 6.0, spare_bits=4, **_FINITE)
FORMATS = {
    fmt.name: fmt
    for fmt in (
        FLOAT64,
        FLOAT32,
        TF32,
        FLOAT16,
        BFLOAT16,
        _floating("float8_e4m3fn", 4, -6, 448.0, has_infinity=False),
        _floating("float8_e5m2", 3, -14, 57344.0),
        _floating("float8_e4m3fnuz", 4, -7, 240.0, **_FNUZ),
        _floating("float8_e5m2fnuz", 3, -15, 57344.0, **_FNUZ),
        FLOAT4,
        *(_integer(bits, is_signed) for is_signed in (True, False) for bits in (8, 16, 32, 64)),
        BOOL,
        _floating("float6_e2m3fn", 4, 0, 7.5, spare_bits=2, **_FINITE),
        _floating("float6_e3m2fn", 3, -2, 28.0, spare_bits=2, **_FINITE),
        replace(_floating("float8_e8m0fnu", 1, -127, 2.0**127, **_FNUZ), lowest=2.0**-127),
        *(_integer(4, is_signed) for is_signed in (True, False)),
    )
}

# Compared without case, underscores or a library's prefix. "float" is C's and PyTorch's.
_SPELLINGS = {
    "float64": "f64 fp64 double <f8",
    "float32": "f32 fp32 float single <f4",
    "tf32": "tfloat32 tensorfloat32",
    "float16": "f16 fp16 half mlfloat16 <f2",
    "bfloat16": "bf16 bhalf nvbfloat16 hipbfloat16 bfp16",
    "float8_e4m3fn": "e4m3 e4m3fn f8e4m3 f8e4m3fn fp8e4m3 fp8e4m3fn nvfp8e4m3 floate4m3 "
    "float8e4nv fp8e4nv",
    "float8_e5m2": "e5m2 f8e5m2 fp8e5m2 nvfp8e5m2 floate5m2 float8e5 fp8e5",
    "float8_e4m3fnuz": "e4m3fnuz f8e4m3fnuz fp8e4m3fnuz float8e4b8 fp8e4b8",
    "float8_e5m2fnuz": "e5m2fnuz f8e5m2fnuz fp8e5m2fnuz float8e5b16 fp8e5b16",
    "float4_e2m1fn": "e2m1 fp4 float4 f4e2m1 f4e2m1fn fp4e2m1 float4e2m1",
    "float6_e2m3fn": "e2m3 e2m3fn f6e2m3 f6e2m3fn fp6e2m3 float6e2m3 nvfp6e2m3 floate2m3",
    "float6_e3m2fn": "e3m2 e3m2fn f6e3m2 f6e3m2fn fp6e3m2 float6e3m2 nvfp6e3m2 floate3m2",
    "float8_e8m0fnu": "e8m0 e8m0fnu ue8m0 f8e8m0 f8e8m0fnu fp8e8m0 float8e8m0 nvfp8e8m0 floatue8m0",
    # Not i4 and u4, which have 32 bits in NumPy.
    "int4": "s4 int4b",
    "uint4": "uint4b",
    "int8": "i8 s8 char",
    "int16": "i16 s16 short",
    "int32": "i32 s32 int",
    "int64": "i64 s64 long",
    "uint8": "u8 uchar",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "bool": "boolean pred i1 int1",
}
_BY_SPELLING = {
    spelling: FORMATS[name]
    for name, spellings in _SPELLINGS.items()
    for spelling in (name.replace("_", ""), *spellings.split())
}


@cache
def _format_stored_as(dtype: np.dtype[Any]) -> Format | None:
    return FORMATS.get(dtype.name)


def format_of(dtype: Any) -> Format:
    """The format of a NumPy, JAX, PyTorch or Triton dtype, or of its name in any spelling."""
    if isinstance(dtype, Format):
        return dtype
    if isinstance(dtype, np.dtype) and (fmt := _format_stored_as(dtype)):
        return fmt
    if isinstance(dtype, str) or type(dtype).__module__.split(".")[0] in ("torch", "triton"):
        return _format_named(str(dtype))
    with suppress(TypeError, ValueError):
        if dtype is not None and (fmt := _format_stored_as(dtype := np.dtype(dtype))):
            return fmt
    raise InputError(
        f"The dtype {dtype} is not supported. Convert the values to one of: {', '.join(FORMATS)}."
    )


@lru_cache(maxsize=256)
def _format_named(name: str) -> Format:
    bare = name.strip().lower().replace("::", ".").rpartition(".")[2].removesuffix("_t")
    bare = bare.replace("_", "").replace("-", "")
    # PyTorch's and TensorRT's C++ constants start with k, and TensorFlow's with DT_.
    for spelling in (bare, bare.removeprefix("k"), bare.removeprefix("dt")):
        if spelling in _BY_SPELLING:
            return _BY_SPELLING[spelling]
    raise unknown("dtype", name, FORMATS)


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
