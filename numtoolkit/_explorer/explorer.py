"""The explorer: a heatmap above a row of panels. A model's has a plot of its culprits on top."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
from IPython.display import display
from markupsafe import Markup

from numtoolkit._case.live import ORDERS, run_kernel
from numtoolkit._case.outputs import Destination
from numtoolkit._case.parameters import checked_tolerance
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.layers import Tensor, element_panel, layers_of
from numtoolkit._explorer.widgets import Action, Charts, Code, Controls, paragraph, read_asset
from numtoolkit._graph.program import SINGLE
from numtoolkit._measure.check import at_each_level, check_case
from numtoolkit._measure.elements import MEASURES, ULPS, Elements, over_tolerance, telling
from numtoolkit._measure.pooling import Layer
from numtoolkit._report import cards, charts
from numtoolkit._report.charts import GREY, Chart, Series
from numtoolkit._report.contents import Contents
from numtoolkit._report.saving import refuse_report_name, save_report
from numtoolkit._report.source import at_fault
from numtoolkit._report.templating import render
from numtoolkit._results.bisection import Bisection, Cut
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Located
from numtoolkit._shrinking.search import shrink
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._tolerance.rules import pair_rule, rule_for
from numtoolkit._wording import amount, counted, share

_MOST_BUTTONS = 4  # more tensors are chosen from a list
_OF_AN_OUTPUT = ("Axes", "Tolerance", "What if")  # the tabs that follow the output that is chosen
_NO_SOURCE = "There is no source to show: the op is a library's own, or Python kept no text of it."
_HINT = "This is a picture of the explorer. Run the cell to use it."
_LIVE_UP_TO = 1 << 18  # elements; a larger tensor is judged when the slider is let go
_BOX = {"step": None, "layout": {"width": "170px"}}
_SLIDER = {"min": -16, "max": 2, "readout": False, "layout": {"flex": "1 1 160px"}}
_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16")
_LANES = tuple(1 << power for power in range(1, 11))
_ROUNDINGS = {"accumulator": _TYPES, "steps": _TYPES, "order": ORDERS, "lanes": _LANES}
_RUNS_SHOWN = 8
_COLUMNS = ["kernel", "max ULP", "mean ULP", "outside the budget", "same bits as yours"]
_CALLS = 1000
_REFRESH = 0.1  # seconds between updates of the progress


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
        still = render("still.html", picture=Markup(cards.card(**self._still)), key=self.model_id)
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": str(still), "text/plain": _HINT}, raw=True)

    def __repr__(self) -> str:
        return "The explorer appears here when you run this cell."


class Explorer(_CellView):
    """Each tensor's heatmap, and each of an output's panels, is made when it is first shown."""

    def __init__(self, result: Comparison | Investigation) -> None:
        contents, controls = Contents(result), Controls()
        finding = result if isinstance(result, Investigation) else None
        verdict = finding.verdict if finding else None
        # The finding comes with all that qualifies it. Where it is inconclusive, that is the fix.
        left_out = ("Evidence", "Expected", *(() if verdict == "inconclusive" else ("Fix",)))
        sections = [part for part in contents.sections if part[0] not in left_out]
        super().__init__(contents.title, verdict, contents.subject, sections)
        self.add_class("nt-explorer")
        tensors, self._output, first = _tensors(result)
        self._controls, self._finding, self._tensors = controls, finding, tensors
        self._heatmap = cache(lambda name: Heatmap(controls, layers_of(tensors[name], finding)))
        self._panel = cache(self._new_panel)

        needs = {"Element": first, "Axes": self._output, "Tolerance": self._output}
        needs["What if"] = self._output if finding else None
        tabs = {title: widgets.VBox() for title, tensor in needs.items() if tensor}
        if finding is not None and finding.case._is_function:
            source = render("source.html", source=contents.source).strip()
            tabs["Source"] = widgets.HTML(source or paragraph(_NO_SOURCE))
        if finding is not None and finding.cause is not None:
            tabs["Bisect"] = _BisectPanel(controls, finding)
        tabs["Save"] = _save_panel(controls, result, tabs.get("Bisect"))
        self._tabs = widgets.Tab(list(tabs.values()), titles=list(tabs))
        self._tabs.observe(self._on_tab, "selected_index")

        kind = widgets.ToggleButtons if len(tensors) <= _MOST_BUTTONS else widgets.Dropdown
        self._choice = controls.field(kind, "", self._switch, options=[*tensors], value=first)
        top = widgets.VBox([self._heading, *([self._choice] if len(tensors) > 1 else [])])
        self.children = [top, widgets.Label("The tensor is empty."), controls.status, self._tabs]
        self._still["source"] = at_fault(finding) if finding else []
        if tensors:
            self._switch()
            heatmap = self._heatmap(first)
            self._still["charts"] = [heatmap.chart()] if heatmap.elements.long_axes else []

    def _new_panel(self, name: str, title: str) -> widgets.Widget:
        heatmap, tensor = self._heatmap(name), self._tensors[name]
        check = tensor if isinstance(tensor, Check) else None
        if title == "Axes":
            return _axes_panel(heatmap.elements)
        if title == "Tolerance" or check is None:
            return _TolerancePanel(heatmap, check, self._finding)
        has_own_kernel = not check.case._is_function and check._output == SINGLE
        return (_what_if_panel if has_own_kernel else _levels_panel)(heatmap, check)

    def _switch(self) -> None:
        heatmap, tab = self._heatmap(name := self._choice.value), self._tabs.selected_index or 0
        self.children = [self.children[0], heatmap, *self.children[2:]]
        self._tabs.children[0].children = [heatmap.detail]
        if isinstance(self._tensors[name], Destination):
            return
        self._output = name
        if (title := self._tabs.titles[tab]) in _OF_AN_OUTPUT:
            self._tabs.children[tab].children = [panel := self._panel(name, title)]
            if isinstance(panel, _TolerancePanel):
                panel.apply()

    def _on_tab(self, change: Any) -> None:
        if self._tabs.titles[change.new or 0] in _OF_AN_OUTPUT:
            with self._controls.acting():
                self._choice.value = self._output
                self._switch()


def _tensors(result: Comparison | Investigation) -> tuple[dict[str, Tensor], Any, Any]:
    """Return them by name, the output to look at, and the one to show first; None for none."""
    if isinstance(result, Comparison):
        return ({"output": result}, "output", "output") if result.size else ({}, None, None)
    check, destination = result._check, result.case.destination
    outputs = map(check._about, check._outputs)
    found: dict[str, Tensor] = {_label(one): one for one in outputs if one.comparison.size}
    failing = _label(check._about(check._failing))
    first = output = failing if failing in found else next(iter(found), None)
    if check.stray_writes and destination is not None:
        found[name := f"buffer ({counted(check.stray_writes, 'stray write')})"] = destination
        first = output if check.outside else name
    return found, output, first


def _label(check: Check) -> str:
    name = cards.which_output(check)
    return f"{name} ({cards.outcome_of(check)})" if name else "output"


class ModelExplorer(_CellView):
    def __init__(self, located: Located) -> None:
        super().__init__(located._headline(), located._verdict, "", [*located._about_the_rest()])
        self._charts = self._still["charts"] = charts.model_charts(located)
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


def _axes_panel(elements: Elements) -> widgets.Widget:
    if not (profiles := charts.profiles_of(elements, telling(elements.errors))):
        return widgets.Label("One element has no axes.")
    elements.visit(*profiles)
    return Charts([charts.profile_chart(one, elements.errors.size) for one in profiles])


class _TolerancePanel(widgets.VBox):
    def __init__(self, heatmap: Heatmap, check: Check | None, finding: Investigation | None):
        self._heatmap, errors = heatmap, heatmap.elements.errors
        self._auditor = auditor = None if check is None else Auditor(check.case, check._output)
        advice = auditor.audit(None) if auditor else None
        self._render = partial(
            render,
            "tolerance.html",
            size=errors.size,
            has_expected=check is not None and check._expected is not None,
            unjudged=errors.unjudged,
            review=finding.expected if finding and finding.comparison is errors else None,
            auditor=auditor,
            advice=advice,
        )
        # It starts at the test's own tolerance if that is a pair, or else at a sound one.
        roundoff = float(f"{2 * errors._problem.store.format.unit_roundoff:.2g}")
        rtol, atol = (advice and advice.suggested) or (roundoff, 0.0)
        if check is not None and (case := check.case).tolerance is not None:
            rule = rule_for(case.tolerance, case, check._output)
            rtol, atol = (rule.rtol, rule.atol) if rule.kind == "sum" else (rtol, atol)
        super().__init__([self._row("rtol", rtol), self._row("atol", atol), widgets.HTML()])

    def _row(self, name: str, value: float) -> widgets.HBox:
        def enter() -> None:
            self.apply()
            slider.value = box.value

        def slide() -> None:
            box.value = float(f"{slider.value:.2g}") if math.log10(slider.value) > slider.min else 0
            self.apply()

        field = self._heatmap.controls.field
        box = field(widgets.FloatText, name, enter, value=value, **_BOX)
        slider = field(widgets.FloatLogSlider, "", slide, value=value, **_SLIDER)
        slider.continuous_update = self._heatmap.elements.errors.size <= _LIVE_UP_TO
        return widgets.HBox([box, slider])

    def apply(self) -> None:
        *rows, outcome = self.children
        rtol, atol = (row.children[0].value for row in rows)
        checked_tolerance((rtol, atol))
        measure, rule = over_tolerance(rtol, atol), pair_rule(rtol, atol)
        self._heatmap.show(measure.label, partial(Layer, self._heatmap.elements, measure))
        outcome.value = self._render(
            failing=self._heatmap.layer.count_above(1),
            through=self._auditor and self._auditor.passing(rule),
            too_tight=self._auditor and not self._auditor.passes_when_healthy(rule),
        )


def _what_if_panel(heatmap: Heatmap, check: Check) -> widgets.VBox:
    """Return a panel that runs the package's own kernel, with roundings that the user chooses."""
    yours, controls = heatmap.elements.actual, heatmap.controls

    def figures(name: str, run: Check) -> list[str]:
        errors, bits = run.comparison, heatmap.elements.problem.store.format.bit_pattern
        same = np.mean(native(run.case.actual).reshape(yours.shape).view(bits) == yours.view(bits))
        sizes = amount(errors.max_ulp), amount(errors.mean_ulp)
        return [name, *sizes, f"{run.outside:,}", share(float(same))]

    def run() -> None:
        chosen = {f.description: f.value for f in fields if f.value not in ("default", False)}
        output = run_kernel(check.case, **chosen)
        tried = check_case(check.case._replace(actual=output, indices=None, destination=None))
        name = ", ".join(k if on is True else f"{k}={on}" for k, on in chosen.items()) or "default"
        rows[2:] = [*rows[2:], figures(name, tried)][-_RUNS_SHOWN:]
        table.value, elements = render("what_if.html", table=rows), Elements(tried.comparison)
        whose = f"the what-if kernel ({name})"
        describe = partial(element_panel, elements, whose=whose, beside=yours)
        heatmap.show("what-if error (ULP)", partial(Layer, elements, ULPS), describe)

    choice = partial(controls.field, widgets.Dropdown)
    fields = [choice(name, options=("default", *values)) for name, values in _ROUNDINGS.items()]
    fields += [controls.field(widgets.Checkbox, "fused", indent=False)]
    rows = [_COLUMNS, figures("yours", check)]
    table = widgets.HTML(render("what_if.html", table=rows))
    button = controls.button("Run", run, "Run the JAX kernel with these roundings")
    return widgets.VBox([widgets.HBox([*fields, button]), table])


