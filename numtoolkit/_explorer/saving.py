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
from numtoolkit._report.contents import Contents
from numtoolkit._report.display import card
from numtoolkit._report.saving import save_report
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
        self._bar = widgets.IntProgress(max=_CALLS, layout={"visibility": "hidden"})
        against = "your kernel" if contents.kernel else "the dump, and a model of it if one fits"
        self._progress = widgets.Label(f"Shrinks the case against {against}.")
        self._result = widgets.HTML()
        start = controls.button("Bisect", self._bisect, "Interrupt to keep the smallest so far")
        super().__init__([widgets.HBox([start, self._progress, self._bar]), self._result])

    def _on_step(self, step: Cut) -> None:
        if time.monotonic() - self._shown_at >= _REFRESH:
            self._shown_at, self._bar.value = time.monotonic(), step.calls
            self._progress.value = f"Call {step.calls:,}: {counted(step.elements, 'element')} left"

    def _bisect(self) -> None:
        finding, kernel = self._contents.finding, self._contents.kernel
        assert finding is not None
        self._bar.value, self._bar.layout.visibility = 0, "visible"
        try:
            found = shrink(
                finding.case, kernel, finding=finding, calls=_CALLS, on_step=self._on_step
            )
        finally:
            self._bar.layout.visibility = "hidden"
        self.shrunk, self._progress.value = found, f"Done in {counted(found.calls, 'call')}."
        steps = [(s.description, f"{s.elements:,}", f"{s.nonzero:,}", s.calls) for s in found.steps]
        self._result.value = card(
            found._title(),
            sections=found._sections(),
            charts=[bisection_chart(found)] if steps[2:] else [],
            table=[("step", "elements", "not zero", "calls"), *steps] if steps else None,
            code=replace(self._contents, bisected=found).script,
        )


class SavePanel(widgets.VBox):
    def __init__(self, controls: Controls, contents: Contents, bisect: BisectPanel | None) -> None:
        self._contents, self._bisect = contents, bisect
        self._may_replace: Path | None = None
        self._values = controls.field(widgets.Checkbox, "with values", value=True, indent=False)
        self._outcome = widgets.HTML()

        def row(label: str, name: str, write: Callable[[Path], None]) -> list[widgets.Widget]:
            text = controls.field(widgets.Text, "", width="320px", value=name)
            button = controls.button(label, partial(self._save, text, write))
            button.layout.width = "150px"
            return [text, button]

        rows = [[*row("Save report", "report.html", self._write_report), self._values]]
        if contents.finding is not None:
            rows += [row("Save case", "case.safetensors", contents.finding.case.save)]
        if bisect is not None:
            rows += [row("Save smallest case", "smallest.safetensors", self._write_smallest)]
        super().__init__([*map(widgets.HBox, rows), self._outcome])

    def _write_report(self, path: Path) -> None:
        bisected = self._bisect.shrunk if self._bisect else None
        save_report(replace(self._contents, values=self._values.value, bisected=bisected), path)

    def _write_smallest(self, path: Path) -> None:
        if self._bisect is None or self._bisect.shrunk is None:
            raise InputError("There is no smallest case yet. Bisect first.")
        self._bisect.shrunk.case.save(path)

    def _save(self, name: widgets.Text, write: Callable[[Path], None]) -> None:
        path, self._outcome.value = Path(name.value.strip()).expanduser().absolute(), ""
        if path.is_file() and path != self._may_replace:
            self._may_replace, outcome = path, "{} exists. Press again to replace it."
        else:
            write(path)
            self._may_replace, outcome = None, "Saved {}"
        self._outcome.value = Markup(f"<p>{outcome}</p>").format(path)
