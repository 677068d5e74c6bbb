"""A model's plot, above the explorer of the culprit that is chosen in it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ipywidgets as widgets
import numpy as np

from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.explorer import Explorer
from numtoolkit._explorer.frontend import Charts
from numtoolkit._explorer.view import CellView
from numtoolkit._results.investigation import Investigation
from numtoolkit.plots._chart import Chart, Series
from numtoolkit.plots._colours import GREY


class Part(NamedTuple):
    label: str
    places: Sequence[int]  # of its calls, along the plot
    finding: Callable[[], Investigation]


class CulpritsExplorer(CellView):
    def __init__(
        self,
        title: str,
        verdict: str,
        sections: Sequence[tuple[str, str]],
        charts: Sequence[Chart],
        parts: Sequence[Part],
    ) -> None:
        """`charts` has the plot, if there is one."""
        super().__init__(title, verdict, "", sections)
        self._charts, self._parts = charts, parts
        self._opened: dict[int, Explorer] = {}
        controls, self._plot = Controls(), Charts(self._pick)
        self._plot.show(charts)
        labels = [(part.label, place) for place, part in enumerate(parts)]
        self._choice = controls.field(widgets.Dropdown, "culprit", self._open, options=labels)
        top = widgets.VBox([self._heading, self._plot, *[self._choice] * bool(parts)])
        self.children = [top.add_class("nt-explorer").add_class("nt-model"), controls.status]
        if parts:
            with controls.acting():
                self._choice.value = 0
                self._open()

    def _pick(self, along: float) -> None:
        """The culprit nearest to a click. Of several at one place, each click takes the next."""
        x = self._charts[0].x
        at = x.start + along * (x.end - x.start)
        away = [min((abs(at - p) for p in part.places), default=np.inf) for part in self._parts]
        if nearest := [n for n, distance in enumerate(away) if distance == min(away) < np.inf]:
            self._choice.value = next((n for n in nearest if n > self._choice.value), nearest[0])

    def _open(self) -> None:
        part = self._parts[chosen := self._choice.value]
        self.children = self.children[:2]
        self._plot.show([_pointing_at(part, chart) for chart in self._charts])
        if chosen not in self._opened:
            finding = part.finding()
            self._opened[chosen] = Explorer(finding.comparison, finding, finding._kernel)
        self.children = [*self.children, self._opened[chosen]]

    def _pictured(self) -> dict[str, Any]:
        return {"charts": self._charts}


def _pointing_at(part: Part, chart: Chart) -> Chart:
    ends = np.array([chart.y.start, chart.y.end])
    lines = [Series("dashes", "shown below", GREY, np.full(2, p), ends) for p in part.places[:1]]
    note = f"{chart.note} Click a ring to explore that culprit."
    return replace(chart, series=(*lines, *chart.series), note=note)
