"""The explorer: a heatmap above a row of panels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ipywidgets as widgets
from markupsafe import Markup

from numtoolkit._case.live import Kernel
from numtoolkit._explorer import subjects
from numtoolkit._explorer.axes import AxesPanel
from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.experiments import TolerancePanel, WhatIfPanel
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.levels import LevelsPanel
from numtoolkit._explorer.saving import BisectPanel, SavePanel
from numtoolkit._explorer.view import CellView
from numtoolkit._graph.program import SINGLE
from numtoolkit._report.contents import Contents
from numtoolkit._report.outputs import name_of, outcome_of
from numtoolkit._report.source import at_fault
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import counted

_MOST_BUTTONS = 4  # more tensors are chosen from a list
_NO_SOURCE = "There is no source to show: the op is a library's own, or Python kept no text of it."


class _Tensor(NamedTuple):
    """One that the heatmap can show."""

    subject: Callable[[], subjects.Subject]
    is_output: bool = False
    check: Check | None = None  # about this output


class Explorer(CellView):
    def __init__(
        self, errors: Comparison, finding: Investigation | None = None, kernel: Kernel | None = None
    ) -> None:
        contents = self._contents = Contents(errors, finding, kernel)
        verdict = finding.verdict if finding else None
        super().__init__(contents.title, verdict, contents.subject, _sections(contents))
        self.add_class("nt-explorer")
        controls = self._controls = Controls()
        self._tensors = _tensors(errors, finding)
        self._opened: dict[str, tuple[Heatmap, dict[str, widgets.Widget]]] = {}
        outputs = [name for name, tensor in self._tensors.items() if tensor.is_output]

        # These tabs hold the panels of whichever tensor is chosen.
        titles = ["Element"] * bool(self._tensors) + ["Axes", "Tolerance"] * bool(outputs)
        titles += ["What if"] * bool(outputs and finding)
        self._holders = {title: widgets.VBox() for title in titles}
        panels: dict[str, widgets.Widget] = dict(self._holders)
        if finding is not None and finding.case._is_traced:
            source = render("source.html", source=contents.source).strip()
            panels["Source"] = widgets.HTML(source or Markup("<p>{}</p>").format(_NO_SOURCE))
        if finding is not None and finding.cause is not None:
            panels["Bisect"] = BisectPanel(controls, contents)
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
        top = widgets.VBox([self._heading, *[self._choice] * (len(self._tensors) > 1)])
        self.children = [top, widgets.Label("The tensor is empty."), controls.status, self._tabs]
        if self._tensors:
            self._switch()

    def _open(self, tensor: _Tensor) -> tuple[Heatmap, dict[str, widgets.Widget]]:
        controls, finding, check = self._controls, self._contents.finding, tensor.check
        heatmap = Heatmap(controls, tensor.subject())
        panels = {"Element": heatmap.detail}
        if tensor.is_output:
            is_reviewed = heatmap.elements.errors is self._contents.errors
            review = finding.expected if finding and is_reviewed else None
            panels["Axes"] = AxesPanel(heatmap.elements)
            panels["Tolerance"] = TolerancePanel(controls, heatmap, check, review)
        if check is not None:
            kind = WhatIfPanel if check.case._plans and check._output == SINGLE else LevelsPanel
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
    """The finding with all that qualifies it. Where it is inconclusive, that is the fix."""
    left_out = ["Evidence", "Expected"]
    left_out += ["Fix"] * bool(contents.finding and contents.finding.verdict != "inconclusive")
    return [part for part in contents.sections if part[0] not in left_out]


def _tensors(errors: Comparison, finding: Investigation | None) -> dict[str, _Tensor]:
    if finding is None:
        return (
            {"output": _Tensor(partial(subjects.of_comparison, errors), True)}
            if errors.size
            else {}
        )
    check, destination = finding._check, finding.case.destination
    found = {
        _label(one): _Tensor(partial(subjects.of_output, one, finding), True, one)
        for one in map(check._about, check._outputs)
        if one.comparison.size
    }
    if check.stray_writes and destination is not None:
        name = f"buffer ({counted(check.stray_writes, 'stray write')})"
        found[name] = _Tensor(partial(subjects.of_buffer, destination))
    return found


def _label(check: Check) -> str:
    return f"{name_of(check)} ({outcome_of(check)})" if len(check._outputs) > 1 else "output"
