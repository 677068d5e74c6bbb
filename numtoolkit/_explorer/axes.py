"""The panel of the error along each axis."""

import ipywidgets as widgets

from numtoolkit._explorer.frontend import Charts
from numtoolkit._measure.distributions import Profile
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.measures import telling
from numtoolkit.plots._spreads import profile_chart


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
