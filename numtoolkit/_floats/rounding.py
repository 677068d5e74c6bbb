"""One exact rounder for every format, and errors in its units. Values are in float64 or wider."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from numtoolkit._floats.arrays import Array, namespace, same_value
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format

RoundingMode: TypeAlias = Literal[
    "nearest_even", "nearest_away", "toward_zero", "toward_positive", "toward_negative"
]
ROUNDING_MODES: tuple[RoundingMode, ...] = get_args(RoundingMode)

_EXPONENT_FIELD = 0x7FF << 52


def binade(values: Array) -> Array:
    """The largest power of two not above each magnitude; 0 for zero and float64's subnormals."""
    xp = namespace(values)
    if values.dtype == np.float64:
        return (xp.asarray(values).view(np.int64) & _EXPONENT_FIELD).view(np.float64)
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.ceil(np.abs(fraction)), exponent - 1)


def spacing(values: Array, fmt: Format) -> Array:
    """The gap between neighbours in `fmt` at each magnitude, never finer than its subnormals'.

    The binades go on past the format's largest number. The gap at NaN and infinity is not finite.
    """
    xp = namespace(values)
    if fmt.is_integer:
        return xp.ones_like(values)
    return xp.maximum(binade(values), fmt.smallest_normal) * fmt.epsilon


def round_to(
    values: Array,
    fmt: Format,
    rounding_mode: RoundingMode = "nearest_even",
    *,
    saturate: bool = False,
) -> Array:
    """Round float64 or wider `values` to numbers of `fmt`, once, keeping the carrier's dtype.

    Overflow follows IEEE 754, with NaN for infinity in a format that has none, and saturation in
    one that has neither. `saturate` clamps at both ends, infinities included. NaN stays NaN, and
    also marks a value outside an integer's range. Zero keeps its sign where the format has both.
    A format without zero gives its least number for any below it, but NaN from zero down.
    """
    xp = namespace(values)
    is_usual = xp is np and rounding_mode == "nearest_even" and values.dtype == np.float64
    if is_usual and fmt.has_negative_zero and fmt.precision < FLOAT32.precision:
        # A replay rounds short arrays a million times, so skip what cannot happen within range.
        binades = (values.view(np.int64) & _EXPONENT_FIELD).view(np.float64)
        if np.maximum.reduce(binades, None, initial=0.0) <= fmt.largest / 2:
            gap = np.maximum(binades, fmt.smallest_normal) * fmt.epsilon
            return np.rint(values / gap) * gap
    with np.errstate(all="ignore"):
        if fmt.is_integer:
            return _confine_integer(_to_whole(values, rounding_mode), fmt, saturate)
        if fmt is FLOAT64 and values.dtype == np.float64:
            rounded = values
        elif xp is np and fmt is FLOAT32 and rounding_mode == "nearest_even" and not saturate:
            return values.astype(np.float32).astype(values.dtype)
        else:
            # Scaling by a power of two is exact, so the only rounding is to a whole number.
            gap = xp.fmin(spacing(values, fmt), 2.0 ** (1024 - fmt.precision))
            rounded = _to_whole(values / gap, rounding_mode) * gap
        if not fmt.has_negative_zero:
            rounded = xp.where(rounded == 0, 0.0, rounded)
        if not fmt.has_zero:
            rounded = xp.where((values > 0) | saturate, xp.maximum(rounded, fmt.lowest), np.nan)
        if saturate or not fmt.has_nan:
            return xp.clip(rounded, fmt.lowest, fmt.largest)
        return _overflow(values, rounded, fmt, rounding_mode)


def _to_whole(values: Array, rounding_mode: RoundingMode) -> Array:
    xp = namespace(values)
    if rounding_mode == "nearest_away":
        whole = xp.trunc(values)
        return xp.where(xp.abs(values - whole) >= 0.5, whole + xp.sign(values), whole)
    return {
        "nearest_even": xp.rint,
        "toward_zero": xp.trunc,
        "toward_positive": xp.ceil,
        "toward_negative": xp.floor,
    }[rounding_mode](values)


def _confine_integer(whole: Array, fmt: Format, saturate: bool) -> Array:
    xp = namespace(whole)
    past_end = float(fmt.largest + 1)  # a power of two, so exact where the largest is not
    whole = xp.where(whole == 0, 0.0, whole)
    if saturate:
        return xp.clip(whole, float(fmt.lowest), xp.asarray(past_end, whole.dtype) - 1)
    return xp.where((whole >= float(fmt.lowest)) & (whole < past_end), whole, np.nan)


def _overflow(values: Array, rounded: Array, fmt: Format, rounding_mode: RoundingMode) -> Array:
    xp = namespace(values)
    too_large = xp.abs(rounded) > fmt.largest
    if xp is np and not too_large.any():
        return rounded
    beyond = xp.copysign(np.inf, values) if fmt.has_infinity else np.nan
    if not rounding_mode.startswith("nearest"):
        inward = {"toward_positive": values < 0, "toward_negative": values > 0}
        stops = xp.isfinite(values) & inward.get(rounding_mode, True)
        beyond = xp.where(stops, xp.copysign(fmt.largest, values), beyond)
    return xp.where(too_large, beyond, rounded)


