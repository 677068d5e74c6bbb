"""The panels under the heatmap: axes, another tolerance, other roundings, bisecting and saving."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import ipywidgets as widgets
import numpy as np

from numtoolkit._case.own_kernel import ORDERS, run_kernel
from numtoolkit._case.parameters import checked_tolerance
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.subjects import element_panel
from numtoolkit._explorer.widgets import Charts, Code, Controls, paragraph
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_case
from numtoolkit._measure.elements import MEASURES, ULPS, Elements, over_tolerance, telling
from numtoolkit._measure.outputs import at_each_level
from numtoolkit._measure.pooling import Layer, Profile
from numtoolkit._report.cards import bisection_card
from numtoolkit._report.contents import Contents
from numtoolkit._report.saving import refuse_report_name, save_report
from numtoolkit._report.tables import level_text, levels_summary, levels_table
from numtoolkit._report.templating import render
from numtoolkit._results.bisection import Bisection, Cut
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Audit, ExpectedReview, Investigation
from numtoolkit._shrinking.search import shrink
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._tolerance.rules import pair_rule, rule_for
from numtoolkit._wording import amount, counted, share
from numtoolkit.plots._charts import bisection_chart, profile_chart

_LIVE_UP_TO = 1 << 18  # elements; a larger tensor is judged when the slider is let go
_EXPONENTS = (-16, 2)
_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16")
_RUNS_SHOWN = 8
_COLUMNS = ["kernel", "max ULP", "mean ULP", "outside the budget", "same bits as yours"]
_CALLS = 1000
_REFRESH = 0.1  # seconds between updates of the progress


class AxesPanel(widgets.VBox):
    def __init__(self, elements: Elements) -> None:
        self._elements, self.charts = elements, Charts()
        is_lone = not elements.long_axes
        super().__init__([widgets.Label("One element has no axes.") if is_lone else self.charts])

    def reveal(self) -> None:
        elements, measure = self._elements, telling(self._elements.errors)
        if not self.charts.pictures:
            profiles = [Profile(elements.shape, axis, 160, measure) for axis in elements.long_axes]
            elements.visit(*profiles)
            self.charts.show([profile_chart(one, elements.errors.size) for one in profiles])


class TolerancePanel(widgets.VBox):
    def __init__(
        self,
        controls: Controls,
        heatmap: Heatmap,
        check: Check | None,
        review: ExpectedReview | None,
    ) -> None:
        self._heatmap, self._check, self._review = heatmap, check, review
        self._boxes, self._sliders, rows = [], [], []
        for side, name in enumerate(("rtol", "atol")):
            box = controls.field(widgets.FloatText, name, self.apply, "170px", step=None)
            slider = controls.field(widgets.FloatLogSlider, "", partial(self._slide, side))
            slider.layout.flex = "1 1 160px"
            slider.min, slider.max = _EXPONENTS
            slider.readout = False
            slider.continuous_update = heatmap.elements.errors.size <= _LIVE_UP_TO
            self._boxes.append(box)
            self._sliders.append(slider)
            rows.append(widgets.HBox([box, slider]))
        self._outcome = widgets.HTML()
        super().__init__([*rows, self._outcome])

    @cached_property
    def _auditor(self) -> Auditor | None:
        return None if self._check is None else Auditor(self._check.case, self._check._output)

    @cached_property
    def _advice(self) -> Audit | None:
        return None if self._auditor is None else self._auditor.audit(None)

    def _first_pair(self) -> tuple[float, float]:
        """Return the test's own tolerance if it is a pair, or else a sound one."""
        if self._check is not None and (case := self._check.case).tolerance is not None:
            rule = rule_for(case.tolerance, case, self._check._output)
            if rule.kind == "sum":
                return rule.rtol, rule.atol
        if self._advice and self._advice.suggested:
            return self._advice.suggested
        return float(f"{2 * self._heatmap.elements.problem.store.format.unit_roundoff:.2g}"), 0.0

    def reveal(self) -> None:
        if not self._outcome.value:
            self._boxes[0].value, self._boxes[1].value = self._first_pair()
        self.apply()

    def _slide(self, side: int) -> None:
        value = self._sliders[side].value
        self._boxes[side].value = float(f"{value:.2g}") if math.log10(value) > _EXPONENTS[0] else 0
        self.apply(moved=side)

    def apply(self, moved: int | None = None) -> None:
        rtol, atol = (box.value for box in self._boxes)
        checked_tolerance((rtol, atol))
        for side, value in enumerate((rtol, atol)):
            if side != moved:
                self._sliders[side].value = value
        elements, measure = self._heatmap.elements, over_tolerance(rtol, atol)
        failing = self._heatmap.show(measure.label, lambda: Layer(elements, measure)).count_above(1)
        rule = pair_rule(rtol, atol)
        self._outcome.value = render(
            "tolerance.html",
            failing=failing,
            size=elements.errors.size,
            has_expected=self._check is not None and self._check._expected is not None,
            unjudged=elements.errors.unjudged,
            review=self._review,
            auditor=self._auditor,
            advice=self._advice,
            through=self._auditor and self._auditor.passing(rule),
            too_tight=self._auditor and not self._auditor.passes_when_healthy(rule),
        )


