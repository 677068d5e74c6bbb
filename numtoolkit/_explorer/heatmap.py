"""The explorer's heatmap, with the controls that move over it. A point is (row, column)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ipywidgets as widgets

from numtoolkit._engine.boxes import whole
from numtoolkit._explorer.subjects import Describe, Index, Subject
from numtoolkit._explorer.widgets import LEAST_WIDTH, Canvas, Controls
from numtoolkit._measure.pooling import Layer, View
from numtoolkit._report.svg import WIDE, as_svg, most_cells
from numtoolkit.plots._chart import Chart, Scale
from numtoolkit.plots._charts import heatmap_chart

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
        self.selected = _worst_in(layer, self.view.box)
        self.canvas, self.detail = Canvas(), widgets.HTML()
        self._controls = controls
        self.canvas.on_msg(self._on_gesture)

        self._choice = controls.choice(
            "show", lambda: self.show(self._choice.value), [*self._layers], value=first
        )
        long = self.elements.long_axes
        names = [(f"axis {axis}", axis) for axis in long]
        self._axes = [
            controls.choice(("down", "across")[side], partial(self._turn, side), names, value=axis)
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
        everything = View.over(self.shape, self.view.rows, self.view.columns)
        self._pool = self._overview = layer.pool(everything, most_cells(self._width))
        # Colours keep their meaning at every zoom.
        self._scale = Scale.of(layer.measure, self._pool.worst)
        self._select(self.selected)

    def _resize(self, width: int) -> None:
        """Draw again rather than scale, so that the text keeps its size."""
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
        down = range(1) if view.rows is None else view.box[view.rows]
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
            pooled.value = view.box[axis] == range(self.shape[axis])
            slider.value = self.selected[axis] if pooled.value else view.box[axis].start

    def _select(self, index: Index, view: View | None = None) -> None:
        self.selected = index
        self._look(view or self.view)
        describe = self._describers.get(self._choice.value, self._subject.describe)
        self.detail.value = describe(index, self.view.columns, self._width - _TAB_MARGINS)

    def _go_to(self, index: Index) -> None:
        self._select(index, _showing(self.view, self.shape, index))

    def _slider(self, axis: int) -> widgets.HBox:
        def slide(is_pooled: bool = False) -> None:
            at = slider.value
            part = range(self.shape[axis]) if is_pooled else range(at, at + 1)
            index = (*self.selected[:axis], at, *self.selected[axis + 1 :])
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
            view = view.along(axis, range(self.shape[axis]))
        self._select(self.selected, view)

    def _zoom(self, factor: float, middle: dict[int, int] | None = None) -> None:
        """Zoom towards the selected element if it is in view."""
        middle = middle or {
            axis: i if i in part else (part.start + part.stop) // 2
            for axis, (part, i) in enumerate(zip(self.view.box, self.selected, strict=True))
        }
        self._look(_zoomed(self.view, self.shape, middle, factor))

    def _show_all(self) -> None:
        self._look(View.over(self.shape, self.view.rows, self.view.columns))

    def _next_worst(self) -> None:
        if self._ranking is None:
            worst = [index for index, _ in self.layer.worst(whole(self.shape), _RANKED)]
            self._ranking = itertools.cycle(worst or [self.selected])
        index = next(self._ranking)
        self._go_to(next(self._ranking) if index == self.selected else index)

    def _pick(self, point: list[int]) -> None:
        """Select the cell's worst element; or a neighbour's, if this one is small and harmless."""
        cell, near = (_cells_around(self.view, self._pool.steps, point, r) for r in (0, 1))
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
        """Go to the worst element of the next block, so that a few presses cross any view."""
        block = self.view
        for axis, by in zip(self.view.shown, move[-len(self.view.shown) :], strict=True):
            part, size = self.view.box[axis], self.shape[axis]
            step = -(-len(part) // _LEAPS)
            start = min(max(self.selected[axis] // step + by, 0), (size - 1) // step) * step
            block = block.along(axis, range(start, min(start + step, size)))
        self._go_to(_worst_in(self.layer, block.box))

    def _on_gesture(self, _: object, message: dict[str, Any], __: object) -> None:
        point: Any = message.get("at")

        def zoom(factor: float) -> None:
            self._zoom(factor, point and _on_axes(self.view, point))

        actions: dict[str, Callable[[], None]] = {
            "pick": lambda: self._pick(point),
            "step": lambda: self._step(point),
            "leap": lambda: self._leap(point),
            "frame": lambda: self._look(_framed(self.view, point, message["to"])),
            "close_in": lambda: zoom(_ZOOM),
            "widen": lambda: zoom(1 / _ZOOM),
            "show_all": self._show_all,
            "next_worst": self._next_worst,
            "resize": lambda: self._resize(message["width"]),
        }
        with self._controls.acting():
            actions[message["action"]]()


def _worst_in(layer: Layer, box: tuple[range, ...]) -> Index:
    worst = layer.worst(box, 1)
    return worst[0][0] if worst else tuple(part.start for part in box)


def _centred(middle: int, length: int, size: int) -> range:
    length = min(max(length, 1), size)
    start = min(max(middle - length // 2, 0), size - length)
    return range(start, start + length)


def _on_axes(view: View, point: Sequence[int]) -> dict[int, int]:
    """Return the point's place on each axis shown, kept inside the view."""
    pairs = zip(view.shown, point[-len(view.shown) :], strict=True)
    return {a: min(max(int(i), view.box[a].start), view.box[a].stop - 1) for a, i in pairs}


def _zoomed(view: View, shape: Index, middle: dict[int, int], factor: float) -> View:
    """Return a closer view if `factor` is above 1: first on an axis too long to show it all."""
    lengths = {axis: len(view.box[axis]) for axis in view.shown}
    longest = max(lengths.values()) / factor
    for axis, length in lengths.items():
        wanted = min(length, max(length / factor, longest / 2)) if factor > 1 else length / factor
        view = view.along(axis, _centred(middle[axis], round(wanted), shape[axis]))
    return view


def _framed(view: View, one: Sequence[int], other: Sequence[int]) -> View:
    first, second = _on_axes(view, one), _on_axes(view, other)
    for axis in view.shown:
        low, high = sorted((first[axis], second[axis]))
        view = view.along(axis, range(low, high + 1))
    return view


def _showing(view: View, shape: Index, index: Index) -> View:
    """Return the view, moved only if it must be to hold `index`."""
    for axis, (part, i) in enumerate(zip(view.box, index, strict=True)):
        if i not in part:
            view = view.along(axis, _centred(i, len(part), shape[axis]))
    return view


def _cells_around(view: View, steps: Sequence[int], point: Sequence[int], reach: int) -> View:
    """Return the cell under a point, and `reach` more on every side."""
    for axis, i in _on_axes(view, point).items():
        part, step = view.box[axis], steps[axis]
        first = part.start + ((i - part.start) // step - reach) * step
        end = first + (2 * reach + 1) * step
        view = view.along(axis, range(max(first, part.start), min(end, part.stop)))
    return view