def encode(rounded: Array, fmt: Format) -> Array:
    """Store numbers of `fmt`, as `round_to` returns them, in its dtype.

    A format without NaN stores zero in its place.
    """
    xp = namespace(rounded)
    with np.errstate(all="ignore"):
        if not fmt.has_nan:
            rounded = xp.where(rounded != rounded, 0.0, rounded)
        if fmt.is_integer:
            top = xp.asarray(fmt.largest, fmt.dtype)
            return xp.where(rounded >= float(fmt.largest + 1), top, rounded.astype(fmt.dtype))
        if fmt.dtype.itemsize < 4:
            rounded = rounded.astype(np.float32)  # exact, and every library converts from it
        return rounded.astype(fmt.dtype)


def is_exact_in(values: np.ndarray, fmt: Format) -> bool:
    """Return whether rounding to `fmt` leaves every value as it is. NaN may stay NaN."""
    return bool(same_value(round_to(values, fmt), values).all())


@dataclass(frozen=True)
class Store:
    format: Format
    rounding_mode: RoundingMode = "nearest_even"
    overflow: Literal["default", "clamp", "wrap"] = "default"

    def confine(self, values: Array) -> Array:
        """Apply the clamp or the wrap-around, without rounding to the format."""
        xp, fmt = namespace(values), self.format
        if fmt.is_bool:
            return (values != 0).astype(values.dtype)
        if self.overflow == "default":
            return values
        if not fmt.is_integer:
            return xp.clip(values, fmt.lowest, fmt.largest)
        lowest, past_end = float(fmt.lowest), xp.asarray(float(fmt.largest + 1), values.dtype)
        if self.overflow == "clamp":
            return xp.clip(values, lowest, past_end - 1)
        whole = xp.rint(values) if self.rounding_mode == "nearest_even" else xp.trunc(values)
        period = past_end - lowest
        wrapped = xp.mod(whole, period)
        wrapped = xp.where(wrapped >= past_end, wrapped - period, wrapped)
        return xp.where((values >= lowest) & (values <= past_end - 1), values, wrapped)

    def round(self, values: Array) -> Array:
        """The number that a correct kernel stores for each value; NaN where there is none."""
        return round_to(self.confine(values), self.format, self.rounding_mode)

    def admits(self, actual: Array, value: Array, bound: Array) -> Array:
        """Whether `actual` is what some number within `bound` of `value` would be stored as."""
        xp, fmt = namespace(actual, value), self.format
        bound = xp.where(xp.isfinite(value), bound, 0.0)
        if fmt.is_bool:
            return xp.where(actual == 0, abs(value) <= bound, (value != 0) | (bound > 0))
        if fmt.has_nan and not fmt.has_infinity:
            # NaN has no order, so the ends are compared as the infinities it stands for.
            ordered = replace(self, format=replace(fmt, has_infinity=True))
            low, high = ordered.round(value - bound), ordered.round(value + bound)
            may_be_nan = ~(xp.isfinite(low) & xp.isfinite(high))
        else:
            low, high = self.round(value - bound), self.round(value + bound)
            may_be_nan = value != value
        return ((low <= actual) & (actual <= high)) | (may_be_nan & (actual != actual))

    def matches(self, actual: Array, value: Array) -> Array:
        """Whether `actual` is `value`, correctly rounded. A zero's sign is not compared."""
        return same_value(actual, self.round(value))

    def has_no_answer(self, value: Array, bound: Array | None) -> Array | None:
        """Where the format cannot say the result: NaN without NaN, or past an integer's range.

        So it is from zero down in a format without zero: libraries differ on what to store there.
        None for a format that can say every result.
        """
        if not self.format.has_zero and self.overflow == "default":
            return value <= (0 if bound is None else bound)
        if self.format.has_nan:
            return None
        xp = namespace(value)
        if bound is None:
            return xp.isnan(self.round(value))
        bound = xp.where(xp.isfinite(value), bound, 0.0)
        with np.errstate(invalid="ignore"):
            return xp.isnan(self.round(value - bound)) | xp.isnan(self.round(value + bound))


def ulp_error(actual: Array, reference: Array, store: Store) -> Array:
    """`(actual - reference) / spacing`, with the output format's spacing at the reference.

    A NaN or infinity that the reference correctly rounds to counts 0. Any other mismatch with a
    non-finite side is infinite: negative if `actual` is below the reference, else positive.
    """
    xp = namespace(actual, reference)
    with np.errstate(all="ignore"):
        gap = spacing(reference, store.format)
        ulps = (actual - reference) / gap
        if xp is np and np.isfinite(ulps).all():
            return ulps
        # Two finite float64 numbers can overflow in their difference, but not once scaled.
        finite = xp.where(xp.isfinite(ulps), ulps, actual / gap - reference / gap)
        agrees = ~xp.isfinite(actual) & store.matches(actual, reference)
        special = xp.where(agrees, 0.0, xp.where(actual < reference, -np.inf, np.inf))
        return xp.where(xp.isfinite(actual) & xp.isfinite(reference), finite, special)


def hex_bits(value: Array, fmt: Format) -> str:
    """The bit pattern of one number of `fmt`, given in its own dtype or in a wider one."""
    stored = np.asarray(value)
    if stored.dtype != fmt.dtype and fmt.has_infinity:
        stored = np.array(float(stored), fmt.dtype)  # exact, and far quicker
    elif stored.dtype != fmt.dtype:
        stored = encode(stored.astype(np.longdouble), fmt)
    return f"0x{int(np.asarray(stored).view(fmt.bit_pattern)):0{2 * fmt.dtype.itemsize}x}"
