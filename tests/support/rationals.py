"""Rounding in exact fractions, written apart from the package so that it can judge it."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

FLOATS = (
    *("float64", "float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"),
)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
MODES = ("nearest_even", "nearest_away", "toward_zero", "toward_positive", "toward_negative")

_TO_WHOLE = {
    "nearest_even": round,
    "nearest_away": lambda v: math.floor(abs(v) + Fraction(1, 2)) * (1 if v > 0 else -1),
    "toward_zero": math.trunc,
    "toward_positive": math.ceil,
    "toward_negative": math.floor,
}


def dtype_of(name):
    return np.dtype("float32" if name == "tf32" else getattr(ml_dtypes, name, name))


def _limits(name):
    """Fraction bits, the smallest normal exponent, and the largest number."""
    if name == "tf32":
        return 10, -126, (2 - Fraction(1, 2**10)) * 2**127
    info = ml_dtypes.finfo(dtype_of(name))
    return info.nmant, info.minexp, Fraction(float(info.max))


def spacing_at(value, name):
    fraction_bits, lowest, _ = _limits(name)
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    return Fraction(2) ** ((max(exponent, lowest) if size else lowest) - fraction_bits)


def rounded(value, name, mode="nearest_even", clamp=False):
    """`value` as a number of the format `name`: exact, infinite, NaN, or None if it has none."""
    is_special = isinstance(value, float) and not math.isfinite(value)
    if name in INTEGERS:
        low, high = np.iinfo(name).min, np.iinfo(name).max
        whole = value if is_special else _TO_WHOLE[mode](Fraction(value))
        if clamp and whole == whole:
            return min(max(whole, low), high)
        return whole if low <= whole <= high else None
    has_nan, has_infinity = name != "float4_e2m1fn", "fn" not in name
    if value != value:
        return math.nan if has_nan else None
    largest, sign = _limits(name)[2], 1 if value > 0 else -1
    if not is_special:
        gap = spacing_at(value, name)
        result = _TO_WHOLE[mode](Fraction(value) / gap) * gap
        if abs(result) <= largest:
            return result
    inward = mode in ("toward_zero", "toward_negative" if sign > 0 else "toward_positive")
    if clamp or not has_nan or (inward and not is_special):
        return sign * largest
    return sign * math.inf if has_infinity else math.nan


def stored(values, name):
    """An array of numbers that `rounded` gave, with zero where it gave None."""
    if name in INTEGERS:
        return np.array([int(value or 0) for value in values], name)
    return np.array([float(value or 0) for value in values]).astype(dtype_of(name))


def numbers_of(array):
    """The elements as Python's own ints or floats, exactly."""
    return (array if array.dtype.kind in "iu" else array.astype(np.float64)).ravel().tolist()
