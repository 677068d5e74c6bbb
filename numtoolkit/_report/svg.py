"""Draw a chart as SVG.

Pages and widgets use this in place of matplotlib: it takes milliseconds, where a figure takes a
tenth of a second, and its text follows the page's theme.
"""

import base64
import io
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image

from numtoolkit._report.charts import FEW_POINTS, Cells, Chart, Series, short
from numtoolkit._report.templating import render

WIDE, HALF, NARROW = 820, 410, 360
_LETTER = 6.1  # the usual width of one, in pixels
_SHAPES = {
    "cross": "m-3.5-3.5l7 7m0-7l-7 7",
    "triangle": "m0-4.5l4.5 8h-9z",
    "ring": "m-8 0a8 8 0 1 0 16 0a8 8 0 1 0-16 0",
    "dots": "h0",
}


def most_cells(width: int) -> tuple[int, int]:
    """Return how many cells fit down and across a heatmap, at about four pixels each."""
    return 64, (width - 148) // 4


def as_svg(chart: Chart, width: int = WIDE, height: int = 256, colour: str | None = None) -> Markup:
    """Return SVG whose plot is `height` tall. Without `colour`, text takes that of the page."""
    frame = _PlotArea(chart, width, min(height, 64) if chart.cells and chart.is_strip else height)
    picture = chart.cells and frame.picture(chart.cells)
    parts = {"picture": picture, "legend": list(frame.legend(width)), "shapes": _SHAPES}
    return render("chart.svg", chart=chart, frame=frame, width=width, colour=colour, **parts)


def address(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _png(colours: np.ndarray) -> str:
    Image.fromarray(colours).save(file := io.BytesIO(), "png")
    return address("image/png", file.getvalue())


class _PlotArea:
    """The plot's rectangle, and where each part of a chart falls, in pixels."""

    def __init__(self, chart: Chart, width: int, height: int) -> None:
        self.chart, x, y = chart, chart.x, chart.y
        self.left = 26 + round(_LETTER * max([4, *(len(text) for _, text in chart.y.ticks)]) + 6)
        self.indent = self.left if width >= HALF else 0  # of the words above and below
        self.note = textwrap.wrap(chart.note, int((width - self.indent) / _LETTER))
        self.top = 12 + 16 * (bool(chart.title) + len(self.note))
        self.width, self.height = width - self.left - (96 if chart.cells else 14), height
        # The height and width of one element, in a heatmap.
        self.element = height / (y.start - y.end), self.width / (x.end - x.start)
        self.x_ticks = chart.x.ticks  # of indices, as many as there is room for
        room = _LETTER * max((len(text) for _, text in self.x_ticks), default=0) + 16
        while chart.x.is_index and self.x_ticks[2:] and room * len(self.x_ticks) > self.width:
            self.x_ticks = self.x_ticks[::2]

    def across(self, values: Any) -> np.ndarray:
        return np.round(self.left + self.width * self.chart.x.fraction(values), 1)

    def down(self, values: Any) -> np.ndarray:
        return np.round(self.top + self.height * (1 - self.chart.y.fraction(values)), 1)

    def legend(self, width: int) -> Iterator[tuple[int, int, Series]]:
        """Yield each entry's distance from the left, and its line."""
        start = self.indent if self.chart.cells else min(self.indent, 24)
        place, line = float(start), 0
        for series in self.chart.legend:
            length = _LETTER * len(series.label) + 20
            if place > start and place + length > width:
                place, line = start, line + 1
            yield round(place), line, series
            place += length + 18

    def picture(self, cells: Cells) -> dict[str, Any]:
        scale, (tall, wide) = cells.scale, np.multiply(cells.size, self.element).tolist()
        has_numbers = _holds_a_number(tall, wide) and not self.chart.message
        numbers = [
            (round((column + 0.5) * wide), round((row + 0.5) * tall), short(value), strength)
            for (row, column), value in (np.ndenumerate(cells.values) if has_numbers else ())
            if np.isfinite(value)
            for strength in [abs(float(scale.position(value)))]
        ]
        return {
            "cells": _png(scale.colours(cells.values)),
            "width": round(wide * cells.values.shape[1], 1),
            "height": round(tall * cells.values.shape[0], 1),
            "numbers": numbers,
            "bar": _png(np.ascontiguousarray(scale.bar()[::-1, None])),
            "ticks": [
                (round(self.height * (1 - place) / (1 + scale.is_signed), 1), text)
                for place, text in scale.ticks(self.chart.is_strip)
            ],
        }

    def paths(self, series: Series) -> Iterator[tuple[str, str, float]]:
        """Yield the kind, path and opacity of each of its marks."""
        kind, xs, ys = series.kind, self.across(series.x), self.down(series.y)
        drawn, shape, (tall, wide) = ~np.isnan(ys), _SHAPES.get(kind), self.element
        if kind in ("bars", "band"):  # a band reaches as far below zero
            lefts, rights = (self.across(series.x + side * series.extra) for side in (-0.5, 0.5))
            base = self.down(-series.y[0]) if kind == "band" else self.top + self.height
            sides = zip(lefts, ys, rights, strict=True)
            path = "".join(f"M{a} {base}V{y}H{b}V{base}z" for a, y, b in sides)
            yield kind, path, 0.28 if kind == "band" else 1
        elif kind in ("line", "dashes"):
            moves = np.where(np.append(False, drawn[:-1]), "L", "M")[drawn]
            yield kind, "".join(map("{}{} {}".format, moves, xs[drawn], ys[drawn])), 1
            if kind == "line" and len(xs) <= FEW_POINTS:
                yield from self.paths(replace(series, kind="dots"))
        else:
            if kind == "ring" and self.chart.cells and _holds_a_number(tall, wide):  # not over it
                shape = f"m{-wide / 2:.1f} {-tall / 2:.1f}h{wide:.1f}v{tall:.1f}h{-wide:.1f}z"
            opacities = np.broadcast_to(np.round(series.extra, 1), xs.shape)
            for opacity in np.unique(opacities):
                points = np.column_stack([xs, ys])[drawn & (opacities == opacity)]
                yield kind, "".join(f"M{x} {y}{shape}" for x, y in points), opacity


def _holds_a_number(tall: float, wide: float) -> bool:
    return tall >= 16 and wide >= 44