class WhatIfPanel(widgets.VBox):
    """Runs the package's own kernel, with roundings that the user chooses."""

    def __init__(self, controls: Controls, heatmap: Heatmap, check: Check) -> None:
        self._heatmap, self._case = heatmap, check.case

        def choice(label: str, options: tuple[object, ...]) -> widgets.Dropdown:
            pairs = [("default", ""), *((str(option), option) for option in options)]
            return controls.choice(label, None, pairs)

        self._fields = {
            "accumulator": choice("accumulator", _TYPES),
            "steps": choice("steps", _TYPES),
            "order": choice("order", ORDERS),
            "lanes": choice("lanes", tuple(1 << power for power in range(1, 11))),
            "fused": controls.field(widgets.Checkbox, "fused", indent=False),
        }
        self._yours = _figures("yours", check, heatmap.elements)
        self._runs: list[list[str]] = []
        self._table = widgets.HTML(render("what_if.html", table=[_COLUMNS, self._yours]))
        run = controls.button("Run", self._run, "Run the JAX kernel with these roundings")
        super().__init__([widgets.HBox([*self._fields.values(), run]), self._table])

    def _run(self) -> None:
        chosen = {name: field.value for name, field in self._fields.items() if field.value}
        output = run_kernel(self._case, **chosen)
        check = check_case(self._case._replace(actual=output, indices=None, destination=None))
        name = ", ".join(key if on is True else f"{key}={on}" for key, on in chosen.items())
        self._runs.append(_figures(name or "default", check, self._heatmap.elements))
        self._table.value = render(
            "what_if.html", table=[_COLUMNS, self._yours, *self._runs[-_RUNS_SHOWN:]]
        )
        elements = Elements(check.comparison)
        describe = partial(
            element_panel,
            elements,
            whose=f"the what-if kernel ({name or 'default'})",
            beside=self._heatmap.elements.actual,
        )
        self._heatmap.show("what-if error (ULP)", lambda: Layer(elements, ULPS), describe)


def _figures(name: str, check: Check, yours: Elements) -> list[str]:
    errors, bits = check.comparison, yours.problem.store.format.bit_pattern
    output = native(check.case.actual).reshape(yours.shape)
    same = float(np.mean(output.view(bits) == native(yours.actual).view(bits)))
    sizes = amount(errors.max_ulp), amount(errors.mean_ulp)
    return [name, *sizes, f"{check.outside:,}", share(same)]


class LevelsPanel(widgets.VBox):
    """Judges the output again, as if its kernel were allowed to round more, or less."""

    def __init__(self, controls: Controls, heatmap: Heatmap, check: Check) -> None:
        self._heatmap, self._check = heatmap, check
        self._levels: dict[Level, Comparison] = {}
        self._choice = controls.choice("may round", self._show, [])
        self._table = widgets.HTML()
        super().__init__([self._table])

    def reveal(self) -> None:
        if self._levels:
            return
        check, levels = self._check, at_each_level(self._check)
        summary = paragraph(levels_summary(check, levels))
        self._table.value = render("what_if.html", table=levels_table(check, levels)) + summary
        self._choice.options = [(level_text(check, level), level) for level in levels]
        self._choice.value, self._levels = check._own.level, levels
        self.children = [self._choice, self._table] if len(levels) > 1 else [self._table]

    def _show(self) -> None:
        elements = Elements(self._levels[level := self._choice.value], self._check._expected)
        proviso = f"if a kernel may round {level_text(self._check, level)}"
        describe = partial(element_panel, elements, proviso=proviso)
        layer = partial(Layer, elements, MEASURES["budget"])
        self._heatmap.show("error ÷ what-if budget", layer, describe)


class BisectPanel(widgets.VBox):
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
        charts = [bisection_chart(found)] if found.steps[2:] else []
        self._result.value = bisection_card(found, why_not, charts=charts)


class SavePanel(widgets.VBox):
    def __init__(self, controls: Controls, contents: Contents, bisect: BisectPanel | None) -> None:
        self._contents, self._bisect = contents, bisect
        self._saved: set[Path] = set()
        self._pending: Callable[[], None] = lambda: None
        # A button of its own, which a double click on another cannot press.
        self._replace = controls.button("Replace it", lambda: self._pending())
        self._replace.button_style, self._replace.layout.display = "warning", "none"
        self._values = controls.field(widgets.Checkbox, "with values", value=True, indent=False)
        self._outcome = widgets.HTML()

        def row(label: str, name: str, write: Callable[[Path], None]) -> list[widgets.Widget]:
            text = controls.field(
                widgets.Text, "", partial(self._say, ""), width="320px", value=name
            )
            button = controls.button(label, partial(self._save, text, write))
            button.layout.width = "150px"
            return [text, button]

        rows = [[*row("Save report", "report.html", self._write_report), self._values]]
        if contents.finding is not None:
            rows += [row("Save case", "case.safetensors", contents.finding.case.save)]
        if bisect is not None:
            rows += [row("Save smallest case", "smallest.safetensors", self._write_smallest)]
        super().__init__([*map(widgets.HBox, [*rows, [self._outcome, self._replace]])])

    def _write_report(self, path: Path) -> None:
        bisected = self._bisect.shrunk if self._bisect else None
        save_report(replace(self._contents, values=self._values.value, bisected=bisected), path)

    def _write_smallest(self, path: Path) -> None:
        if self._bisect is None or self._bisect.shrunk is None:
            raise InputError("There is no smallest case yet. Bisect first.")
        self._bisect.shrunk.case.save(path)

    def _say(self, outcome: str, on_replace: Callable[[], None] | None = None) -> None:
        self._outcome.value = paragraph(outcome)
        self._pending = on_replace or (lambda: None)
        self._replace.layout.display = None if on_replace else "none"

    def _save(self, name: widgets.Text, write: Callable[[Path], None]) -> None:
        self._say("")
        path = Path(name.value.strip()).expanduser().absolute()
        if write != self._write_report:
            refuse_report_name(path)

        def save() -> None:
            write(path)
            self._saved.add(path)
            self._say(f"Saved {path}")

        if not path.is_file():
            save()
        else:
            self._say(f"Already saved {path}" if path in self._saved else f"{path} exists.", save)
