"""A chart as plain data, which matplotlib draws for users and SVG for pages and widgets.

One palette serves light and dark pages: small errors fade into whatever is behind them. Blue
against orange and red survives every common colour blindness. NaN and infinity have shapes too.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from numtoolkit._measure.elements import Measure

Ticks = tuple[tuple[float, str], ...]
Kind = Literal["line", "dashes", "band", "bars", "dots", "cross", "triangle", "ring"]
_LOG_LIMIT = 1e300  # a margin beyond this would overflow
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
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def power(base: int, exponent: int) -> str:
    """Return the power as text: in full, while that is short."""
    if 0.01 <= float(base) ** exponent <= 10_000:
        return f"{base**exponent:,g}"
    return f"{base}{str(exponent).translate(_SUPERSCRIPTS)}"


def short(value: float) -> str:
    plain = f"{value:.0f}" if 10 <= abs(value) < 1e5 else f"{value + 0:.2g}"
    return plain.replace("e+", "e").replace("e0", "e").replace("e-0", "e-").replace("-", "−")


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
        """Return places along the colour bar: from -1 to 1 if signed, else from 0."""
        sizes = np.clip(np.abs(values), self.low, self.high)
        logs = (np.log(sizes) - np.log(self.low)) / (np.log(self.high) - np.log(self.low))
        lengths = np.where(np.abs(values) > self.low, _QUIET + (1 - _QUIET) * logs, 0)
        return np.asarray(np.copysign(lengths, values))

    def colours(self, values: np.ndarray) -> np.ndarray:
        """Return RGBA bytes."""
        colours = _shade(self.position(values), self.palest)
        colours[np.isinf(values)], colours[np.isnan(values)] = _INFINITE, _NAN
        return colours

    def bar(self) -> np.ndarray:
        """Return the colour bar, from its low end up."""
        return _shade(np.linspace(-1 if self.is_signed else 0, 1, 200), self.palest)

    def ticks(self, ends_only: bool) -> list[tuple[float, str]]:
        """Return the position and label of each tick."""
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


def _round_step(rough: float) -> float:
    decade = 10.0 ** math.floor(math.log10(rough))
    return next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)


@dataclass(frozen=True)
class Axis:
    label: str
    start: float  # at the left, or at the bottom
    end: float
    ticks: Ticks = ()
    is_log: bool = False
    is_index: bool = False

    @classmethod
    def indices(cls, label: str, part: range, most_ticks: int = 6) -> "Axis":
        """Return an axis whose ticks fall on powers of two, as tile boundaries do."""
        room = most_ticks - (part.stop > 100_000)
        step = 1 << max(0, math.ceil(math.log2(len(part) / room)))
        ticks = range(-(-part.start // step) * step, part.stop, step)
        labelled = tuple((float(tick), f"{tick:,}") for tick in ticks)
        return cls(label, part.start - 0.5, part.stop - 0.5, labelled, is_index=True)

    @classmethod
    def linear(cls, label: str, low: float, high: float) -> "Axis":
        low, high = max(low, -_LOG_LIMIT), min(high, _LOG_LIMIT)
        margin = max(0.08 * (high - low), 1e-3 * max(abs(low), abs(high)), 1 / _LOG_LIMIT)
        margin = margin if high or low else 1
        low, high = low - margin, high + margin
        step = _round_step((high - low) / 6)
        ticks = (k * step for k in range(math.ceil(low / step), math.floor(high / step) + 1))
        return cls(label, low, high, tuple((t, f"{t:,.6g}".replace("-", "−")) for t in ticks))

    @classmethod
    def logarithmic(cls, label: str, low: float, high: float) -> "Axis":
        first, last = np.log10(np.clip([low, high], 1 / _LOG_LIMIT, _LOG_LIMIT)).tolist()
        margin = min(max(0.06 * (last - first), (1.1 - (last - first)) / 2), 5)
        first, last = first - margin, last + margin
        step = max(1, round(_round_step((last - first) / 7)))
        exponents = range(math.ceil(first / step) * step, math.floor(last) + 1, step)
        ticks = [(10.0**e, power(10, e)) for e in exponents]
        if last - first < 2 and first > -3 and last < 5:
            between = (f * 10.0**e for e in range(-3, 5) for f in (2, 5))
            ticks += [(t, f"{t:,g}") for t in between if first <= math.log10(t) <= last]
        return cls(label, 10**first, 10**last, tuple(sorted(ticks)), is_log=True)

    def fraction(self, values: np.ndarray | float) -> np.ndarray:
        """Return how far along the axis each value lies, within its ends. NaN stays NaN."""
        low, high = sorted((self.start, self.end))
        points = np.clip(np.asarray(values, float), low, high)
        place = np.log if self.is_log else np.asarray
        start, end = place(self.start), place(self.end)
        return np.asarray((place(points) - start) / (end - start))


@dataclass(frozen=True, eq=False)
class Series:
    kind: Kind
    label: str  # in the legend, unless empty
    colour: str | None  # None for that of the text
    x: np.ndarray
    y: np.ndarray
    extra: np.ndarray | float = 1.0  # a band's other edge, a bar's width or a dot's opacity


@dataclass(frozen=True, eq=False)
class Cells:
    """A heatmap. The last row and column may reach past the axes' ends."""

    values: np.ndarray
    scale: Scale
    label: str
    size: tuple[int, int]  # of a cell, in rows and columns of the tensor


@dataclass(frozen=True, eq=False)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: tuple[Series, ...] = ()
    cells: Cells | None = None
    note: str = ""  # under the title
    message: str = ""  # across the middle, where there is nothing to draw

    @classmethod
    def blank(cls, title: str, message: str) -> "Chart":
        return cls(title, Axis("", 0, 1), Axis("", 0, 1), message=message)

    @property
    def legend(self) -> list[Series]:
        return [series for series in self.series if series.label and np.isfinite(series.y).any()]

    @property
    def is_strip(self) -> bool:
        """Whether it needs little height."""
        return not self.y.ticks
