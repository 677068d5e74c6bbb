"""The charts of how errors are spread, and of a bisection's progress."""

from dataclasses import replace

import numpy as np

from numtoolkit._measure.distributions import TOP_OCTAVE, ByMagnitude, Histogram, Profile
from numtoolkit._measure.measures import ULPS
from numtoolkit._results.bisection import Bisection
from numtoolkit._wording import counted
from numtoolkit.plots._chart import Axis, Chart, Series
from numtoolkit.plots._colours import BLUE, GREY, ORANGE
from numtoolkit.plots._numbers import power

_EMPTY = "The tensor is empty."
_INSIDE, _OUTSIDE = "within the budget", "outside the budget"


def _octave_axes(counts: np.ndarray) -> tuple[np.ndarray, Axis, Axis]:
    """Where each bin of a `Histogram` lies, and the axes that hold the bins with a count."""
    octaves = np.arange(-TOP_OCTAVE, TOP_OCTAVE + 1)
    reach = int(np.abs(octaves[counts[:-2] > 0]).max(initial=4))
    step = -(-reach // (3 if counts[-2:].any() or reach > 9 else 4))
    # Octave k ends at 2**(k - 1) ULP, which is k + 0.5 along the axis.
    edges = range(step, reach + 1, step)
    ticks = [(k + 0.5, power(2, k - 1)) for k in edges]
    ticks = [*((-x, f"−{text}") for x, text in reversed(ticks)), (0.0, "0"), *ticks]
    end, gap, extras = reach + 0.5, 0.28 * reach, []
    for count, label in zip(counts[-2:], ("∞", "NaN"), strict=True):
        end += gap * bool(count)
        extras.append(end)
        ticks += [(end, label)] * bool(count)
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
        _bars(_INSIDE * has_budget, BLUE, places, inside, 0.86),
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
    groups = ((_INSIDE * has_budget, BLUE, ~outside), (_OUTSIDE, ORANGE, outside))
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
    x = Axis.indices(f"axis {profile.axis}", slice(0, profile.length))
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
    note = f"Each point covers {profile.step:,} indices. " * (profile.step > 1)
    return Chart(title, x, y, tuple(series), note=f"{note}Below ⅛{unit} is drawn at ⅛.")


def bisection_chart(shrunk: Bisection) -> Chart:
    title = "Bisection"
    if not shrunk.steps:
        return Chart.blank(title, "No step made the case smaller.")
    size = sum(tensor.size for tensor in shrunk.original.inputs.values())
    steps = [(0, size, np.nan), *((s.calls, s.elements, s.nonzero) for s in shrunk.steps)]
    calls, elements, nonzero = np.array(steps).T
    x = Axis.indices("calls", slice(0, int(calls[-1]) + 1))
    margin = 0.02 * (x.end - x.start)
    x = Axis(x.label, x.start - margin, x.end + margin, x.ticks)
    series = []
    for label, colour, counts in (("not zero", ORANGE, nonzero), ("all", BLUE, elements)):
        heights = np.maximum(counts, 1)
        series += [Series("line", label, colour, calls.repeat(2)[1:], heights.repeat(2)[:-1])]
    note = f"From {size:,} to {counted(int(elements[-1]), 'element')}."
    y = Axis.logarithmic("input elements", 1, max(size, 10))
    return Chart(title, x, y, tuple(series), note=note)
