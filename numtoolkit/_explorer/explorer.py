"""The explorer: a heatmap above a row of panels. A model's has a plot of its culprits on top."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython.display import display
from markupsafe import Markup

from numtoolkit._explorer import layers, panels
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.widgets import Charts, Controls, paragraph, read_asset
from numtoolkit._graph.program import SINGLE
from numtoolkit._report.cards import card, outcome_of, which_output
from numtoolkit._report.charts import GREY, Chart, Series, model_charts
from numtoolkit._report.contents import Contents
from numtoolkit._report.source import at_fault
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Located
from numtoolkit._wording import counted

_MOST_BUTTONS = 4  # more tensors are chosen from a list
_OF_AN_OUTPUT = ("Axes", "Tolerance", "What if")  # the tabs that follow the output that is chosen
_NO_SOURCE = "There is no source to show: the op is a library's own, or Python kept no text of it."
_HINT = "This is a picture of the explorer. Run the cell to use it."


class _CellView(widgets.VBox):
    """A widget under a heading, which leaves a card in the notebook for when it is dead."""

    def __init__(self, title: str, verdict: str | None, subtitle: str, sections: Sequence[Any]):
        super().__init__()
        self.add_class(f"nt-live-{self.model_id}")
        words = {"title": title, "verdict": verdict, "subtitle": subtitle, "sections": sections}
        page = {"style": Markup(read_asset("explorer.css")), "key": self.model_id}
        self._heading = widgets.HTML(render("heading.html", **words, **page))
        self._still: dict[str, Any] = words | {"footer": _HINT}  # what that card holds

    def _ipython_display_(self, **_: Any) -> None:
        """Show the widget, and after it a picture that shows only when the widget is dead.

        One output cannot hold both, since JupyterLab would pick the widget, dead or not.
        """
        still = render("still.html", picture=Markup(card(**self._still)), key=self.model_id)
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": str(still), "text/plain": _HINT}, raw=True)

    def __repr__(self) -> str:
        return "The explorer appears here when you run this cell."


class Explorer(_CellView):
    """Each tensor's heatmap, and each of an output's panels, is made when it is first shown."""

    def __init__(self, result: Comparison | Investigation) -> None:
        contents, self._result = Contents(result), result
        finding = self._finding = result if isinstance(result, Investigation) else None
        verdict = finding.verdict if finding else None
        # The finding comes with all that qualifies it. Where it is inconclusive, that is the fix.
        left_out = ("Evidence", "Expected", *(() if verdict == "inconclusive" else ("Fix",)))
        sections = [part for part in contents.sections if part[0] not in left_out]
        super().__init__(contents.title, verdict, contents.subject, sections)
        self.add_class("nt-explorer")
        controls = self._controls = Controls()
        self._heatmap, self._panel = cache(self._new_heatmap), cache(self._new_panel)

        # The finding's output is shown first, unless only something else is at fault.
        self._outputs: dict[str, Check | None] = {"output": None} if contents.errors.size else {}
        self._output, buffers = next(iter(self._outputs), None), []
        if finding is not None:
            check = finding._check
            checks = {_label(c): c for c in map(check._about, check._outputs) if c.comparison.size}
            self._outputs, failing = {**checks}, _label(check._about(check._failing))
            self._output = failing if failing in checks else next(iter(checks), None)
            if check.stray_writes:
                buffers = [f"buffer ({counted(check.stray_writes, 'stray write')})"]
        names = [*self._outputs, *buffers]
        first = buffers[0] if finding and buffers and not finding._check.outside else self._output

        needs = {"Element": names, "Axes": self._outputs, "Tolerance": self._outputs}
        needs["What if"] = self._outputs if finding else []
        tabs = {title: widgets.VBox() for title, tensors in needs.items() if tensors}
        if finding is not None and finding.case._is_function:
            source = render("source.html", source=contents.source).strip()
            tabs["Source"] = widgets.HTML(source or paragraph(_NO_SOURCE))
        if finding is not None and finding.cause is not None:
            tabs["Bisect"] = panels.BisectPanel(controls, finding)
        tabs["Save"] = panels.save_panel(controls, result, tabs.get("Bisect"))
        self._tabs = widgets.Tab(list(tabs.values()), titles=list(tabs))
        self._tabs.observe(self._on_tab, "selected_index")

        kind = widgets.ToggleButtons if len(names) <= _MOST_BUTTONS else widgets.Dropdown
        self._choice = controls.field(kind, "", self._switch, options=names, value=first)
        top = widgets.VBox([self._heading, *([self._choice] if len(names) > 1 else [])])
        self.children = [top, widgets.Label("The tensor is empty."), controls.status, self._tabs]
        self._still["source"] = at_fault(finding) if finding else []
        if names:
            self._switch()
            heatmap = self._heatmap(first)
            self._still["charts"] = [heatmap.chart()] if heatmap.elements.long_axes else []

    def _new_heatmap(self, name: str) -> Heatmap:
        if isinstance(result := self._result, Comparison):
            return Heatmap(self._controls, layers.of_comparison(result))
        if (check := self._outputs.get(name)) is not None:
            return Heatmap(self._controls, layers.of_output(check, result))
        assert result.case.destination is not None
        return Heatmap(self._controls, layers.of_buffer(result.case.destination))

    def _new_panel(self, name: str, title: str) -> widgets.Widget:
        heatmap, check = self._heatmap(name), self._outputs[name]
        if title == "Axes":
            return panels.axes_panel(heatmap.elements)
        if title == "Tolerance" or check is None:
            return panels.TolerancePanel(heatmap, check, self._finding)
        has_own_kernel = not check.case._is_function and check._output == SINGLE
        return (panels.what_if_panel if has_own_kernel else panels.levels_panel)(heatmap, check)

    def _switch(self) -> None:
        heatmap, tab = self._heatmap(name := self._choice.value), self._tabs.selected_index or 0
        self.children = [self.children[0], heatmap, *self.children[2:]]
        self._tabs.children[0].children = [heatmap.detail]
        self._output = name if name in self._outputs else self._output
        if name in self._outputs and (title := self._tabs.titles[tab]) in _OF_AN_OUTPUT:
            self._tabs.children[tab].children = [panel := self._panel(name, title)]
            if title == "Tolerance":
                panel.apply()

    def _on_tab(self, change: Any) -> None:
        if self._tabs.titles[change.new or 0] in _OF_AN_OUTPUT:
            with self._controls.acting():
                self._choice.value = self._output
                self._switch()


def _label(check: Check) -> str:
    return f"{name} ({outcome_of(check)})" if (name := which_output(check)) else "output"


class ModelExplorer(_CellView):
    def __init__(self, located: Located) -> None:
        super().__init__(located._headline(), located._verdict, "", [*located._about_the_rest()])
        self._charts = self._still["charts"] = model_charts(located)
        self._places = [  # of each culprit's calls, along the plot
            [place for place, row in enumerate(located._rows) if row.name == culprit.name]
            for culprit in located.culprits
        ]
        self._explorer_of = cache(lambda chosen: Explorer(located.culprits[chosen].finding))
        controls, self._plot = Controls(), Charts(self._charts, self._pick)
        labels = [(culprit._label, place) for place, culprit in enumerate(located.culprits)]
        self._choice = controls.field(widgets.Dropdown, "culprit", self._open, options=labels)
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


def _pointing_at(places: list[int], chart: Chart) -> Chart:
    ends = np.array([chart.y.start, chart.y.end])
    lines = [Series("dashes", "shown below", GREY, np.full(2, p), ends) for p in places[:1]]
    note = f"{chart.note} Click a ring to explore that culprit."
    return replace(chart, series=(*lines, *chart.series), note=note)
