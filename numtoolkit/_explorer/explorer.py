"""The explorer: a heatmap above a row of panels. A model's has a plot of its culprits on top."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import ipywidgets as widgets
import numpy as np

from numtoolkit._explorer import subjects
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.panels import (
    AxesPanel,
    BisectPanel,
    LevelsPanel,
    SavePanel,
    TolerancePanel,
    WhatIfPanel,
)
from numtoolkit._explorer.widgets import CellView, Charts, Controls, paragraph
from numtoolkit._graph.program import SINGLE
from numtoolkit._report.contents import Contents
from numtoolkit._report.source import at_fault
from numtoolkit._report.tables import name_of, outcome_of
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Located
from numtoolkit._wording import counted
from numtoolkit.plots._chart import GREY, Chart, Series
from numtoolkit.plots._charts import model_charts

_MOST_BUTTONS = 4  # more tensors are chosen from a list
_NO_SOURCE = "There is no source to show: the op is a library's own, or Python kept no text of it."


class _Choice(NamedTuple):
    """A tensor that the heatmap can show."""

    subject: Callable[[], subjects.Subject]
    is_output: bool = False
    check: Check | None = None  # about this output


class Explorer(CellView):
    def __init__(self, result: Comparison | Investigation) -> None:
        contents = self._contents = Contents(result)
        errors, finding = contents.errors, contents.finding
        verdict = finding.verdict if finding else None
        super().__init__(contents.title, verdict, contents.subject, _sections(contents))
        self.add_class("nt-explorer")
        controls = self._controls = Controls()
        self._tensors = _tensors(errors, finding)
        self._opened: dict[str, tuple[Heatmap, dict[str, widgets.Widget]]] = {}
        outputs = [name for name, tensor in self._tensors.items() if tensor.is_output]

        # These tabs hold the panels of whichever tensor is chosen.
        needs = {"Element": self._tensors, "Axes": outputs, "Tolerance": outputs}
        needs["What if"] = outputs if finding else []
        self._holders = {title: widgets.VBox() for title, tensors in needs.items() if tensors}
        panels: dict[str, widgets.Widget] = dict(self._holders)
        if finding is not None and finding.case._is_function:
            source = render("source.html", source=contents.source).strip()
            panels["Source"] = widgets.HTML(source or paragraph(_NO_SOURCE))
        if finding is not None and finding.cause is not None:
            panels["Bisect"] = BisectPanel(controls, finding)
        panels["Save"] = SavePanel(controls, contents, panels.get("Bisect"))
        self._tabs = widgets.Tab(list(panels.values()), titles=list(panels))
        self._tabs.observe(self._on_tab, "selected_index")

        # The finding's output is shown first, unless only something else is at fault.
        failing = finding._check._failing if finding else None
        own = (n for n in outputs if (c := self._tensors[n].check) is None or c._output == failing)
        self._output = next(own, next(iter(outputs), None))
        others = [name for name in self._tensors if name not in outputs]
        is_beside = finding and others and not finding._check.outside
        kind = widgets.ToggleButtons if len(self._tensors) <= _MOST_BUTTONS else widgets.Dropdown
        first = others[-1] if is_beside else self._output
        self._choice = controls.field(kind, "", self._switch, options=[*self._tensors], value=first)
        top = widgets.VBox([self._heading, *([self._choice] if len(self._tensors) > 1 else [])])
        self.children = [top, widgets.Label("The tensor is empty."), controls.status, self._tabs]
        if self._tensors:
            self._switch()

    def _open(self, tensor: _Choice) -> tuple[Heatmap, dict[str, widgets.Widget]]:
        controls, finding, check = self._controls, self._contents.finding, tensor.check
        heatmap = Heatmap(controls, tensor.subject())
        panels = {"Element": heatmap.detail}
        if tensor.is_output:
            is_reviewed = heatmap.elements.errors is self._contents.errors
            review = finding.expected if finding and is_reviewed else None
            panels["Axes"] = AxesPanel(heatmap.elements)
            panels["Tolerance"] = TolerancePanel(controls, heatmap, check, review)
        if check is not None:
            has_own_kernel = not check.case._is_function and check._output == SINGLE
            kind = WhatIfPanel if has_own_kernel else LevelsPanel
            panels["What if"] = kind(controls, heatmap, check)
        return heatmap, panels

    def _switch(self) -> None:
        tensor = self._tensors[name := self._choice.value]
        if name not in self._opened:
            self._opened[name] = self._open(tensor)
        heatmap, panels = self._opened[name]
        self._output = name if tensor.is_output else self._output
        self.children = [self.children[0], heatmap, *self.children[2:]]
        for title, panel in panels.items():
            self._holders[title].children = [panel]
        if reveal := getattr(panels.get(self._title), "reveal", None):
            reveal()

    @property
    def _title(self) -> str:
        """Of the open tab."""
        return str(self._tabs.titles[self._tabs.selected_index or 0])

    def _on_tab(self, _: object) -> None:
        if self._title in self._holders and self._title != "Element":  # so it is about an output
            with self._controls.acting():
                self._choice.value = self._output
                self._switch()

    def _pictured(self) -> dict[str, Any]:
        heatmap, finding = self.children[1], self._contents.finding
        is_drawn = isinstance(heatmap, Heatmap) and heatmap.is_drawn
        return {
            "charts": [heatmap.overview] if is_drawn else [],
            "source": at_fault(finding) if finding else [],
        }


def _sections(contents: Contents) -> list[tuple[str, str]]:
    """Return the finding with all that qualifies it. Where it is inconclusive, that is the fix."""
    keeps_fix = contents.finding is not None and contents.finding.verdict == "inconclusive"
    left_out = ("Evidence", "Expected") if keeps_fix else ("Evidence", "Expected", "Fix")
    return [part for part in contents.sections if part[0] not in left_out]


def _tensors(errors: Comparison, finding: Investigation | None) -> dict[str, _Choice]:
    if finding is None:
        output = _Choice(partial(subjects.of_comparison, errors), True)
        return {"output": output} if errors.size else {}
    check, destination = finding._check, finding.case.destination
    found = {
        _label(one): _Choice(partial(subjects.of_output, one, finding), True, one)
        for one in map(check._about, check._outputs)
        if one.comparison.size
    }
    if check.stray_writes and destination is not None:
        name = f"buffer ({counted(check.stray_writes, 'stray write')})"
        found[name] = _Choice(partial(subjects.of_buffer, destination))
    return found


def _label(check: Check) -> str:
    return f"{name_of(check)} ({outcome_of(check)})" if len(check._outputs) > 1 else "output"


class ModelExplorer(CellView):
    def __init__(self, located: Located) -> None:
        super().__init__(located._headline(), located._verdict, "", [*located._about_the_rest()])
        self._charts = model_charts(located)
        self._places = [  # of each culprit's calls, along the plot
            [place for place, row in enumerate(located._rows) if row.name == culprit.name]
            for culprit in located.culprits
        ]
        self._explorer_of = cache(lambda chosen: Explorer(located.culprits[chosen].finding))
        controls, self._plot = Controls(), Charts(self._pick)
        self._plot.show(self._charts)
        labels = [(culprit._label, place) for place, culprit in enumerate(located.culprits)]
        self._choice = controls.choice("culprit", self._open, labels)
        top = widgets.VBox([self._heading, self._plot, *([self._choice] if labels else [])])
        self.children = [top.add_class("nt-explorer").add_class("nt-model"), controls.status]
        if labels:
            with controls.acting():
                self._choice.value = 0
                self._open()

    def _pick(self, along: float) -> None:
        """Choose the culprit nearest to a click. Of several there, each click takes the next."""
        x = self._charts[0].x
        at = x.start + along * (x.end - x.start)
        away = [min((abs(at - p) for p in places), default=np.inf) for places in self._places]
        if nearest := [n for n, distance in enumerate(away) if distance == min(away) < np.inf]:
            self._choice.value = next((n for n in nearest if n > self._choice.value), nearest[0])

    def _open(self) -> None:
        self.children, chosen = self.children[:2], self._choice.value
        self._plot.show([_pointing_at(self._places[chosen], chart) for chart in self._charts])
        self.children = [*self.children, self._explorer_of(chosen)]

    def _pictured(self) -> dict[str, Any]:
        return {"charts": self._charts}


def _pointing_at(places: list[int], chart: Chart) -> Chart:
    ends = np.array([chart.y.start, chart.y.end])
    lines = [Series("dashes", "shown below", GREY, np.full(2, p), ends) for p in places[:1]]
    note = f"{chart.note} Click a ring to explore that culprit."
    return replace(chart, series=(*lines, *chart.series), note=note)
