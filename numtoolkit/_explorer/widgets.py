"""What the explorer is built from: controls, widgets with their own JavaScript, and its frame."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython.display import display
from markupsafe import Markup

from numtoolkit._errors import InputError
from numtoolkit._report.cards import card
from numtoolkit._report.svg import NARROW, WIDE, as_svg
from numtoolkit._report.templating import render
from numtoolkit.plots._chart import Chart

LEAST_WIDTH = 240  # pixels
_HINT = "This is a picture of the explorer. Run the cell to use it."


def paragraph(text: str) -> Markup:
    return Markup("<p>{}</p>").format(text) if text else Markup()


class Controls:
    """Makes buttons and fields, and shows in `status` whatever their callbacks raise."""

    def __init__(self) -> None:
        self.status = widgets.HTML()
        self._is_busy = False

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Fields that are set in here do not call back."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    @contextmanager
    def acting(self) -> Iterator[None]:
        self.status.value = ""
        try:
            with self.quietly():
                yield
        except (Exception, KeyboardInterrupt) as error:
            text = str(error) if isinstance(error, InputError) else repr(error)
            self.status.value = Markup('<p class="nt-error" role="alert">{}</p>').format(text)

    def button(self, label: str, action: Callable[[], object], tooltip: str = "") -> widgets.Button:
        def press(_: object) -> None:
            button.disabled = True
            with self.acting():
                action()
            button.disabled = False

        button = widgets.Button(description=label, tooltip=tooltip, layout={"width": "auto"})
        button.on_click(press)
        return button

    def choice(
        self, label: str, action: Callable[[], object] | None, options: Sequence[Any], **traits: Any
    ) -> Any:
        return self.field(widgets.Dropdown, label, action, options=options, **traits)

    def field(
        self,
        kind: type[widgets.Widget],
        label: str,
        action: Callable[[], object] | None = None,
        width: str = "auto",
        **traits: Any,
    ) -> Any:
        def change(_: object) -> None:
            if action is not None and not self._is_busy:
                with self.acting():
                    action()

        layout = {"width": width, "max_width": "calc(100% - 12px)", "margin": "2px 10px 2px 2px"}
        widget = kind(
            description=label, style={"description_width": "initial"}, layout=layout, **traits
        )
        widget.observe(change, "value")
        return widget


def _read(name: str) -> str:
    """Return a file's text. Given its path, anywidget would watch it for changes."""
    return Path(__file__).with_name(name).read_text("utf-8")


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


class CellView(widgets.VBox):
    def __init__(
        self, title: str, verdict: str | None, subtitle: str, sections: Sequence[tuple[str, str]]
    ) -> None:
        super().__init__()
        self.add_class(f"nt-live-{self.model_id}")
        self._card = partial(card, title, verdict=verdict, subtitle=subtitle, sections=sections)
        page = {"title": title, "style": Markup(_read("explorer.css")), "key": self.model_id}
        self._heading = widgets.HTML(render("heading.html", **self._card.keywords, **page))

    def _pictured(self) -> dict[str, Any]:
        """Return what its card shows below the words."""
        return {}

    def _ipython_display_(self, **_: Any) -> None:
        """Show the widget, and after it a picture that shows only when the widget is dead.

        One output cannot hold both, since JupyterLab would pick the widget, dead or not.
        """
        picture = self._card(**self._pictured(), footer=_HINT)
        still = render("still.html", picture=Markup(picture), key=self.model_id)
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": str(still), "text/plain": _HINT}, raw=True)

    def __repr__(self) -> str:
        return "The explorer appears here when you run this cell."
