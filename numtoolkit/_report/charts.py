"""Charts as plain data, which matplotlib draws for users, and SVG for pages and widgets.

One palette serves light and dark pages: small errors fade into whatever is behind them. Blue
against orange and red survives every common colour blindness. NaN and infinity have shapes too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from numtoolkit._measure import pooling
from numtoolkit._measure.elements import ULPS, Elements, Measure
from numtoolkit._measure.pooling import ByMagnitude, Histogram, Profile, View, WorstGrid
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.located import Located
from numtoolkit._wording import amount, counted

Ring = tuple[str, tuple[int, ...]]  # the label and the index of an element to circle
Kind = Literal["line", "dashes", "band", "bars", "dots", "cross", "triangle", "ring"]
_LOG_LIMIT = 1e300  # a margin beyond this would overflow
BLUE, ORANGE, GREY, GREEN = "#3b8bd6", "#e8701a", "#8a8f98", "#12a37f"
TITLE = "Where the errors are"
_MOST_TERMS = 1 << 20
FEW_POINTS = 48  # up to so many on a line are marked
_EMPTY, _INSIDE, _OUTSIDE = "The tensor is empty.", "within the budget", "outside the budget"
_MOST_MARKS = (8, 20)  # shapes down and across, which must not run into one another

_ABOVE = [(245, 190, 70, 52), (245, 160, 40, 150), (238, 100, 25, 240), (205, 20, 45, 255)]
_BELOW = [(95, 200, 230, 52), (60, 170, 225, 150), (45, 120, 230, 240), (80, 60, 215, 255)]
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
        colours = self._shade(self.position(values))
        colours[np.isinf(values)], colours[np.isnan(values)] = _INFINITE, _NAN
        return colours

    def bar(self) -> np.ndarray:
        """Return the colour bar, from its low end up."""
        return self._shade(np.linspace(-1 if self.is_signed else 0, 1, 200))

    def _shade(self, positions: np.ndarray) -> np.ndarray:
        steps, stops = np.linspace(self.palest, 1, _SHADES), np.linspace(0, 1, len(_ABOVE))
        ramps = np.apply_along_axis(lambda c: np.interp(steps, stops, c), 1, [_ABOVE, _BELOW])
        palette = np.vstack([ramps[1, ::-1], _HARMLESS, ramps[0]]).round().astype(np.uint8)
        lengths = (np.abs(positions) - _QUIET) / (1 - _QUIET)
        shades = np.clip(np.floor(lengths * _SHADES) + 1, 0, _SHADES)
        return palette[_SHADES + np.copysign(shades, positions).astype(int)]

    def ticks(self, ends_only: bool) -> list[tuple[float, str]]:
        """Return the position and label of each tick."""
        first, last = math.ceil(math.log10(3 * self.low)), math.floor(math.log10(self.high))
        step = -(-(last - first + 1) // (3 if self.is_signed else 5))
        exponents = range(last, first - 1, -step)[: 1 if ends_only else None][::-1]
        found = [(float(self.position(np.array(10.0**e))), power(10, e)) for e in exponents]
        if not self.is_signed:
            return [(0, f"≤ {short(self.low)}"), *found]
        below = [(-position, f"−{text}") for position, text in reversed(found)]
        return [*below, (0, f"±{self.low:g}"), *((p, f"+{text}") for p, text in found)]


def _round_step(rough: float) -> float:
    decade = 10.0 ** math.floor(math.log10(rough))
    return next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)


@dataclass(frozen=True)
class Axis:
    label: str
    start: float  # at the left, or at the bottom
    end: float
    ticks: Sequence[tuple[float, str]] = ()
    is_log: bool = False
    is_index: bool = False

    @classmethod
    def indices(cls, label: str, part: range, most_ticks: int = 6) -> "Axis":
        """Return an axis whose ticks fall on powers of two, as tile boundaries do."""
        room = most_ticks - (part.stop > 100_000)
        step = 1 << max(0, math.ceil(math.log2(len(part) / room)))
        ticks = range(-(-part.start // step) * step, part.stop, step)
        labelled = [(float(tick), f"{tick:,}") for tick in ticks]
        return cls(label, part.start - 0.5, part.stop - 0.5, labelled, is_index=True)

    @classmethod
    def linear(cls, label: str, low: float, high: float) -> "Axis":
        low, high = max(low, -_LOG_LIMIT), min(high, _LOG_LIMIT)
        margin = max(0.08 * (high - low), 1e-3 * max(abs(low), abs(high)), 1 / _LOG_LIMIT)
        margin = margin if high or low else 1
        low, high = low - margin, high + margin
        step = _round_step((high - low) / 6)
        ticks = (k * step for k in range(math.ceil(low / step), math.floor(high / step) + 1))
        return cls(label, low, high, [(t, f"{t:,.6g}".replace("-", "−")) for t in ticks])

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
        return cls(label, 10**first, 10**last, sorted(ticks), is_log=True)

    @property
    def near_end(self) -> float:
        """Where to mark what has no place on the axis."""
        if self.is_log:
            return float(self.end * (self.start / self.end) ** 0.04)
        return 0.95 * self.end + 0.05 * self.start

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
    extra: np.ndarray | float = 1.0  # the width of a bar or a band, or a dot's opacity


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
    series: Sequence[Series] = ()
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


def _marked(flagged: np.ndarray) -> np.ndarray:
    """Return the indices of flagged cells: of those in a neighbourhood, only the middle one."""
    cells, steps = np.argwhere(flagged), -(-np.array(flagged.shape) // _MOST_MARKS[-flagged.ndim :])
    cells = cells[np.argsort(np.abs(cells % steps - steps // 2).sum(axis=1), kind="stable")]
    return cells[np.unique(cells // steps, axis=0, return_index=True)[1]]


def heatmap_chart(
    pool: WorstGrid, ring: Ring | None, title: str = TITLE, scale: Scale | None = None
) -> Chart:
    view = pool.view
    if not all(view.box):
        return Chart.blank(title, _EMPTY)
    values, scale = pool.worst, scale or Scale.of(pool.measure, pool.worst)
    x = Axis.indices(f"axis {view.columns}", view.box[view.columns], 8)
    y = Axis("", 0.5, -0.5)
    if view.rows is not None:
        up = Axis.indices(f"axis {view.rows}", view.box[view.rows])
        y = replace(up, start=up.end, end=up.start)
    size = (1 if view.rows is None else pool.steps[view.rows], pool.steps[view.columns])

    def marks(flagged: np.ndarray) -> np.ndarray:
        corners = (y.end, x.start) + _marked(flagged) * size
        return (corners + np.minimum(corners + size, (y.start, x.end))).T[::-1] / 2

    series = [
        Series("cross", "NaN", None, *marks(np.isnan(values))),
        Series("triangle", "infinite", None, *marks(np.isinf(values))),
    ]
    if ring and all(i in p for p, i in zip(view.box, ring[1], strict=True)):
        row = 0 if view.rows is None else ring[1][view.rows]
        series += [Series("ring", ring[0], None, *np.array([[ring[1][view.columns]], [row]]))]
    is_clean = pool.measure.harmless is not None and bool((np.abs(values) <= scale.low).all())
    message = f"Nothing to show: no element is above {scale.low:g}." if is_clean else ""
    cells = Cells(values, scale, pool.measure.label, size)
    return Chart(title, x, y, series, cells, _pooling_note(pool), "" if ring else message)


def worst_ring(errors: Comparison, measure: Measure) -> Ring | None:
    """Return a ring around the worst element, if the measure is in ULPs as its rank is."""
    if errors.max_ulp <= 0.5 or not errors.shape or not measure.is_signed:
        return None
    worst = errors.worst[0]
    size = f", {amount(worst.ulps)} ULP".replace("-", "−") if math.isfinite(worst.ulps) else ""
    return f"worst: {list(worst.index)}{size}", worst.index


def _pooling_note(pool: WorstGrid) -> str:
    if math.prod(pool.steps) == 1:
        return "One cell is one element."
    shown = [pool.steps[axis] for axis in pool.view.shown]
    hidden = [a for a, step in enumerate(pool.steps) if a not in pool.view.shown and step > 1]
    parts = [f"of {' × '.join(f'{step:,}' for step in shown)} elements"] if max(shown) > 1 else []
    if hidden:
        parts += [f"over all of {'axes' if hidden[1:] else 'axis'} {', '.join(map(str, hidden))}"]
    return f"Each cell shows the worst {', '.join(parts)}."


def _bar_chart(
    title: str, note: str, width: float, *groups: tuple[str, str, np.ndarray, float]
) -> Chart:
    """Return the bars of histograms, each given by its label, colour, counts and shift."""
    counts = np.max([counts for _, _, counts, _ in groups], axis=0)
    if not counts.any():
        return Chart.blank(title, _EMPTY)
    octaves = np.arange(-pooling.TOP_OCTAVE, pooling.TOP_OCTAVE + 1)
    reach = int(np.abs(octaves[counts[:-2] > 0]).max(initial=4))
    step = -(-reach // (3 if counts[-2:].any() or reach > 9 else 4))
    # Octave k ends at 2**(k - 1) ULP, which is k + 0.5 along the axis.
    ticks = [(k + 0.5, power(2, k - 1)) for k in range(step, reach + 1, step)]
    ticks = [*((-x, f"−{text}") for x, text in reversed(ticks)), (0.0, "0"), *ticks]
    beyond = reach + 0.5 + 0.28 * reach * np.cumsum(counts[-2:] > 0)  # the two bins after them
    ticks += compress(zip(beyond, ("∞", "NaN"), strict=True), counts[-2:])
    places, margin = np.append(octaves, beyond), 0.08 * reach + 0.3
    x = Axis("error (ULP)", -reach - 0.5 - margin, beyond[-1] + margin, ticks)
    y = Axis.logarithmic("elements", 0.7, max(float(counts.max()), 10))
    y = replace(y, start=0.6, ticks=[tick for tick in y.ticks if tick[0] >= 1])
    series = [
        Series("bars", label, colour, places[heights > 0] + shift, heights[heights > 0], width)
        for label, colour, heights, shift in groups
    ]
    return Chart(title, x, y, series, note=note)


def histogram_chart(histogram: Histogram, has_budget: bool) -> Chart:
    outside = histogram.outside * has_budget
    inside = histogram.everything - outside
    # Stacking misleads on a logarithmic axis, so the shorter bar stands in front.
    bars = [(_INSIDE if has_budget else "", BLUE, inside, 0), (_OUTSIDE, ORANGE, outside, 0)]
    bars += [("", BLUE, inside * (inside < outside), 0)]
    note = "The middle bar is within half a ULP."
    return _bar_chart("How large the errors are", note, 0.86, *bars)


def expected_chart(kernel: Histogram, expected: Histogram) -> Chart:
    ours = "kernel", BLUE, kernel.everything, -0.22
    theirs = "expected values", ORANGE, expected.everything, 0.22
    note = "Both are measured against the reference."
    return _bar_chart("The kernel and the test’s expected values", note, 0.42, ours, theirs)


def _limit(label: str, height: float, x: Axis) -> Series:
    return Series("dashes", label, GREY, np.array([x.start, x.end]), np.full(2, height))


def _crosses(places: np.ndarray, is_broken: np.ndarray, y: Axis) -> Series:
    """Return marks along the top where a line is broken."""
    x = places[_marked(is_broken)[:, 0]]
    return Series("cross", "NaN or infinite", None, x, np.full(len(x), y.near_end))


def magnitude_chart(spread: ByMagnitude, has_budget: bool) -> Chart:
    title = "Error against magnitude"
    sizes, ulps, outside, counts = spread.dots((56, 28))
    if not len(sizes):
        nothing = "No finite error has a non-zero reference."
        return Chart.blank(title, nothing if spread.left_out else _EMPTY)
    x = Axis.logarithmic("|reference|", sizes.min(), sizes.max())
    y = Axis.logarithmic("|error| (ULP)", ByMagnitude.FLOOR, max(ulps.max(), 4))
    outside &= has_budget
    faintest = np.where(outside, 0.7, 0.45)
    opacity = faintest + (1 - faintest) * (np.log(counts + 1) / np.log(counts.max() + 1))
    groups = ((_INSIDE if has_budget else "", BLUE, ~outside), (_OUTSIDE, ORANGE, outside))
    dots = [Series("dots", name, hue, sizes[on], ulps[on], opacity[on]) for name, hue, on in groups]
    note = "Stronger dots hold more elements."
    if spread.left_out:
        note = f"Not shown: {counted(spread.left_out, 'element')} at zero, NaN or infinity."
    return Chart(title, x, y, [*dots, _limit("½ ULP", 0.5, x)], note=note)


def profiles_of(elements: Elements, measure: Measure) -> list[Profile]:
    return [Profile(elements.shape, axis, 160, measure) for axis in elements.long_axes]


def profile_chart(profile: Profile, size: int) -> Chart:
    title, is_in_ulps = f"Error along axis {profile.axis}", profile.measure is ULPS
    if not size:
        return Chart.blank(title, _EMPTY)
    places, worst, mean, broken = profile.lines()
    x = Axis.indices(f"axis {profile.axis}", range(profile.length))
    label, unit = ("|error| (ULP)", " ULP") if is_in_ulps else (profile.measure.label, "")
    y = Axis.logarithmic(label, ByMagnitude.FLOOR, max(np.nan_to_num(worst).max(), 4))
    series = [Series("line", "worst", ORANGE, places, np.maximum(worst, ByMagnitude.FLOOR))]
    if size > len(places):
        series += [Series("line", "mean", BLUE, places, np.maximum(mean, ByMagnitude.FLOOR))]
    limit = _limit("½ ULP", 0.5, x) if is_in_ulps else _limit("budget", 1, x)
    note = f"Each point covers {profile.step:,} indices. " if profile.step > 1 else ""
    note += f"Below ⅛{unit} is drawn at ⅛."
    return Chart(title, x, y, [*series, limit, _crosses(places, broken, y)], note=note)


def bisection_chart(shrunk: Bisection) -> Chart:
    title = "Bisection"
    if not shrunk.steps:
        return Chart.blank(title, "No step made the case smaller.")
    size = sum(tensor.size for tensor in shrunk.original.inputs.values())
    steps = [(0, size, np.nan), *((s.calls, s.elements, s.nonzero) for s in shrunk.steps)]
    calls, elements, nonzero = np.array(steps).T
    x = Axis.indices("calls", range(int(calls[-1]) + 1))
    margin = 0.02 * (x.end - x.start)
    x = Axis(x.label, x.start - margin, x.end + margin, x.ticks)
    series = [
        Series("line", label, colour, calls.repeat(2)[1:], np.maximum(counts, 1).repeat(2)[:-1])
        for label, colour, counts in (("not zero", ORANGE, nonzero), ("all", BLUE, elements))
    ]
    note = f"From {size:,} to {counted(int(elements[-1]), 'element')}."
    y = Axis.logarithmic("input elements", 1, max(size, 10))
    return Chart(title, x, y, series, note=note)


def _pooled(values: np.ndarray, part: range) -> tuple[np.ndarray, np.ndarray, int]:
    """Return each run's place and largest value, or NaN for a gap; and the length of a run."""
    pool = WorstGrid(View((part,), None, 0), ULPS, (1, 360))
    pool.add((part,), pooling.to_keys(values))
    return pool.middles, np.where(np.isfinite(pool.worst), pool.worst, np.nan)[0], pool.steps[0]


