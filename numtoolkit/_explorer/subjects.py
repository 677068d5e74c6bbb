"""What a heatmap can show: an output, or the buffer around a view."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from markupsafe import Markup

from numtoolkit._case.destination import Destination
from numtoolkit._engine.host.passes import collect
from numtoolkit._engine.tensors import native
from numtoolkit._explorer.element import buffer_panel, element_panel
from numtoolkit._explorer.navigation import Index
from numtoolkit._floats.arrays import Array
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._measure.elements import Elements, Tile
from numtoolkit._measure.layers import Layer
from numtoolkit._measure.measures import MEASURES, Measure, after_replay, telling
from numtoolkit._measure.rows import inputs_read
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

# From an element's index, the axis across and the width in pixels.
Describe = Callable[[Index, int, int], Markup]

_UNJUDGED = Measure("not judged", lambda tile: tile.ulps, harmless=0.5)


@dataclass(frozen=True)
class Subject:
    elements: Elements
    layers: dict[str, Callable[[], Layer]]  # how to make each, by name; the first is shown
    describe: Describe


def of_comparison(errors: Comparison, expected: Array | None = None) -> Subject:
    elements = Elements(errors, expected).held()
    names = ["ulps", "absolute", "relative", *["budget"] * elements.has_budget]
    layers = _layers(elements, telling(errors), *(MEASURES[name] for name in names))
    if errors.unjudged:
        layers[_UNJUDGED.label] = cache(lambda: Layer(_unjudged(elements), _UNJUDGED))
    return Subject(elements, layers, partial(element_panel, elements))


def of_output(check: Check, finding: Investigation) -> Subject:
    """The one that the check is about."""
    if check.comparison._problem.formula.gives_positions:
        return _of_indices(check.comparison)
    subject = of_comparison(check.comparison, check._expected)
    if finding._model is not None:
        residual = MEASURES["residual"]
        subject.layers[residual.label] = cache(lambda: Layer(after_replay(finding), residual))
    return replace(subject, describe=describer(subject.elements, check))


def describer(elements: Elements, check: Check, proviso: str = "") -> Describe:
    describe = partial(element_panel, elements, proviso=proviso)
    if check.case._plans:  # whose rows the panel draws
        return describe
    return partial(describe, reads=partial(inputs_read, check.case._problem, check._output))


def _unjudged(elements: Elements) -> Elements:
    """With an error of 1 wherever there is no right answer."""
    marks = collect(elements.problem, lambda judged: np.asarray(judged.unjudged), np.int8)
    marks = marks.reshape(elements.shape)
    return Elements(compare_tensors(marks, np.broadcast_to(np.int8(0), marks.shape)))


def _of_indices(errors: Comparison) -> Subject:
    elements = Elements(errors).held()
    measure = Measure("places off", lambda tile: abs(tile.ulps) * tile.outside, harmless=0.5)
    describe = partial(element_panel, elements, of_indices=True)
    return Subject(elements, _layers(elements, measure), describe)


def of_buffer(destination: Destination) -> Subject:
    before, after = np.atleast_1d(destination.before, destination.after)
    is_in_view = np.zeros(after.shape, bool)
    destination._view(is_in_view)[...] = True
    elements = Elements(compare_tensors(after, before), before).held()

    def changed_bits(tile: Tile) -> np.ndarray:
        """Not the values, since a NaN or a zero may have been written over another."""
        old, new = (native(t).view(f"u{after.itemsize}") for t in (tile.given, tile.stored))
        return np.where(is_in_view[tile.box], 0.0, np.bitwise_count(old ^ new))

    layers = _layers(elements, Measure("stray bits changed", changed_bits, harmless=0.5))
    return Subject(
        elements, layers, lambda index, *_: buffer_panel(before, after, is_in_view, index)
    )


def _layers(elements: Elements, *measures: Measure) -> dict[str, Callable[[], Layer]]:
    return {measure.label: partial(Layer, elements, measure) for measure in measures}
