"""The panel that asks "what if" of a function: were its kernel allowed to round more, or less?"""

from functools import partial

import ipywidgets as widgets
from markupsafe import Markup

from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.heatmap import Heatmap
from numtoolkit._explorer.subjects import describer
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.layers import Layer
from numtoolkit._measure.levels import at_each_level
from numtoolkit._measure.measures import MEASURES
from numtoolkit._report.outputs import level_text, levels_summary, levels_table
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison


class LevelsPanel(widgets.VBox):
    def __init__(self, controls: Controls, heatmap: Heatmap, check: Check) -> None:
        self._heatmap, self._check = heatmap, check
        self._levels: dict[Level, Comparison] = {}
        self._choice = controls.field(widgets.Dropdown, "may round", self._show)
        self._table = widgets.HTML()
        super().__init__([self._table])

    def reveal(self) -> None:
        if self._levels:
            return
        check, levels = self._check, at_each_level(self._check)
        summary = Markup("<p>{}</p>").format(levels_summary(check, levels))
        self._table.value = render("what_if.html", table=levels_table(check, levels)) + summary
        self._choice.options = [(level_text(check, level), level) for level in levels]
        self._choice.value, self._levels = check._own.level, levels
        self.children = [*[self._choice] * (len(levels) > 1), self._table]

    def _show(self) -> None:
        elements = Elements(self._levels[level := self._choice.value], self._check._expected)
        proviso = f"if a kernel may round {level_text(self._check, level)}"
        describe = describer(elements, self._check, proviso)
        layer = partial(Layer, elements, MEASURES["budget"])
        self._heatmap.show("error ÷ what-if budget", layer, describe)