def row_chart(row: np.ndarray, axis: int, part: range, selected: int, measure: Measure) -> Chart:
    """Return the errors in a part of a row, with a ring around one."""
    places, errors, step = _pooled(row, part)
    finite, error = np.nan_to_num(errors), row[part.index(selected)]
    y = Axis.linear(measure.label, min(finite.min(), -1), max(finite.max(), 1))
    x = Axis.indices(f"axis {axis}", part, 8)
    ring = np.array([[selected], [error if np.isfinite(error) else y.near_end]])
    budget = Series("band", "budget", GREY, np.array([x.start + x.end]) / 2, np.ones(1), len(part))
    series = [] if measure is ULPS else [budget]
    series += [Series("line", "error", BLUE, places, errors), _crosses(places, np.isnan(errors), y)]
    note = f"Its row, showing the worst of every {step:,} elements." if step > 1 else "Its row."
    return Chart("", x, y, [*series, Series("ring", "this element", None, *ring)], note=note)


def terms_chart(inputs: Mapping[str, np.ndarray]) -> Chart:
    """Return the terms that were reduced to an element. The first input sets the axis."""
    sizes = [terms.size for terms in inputs.values()]
    if not all(sizes):
        return Chart.blank("", "It has no terms.")
    parts = [range(min(size, _MOST_TERMS)) for size in sizes]
    firsts = (terms.flat[:_MOST_TERMS].astype(np.float64) for terms in inputs.values())
    places, lines, (step, *_) = zip(*map(_pooled, firsts, parts), strict=True)
    values = np.concatenate(lines)
    y = Axis.linear("value", float(np.nan_to_num(values).min()), float(np.nan_to_num(values).max()))
    drawn = zip(inputs, (BLUE, ORANGE, GREEN, GREY), places, lines, strict=False)
    series = [Series("dots" if step > 1 else "line", *one) for one in drawn]
    series += [_crosses(np.concatenate(places), np.isnan(values), y)]
    note = "Its terms" if sizes[0] <= _MOST_TERMS else f"Its first {_MOST_TERMS:,} terms"
    note += f", showing the largest of every {step:,}." if step > 1 else "."
    return Chart("", Axis.indices("position", parts[0], 8), y, series, note=note)


