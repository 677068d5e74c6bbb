"""How a kernel's result becomes its output: a format, a rounding mode and an overflow rule."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from numtoolkit._floats.arrays import Array, namespace, same_value
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import RoundingMode, round_to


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
