"""What the explorer is built from: controls, and widgets with their own JavaScript."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from markupsafe import Markup

from numtoolkit._errors import InputError
from numtoolkit._report.charts import Chart
from numtoolkit._report.svg import NARROW, WIDE, as_svg

Action = Callable[[], object]
LEAST_WIDTH = 240  # pixels
_FIELD = {"width": "auto", "max_width": "calc(100% - 12px)", "margin": "2px 10px 2px 2px"}


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(text) if text else Markup()


class Controls:
    """Makes buttons and fields, and shows in `status` whatever their callbacks raise."""

    def __init__(self) -> None:
        self.status = widgets.HTML()
        self._is_busy = False

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Show what a block raises. Fields that it sets do not call back."""
        self._is_busy, self.status.value = True, ""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            text = str(error) if isinstance(error, InputError) else repr(error)
            self.status.value = Markup('<p class="nt-error" role="alert">{}</p>').format(text)
        finally:
            self._is_busy = False

    def button(self, label: str, action: Action, tooltip: str = "") -> widgets.Button:
        def press(_: object) -> None:
            button.disabled = True
            with self.acting():
                action()
            button.disabled = False

        button = widgets.Button(description=label, tooltip=tooltip, layout={"width": "auto"})
        button.on_click(press)
        return button

    def field(self, kind: type, label: str, action: Action | None = None, **traits: Any) -> Any:
        def change(_: object) -> None:
            if action is not None and not self._is_busy:
                with self.acting():
                    action()

        layout = _FIELD | traits.pop("layout", {})
        style = {"description_width": "initial"}
        widget = kind(description=label, style=style, layout=layout, **traits)
        widget.observe(change, "value")
        return widget


def read_asset(name: str) -> str:
    """Return a file's text. Given its path, anywidget would watch it for changes."""
    return Path(__file__).with_name(name).read_text("utf-8")


class Canvas(anywidget.AnyWidget):
    """Shows an SVG of pooled cells. Sends {"action", "at": [row, column]} for each gesture."""

    _esm = read_asset("canvas.js")

    picture = traitlets.Unicode().tag(sync=True)
    extent: traitlets.List[int] = traitlets.List().tag(sync=True)  # top, bottom, left, right
    names: traitlets.List[str] = traitlets.List().tag(sync=True)  # of the axes down and across


class Charts(anywidget.AnyWidget):
    """In pairs where there is room. `on_click` is told the share of the plot left of a click."""

    _esm = read_asset("charts.js")

    pictures = traitlets.Unicode().tag(sync=True)

    def __init__(self, charts: Sequence[Chart], on_click: Callable[[float], None] | None = None):
        super().__init__()
        self._width, self._on_click = WIDE, on_click
        self.on_msg(self._on_message)
        self.show(charts)

    def show(self, charts: Sequence[Chart]) -> None:
        across = 2 if len(charts) > 1 and self._width >= 2 * NARROW else 1
        self._charts = charts
        self.pictures = "".join(as_svg(chart, self._width // across, 150) for chart in charts)

    def _on_message(self, _: object, message: dict[str, Any], __: object) -> None:
        if "width" in message:
            self._width = min(max(message["width"] - 1, LEAST_WIDTH), WIDE)
            self.show(self._charts)
        elif self._on_click:
            self._on_click(message["along"])


class Code(anywidget.AnyWidget):
    """Source under a title, with a button that copies it. Empty, it takes no room."""

    _esm = read_asset("code.js")

    title = traitlets.Unicode().tag(sync=True)
    text = traitlets.Unicode().tag(sync=True)