def _levels_panel(heatmap: Heatmap, check: Check) -> widgets.VBox:
    """Return a panel that judges the output as if its kernel might round more, or less."""

    def show() -> None:
        elements = Elements(levels[choice.value], check._expected)
        describe = partial(element_panel, elements, proviso=f"if a kernel may round {choice.label}")
        layer = partial(Layer, elements, MEASURES["budget"])
        heatmap.show("error ÷ what-if budget", layer, describe)

    levels, own = at_each_level(check), check._own.level
    options = [(cards.level_text(check, level), level) for level in levels]
    choice = heatmap.controls.field(widgets.Dropdown, "may round", show, options=options, value=own)
    rows, summary = cards.levels_of(check, levels)
    table = widgets.HTML(render("what_if.html", table=rows) + paragraph(summary))
    return widgets.VBox([choice, table] if len(levels) > 1 else [table])


class _BisectPanel(widgets.VBox):
    def __init__(self, controls: Controls, finding: Investigation) -> None:
        self._finding, self._shown_at = finding, 0.0
        self.shrunk: Bisection | None = None
        self._bar = widgets.IntProgress(max=_CALLS, layout={"display": "none"})
        against = "your kernel" if finding._kernel else "the dump, and a model of it if one fits"
        self._progress = widgets.Label(f"Shrinks the case against {against}.")
        self._result, self.code = widgets.HTML(), Code(title="Reproducer")
        start = controls.button("Bisect", self._bisect, "Interrupt to keep the smallest so far")
        super().__init__(
            [widgets.HBox([start, self._progress, self._bar]), self._result, self.code]
        )

    def _on_step(self, step: Cut) -> None:
        if time.monotonic() - self._shown_at >= _REFRESH:
            self._shown_at, self._bar.value = time.monotonic(), step.calls
            self._progress.value = f"Call {step.calls:,}: {counted(step.elements, 'element')} left"

    def _bisect(self) -> None:
        finding, self._bar.value, self._bar.layout.display = self._finding, 0, None
        try:
            found = shrink(
                finding.case, finding._kernel, finding=finding, calls=_CALLS, on_step=self._on_step
            )
        finally:
            self._bar.layout.display = "none"
        self.shrunk, self._progress.value = found, f"Done in {counted(found.calls, 'call')}."
        self.code.text, why_not = Contents(finding, bisected=found).reproducer
        drawn = [charts.bisection_chart(found)] if found.steps[2:] else []
        self._result.value = cards.bisection_card(found, why_not, drawn)


