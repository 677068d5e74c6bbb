"""The explorer's heatmap, with the controls that move over it."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ipywidgets as widgets

from numtoolkit._explorer import navigation
from numtoolkit._explorer.controls import Controls
from numtoolkit._explorer.frontend import LEAST_WIDTH, Canvas
from numtoolkit._explorer.navigation import Index
from numtoolkit._explorer.subjects import Describe, Subject
from numtoolkit._measure.elements import whole
from numtoolkit._measure.layers import Layer
from numtoolkit._measure.pooling import View
from numtoolkit._report.svg import WIDE, as_svg, most_cells
from numtoolkit.plots._chart import Chart
from numtoolkit.plots._colours import Scale
from numtoolkit.plots._heatmap import heatmap_chart

_ZOOM = 4
_RANKED = 500
_EASY_TO_HIT = 80  # cells across; with more, a click may miss by one
_TAB_MARGINS = 24  # pixels
_LEAPS = 8  # across the view


class Heatmap(widgets.VBox):
    def __init__(self, controls: Controls, subject: Subject) -> None:
        self.elements, self.shape = subject.elements, subject.elements.shape
        self._subject, self._layers = subject, dict(subject.layers)
        self._describers: dict[str, Describe] = {}  # of the layers that are of another output
        self._width = WIDE
        self.view = View.of(self.shape)
        first = next(iter(self._layers))
        layer = self._layers[first]()
        worst = layer.worst(whole(self.shape), 1)
        self.selected: Index = worst[0][0] if worst else (0,) * len(self.shape)
        self.canvas, self.detail = Canvas(), widgets.HTML()
        self._controls = controls
        self.canvas.on_msg(self._on_gesture)

        def dropdown(
            label: str, action: Callable[[], object], options: list[Any], value: Any
        ) -> Any:
            return controls.field(widgets.Dropdown, label, action, options=options, value=value)

        self._choice = dropdown(
            "show", lambda: self.show(self._choice.value), [*self._layers], first
        )
        long = self.elements.long_axes
        names = [(f"axis {axis}", axis) for axis in long]
        self._axes = [
            dropdown(label, partial(self._turn, side), names, axis)
            for side, (label, axis) in enumerate(
                zip(("down", "across"), self.view.shown, strict=False)
            )
            if len(long) > 1
        ]
        self._sliders = {axis: self._slider(axis) for axis in long if len(long) > 2}
        buttons = [
            controls.button(
                "Next worst", self._next_worst, "Select the elements from the worst down"
            ),
            controls.button(
                "Zoom in", partial(self._zoom, _ZOOM), "Or double-click, or drag a box"
            ),
            controls.button(
                "Zoom out", partial(self._zoom, 1 / _ZOOM), "Or shift and double-click"
            ),
            controls.button("Show all", self._show_all),
        ]
        toolbar = widgets.HBox([self._choice, *self._axes, widgets.HBox(buttons)])
        super().__init__([toolbar, *self._sliders.values(), self.canvas])
        self.is_drawn = bool(long)  # one element needs no map
        toolbar.layout.display = None if long else "none"
        with controls.quietly():
            self._take(layer)

    def show(
        self, name: str, make: Callable[[], Layer] | None = None, describe: Describe | None = None
    ) -> Layer:
        """Switch to a layer; with `make`, to a new one of that name."""
        self._layers[name] = make or self._layers[name]
        self._describers |= {name: describe} if describe else {}
        layer = self._layers[name]()
        if self._choice.value != name:
            self._choice.options, self._choice.value = [*self._layers], name
        self._take(layer)
        return layer

    @property
    def overview(self) -> Chart:
        return heatmap_chart(self._overview, self._ring, self._scale, title="")

    @property
    def _ring(self) -> tuple[str, Index]:
        return f"selected: {list(self.selected)}", self.selected

    def _take(self, layer: Layer) -> None:
        self.layer = layer
        self._ranking: Iterator[Index] | None = None
        everything = View(whole(self.shape), self.view.rows, self.view.columns)
        self._pool = self._overview = layer.pool(everything, most_cells(self._width))
        # Colours keep their meaning at every zoom.
        self._scale = Scale.of(layer.measure, self._pool.worst)
        self._select(self.selected)

    def _resize(self, width: int) -> None:
        """Drawn again and not scaled, so that the text keeps its size."""
        width = min(max(width, LEAST_WIDTH), WIDE)
        if width != self._width:
            self._width = width
            self._take(self.layer)

    def _look(self, view: View) -> None:
        if view == self._overview.view:  # which a huge tensor would need a pass to draw again
            self._pool = self._overview
        elif view != self._pool.view:
            self._pool = self.layer.pool(view, most_cells(self._width))
        self.view = view
        chart = heatmap_chart(self._pool, self._ring, self._scale, title="")
        down = slice(0, 1) if view.rows is None else view.box[view.rows]
        across = view.box[view.columns]
        with self.canvas.hold_sync():
            self.canvas.picture = str(as_svg(chart, self._width)) if self.is_drawn else ""
            self.canvas.extent = [down.start, down.stop, across.start, across.stop]
            self.canvas.names = [chart.y.label, chart.x.label]
        for dropdown, axis in zip(self._axes, view.shown, strict=False):
            dropdown.value = axis
        for axis, row in self._sliders.items():
            slider, pooled = row.children
            row.layout.display = "none" if axis in view.shown else None
            pooled.value = view.box[axis] == slice(0, self.shape[axis])
            slider.value = self.selected[axis] if pooled.value else view.box[axis].start

    def _select(self, index: Index, view: View | None = None) -> None:
        self.selected = index
        self._look(view or self.view)
        describe = self._describers.get(self._choice.value, self._subject.describe)
        self.detail.value = describe(index, self.view.columns, self._width - _TAB_MARGINS)

    def _go_to(self, index: Index) -> None:
        self._select(index, navigation.showing(self.view, self.shape, index))

    def _slider(self, axis: int) -> widgets.HBox:
        def slide(is_pooled: bool = False) -> None:
            part = (
                slice(0, self.shape[axis]) if is_pooled else slice(slider.value, slider.value + 1)
            )
            index = (*self.selected[:axis], slider.value, *self.selected[axis + 1 :])
            self._select(index, self.view.along(axis, part))

        field, last = self._controls.field, self.shape[axis] - 1
        slider = field(widgets.IntSlider, f"axis {axis}", slide, "340px", max=last)
        slider.continuous_update = self.elements.is_small
        pooled = field(
            widgets.Checkbox, "worst over all", lambda: slide(pooled.value), indent=False
        )
        return widgets.HBox([slider, pooled])

    def _turn(self, side: int) -> None:
        chosen = [dropdown.value for dropdown in self._axes]
        if chosen[0] == chosen[1]:
            chosen[1 - side] = self.view.shown[side]
        view = View(self.view.box, *chosen)
        for axis in set(view.shown) ^ set(self.view.shown):
            view = view.along(axis, slice(0, self.shape[axis]))
        self._select(self.selected, view)

    def _zoom(self, factor: float, middle: dict[int, int] | None = None) -> None:
        """Towards the selected element if it is in view."""
        middle = middle or {
            axis: i if part.start <= i < part.stop else (part.start + part.stop) // 2
            for axis, (part, i) in enumerate(zip(self.view.box, self.selected, strict=True))
        }
        self._look(navigation.zoomed(self.view, self.shape, middle, factor))

    def _show_all(self) -> None:
        self._look(View(whole(self.shape), self.view.rows, self.view.columns))

    def _next_worst(self) -> None:
        if self._ranking is None:
            worst = [index for index, _ in self.layer.worst(whole(self.shape), _RANKED)]
            self._ranking = itertools.cycle(worst or [self.selected])
        index = next(self._ranking)
        self._go_to(next(self._ranking) if index == self.selected else index)

    def _pick(self, point: list[int]) -> None:
        """The worst element of the cell; or of a neighbour, if this one is small and harmless."""
        cell, near = (
            navigation.cells_around(self.view, self._pool.steps, point, r) for r in (0, 1)
        )
        boxes = [cell.box, near.box] if max(self._pool.cells.shape) > _EASY_TO_HIT else [cell.box]
        found = [self.layer.worst(box, 1) for box in boxes]
        notable = [e for worst in found for e in worst if not abs(e[1]) <= self._scale.low]
        chosen = notable or found[0]
        self._select(chosen[0][0] if chosen else tuple(part.start for part in cell.box))

    def _step(self, move: list[int]) -> None:
        index = list(self.selected)
        for axis, by in zip(self.view.shown, move[-len(self.view.shown) :], strict=True):
            index[axis] = min(max(index[axis] + by, 0), self.shape[axis] - 1)
        self._go_to(tuple(index))

    def _leap(self, move: list[int]) -> None:
        """To the worst element of the next block, so that a few presses cross any view."""
        block = self.view
        for axis, by in zip(self.view.shown, move[-len(self.view.shown) :], strict=True):
            part, size = self.view.box[axis], self.shape[axis]
            step = -(-(part.stop - part.start) // _LEAPS)
            start = min(max(self.selected[axis] // step + by, 0), (size - 1) // step) * step
            block = block.along(axis, slice(start, min(start + step, size)))
        worst = self.layer.worst(block.box, 1)
        self._go_to(worst[0][0] if worst else tuple(part.start for part in block.box))

    def _on_gesture(self, _: object, message: dict[str, Any], __: object) -> None:
        point: Any = message.get("at")

        def zoom(factor: float) -> None:
            self._zoom(factor, point and navigation.on_axes(self.view, point))

        actions: dict[str, Callable[[], None]] = {
            "pick": lambda: self._pick(point),
            "step": lambda: self._step(point),
            "leap": lambda: self._leap(point),
            "frame": lambda: self._look(navigation.framed(self.view, point, message["to"])),
            "close_in": lambda: zoom(_ZOOM),
            "widen": lambda: zoom(1 / _ZOOM),
            "show_all": self._show_all,
            "next_worst": self._next_worst,
            "resize": lambda: self._resize(message["width"]),
        }
        with self._controls.acting():
            actions[message["action"]]()
