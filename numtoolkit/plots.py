"""Matplotlib pictures of a comparison, a check or an investigation.

Each function draws on `ax`, or else on a new figure, and returns the axes. Each makes one pass
over the tensor, in tiles, and follows the style in force.
"""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_rgba, to_rgba_array
from matplotlib.patheffects import withStroke

from numtoolkit._errors import InputError, unknown
from numtoolkit._measure.elements import MEASURES, Elements, after_replay
from numtoolkit._measure.pooling import ByMagnitude, Histogram, Profile, View, WorstGrid
from numtoolkit._report import charts
from numtoolkit._report.charts import Cells, Chart, Series
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

_PIXELS_PER_CELL = 3
_SHAPES = {"cross": ("x", 5.5), "triangle": ("^", 6), "ring": ("o", 12)}
Result: TypeAlias = Comparison | Check | Investigation
__all__ = [
    "against_expected",
    "bisection",
    "error_along_axis",
    "error_by_magnitude",
    "heatmap",
    "histogram",
]


def heatmap(
    result: Result,
    *,
    measure: str = "ulps",
    axes: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot where the errors are. Elements that share a cell show as their worst.

    `measure` is "ulps", "absolute", "relative", "budget" (error over budget) or "residual" (what
    is left after an investigation's replay). `axes` are the tensor's axes to lay down and across;
    the others are pooled.
    """
    if not isinstance(measure, str) or measure not in MEASURES:
        raise unknown("measure", measure, MEASURES)
    elements, title = _elements_of(result), charts.TITLE
    if measure == "budget" and not elements.has_budget:
        raise InputError("Two bare tensors have no error budget. Plot nt.check(case) instead.")
    if measure == "residual":
        if not isinstance(result, Investigation) or result._model is None:
            raise InputError(
                "measure='residual' needs an investigation in which a model was replayed, "
                "and this result has none. Try measure='ulps'."
            )
        elements, title = after_replay(result), "What the model leaves unexplained"
    view = View.of(elements.shape) if axes is None else _view_of(elements.shape, axes)
    ax = ax or _new_axes(7.6, 2.3 if view.rows is None else 3.9)
    elements.survey(pool := WorstGrid(view, MEASURES[measure], _room_in(ax)))
    ring = charts.worst_ring(elements.errors, pool.measure)
    return _draw(charts.heatmap_chart(pool, ring, title), ax)


def histogram(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot how many elements have each signed error, in bins that double in width."""
    elements = _elements_of(result)
    elements.survey(counts := Histogram())
    return _draw(charts.histogram_chart(counts, elements.has_budget), ax)


def error_by_magnitude(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot the error against the reference's size: cancellation and flushing show at the left."""
    elements = _elements_of(result)
    elements.survey(spread := ByMagnitude())
    return _draw(charts.magnitude_chart(spread, elements.has_budget), ax)


def error_along_axis(result: Result, *, axis: int = -1, ax: Axes | None = None) -> Axes:
    """Plot the worst and mean error at each index of one axis: a bad tail or tile stands out."""
    elements = _elements_of(result)
    profile = Profile(elements.shape, _axis_of(elements.shape, axis))
    elements.survey(profile)
    return _draw(charts.profile_chart(profile, elements.errors.size), ax)


def against_expected(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot the kernel's errors beside those of the test's `expected` values."""
    errors = _elements_of(result).errors
    check = result._check if isinstance(result, Investigation) else result
    if isinstance(check, Comparison) or check._expected is None:
        raise InputError(
            "This result has no expected values. "
            "Check or investigate an nt.Case(..., expected=what_the_test_compared_with)."
        )
    kernel, expected = Histogram(), Histogram(of_expected=True)
    Elements(errors, check._expected).survey(kernel, expected)
    return _draw(charts.expected_chart(kernel, expected), ax)


def bisection(result: Bisection, *, ax: Axes | None = None) -> Axes:
    """Plot how the input shrank, call by call. `result` is what `nt.bisect` returns."""
    if not isinstance(result, Bisection):
        raise InputError(f"A {type(result).__name__} has no steps. Pass what nt.bisect returns.")
    return _draw(charts.bisection_chart(result), ax)


def _elements_of(result: Result) -> Elements:
    if not isinstance(result, Result):
        raise InputError(
            f"There is nothing to plot in a {type(result).__name__}. "
            "Pass what nt.compare, nt.check or nt.investigate returns."
        )
    if isinstance(result, Comparison):
        return Elements(result)
    result.case._require_unchanged()
    return Elements(result.comparison)


def _axis_of(shape: tuple[int, ...], axis: Any) -> int:
    rank = len(shape)
    if not (isinstance(axis, numbers.Integral) and -rank <= int(axis) < rank):
        raise InputError(f"axis {axis!r} is not one of shape {shape}. Use {-rank} to {rank - 1}.")
    return int(axis) % rank


def _view_of(shape: tuple[int, ...], axes: Sequence[int]) -> View:
    chosen = [_axis_of(shape, axis) for axis in axes] if isinstance(axes, tuple | list) else []
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise InputError(f"axes={axes!r} must be two different axes, down and across: (0, -1).")
    return View.over(shape, chosen[0], chosen[1])


def _new_axes(width: float = 6.0, height: float = 3.9) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def _room_in(ax: Axes) -> tuple[int, int]:
    """Return how many cells fit, down and across, with every one large enough to see."""
    box = ax.get_window_extent()
    pixels = 0.8 * np.array([box.height, box.width]) * min(1, 100 / ax.figure.dpi)
    down, across = np.maximum(pixels // _PIXELS_PER_CELL, 1).astype(int).tolist()
    return down, across


def _draw(chart: Chart, ax: Axes | None) -> Axes:
    ax = ax or _new_axes()
    ink = ax.title.get_color()
    if chart.cells is not None:
        _draw_cells(chart, chart.cells, ax)
    elif not chart.message:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
        ax.grid(axis="y", color=ink, alpha=0.12)
    _lay_out(ax, "x", chart.x)
    _lay_out(ax, "y", chart.y)
    ax.tick_params(labelsize="small", length=3)
    handles = {one: _draw_series(one, chart, ax, ink) for one in chart.series if len(one.x)}
    ax.spines[:].set_alpha(0.35)

    def write(text: str, at: tuple[float, float], points: float, **style: Any) -> None:
        ax.annotate(text, at, (0, points), "axes fraction", "offset points", color=ink, **style)

    write(chart.note, (0, 1), 6, size="small", alpha=0.75)
    write(chart.message, (0.5, 0.5), 0, ha="center", va="center", alpha=0.75)
    ax.set_title(chart.title, loc="left", weight="bold", size="medium", pad=20 if chart.note else 6)
    if chart.legend:
        ax.legend(
            [handles[series] for series in chart.legend],
            [series.label for series in chart.legend],
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=4.2,  # clear of the ticks and the axis label
            ncols=len(chart.legend),
            frameon=False,
            fontsize="small",
            handlelength=1.4,
            handletextpad=0.5,
            columnspacing=1.4,
        )
    return ax


def _lay_out(ax: Axes, name: str, axis: charts.Axis) -> None:
    ax.set(**{f"{name}scale": "log" if axis.is_log else "linear"})
    ruler, labels = getattr(ax, f"{name}axis"), dict(axis.ticks)
    ruler.set_ticks(list(labels))
    ruler.set_ticks([], minor=True)
    ruler.set_major_formatter(lambda value, _: labels.get(value, f"{value:g}"))
    ax.set(**{f"{name}lim": (axis.start, axis.end), f"{name}label": axis.label})


def _background(ax: Axes) -> np.ndarray:
    """Return the colour behind the axes: if they are transparent, the opposite of the text's."""
    face, ink = (np.array(to_rgba(c)) for c in (ax.get_facecolor(), ax.title.get_color()))
    return np.asarray(face[:3] * face[3] + (1 - ink[:3]) * (1 - face[3]))


def _draw_cells(chart: Chart, cells: Cells, ax: Axes) -> None:
    height, width = np.multiply(cells.values.shape, cells.size).tolist()
    left, top = chart.x.start, chart.y.end
    extent = (left, left + width, top + height, top)
    ax.imshow(cells.scale.colours(cells.values), extent=extent, aspect="auto", interpolation="none")
    ax.grid(False)
    # Blended here, because a colour bar's translucent patches show their seams.
    colours, behind = cells.scale.bar() / 255, _background(ax)
    opaque = colours[:, :3] * colours[:, 3:] + behind * (1 - colours[:, 3:])
    shades = ScalarMappable(Normalize(-cells.scale.is_signed, 1), ListedColormap(opaque))
    bar = ax.figure.colorbar(shades, ax=ax, label=cells.label, pad=0.02, aspect=22)
    ticks = cells.scale.ticks(chart.is_strip)
    bar.set_ticks([place for place, _ in ticks], labels=[text for _, text in ticks], size="small")
    bar.ax.spines["outline"].set_alpha(0.35)


def _draw_series(series: Series, chart: Chart, ax: Axes, ink: Any) -> Any:
    x, y, colour = series.x, series.y, series.colour or ink
    if series.kind == "bars":
        return ax.bar(x, y - chart.y.start, series.extra, chart.y.start, color=colour)
    if series.kind == "dots":
        return ax.scatter(x, y, 20, color=to_rgba_array([colour] * len(x), series.extra), lw=0)
    if series.kind == "dashes":
        return ax.plot(x, y, color=colour, linestyle="--", linewidth=1)[0]
    if series.kind == "line":
        marker = "." if len(x) <= charts.FEW_POINTS else ""
        return ax.plot(x, y, color=colour, linewidth=1.4, marker=marker)[0]
    marker, size = _SHAPES[series.kind]
    halo = [withStroke(linewidth=2.8, foreground=_background(ax))]
    style: dict[str, Any] = {"fillstyle": "none", "clip_on": False, "path_effects": halo}
    return ax.plot(x, y, marker, color=colour, markersize=size, markeredgewidth=1.2, **style)[0]


def __dir__() -> list[str]:
    return __all__
