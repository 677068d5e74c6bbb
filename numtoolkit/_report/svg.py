"""Draw a chart as SVG.

Pages and widgets use this in place of matplotlib: it takes milliseconds, where a figure takes a
tenth of a second, and its text follows the page's theme.
"""

import base64
import io
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image

from numtoolkit._report.templating import render
from numtoolkit.plots._chart import Cells, Chart, Series, Ticks, short

WIDE, HALF, NARROW = 820, 410, 360
_ON_ANY_PAGE = "#7a808a"  # an image cannot see the page's colours
_LETTER = 6.1  # the usual width of one, in pixels
_FEW_POINTS = 48
_ROOM_FOR_A_NUMBER = (16, 44)
_SHAPES = {
    "cross": "m-3.5-3.5l7 7m0-7l-7 7",
    "triangle": "m0-4.5l4.5 8h-9z",
    "ring": "m-8 0a8 8 0 1 0 16 0a8 8 0 1 0-16 0",
    "dots": "h0",
}


@dataclass(frozen=True)
class _Plot:
    """The plot's rectangle, in pixels."""

    chart: Chart
    left: int
    top: int
    width: int
    height: int

    @property
    def element(self) -> tuple[float, float]:
        """The height and width of one, in a heatmap."""
        x, y = self.chart.x, self.chart.y
        return self.height / (y.start - y.end), self.width / (x.end - x.start)

    def across(self, values: Any) -> np.ndarray:
        return np.round(self.left + self.width * self.chart.x.fraction(values), 1)

    def down(self, values: Any) -> np.ndarray:
        return np.round(self.top + self.height * (1 - self.chart.y.fraction(values)), 1)


def most_cells(width: int) -> tuple[int, int]:
    """Return how many cells fit down and across a heatmap, at about four pixels each."""
    return 64, (width - 148) // 4


def as_svg(chart: Chart, width: int = WIDE, height: int = 256, colour: str | None = None) -> Markup:
    """Return SVG whose plot is `height` tall. Without `colour`, text takes that of the page."""
    height = min(height, 64) if chart.cells and chart.is_strip else height
    left = 26 + round(_LETTER * max([4, *(len(text) for _, text in chart.y.ticks)]) + 6)
    indent = left if width >= HALF else 0  # of the words above and below
    note = textwrap.wrap(chart.note, int((width - indent) / _LETTER))
    top = 12 + 16 * (bool(chart.title) + len(note))
    frame = _Plot(chart, left, top, width - left - (96 if chart.cells else 14), height)
    legend = list(_legend(chart, indent if chart.cells else min(indent, 24), width))
    return render(
        "chart.svg",
        chart=chart,
        frame=frame,
        width=width,
        indent=indent,
        note=note,
        x_ticks=_x_ticks(frame),
        colour=colour,
        paths=[path for series in chart.series if len(series.x) for path in _paths(series, frame)],
        picture=chart.cells and _picture(chart.cells, frame),
        legend=legend,
        shapes=_SHAPES,
    )


def _legend(chart: Chart, start: int, width: int) -> Iterator[tuple[int, int, Series]]:
    """Yield each entry's distance from the left, and its line."""
    place, line = float(start), 0
    for series in chart.legend:
        length = _LETTER * len(series.label) + 20
        if place > start and place + length > width:
            place, line = start, line + 1
        yield round(place), line, series
        place += length + 18


def _x_ticks(frame: _Plot) -> Ticks:
    """Return the ticks; of indices, as many as there is room for."""
    ticks = frame.chart.x.ticks
    room = _LETTER * max((len(text) for _, text in ticks), default=0) + 16
    while frame.chart.x.is_index and ticks[2:] and room * len(ticks) > frame.width:
        ticks = ticks[::2]
    return ticks


