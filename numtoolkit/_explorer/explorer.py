"""The explorer: a heatmap above a row of panels."""

from typing import Any

import ipywidgets as widgets
from IPython.display import display
from markupsafe import Markup

from numtoolkit._case.live import Kernel
from numtoolkit._explorer import subjects
from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.experiments import TolerancePanel, WhatIfPanel
from numtoolkit._explorer.frontend import STYLE
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.saving import BisectPanel, SavePanel
from numtoolkit._report.contents import Contents
from numtoolkit._report.display import NEUTRAL, VERDICT_COLOURS, card
from numtoolkit._report.templating import render
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import counted

_OUTPUT = "output"
_HINT = "This is a picture of the explorer. Run the cell to use it."


class Explorer(widgets.VBox):
    def __init__(
        self, errors: Comparison, finding: Investigation | None = None, kernel: Kernel | None = None
    ) -> None:
        super().__init__()
        self.add_class("nt-explorer").add_class(f"nt-live-{self.model_id}")
        self._controls, self._contents = Controls(), Contents(errors, finding, kernel)
        controls, contents = self._controls, self._contents
        found = _subjects(errors, finding)
        self._heatmaps = {name: Heatmap(controls, subject) for name, subject in found.items()}
        self._element = widgets.VBox()

        panels: dict[str, widgets.Widget] = {"Element": self._element} if found else {}
        if output := self._heatmaps.get(_OUTPUT):
            panels["Tolerance"] = TolerancePanel(controls, output, finding)
            if finding is not None:
                panels["What if"] = WhatIfPanel(controls, output, finding)
        if finding is not None and finding.cause is not None:
            panels["Bisect"] = BisectPanel(controls, contents)
        panels["Save"] = SavePanel(controls, contents, panels.get("Bisect"))
        tabs = widgets.Tab(list(panels.values()), titles=list(panels))
        tabs.observe(
            lambda change: self._on_tab(tabs.children[change["new"] or 0]), "selected_index"
        )

        # The output comes first, and is shown first unless only the others are at fault.
        first = [*found][-1 if finding and not finding._check.outside else 0] if found else None
        self._choice = controls.field(
            widgets.ToggleButtons, "", self._switch, options=[*found], value=first
        )
        top = widgets.VBox([widgets.HTML(self._heading()), *[self._choice] * (len(found) > 1)])
        self.children = [top, widgets.Label("The tensor is empty."), controls.status, tabs]
        if found:
            self._switch()

    @property
    def _sections(self) -> list[tuple[str, str]]:
        """The finding with all that qualifies it. Where it is inconclusive, that is the fix."""
        finding = self._contents.finding
        left_out = ["Evidence", "Expected"]
        left_out += ["Fix"] * bool(finding and finding.verdict != "inconclusive")
        return [part for part in self._contents.sections if part[0] not in left_out]

    def _heading(self) -> Markup:
        finding = self._contents.finding
        return render(
            "heading.html",
            report=self._contents,
            accent=VERDICT_COLOURS[finding.verdict] if finding else NEUTRAL,
            sections=self._sections,
            style=Markup(STYLE),
            key=self.model_id,
        )

    def _switch(self) -> None:
        heatmap = self._heatmaps[self._choice.value]
        self.children = [self.children[0], heatmap, *self.children[2:]]
        self._element.children = [heatmap.detail]

    def _on_tab(self, panel: widgets.Widget) -> None:
        if isinstance(panel, TolerancePanel | WhatIfPanel):  # which draw on the output's heatmap
            with self._controls.acting():
                self._choice.value = _OUTPUT
                self._switch()
                if isinstance(panel, TolerancePanel):
                    panel.reveal()

    def _ipython_display_(self, **_: Any) -> None:
        """The widget, and after it a picture that shows only when the widget is dead.

        One output cannot hold both, since JupyterLab would pick the widget, dead or not.
        """
        finding, heatmap = self._contents.finding, self._heatmaps.get(self._choice.value)
        picture = card(
            self._contents.title,
            verdict=finding.verdict if finding else None,
            subtitle=self._contents.subject,
            sections=self._sections,
            charts=[heatmap.overview] if heatmap and heatmap.is_drawn else [],
            footer=_HINT,
        )
        still = render("still.html", picture=Markup(picture), key=self.model_id)
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": str(still), "text/plain": _HINT}, raw=True)

    def __repr__(self) -> str:
        return "The explorer appears here when you run this cell."


def _subjects(errors: Comparison, finding: Investigation | None) -> dict[str, subjects.Subject]:
    found = {_OUTPUT: subjects.of_output(errors, finding)} if errors.size else {}
    if finding is not None:
        check, destination = finding._check, finding.case.destination
        if check.wrong_indices and check._indices is not None:
            found[f"indices ({check.wrong_indices:,} wrong)"] = subjects.of_indices(check._indices)
        if check.stray_writes and destination is not None:
            name = f"buffer ({counted(check.stray_writes, 'stray write')})"
            found[name] = subjects.of_buffer(destination)
    return found