def model_charts(located: Located) -> list[Chart]:
    """Return a chart of each call's own error beside that carried so far, unless all are exact."""
    errors = np.array([(row.own, row.carried) for row in located._rows]).reshape(-1, 2)
    is_drawn = np.isfinite(errors) & (errors > 0)
    if len(errors) < 2 or not is_drawn.any():
        return []
    y = Axis.logarithmic("relative error", errors[is_drawn].min(), 2 * errors[is_drawn].max())
    places = np.arange(len(errors), dtype=float)
    own, carried = np.where(is_drawn, errors, np.nan).T
    blamed = {culprit.name for culprit in located.culprits}
    is_blamed = np.array([row.name in blamed for row in located._rows])
    is_broken = ~np.isfinite(errors[:, 0])
    marked = np.where(is_broken, y.near_end, np.nan_to_num(own, nan=y.start))
    series = (
        Series("line", "carried so far", BLUE, places, carried),
        Series("dots", "the part’s own", ORANGE, places, own),
        Series("cross", "makes NaN or infinity", None, places[is_broken], marked[is_broken]),
        Series("ring", "culprit", None, places[is_blamed], marked[is_blamed]),
    )
    x = Axis.indices("parts, in the order in which they finished", range(len(errors)))
    return [Chart("Where the error arises", x, y, series, note="Exact parts are not drawn.")]
