"""One palette for light and dark pages: small errors fade into whatever is behind them.

Blue against orange and red survives every common colour blindness. NaN and infinity also have
shapes of their own.
"""

import math
from dataclasses import dataclass

import numpy as np

from numtoolkit._measure.measures import Measure
from numtoolkit.plots._numbers import power, short

BLUE, ORANGE, GREY, GREEN = "#3b8bd6", "#e8701a", "#8a8f98", "#12a37f"

_STOPS = np.array([0, 1 / 3, 2 / 3, 1])
_ABOVE = np.array(
    [(245, 190, 70, 52), (245, 160, 40, 150), (238, 100, 25, 240), (205, 20, 45, 255)]
)
_BELOW = np.array(
    [(95, 200, 230, 52), (60, 170, 225, 150), (45, 120, 230, 240), (80, 60, 215, 255)]
)
_HARMLESS, _NAN, _INFINITE = (128, 134, 144, 14), (138, 143, 152, 255), (18, 163, 127, 255)
_SHADES = 32
_LEAST_TOP = 100.0
_QUIET = 0.08  # the share of each half of a colour bar that stands for harmless errors


@dataclass(frozen=True)
class Scale:
    """Logarithmic from `low` to `high`. Sizes up to `low` are not coloured."""

    low: float
    high: float
    is_signed: bool
    palest: float = 0.0  # where on the ramp of colours `low` lies

    @classmethod
    def of(cls, measure: Measure, values: np.ndarray) -> "Scale":
        sizes = np.abs(values[np.isfinite(values)])
        high = min(float(sizes.max(initial=0)), 1e300)
        if measure.harmless is not None:
            # A healthy kernel's few ULPs stay pale, even when nothing is worse.
            # Past a budget or a tolerance, though, the least excess must stand out.
            palest = 0.0 if measure.is_signed else 0.4
            return cls(measure.harmless, max(high, _LEAST_TOP), measure.is_signed, palest)
        high = max(high, 1e-300) if high else 1.0
        least = float(sizes.min(initial=high, where=sizes > 0))
        return cls(min(max(least / 2, high / 1e4), high / 100), high, measure.is_signed)

    def position(self, values: np.ndarray) -> np.ndarray:
        """Along the colour bar: from -1 to 1 if signed, else from 0."""
        sizes = np.clip(np.abs(values), self.low, self.high)
        logs = (np.log(sizes) - np.log(self.low)) / (np.log(self.high) - np.log(self.low))
        lengths = np.where(np.abs(values) > self.low, _QUIET + (1 - _QUIET) * logs, 0)
        return np.asarray(np.copysign(lengths, values))

    def colours(self, values: np.ndarray) -> np.ndarray:
        """RGBA bytes."""
        colours = _shade(self.position(values), self.palest)
        colours[np.isinf(values)], colours[np.isnan(values)] = _INFINITE, _NAN
        return colours

    def bar(self) -> np.ndarray:
        """The colour bar, from its low end up."""
        return _shade(np.linspace(-1 if self.is_signed else 0, 1, 200), self.palest)

    def ticks(self, ends_only: bool) -> list[tuple[float, str]]:
        """(position, label)."""
        first, last = math.ceil(math.log10(3 * self.low)), math.floor(math.log10(self.high))
        step = -(-(last - first + 1) // (3 if self.is_signed else 5))
        found = [
            (float(self.position(np.array(10.0**exponent))), power(10, exponent))
            for exponent in reversed(range(last, first - 1, -step))
        ]
        found = found[-1:] if ends_only else found
        if not self.is_signed:
            return [(0, f"≤ {short(self.low)}"), *found]
        below = [(-position, f"−{text}") for position, text in reversed(found)]
        return [*below, (0, f"±{self.low:g}"), *((p, f"+{text}") for p, text in found)]


def _shade(positions: np.ndarray, palest: float) -> np.ndarray:
    steps = np.linspace(palest, 1, _SHADES)
    above, below = (
        np.stack([np.interp(steps, _STOPS, channel) for channel in ramp.T], axis=-1)
        for ramp in (_ABOVE, _BELOW)
    )
    palette = np.vstack([below[::-1], _HARMLESS, above]).round().astype(np.uint8)
    lengths = (np.abs(positions) - _QUIET) / (1 - _QUIET)
    shades = np.where(lengths >= 0, np.minimum(np.floor(lengths * _SHADES) + 1, _SHADES), 0)
    return np.asarray(palette[_SHADES + np.copysign(shades, positions).astype(int)])
