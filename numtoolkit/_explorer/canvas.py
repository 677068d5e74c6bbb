"""The one custom widget."""

from pathlib import Path

import anywidget
import traitlets

_HERE = Path(__file__).parent


class Canvas(anywidget.AnyWidget):
    """Shows an SVG of pooled cells. Sends {"action", "at": [row, column]} for each gesture."""

    # Read here, since anywidget would watch a path for changes.
    _esm = (_HERE / "canvas.js").read_text("utf-8")
    _css = (_HERE / "canvas.css").read_text("utf-8")

    picture = traitlets.Unicode().tag(sync=True)
    extent: traitlets.List[int] = traitlets.List().tag(sync=True)  # top, bottom, left, right
    names: traitlets.List[str] = traitlets.List().tag(sync=True)  # of the axes down and across
