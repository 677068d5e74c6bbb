"""Draw a chart on matplotlib axes, in the colours of whatever style is in force."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_rgba, to_rgba_array
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from numtoolkit.plots._chart import Axis, Cells, Chart, Series

_PIXELS_PER_CELL = 3
_SHAPES = {"cross": ("x", 5.5), "triangle": ("^", 6), "ring": ("o", 12)}
_FEW_POINTS = 48


def new_axes(is_wide: bool = False, is_strip: bool = False) -> Axes:
    size = (7.6 if is_wide else 6.0, 2.3 if is_strip else 3.9)
    return plt.subplots(figsize=size, layout="constrained")[1]


def room_in(ax: Axes) -> tuple[int, int]:
    """Return how many cells fit, down and across, with every one large enough to see."""
    box = ax.get_window_extent()
    pixels = 0.8 * np.array([box.height, box.width]) * min(1, 100 / ax.figure.dpi)
    down, across = np.maximum(pixels // _PIXELS_PER_CELL, 1).astype(int).tolist()
    return down, across


def draw(chart: Chart, ax: Axes) -> Axes:
    ink = ax.title.get_color()
    if chart.cells is not None:
        _draw_cells(chart, chart.cells, ax)
    elif not chart.message:
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
        ax.grid(axis="y", color=ink, alpha=0.12)
    _scale(ax, "x", chart.x)
    _scale(ax, "y", chart.y)
    handles = {id(series): _draw_series(series, chart, ax, ink) for series in chart.series}
    for spine in ax.spines.values():
        spine.set_alpha(0.35)

    def write(text: str, at: tuple[float, float], points: float, **style: Any) -> None:
        ax.annotate(text, at, (0, points), "axes fraction", "offset points", color=ink, **style)

    write(chart.note, (0, 1), 6, size="small", alpha=0.75)
    write(chart.message, (0.5, 0.5), 0, ha="center", va="center", alpha=0.75)
    ax.set_title(chart.title, loc="left", weight="bold", size="medium", pad=20 if chart.note else 6)
    if chart.legend:
        ax.legend(
            [handles[id(series)] for series in chart.legend],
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


def _scale(ax: Axes, name: str, axis: Axis) -> None:
    ax.set(**{f"{name}scale": "log" if axis.is_log else "linear"})
    ruler, labels = getattr(ax, f"{name}axis"), dict(axis.ticks)
    ruler.set_major_locator(FixedLocator(list(labels)))
    ruler.set_major_formatter(FuncFormatter(lambda value, _: labels.get(value, f"{value:g}")))
    ruler.set_minor_locator(NullLocator())
    ruler.set_tick_params(labelsize="small", length=3)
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
    if not len(x):
        return None
    if series.kind == "bars":
        return ax.bar(x, y - chart.y.start, series.extra, chart.y.start, color=colour)
    if series.kind == "dots":
        return ax.scatter(x, y, 20, color=to_rgba_array([colour] * len(x), series.extra), lw=0)
    if series.kind == "dashes":
        return ax.plot(x, y, color=colour, linestyle="--", linewidth=1)[0]
    if series.kind == "line":
        marker = "." if len(x) <= _FEW_POINTS else ""
        return ax.plot(x, y, color=colour, linewidth=1.4, marker=marker)[0]
    marker, size = _SHAPES[series.kind]
    halo = [withStroke(linewidth=2.8, foreground=_background(ax))]
    style: dict[str, Any] = {"fillstyle": "none", "clip_on": False, "path_effects": halo}
    return ax.plot(x, y, marker, color=colour, markersize=size, markeredgewidth=1.2, **style)[0]
