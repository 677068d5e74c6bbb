"""A widget that fills a cell's output, and leaves a picture of itself in the notebook."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import display
from markupsafe import Markup

from numtoolkit._explorer.frontend import STYLE
from numtoolkit._report.display import NEUTRAL, VERDICT_COLOURS, card
from numtoolkit._report.templating import render

_HINT = "This is a picture of the explorer. Run the cell to use it."


class CellView(widgets.VBox):
    def __init__(
        self, title: str, verdict: str | None, subtitle: str, sections: Sequence[tuple[str, str]]
    ) -> None:
        super().__init__()
        self.add_class(f"nt-live-{self.model_id}")
        self._words: dict[str, Any] = {
            "title": title,
            "verdict": verdict,
            "subtitle": subtitle,
            "sections": sections,
        }
        accent, style = VERDICT_COLOURS.get(verdict or "", NEUTRAL), Markup(STYLE)
        self._heading = widgets.HTML(
            render("heading.html", **self._words, accent=accent, style=style, key=self.model_id)
        )

    def _pictured(self) -> dict[str, Any]:
        """What its card shows below the words."""
        return {}

    def _ipython_display_(self, **_: Any) -> None:
        """The widget, and after it a picture that shows only when the widget is dead.

        One output cannot hold both, since JupyterLab would pick the widget, dead or not.
        """
        picture = card(**self._words, **self._pictured(), footer=_HINT)
        still = render("still.html", picture=Markup(picture), key=self.model_id)
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": str(still), "text/plain": _HINT}, raw=True)

    def __repr__(self) -> str:
        return "The explorer appears here when you run this cell."