def _save_panel(
    controls: Controls, result: Comparison | Investigation, bisect: _BisectPanel | None
) -> widgets.VBox:
    saved: set[Path] = set()
    offers: list[Action] = []  # to replace a file; one at most

    def say(text: str = "", *offered: Action) -> None:
        outcome.value, offers[:] = paragraph(text), offered
        replace.layout.display = None if offered else "none"

    def write_report(path: Path) -> None:
        save_report(Contents(result, values.value, bisect.shrunk if bisect else None), path)

    def write_smallest(path: Path) -> None:
        if bisect is None or bisect.shrunk is None:
            raise InputError("There is no smallest case yet. Bisect first.")
        bisect.shrunk.case.save(path)

    def save(name: str, write: Callable[[Path], None], may_replace: bool = False) -> None:
        say()
        path = Path(name).expanduser().absolute()
        if write is not write_report:
            refuse_report_name(path)
        if path.is_file() and not may_replace:
            why = f"Already saved {path}" if path in saved else f"{path} exists."
            say(why, partial(save, str(path), write, may_replace=True))
        else:
            write(path)
            saved.add(path)
            say(f"Saved {path}")

    def row(label: str, file: str, write: Callable[[Path], None]) -> list[widgets.Widget]:
        name = controls.field(widgets.Text, "", say, value=file, layout={"width": "320px"})
        button = controls.button(label, lambda: save(name.value.strip(), write))
        button.layout.width = "150px"
        return [name, button]

    # A button of its own, which a double click on another cannot press.
    replace = controls.button("Replace it", lambda: offers and offers[0]())
    replace.button_style, replace.layout.display, outcome = "warning", "none", widgets.HTML()
    values = controls.field(widgets.Checkbox, "with values", value=True, indent=False)
    rows = [[*row("Save report", "report.html", write_report), values]]
    if isinstance(result, Investigation):
        rows += [row("Save case", "case.safetensors", result.case.save)]
    if bisect is not None:
        rows += [row("Save smallest case", "smallest.safetensors", write_smallest)]
    return widgets.VBox([*map(widgets.HBox, [*rows, [outcome, replace]])])
