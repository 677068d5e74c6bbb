"""The panels that bisect and save."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import ipywidgets as widgets
from markupsafe import Markup

from numtoolkit._errors import InputError
from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.frontend import Code
from numtoolkit._report.contents import Contents
from numtoolkit._report.display import card
from numtoolkit._report.saving import refuse_report_name, save_report
from numtoolkit._results.bisection import Bisection, Cut
from numtoolkit._shrinking.search import shrink
from numtoolkit._wording import counted
from numtoolkit.plots._spreads import bisection_chart

_CALLS = 1000
_REFRESH = 0.1  # seconds between updates of the progress


class BisectPanel(widgets.VBox):
    def __init__(self, controls: Controls, contents: Contents) -> None:
        self._contents, self._shown_at = contents, 0.0
        self.shrunk: Bisection | None = None
        self._bar = widgets.IntProgress(max=_CALLS, layout={"display": "none"})
        against = "your kernel" if contents.kernel else "the dump, and a model of it if one fits"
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
        finding, kernel = self._contents.finding, self._contents.kernel
        assert finding is not None
        self._bar.value, self._bar.layout.display = 0, None
        try:
            found = shrink(
                finding.case, kernel, finding=finding, calls=_CALLS, on_step=self._on_step
            )
        finally:
            self._bar.layout.display = "none"
        self.shrunk, self._progress.value = found, f"Done in {counted(found.calls, 'call')}."
        steps = [(s.description, f"{s.elements:,}", f"{s.nonzero:,}", s.calls) for s in found.steps]
        reproducer = replace(self._contents, bisected=found).reproducer
        assert reproducer is not None
        script, why_not = reproducer
        self.code.text = script or ""
        self._result.value = card(
            found._title(),
            sections=found._sections() + [("Note", why_not)] * (script is None),
            charts=[bisection_chart(found)] if steps[2:] else [],
            table=[("step", "elements", "not zero", "calls"), *steps] if steps else None,
        )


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
            rows += [row("Save case", "case.safetensors", self._write_case)]
        if bisect is not None:
            rows += [row("Save smallest case", "smallest.safetensors", self._write_smallest)]
        super().__init__([*map(widgets.HBox, [*rows, [self._outcome, self._replace]])])

    def _write_report(self, path: Path) -> None:
        bisected = self._bisect.shrunk if self._bisect else None
        save_report(replace(self._contents, values=self._values.value, bisected=bisected), path)

    def _write_case(self, path: Path) -> None:
        assert self._contents.finding is not None
        self._contents.finding.case.save(path)

    def _write_smallest(self, path: Path) -> None:
        if self._bisect is None or self._bisect.shrunk is None:
            raise InputError("There is no smallest case yet. Bisect first.")
        self._bisect.shrunk.case.save(path)

    def _say(self, outcome: str, on_replace: Callable[[], None] | None = None) -> None:
        self._outcome.value = Markup("<p>{}</p>").format(outcome) if outcome else ""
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
