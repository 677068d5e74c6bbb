"""The panels that ask "what if": with another tolerance, or with another kernel."""

import math
from functools import cached_property, partial

import ipywidgets as widgets
import numpy as np

from numtoolkit._case.own_kernel import ORDERS, run_kernel
from numtoolkit._case.parameters import checked_tolerance
from numtoolkit._engine.tensors import native
from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.element import element_panel
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._measure.check import check_case
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.layers import Layer
from numtoolkit._measure.measures import ULPS, over_tolerance
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Audit, ExpectedReview
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._tolerance.rules import pair_rule, rule_for
from numtoolkit._wording import amount, counted, share

_LIVE_UP_TO = 1 << 18  # elements; a larger tensor is judged when the slider is let go
_EXPONENTS = (-16, 2)
_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16")
_RUNS_SHOWN = 8
_COLUMNS = ["kernel", "max ULP", "mean ULP", "outside the budget", "same bits as yours"]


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
        """The test's own tolerance if it is a pair, or else a sound one."""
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
        has_expected = self._check is not None and self._check._expected is not None
        self._outcome.value = render(
            "tolerance.html",
            failing=failing,
            size=counted(elements.errors.size, "element"),
            against="the test’s own values" if has_expected else "the correctly rounded reference",
            unjudged=self._unjudged(has_expected),
            review=self._review,
            auditor=self._auditor,
            advice=self._advice,
            through=self._auditor and self._auditor.passing(rule),
            too_tight=self._auditor and not self._auditor.passes_when_healthy(rule),
        )

    def _unjudged(self, has_expected: bool) -> str:
        count = self._heatmap.elements.errors.unjudged
        treated = "still held to the test’s values" if has_expected else "counted as passing"
        return f"With no right answer, and {treated}: {counted(count, 'element')}." * bool(count)


class WhatIfPanel(widgets.VBox):
    def __init__(self, controls: Controls, heatmap: Heatmap, check: Check) -> None:
        self._heatmap, self._case = heatmap, check.case

        def choice(label: str, options: tuple[object, ...]) -> widgets.Dropdown:
            pairs = [("default", ""), *((str(option), option) for option in options)]
            return controls.field(widgets.Dropdown, label, options=pairs)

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
