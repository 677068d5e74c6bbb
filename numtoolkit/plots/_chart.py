"""A chart as plain data, which matplotlib draws for users and SVG for pages and widgets."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from numtoolkit.plots._colours import Scale
from numtoolkit.plots._numbers import power

Ticks = tuple[tuple[float, str], ...]
Kind = Literal["line", "dashes", "band", "bars", "dots", "cross", "triangle", "ring"]
_LOG_LIMIT = 1e300  # a margin beyond this would overflow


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
    def indices(cls, label: str, part: slice, most_ticks: int = 6) -> "Axis":
        """Ticks fall on powers of two, as tile boundaries do."""
        room = most_ticks - (part.stop > 100_000)
        step = 1 << max(0, math.ceil(math.log2((part.stop - part.start) / room)))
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
        """How far along the axis each value lies, kept within its ends. NaN stays NaN."""
        points = np.clip(
            np.asarray(values, float), min(self.start, self.end), max(self.start, self.end)
        )
        place = np.log if self.is_log else np.asarray
        return np.asarray(
            (place(points) - place(self.start)) / (place(self.end) - place(self.start))
        )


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
