"""The explorer's heatmap, with the controls that move over it. A point is (row, column)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from numtoolkit._explorer.layers import Describe, Index, Layers
from numtoolkit._explorer.widgets import LEAST_WIDTH, Canvas, Controls
from numtoolkit._measure.elements import around
from numtoolkit._measure.pooling import Layer, View
from numtoolkit._report.charts import Chart, Scale, heatmap_chart
from numtoolkit._report.svg import WIDE, as_svg, most_cells

_ZOOM = 4
_RANKED = 500
_EASY_TO_HIT = 80  # cells across; with more, a click may miss by one
_TAB_MARGINS = 24  # pixels
_LEAPS = 8  # across the view


class Heatmap(widgets.VBox):
    def __init__(self, controls: Controls, layers: Layers) -> None:
        first = next(iter(layers))
        self.controls, self._layers, self.layer = controls, layers, layers[first][0]()
        self.elements, self.shape = self.layer.elements, self.layer.elements.shape
        self.view, self._width = View.of(self.shape), WIDE
        self.selected = self._worst_in(self.view.box)
        self.canvas, self.detail = Canvas(), widgets.HTML()
        self.canvas.on_msg(self._on_gesture)

        choice, long = partial(controls.field, widgets.Dropdown), self.elements.long_axes
        self._choice = choice("show", self._switch, options=[*layers], value=first)
        names = [(f"axis {axis}", axis) for axis in long]
        self._axes = [
            choice(("down", "across")[side], partial(self._turn, side), options=names, value=axis)
            for side, axis in enumerate(self.view.shown if len(long) > 1 else ())
        ]
        self._sliders = {axis: self._slider(axis) for axis in long if len(long) > 2}
        button = controls.button
        buttons = [
            button("Next worst", self._next_worst, "Select the elements from the worst down"),
            button("Zoom in", partial(self._zoom, _ZOOM), "Or double-click, or drag a box"),
            button("Zoom out", partial(self._zoom, 1 / _ZOOM), "Or shift and double-click"),
            button("Show all", self._show_all),
        ]
        toolbar = widgets.HBox([self._choice, *self._axes, widgets.HBox(buttons)])
        super().__init__([toolbar, *self._sliders.values(), self.canvas])
        toolbar.layout.display = None if long else "none"  # one element needs no map
        self._take(self.layer)

    def show(self, name: str, make: Callable[[], Layer], describe: Describe | None = None) -> None:
        """Add or replace a layer, and switch to it. By default it is of the same output."""
        self._layers[name] = make, describe or next(iter(self._layers.values()))[1]
        if self._choice.value != name:
            self._choice.options, self._choice.value = [*self._layers], name
        self._switch()

    def chart(self) -> Chart:
        ring = f"selected: {list(self.selected)}", self.selected
        return heatmap_chart(self._pool, ring, "", self._scale)

    def _switch(self) -> None:
        self._take(self._layers[self._choice.value][0]())

    def _take(self, layer: Layer) -> None:
        self.layer = layer
        self._ranking: Iterator[Index] | None = None
        everything = View.over(self.shape, self.view.rows, self.view.columns)
        self._pool = self._overview = layer.pool(everything, most_cells(self._width))
        # Colours keep their meaning at every zoom.
        self._scale = Scale.of(layer.measure, self._pool.worst)
        self._select(self.selected)

    def _resize(self, width: int) -> None:
        """Draw again rather than scale, so that the text keeps its size."""
        if (width := min(max(width, LEAST_WIDTH), WIDE)) != self._width:
            self._width = width
            self._take(self.layer)

    def _look(self, view: View) -> None:
        if view == self._overview.view:  # which a huge tensor would need a pass to draw again
            self._pool = self._overview
        elif view != self._pool.view:
            self._pool = self.layer.pool(view, most_cells(self._width))
        self.view, chart = view, self.chart()
        down = range(1) if view.rows is None else view.box[view.rows]
        across = view.box[view.columns]
        with self.canvas.hold_sync():
            self.canvas.picture = str(as_svg(chart, self._width)) if self.elements.long_axes else ""
            self.canvas.extent = [down.start, down.stop, across.start, across.stop]
            self.canvas.names = [chart.y.label, chart.x.label]
        for dropdown, axis in zip(self._axes, view.shown, strict=False):
            dropdown.value = axis
        for axis, row in self._sliders.items():
            slider, pooled = row.children
            row.layout.display = "none" if axis in view.shown else None
            pooled.value = view.box[axis] == range(self.shape[axis])
            slider.value = self.selected[axis] if pooled.value else view.box[axis].start

    def _select(self, index: Index, view: View | None = None) -> None:
        self.selected, (_, describe) = index, self._layers[self._choice.value]
        self._look(view or self.view)
        self.detail.value = describe(index, self.view.columns, self._width - _TAB_MARGINS)

    def _go_to(self, index: Index) -> None:
        """Select an element, and move the view only if it must to hold it."""
        pairs = enumerate(zip(index, self.view.box, strict=True))
        parts = {axis: self._centred(axis, i, len(p)) for axis, (i, p) in pairs if i not in p}
        self._select(index, self._with(parts))

    def _slider(self, axis: int) -> widgets.HBox:
        def slide(is_pooled: bool = False) -> None:
            at = slider.value
            part = range(self.shape[axis]) if is_pooled else range(at, at + 1)
            index = (*self.selected[:axis], at, *self.selected[axis + 1 :])
            self._select(index, self._with({axis: part}))

        field, last, start = self.controls.field, self.shape[axis] - 1, self.selected[axis]
        slider = field(widgets.IntSlider, f"axis {axis}", slide, max=last, value=start)
        slider.layout.width, slider.continuous_update = "340px", self.elements.is_small
        pooled = field(widgets.Checkbox, "worst over all", lambda: slide(pooled.value), value=True)
        pooled.indent = False
        return widgets.HBox([slider, pooled])

    def _turn(self, side: int) -> None:
        chosen = [dropdown.value for dropdown in self._axes]
        if chosen[0] == chosen[1]:
            chosen[1 - side] = self.view.shown[side]
        opened = {axis: range(self.shape[axis]) for axis in set(chosen) ^ set(self.view.shown)}
        self._select(self.selected, View(self._with(opened).box, *chosen))

    def _zoom(self, factor: float, point: Sequence[int] | None = None) -> None:
        """Zoom towards a point, or else the selected element if it is in view.

        Going closer, an axis that is far longer than the other is cut first.
        """
        lengths = {axis: len(self.view.box[axis]) for axis in self.view.shown}
        least, parts = max(lengths.values()) / factor / 2, {}
        for axis, length in lengths.items():
            part, i = self.view.box[axis], self.selected[axis]
            middle = self._under(point)[axis] if point else i if i in part else part[length // 2]
            wanted = min(length, max(length / factor, least)) if factor > 1 else length / factor
            parts[axis] = self._centred(axis, middle, round(wanted))
        self._look(self._with(parts))

    def _frame(self, one: Sequence[int], other: Sequence[int]) -> None:
        first = self._under(one)
        ends = {axis: sorted((first[axis], i)) for axis, i in self._under(other).items()}
        self._look(self._with({axis: range(low, high + 1) for axis, (low, high) in ends.items()}))

    def _show_all(self) -> None:
        self._look(View.over(self.shape, self.view.rows, self.view.columns))

    def _next_worst(self) -> None:
        if self._ranking is None:
            worst = [index for index, _ in self.layer.worst(self._overview.view.box, _RANKED)]
            self._ranking = itertools.cycle(worst or [self.selected])
        index = next(self._ranking)
        self._go_to(next(self._ranking) if index == self.selected else index)

    def _pick(self, point: Sequence[int]) -> None:
        """Select the cell's worst element; or a neighbour's, if this one is small and harmless."""

        def cells(reach: int) -> tuple[range, ...]:
            parts = {}
            for axis, i in self._under(point).items():
                part, step = self.view.box[axis], self._pool.steps[axis]
                cell = part.index(i) // step
                parts[axis] = part[max(cell - reach, 0) * step : (cell + reach + 1) * step]
            return self._with(parts).box

        reaches = (0, 1) if max(self._pool.cells.shape) > _EASY_TO_HIT else (0,)
        found = (one for reach in reaches for one in self.layer.worst(cells(reach), 1))
        notable = [index for index, error in found if not abs(error) <= self._scale.low]
        self._select(notable[0] if notable else self._worst_in(cells(0)))

    def _move(self, move: Sequence[int], within: tuple[range, ...]) -> None:
        """Go to the worst element of the next block, of which a few would cross `within`."""
        block = list(within)
        for axis, by in zip(self.view.shown[::-1], move[::-1], strict=False):
            size, step = self.shape[axis], -(-len(within[axis]) // _LEAPS)
            start = min(max(self.selected[axis] // step + by, 0), (size - 1) // step) * step
            block[axis] = range(start, min(start + step, size))
        self._go_to(self._worst_in(tuple(block)))

    def _on_gesture(self, _: object, message: dict[str, Any], __: object) -> None:
        point: Any = message.get("at")
        actions: dict[str, Callable[[], None]] = {
            "pick": lambda: self._pick(point),
            "step": lambda: self._move(point, around(self.selected)),
            "leap": lambda: self._move(point, self.view.box),
            "frame": lambda: self._frame(point, message["to"]),
            "close_in": lambda: self._zoom(_ZOOM, point),
            "widen": lambda: self._zoom(1 / _ZOOM, point),
            "show_all": self._show_all,
            "next_worst": self._next_worst,
            "resize": lambda: self._resize(message["width"]),
        }
        with self.controls.acting():
            actions[message["action"]]()

    def _worst_in(self, box: tuple[range, ...]) -> Index:
        worst = self.layer.worst(box, 1)
        return worst[0][0] if worst else tuple(part.start for part in box)

    def _under(self, point: Sequence[int]) -> dict[int, int]:
        """Return the point's place on each axis shown, kept inside the view."""
        box, pairs = self.view.box, zip(self.view.shown[::-1], point[::-1], strict=False)
        return {axis: min(max(int(i), box[axis][0]), box[axis][-1]) for axis, i in pairs}

    def _centred(self, axis: int, middle: int, length: int) -> range:
        length = min(max(length, 1), self.shape[axis])
        start = min(max(middle - length // 2, 0), self.shape[axis] - length)
        return range(start, start + length)

    def _with(self, parts: dict[int, range]) -> View:
        """Return the view with these parts of some axes."""
        return replace(self.view, box=tuple(parts.get(a, p) for a, p in enumerate(self.view.box)))
