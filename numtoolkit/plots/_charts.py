"""Each kind of chart, made from what a pass has gathered."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from numtoolkit._engine.boxes import volume
from numtoolkit._measure.elements import ULPS
from numtoolkit._measure.pooling import TOP_OCTAVE, ByMagnitude, Histogram, Profile, WorstGrid
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.located import Located
from numtoolkit._wording import amount, counted
from numtoolkit.plots._chart import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Axis,
    Cells,
    Chart,
    Scale,
    Series,
    power,
)

TITLE = "Where the errors are"
_EMPTY = "The tensor is empty."
_INSIDE, _OUTSIDE = "within the budget", "outside the budget"
_MOST_MARKS = (8, 20)  # shapes down and across, which must not run into one another


def heatmap_chart(
    pool: WorstGrid,
    ring: tuple[str, tuple[int, ...]] | None = None,
    scale: Scale | None = None,
    title: str = TITLE,
) -> Chart:
    """Return the chart of where the errors are. `ring` labels and indexes an element to circle."""
    view = pool.view
    if not volume(view.box):
        return Chart.blank(title, _EMPTY)
    values, scale = pool.worst, scale or Scale.of(pool.measure, pool.worst)
    x = Axis.indices(f"axis {view.columns}", view.box[view.columns], 8)
    y = Axis("", 0.5, -0.5)
    if view.rows is not None:
        up = Axis.indices(f"axis {view.rows}", view.box[view.rows])
        y = Axis(up.label, up.end, up.start, up.ticks, is_index=True)
    size = (1 if view.rows is None else pool.steps[view.rows], pool.steps[view.columns])

    def marks(flagged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = _spread(flagged)
        tops, lefts = y.end + rows * size[0], x.start + columns * size[1]
        across = (lefts + np.minimum(lefts + size[1], x.end)) / 2
        return across, (tops + np.minimum(tops + size[0], y.start)) / 2

    series = [
        Series("cross", "NaN", None, *marks(np.isnan(values))),
        Series("triangle", "infinite", None, *marks(np.isinf(values))),
    ]
    if ring and all(i in p for p, i in zip(view.box, ring[1], strict=True)):
        row = 0 if view.rows is None else ring[1][view.rows]
        series += [Series("ring", ring[0], None, *np.array([[ring[1][view.columns]], [row]]))]
    is_clean = pool.measure.harmless is not None and bool((np.abs(values) <= scale.low).all())
    return Chart(
        title,
        x,
        y,
        tuple(series),
        Cells(values, scale, pool.measure.label, size),
        _pooling_note(pool),
        f"Nothing to show: no element is above {scale.low:g}." if is_clean and not ring else "",
    )


def worst_ring(errors: Comparison) -> tuple[str, tuple[int, ...]] | None:
    if errors.max_ulp <= 0.5 or not errors.shape:
        return None
    worst = errors.worst[0]
    size = f", {amount(worst.ulps)} ULP".replace("-", "−") if math.isfinite(worst.ulps) else ""
    return f"worst: {list(worst.index)}{size}", worst.index


def _spread(flagged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flagged cells, but only the one nearest the middle of each neighbourhood."""
    cells = np.argwhere(flagged)
    steps = -(-np.array(flagged.shape) // _MOST_MARKS)
    cells = cells[np.argsort(np.abs(cells % steps - steps // 2).sum(axis=1), kind="stable")]
    _, first = np.unique((cells // steps) @ [_MOST_MARKS[1], 1], return_index=True)
    return cells[first, 0], cells[first, 1]


def _pooling_note(pool: WorstGrid) -> str:
    if math.prod(pool.steps) == 1:
        return "One cell is one element."
    shown = [pool.steps[axis] for axis in pool.view.shown]
    hidden = [a for a, step in enumerate(pool.steps) if a not in pool.view.shown and step > 1]
    parts = [f"of {' × '.join(f'{step:,}' for step in shown)} elements"] if max(shown) > 1 else []
    if hidden:
        parts += [f"over all of {'axes' if hidden[1:] else 'axis'} {', '.join(map(str, hidden))}"]
    return f"Each cell shows the worst {', '.join(parts)}."


def _octave_axes(counts: np.ndarray) -> tuple[np.ndarray, Axis, Axis]:
    """Return where each bin of a `Histogram` lies, and axes that hold the bins with a count."""
    octaves = np.arange(-TOP_OCTAVE, TOP_OCTAVE + 1)
    reach = int(np.abs(octaves[counts[:-2] > 0]).max(initial=4))
    step = -(-reach // (3 if counts[-2:].any() or reach > 9 else 4))
    # Octave k ends at 2**(k - 1) ULP, which is k + 0.5 along the axis.
    edges = range(step, reach + 1, step)
    ticks = [(k + 0.5, power(2, k - 1)) for k in edges]
    ticks = [*((-x, f"−{text}") for x, text in reversed(ticks)), (0.0, "0"), *ticks]
    end, gap, extras = reach + 0.5, 0.28 * reach, []
    for count, label in zip(counts[-2:], ("∞", "NaN"), strict=True):
        end += gap if count else 0
        extras.append(end)
        ticks += [(end, label)] if count else []
    margin = 0.08 * reach + 0.3
    x = Axis("error (ULP)", -reach - 0.5 - margin, end + margin, tuple(ticks))
    y = Axis.logarithmic("elements", 0.7, max(float(counts.max()), 10))
    whole_counts = tuple(tick for tick in y.ticks if tick[0] >= 1)
    return np.append(octaves, extras), x, Axis(y.label, 0.6, y.end, whole_counts, is_log=True)


def _bars(label: str, colour: str, x: np.ndarray, counts: np.ndarray, width: float) -> Series:
    return Series("bars", label, colour, x[counts > 0], counts[counts > 0], width)


def histogram_chart(histogram: Histogram, has_budget: bool) -> Chart:
    title, counts = "How large the errors are", histogram.everything
    if not counts.any():
        return Chart.blank(title, _EMPTY)
    places, x, y = _octave_axes(counts)
    outside = histogram.outside * has_budget
    inside = counts - outside
    # Stacking misleads on a logarithmic axis, so the shorter bar stands in front.
    series = (
        _bars(_INSIDE if has_budget else "", BLUE, places, inside, 0.86),
        _bars(_OUTSIDE, ORANGE, places, outside, 0.86),
        _bars("", BLUE, places, inside * (inside < outside), 0.86),
    )
    return Chart(title, x, y, series, note="The middle bar is within half a ULP.")


def expected_chart(kernel: Histogram, expected: Histogram) -> Chart:
    title = "The kernel and the test’s expected values"
    if not kernel.everything.any():
        return Chart.blank(title, _EMPTY)
    places, x, y = _octave_axes(np.maximum(kernel.everything, expected.everything))
    series = (
        _bars("kernel", BLUE, places - 0.22, kernel.everything, 0.42),
        _bars("expected values", ORANGE, places + 0.22, expected.everything, 0.42),
    )
    return Chart(title, x, y, series, note="Both are measured against the reference.")


def _ulp_axis(highest: float) -> Axis:
    return Axis.logarithmic("|error| (ULP)", ByMagnitude.FLOOR, max(highest, 4))


def _half_ulp(x: Axis) -> Series:
    return Series("dashes", "½ ULP", GREY, np.array([x.start, x.end]), np.full(2, 0.5))


def magnitude_chart(spread: ByMagnitude, has_budget: bool) -> Chart:
    title = "Error against magnitude"
    sizes, ulps, outside, counts = spread.dots((56, 28))
    if not len(sizes):
        nothing = "No finite error has a non-zero reference."
        return Chart.blank(title, nothing if spread.left_out else _EMPTY)
    x = Axis.logarithmic("|reference|", sizes.min(), sizes.max())
    outside &= has_budget
    faintest = np.where(outside, 0.7, 0.45)
    opacity = faintest + (1 - faintest) * (np.log(counts + 1) / np.log(counts.max() + 1))
    groups = ((_INSIDE if has_budget else "", BLUE, ~outside), (_OUTSIDE, ORANGE, outside))
    series = [
        Series("dots", label, colour, sizes[on], ulps[on], opacity[on])
        for label, colour, on in groups
    ]
    note = "Stronger dots hold more elements."
    if spread.left_out:
        note = f"Not shown: {counted(spread.left_out, 'element')} at zero, NaN or infinity."
    return Chart(title, x, _ulp_axis(ulps.max()), (*series, _half_ulp(x)), note=note)


def profile_chart(profile: Profile, size: int) -> Chart:
    title = f"Error along axis {profile.axis}"
    if not size:
        return Chart.blank(title, _EMPTY)
    places, worst, mean, broken = profile.lines()
    x = Axis.indices(f"axis {profile.axis}", range(profile.length))
    y, limit, unit = _ulp_axis(float(np.nan_to_num(worst).max())), _half_ulp(x), " ULP"
    if profile.measure is not ULPS:
        y, unit = replace(y, label=profile.measure.label), ""
        limit = replace(limit, label="budget", y=np.ones(2))
    series = [Series("line", "worst", ORANGE, places, np.maximum(worst, ByMagnitude.FLOOR))]
    if size > len(places):
        series += [Series("line", "mean", BLUE, places, np.maximum(mean, ByMagnitude.FLOOR))]
    # Neighbouring marks would run together.
    marked = places[broken][np.unique(np.flatnonzero(broken) * 32 // len(places), True)[1]]
    top = np.full(len(marked), y.end * (y.start / y.end) ** 0.04)
    series += [limit, Series("cross", "NaN or infinite", None, marked, top)]
    note = f"Each point covers {profile.step:,} indices. " if profile.step > 1 else ""
    return Chart(title, x, y, tuple(series), note=f"{note}Below ⅛{unit} is drawn at ⅛.")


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
    series = []
    for label, colour, counts in (("not zero", ORANGE, nonzero), ("all", BLUE, elements)):
        heights = np.maximum(counts, 1)
        series += [Series("line", label, colour, calls.repeat(2)[1:], heights.repeat(2)[:-1])]
    note = f"From {size:,} to {counted(int(elements[-1]), 'element')}."
    y = Axis.logarithmic("input elements", 1, max(size, 10))
    return Chart(title, x, y, tuple(series), note=note)


def _line(pool: WorstGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return places and values, with NaN, a gap, for whatever is not finite."""
    values = pool.worst[0]
    return pool.middles, np.where(np.isfinite(values), values, np.nan)


def _near_top(y: Axis) -> float:
    return 0.95 * y.end + 0.05 * y.start


def _broken(places: np.ndarray, values: np.ndarray, y: Axis) -> Series:
    where = places[np.isnan(values)]
    where = where[:: len(where) // 60 + 1]
    return Series("cross", "NaN or infinite", None, where, np.full(len(where), _near_top(y)))


def row_chart(row: WorstGrid, position: int, error: float, has_budget: bool) -> Chart:
    """Return the chart of a row's errors, with a ring around the `error` at one `position`."""
    axis = row.view.columns
    places, errors = _line(row)
    finite = np.nan_to_num(errors)
    y = Axis.linear(row.measure.label, min(finite.min(), -1), max(finite.max(), 1))
    x = Axis.indices(f"axis {axis}", row.view.box[axis], 8)
    height = error if np.isfinite(error) else _near_top(y)
    ends = np.array([x.start, x.end])
    series = [Series("band", "budget", GREY, ends, np.ones(2), -np.ones(2))] if has_budget else []
    series += [
        Series("line", "error", BLUE, places, errors),
        _broken(places, errors, y),
        Series("ring", "this element", None, np.array([position]), np.array([height])),
    ]
    step = row.steps[axis]
    note = f"Its row, showing the worst of every {step:,} elements." if step > 1 else "Its row."
    return Chart("", x, y, tuple(series), note=note)


def terms_chart(inputs: Mapping[str, tuple[WorstGrid, int]]) -> Chart:
    pool, size = next(iter(inputs.values()))
    part, step = pool.view.box[0], pool.steps[0]
    if not size:
        return Chart.blank("", "It has no terms.")
    lines = {name: _line(terms) for name, (terms, _) in inputs.items()}
    values = np.nan_to_num(np.concatenate([values for _, values in lines.values()]))
    y = Axis.linear("value", float(values.min()), float(values.max()))
    colours = (BLUE, ORANGE, GREEN, GREY)
    series = [
        Series("dots" if step > 1 else "line", n, c, *line)
        for (n, line), c in zip(lines.items(), colours, strict=False)
    ]
    series += [_broken(pool.middles, np.sum([0 * v for _, v in lines.values()], axis=0), y)]
    note = "Its terms" if part.stop == size else f"Its first {part.stop:,} terms"
    note += f", showing the largest of every {step:,}." if step > 1 else "."
    return Chart("", Axis.indices("position", part, 8), y, tuple(series), note=note)


def model_charts(located: Located) -> list[Chart]:
    """Return a chart of each call's own error beside that carried so far, unless all are exact."""
    errors = np.array([(row.own, row.carried) for row in located._rows]).reshape(-1, 2)
    is_drawn = np.isfinite(errors) & (errors > 0)
    if len(errors) < 2 or not is_drawn.any():
        return []
    y = Axis.logarithmic("relative error", errors[is_drawn].min(), 2 * errors[is_drawn].max())
    places, top = np.arange(len(errors), dtype=float), y.end * (y.start / y.end) ** 0.04
    own, carried = np.where(is_drawn, errors, np.nan).T
    blamed = {culprit.name for culprit in located.culprits}
    is_blamed = np.array([row.name in blamed for row in located._rows])
    is_broken = ~np.isfinite(errors[:, 0])
    marked = np.where(is_broken, top, np.nan_to_num(own, nan=y.start))
    series = (
        Series("line", "carried so far", BLUE, places, carried),
        Series("dots", "the part’s own", ORANGE, places, own),
        Series("cross", "makes NaN or infinity", None, places[is_broken], marked[is_broken]),
        Series("ring", "culprit", None, places[is_blamed], marked[is_blamed]),
    )
    x = Axis.indices("parts, in the order in which they finished", range(len(errors)))
    return [Chart("Where the error arises", x, y, series, note="Exact parts are not drawn.")]
