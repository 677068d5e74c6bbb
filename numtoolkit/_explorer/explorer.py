"""The explorer: a heatmap above a row of panels."""

from collections.abc import Callable
from functools import cache, partial

import ipywidgets as widgets

from numtoolkit._case.live import Kernel
from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.experiments import TolerancePanel, WhatIfPanel
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.saving import BisectPanel, SavePanel
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.layers import Layer
from numtoolkit._measure.measures import MEASURES, after_replay
from numtoolkit._report.contents import Contents
from numtoolkit._report.display import NEUTRAL, VERDICT_COLOURS
from numtoolkit._report.templating import render
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import sentence


class Explorer(widgets.VBox):
    def __init__(
        self, errors: Comparison, finding: Investigation | None = None, kernel: Kernel | None = None
    ) -> None:
        controls, contents = Controls(), Contents(errors, finding, kernel)
        heading = render(
            "heading.html",
            report=contents,
            accent=VERDICT_COLOURS[finding.verdict] if finding else NEUTRAL,
            detail=sentence(finding.detail) if finding else "",
        )
        panels: dict[str, widgets.Widget] = {}
        top = widgets.Label("The tensor is empty.")
        if errors.size:
            elements = Elements(errors, finding.case.expected if finding else None).held()
            top = Heatmap(controls, elements, _layers(elements, finding))
            panels = {"Element": top.detail, "Tolerance": TolerancePanel(controls, top, finding)}
            if finding is not None:
                panels["What if"] = WhatIfPanel(controls, top, finding)
        if finding is not None and finding.cause is not None:
            panels["Bisect"] = BisectPanel(controls, contents)
        panels["Save"] = SavePanel(controls, contents, panels.get("Bisect"))
        tabs = widgets.Tab(list(panels.values()), titles=list(panels))

        def on_tab(change: dict[str, int]) -> None:
            if isinstance(panel := tabs.children[change["new"] or 0], TolerancePanel):
                with controls.acting():
                    panel.reveal()

        tabs.observe(on_tab, "selected_index")
        super().__init__([widgets.HTML(heading), top, controls.status, tabs])
        self.add_class("nt-explorer")

    def __repr__(self) -> str:
        return "The explorer appears here when you run this cell."


def _layers(elements: Elements, finding: Investigation | None) -> dict[str, Callable[[], Layer]]:
    names = ["ulps", "absolute", "relative", *["budget"] * elements.has_budget]
    layers: dict[str, Callable[[], Layer]] = {
        MEASURES[name].label: partial(Layer, elements, MEASURES[name]) for name in names
    }
    if finding is not None and finding._model is not None:
        residual = MEASURES["residual"]
        layers[residual.label] = cache(lambda: Layer(after_replay(finding), residual))
    return layers
