"""The widgets that have JavaScript of their own."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from numtoolkit._report.svg import NARROW, WIDE, as_svg
from numtoolkit.plots._chart import Chart

LEAST_WIDTH = 240  # pixels


def _read(name: str) -> str:
    """Here, since anywidget would watch a path for changes."""
    return Path(__file__).with_name(name).read_text("utf-8")


STYLE = _read("explorer.css")


class Canvas(anywidget.AnyWidget):
    """Shows an SVG of pooled cells. Sends {"action", "at": [row, column]} for each gesture."""

    _esm = _read("canvas.js")

    picture = traitlets.Unicode().tag(sync=True)
    extent: traitlets.List[int] = traitlets.List().tag(sync=True)  # top, bottom, left, right
    names: traitlets.List[str] = traitlets.List().tag(sync=True)  # of the axes down and across


class Charts(anywidget.AnyWidget):
    """In pairs where there is room. `on_click` is told the share of the plot left of a click."""

    _esm = _read("charts.js")

    pictures = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_click: Callable[[float], object] = lambda _: None) -> None:
        super().__init__()
        self._charts: Sequence[Chart] = ()
        self._width, self._on_click = WIDE, on_click
        self.on_msg(self._on_message)

    def show(self, charts: Sequence[Chart]) -> None:
        across = 2 if len(charts) > 1 and self._width >= 2 * NARROW else 1
        self._charts = charts
        self.pictures = "".join(as_svg(chart, self._width // across, 150) for chart in charts)

    def _on_message(self, _: object, message: dict[str, Any], __: object) -> None:
        if "along" in message:
            self._on_click(message["along"])
        else:
            self._width = min(max(message["width"] - 1, LEAST_WIDTH), WIDE)
            self.show(self._charts)


class Code(anywidget.AnyWidget):
    """Source under a title, with a button that copies it. Empty, it takes no room."""

    _esm = _read("code.js")

    title = traitlets.Unicode().tag(sync=True)
    text = traitlets.Unicode().tag(sync=True)
