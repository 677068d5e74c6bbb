"""The widgets that have JavaScript of their own."""

from pathlib import Path

import anywidget
import traitlets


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


class Code(anywidget.AnyWidget):
    """Source under a title, with a button that copies it. Empty, it takes no room."""

    _esm = _read("code.js")

    title = traitlets.Unicode().tag(sync=True)
    text = traitlets.Unicode().tag(sync=True)