def as_image(chart: Chart, is_paired: bool) -> tuple[str, int]:
    """Return the address for an <img>, and its width."""
    width = HALF - 4 if is_paired else WIDE if chart.cells else HALF + 100
    drawing = as_svg(chart, width, 168, _ON_ANY_PAGE)
    return address("image/svg+xml", drawing.encode()), width


def address(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _png(colours: np.ndarray) -> str:
    Image.fromarray(colours).save(file := io.BytesIO(), "png")
    return address("image/png", file.getvalue())


def _picture(cells: Cells, frame: _Plot) -> dict[str, Any]:
    scale, (tall, wide) = cells.scale, np.multiply(cells.size, frame.element).tolist()
    numbers = []
    if tall >= _ROOM_FOR_A_NUMBER[0] and wide >= _ROOM_FOR_A_NUMBER[1]:
        numbers = [
            (round((column + 0.5) * wide), round((row + 0.5) * tall), short(value), strength)
            for (row, column), value in np.ndenumerate(cells.values)
            if np.isfinite(value) and not frame.chart.message
            for strength in [abs(float(scale.position(value)))]
        ]
    return {
        "cells": _png(scale.colours(cells.values)),
        "width": round(wide * cells.values.shape[1], 1),
        "height": round(tall * cells.values.shape[0], 1),
        "numbers": numbers,
        "bar": _png(np.ascontiguousarray(scale.bar()[::-1, None])),
        "ticks": [
            (round(frame.height * (1 - place) / (1 + scale.is_signed), 1), text)
            for place, text in scale.ticks(frame.chart.is_strip)
        ],
    }


def _cell_outline(frame: _Plot) -> str:
    """Return a path around an element that shows its number, which a ring would hide."""
    if frame.chart.cells is None:
        return ""
    tall, wide = frame.element
    fits = tall >= _ROOM_FOR_A_NUMBER[0] and wide >= _ROOM_FOR_A_NUMBER[1]
    return f"m{-wide / 2:.1f} {-tall / 2:.1f}h{wide:.1f}v{tall:.1f}h{-wide:.1f}z" if fits else ""


def _paths(series: Series, frame: _Plot) -> Iterator[tuple[str, str | None, str, float]]:
    """Yield the kind, colour, path and opacity of each mark."""
    xs, ys = frame.across(series.x), frame.down(series.y)
    kind, colour = series.kind, series.colour

    def stamps(shape: str, where: np.ndarray) -> str:
        return "".join(f"M{x} {y}{shape}" for x, y in zip(xs[where], ys[where], strict=True))

    drawn = ~np.isnan(ys)
    if kind == "bars":
        lefts, rights = (frame.across(series.x + side * series.extra) for side in (-0.5, 0.5))
        base = frame.top + frame.height
        sides = zip(lefts, ys, rights, strict=True)
        yield kind, colour, "".join(f"M{a} {base}V{y}H{b}V{base}z" for a, y, b in sides), 1
    elif kind == "band":
        edge = zip([*xs, *xs[::-1]], [*ys, *frame.down(series.extra)[::-1]], strict=True)
        yield kind, colour, "M" + "L".join(f"{x} {y}" for x, y in edge) + "z", 0.28
    elif kind == "ring" and (outline := _cell_outline(frame)):
        yield kind, colour, stamps(outline, drawn), 1
    elif kind in ("line", "dashes"):
        moves = np.where(np.append(False, drawn[:-1]), "L", "M")[drawn]
        points = zip(moves, xs[drawn], ys[drawn], strict=True)
        yield kind, colour, "".join(f"{move}{x} {y}" for move, x, y in points), 1
        if kind == "line" and len(xs) <= _FEW_POINTS:
            yield "dots", colour, stamps(_SHAPES["dots"], drawn), 1
    else:
        opacities = np.broadcast_to(np.round(series.extra, 1), xs.shape)
        for opacity in np.unique(opacities):
            yield kind, colour, stamps(_SHAPES[kind], drawn & (opacities == opacity)), opacity
