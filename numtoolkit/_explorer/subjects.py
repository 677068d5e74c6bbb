"""What a heatmap can show, an output or the buffer around a view, and one element of it in full."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
from markupsafe import Markup

from numtoolkit._case.outputs import Destination
from numtoolkit._engine.boxes import hull, slices
from numtoolkit._engine.passes import collect, over_verdicts
from numtoolkit._engine.plans import Plan
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.nodes import REDUCTIONS
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._measure.elements import (
    MEASURES,
    ULPS,
    Elements,
    Measure,
    Verdicts,
    after_replay,
    around,
    budget_in_ulps,
    telling,
)
from numtoolkit._measure.pooling import Layer, View, WorstGrid, to_keys
from numtoolkit._report.svg import as_svg
from numtoolkit._report.tables import ulp_text, value_text
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import amount, counted
from numtoolkit.plots._chart import Chart
from numtoolkit.plots._charts import row_chart, terms_chart

Index = tuple[int, ...]
# From an element's index, the axis across and the width in pixels.
Describe = Callable[[Index, int, int], Markup]

Field = list[tuple[str, bool]]  # each bit, and whether it differs
_MOST_INPUTS = 16
_POINTS = (1, 360)
_LONGEST_ROW = 1 << 17  # of errors, around the element
_MOST_TERMS = 1 << 20
_OVER_BUDGET = Measure(
    "error ÷ budget", lambda tile: np.copysign(MEASURES["budget"].of(tile), tile.ulps), True
)
_PLACES_OFF = Measure("places off", lambda tile: abs(tile.ulps) * tile.outside, harmless=0.5)
_UNJUDGED = Measure("not judged", lambda tile: tile.ulps, harmless=0.5)


@dataclass(frozen=True)
class Subject:
    elements: Elements
    layers: dict[str, Callable[[], Layer]]  # how to make each, by name; the first is shown
    describe: Describe


def of_comparison(errors: Comparison, expected: Array | None = None) -> Subject:
    elements = Elements(errors, expected).held()
    names = ["ulps", "absolute", "relative", *(["budget"] if elements.has_budget else [])]
    layers = _layers(elements, telling(errors), *(MEASURES[name] for name in names))
    if errors.unjudged:
        layers[_UNJUDGED.label] = cache(lambda: Layer(_unjudged(elements), _UNJUDGED))
    return Subject(elements, layers, partial(element_panel, elements))


def of_output(check: Check, finding: Investigation) -> Subject:
    """Return the output that the check is about."""
    if check.comparison._problem.gives_positions:
        elements = Elements(check.comparison).held()
        return Subject(elements, _layers(elements, _PLACES_OFF), partial(element_panel, elements))
    subject = of_comparison(check.comparison, check._expected)
    if finding._model is not None and check._output == finding._check._output:
        residual = MEASURES["residual"]
        subject.layers[residual.label] = cache(lambda: Layer(after_replay(finding), residual))
    return subject


def _unjudged(elements: Elements) -> Elements:
    """Return elements with an error of 1 wherever there is no right answer."""
    marks = collect(elements.problem, lambda judged: np.asarray(judged.unjudged), np.int8)
    return Elements(compare_tensors(marks, np.broadcast_to(np.int8(0), marks.shape)))


def of_buffer(destination: Destination) -> Subject:
    before, after = np.atleast_1d(destination.before, destination.after)
    is_in_view = np.zeros(after.shape, bool)
    destination._view(is_in_view)[...] = True
    elements = Elements(compare_tensors(after, before), before).held()

    def changed_bits(tile: Verdicts) -> np.ndarray:
        """Count bits, since a NaN or a zero may have been written over another."""
        old, new = (native(t).view(f"u{after.itemsize}") for t in (tile.given, tile.stored))
        return np.where(is_in_view[slices(tile.box)], 0.0, np.bitwise_count(old ^ new))

    layers = _layers(elements, Measure("stray bits changed", changed_bits, harmless=0.5))
    return Subject(
        elements, layers, lambda index, *_: _buffer_panel(before, after, is_in_view, index)
    )


def _layers(elements: Elements, *measures: Measure) -> dict[str, Callable[[], Layer]]:
    return {measure.label: partial(Layer, elements, measure) for measure in measures}


def _bits(stored: np.ndarray) -> str:
    fmt = format_of(stored.dtype)
    return f"{native(stored).view(fmt.bit_pattern).item():0{fmt.bits}b}"[-fmt.bits :]


def _fields(stored: np.ndarray, correct: np.ndarray | None) -> list[Field]:
    """Return sign, exponent and mantissa; the bytes of an integer or a lone exponent."""
    bits, fmt = _bits(stored), format_of(stored.dtype)
    comparable = correct is not None and format_of(correct.dtype) is fmt
    other = _bits(correct) if correct is not None and comparable else bits
    marked = [(bit, bit != right) for bit, right in zip(bits, other, strict=True)]
    if fmt.is_integer or not fmt.has_zero:
        return [marked[start : start + 8] for start in range(0, len(bits), 8)]
    mantissa = 1 + ml_dtypes.finfo(fmt.dtype).nexp
    return [marked[:1], marked[1:mantissa], marked[mantissa:]]


def _text(value: Any, fmt: Format, spare_digits: int = 0) -> str:
    value = np.ravel(value)[0]
    is_integer = fmt.is_integer and bool(np.isfinite(value) and value == int(value))
    return value_text(int(value) if is_integer else float(value), fmt, spare_digits)


def _line(label: str, stored: np.ndarray, correct: np.ndarray | None = None) -> tuple[Any, ...]:
    return label, _text(stored, format_of(stored.dtype)), _fields(stored, correct)


def element_panel(
    elements: Elements,
    index: Index,
    axis: int,
    width: int,
    *,
    whose: str = "",
    beside: np.ndarray | None = None,
    proviso: str = "",
) -> Markup:
    """Return an element's inputs, bits and budget, and its row: the op's, or that along `axis`.

    For a model's output, `whose` names the model and `beside` is the user's own output.
    """
    box, own = around(index), elements.errors._problem
    tile, fmt, of_indices = elements.at(box), own.store.format, own.gives_positions
    parts = dict(list(_inputs_read(elements, index).items())[:_MOST_INPUTS])
    is_reduced = own.rows is not None and not own.rows.varies(own.root)
    terms = {name: part for name, part in parts.items() if is_reduced and part.size != 1}
    with np.errstate(all="ignore"):
        correct = encode(tile.store.round(tile.reference), fmt)
        lines = [
            _line(name, np.asarray(part))
            if part.size == 1
            else (name, counted(part.size, "term" if terms else "value"), [])
            for name, part in parts.items()
        ]
        lines += [_line("what-if" if whose else "actual", tile.stored, correct)]
        lines += [] if beside is None else [_line("yours", beside[slices(box)], correct)]
        lines += [] if tile.given is None else [_line("expected", tile.given, correct)]
        outcome = [f"{ulp_text(tile.ulps.item())} ULP"]
        if of_indices:
            lines += [_line("right", correct)]
            outcome = ["wrong" if tile.outside.item() else "right"]
        elif elements.errors.unjudged and any(
            over_verdicts(elements.problem, lambda _, judged: np.any(judged.unjudged), box)
        ):
            outcome, proviso = ["not judged, since it has no one right answer"], ""
        else:
            lines += [_line("correctly rounded", correct)]
            lines += [("reference", _text(tile.reference, fmt, spare_digits=6), [])]
            if elements.has_budget:
                lines += [("budget", f"±{amount(budget_in_ulps(tile).item())} ULP", [])]
                outcome += [f"{'outside' if tile.outside.item() else 'within'} the budget"]
        if terms:
            chart = terms_chart({name: _terms_pooled(part) for name, part in terms.items()})
        else:
            chart = _chart_of_row(elements, index, axis)
    return render(
        "element.html",
        index=list(index[: len(elements.errors.shape)]),
        noun="The index at" if of_indices else "Element",
        whose=whose,
        outcome=", ".join(filter(None, [*outcome, proviso])),
        lines=lines,
        is_integer=fmt.is_integer,
        picture=as_svg(chart, width, 110) if terms or elements.errors.size > 1 else "",
    )


def _inputs_read(elements: Elements, index: Index) -> dict[str, Array]:
    """Return the part of each input behind one element, named as in `k[2, :]`.

    Where each element of a row has an output, that is its own, and not what its row's sums read.
    """
    problem, own = elements.problem, elements.errors._problem
    varies = own.rows is not None and own.rows.varies(own.root)
    plan = Plan.of({problem.root: around(index)}, lambda n, _: varies and n.kind in REDUCTIONS)
    asked, found = plan.boxes, {}
    for name, tensor in problem.inputs.items() if elements.has_budget else ():
        for part in (asked[one] for one in asked if one.kind == "input" and one.name == name):
            spans = (
                p.start if len(p) == 1 else ":" if len(p) == n else f"{p.start}:{p.stop}"
                for p, n in zip(map(hull, part), tensor.shape, strict=True)
            )
            where = ", ".join(map(str, spans))
            found[f"{name}[{where}]" if where else name] = tensor[(*slices(part), ...)]
    return found


def _terms_pooled(terms: np.ndarray) -> tuple[WorstGrid, int]:
    """Return the largest of each run of the first terms, and how many there are in all."""
    first = terms.flat[:_MOST_TERMS].astype(np.float64)
    pool = WorstGrid(View.over(first.shape, None, 0), ULPS, _POINTS)
    if first.size:
        pool.add(pool.view.box, to_keys(first))
    return pool, terms.size


def _chart_of_row(elements: Elements, index: Index, axis: int) -> Chart:
    """Return the errors along the op's own last axis if it has one, and else along `axis`."""
    axis = max(elements.row_axes, default=axis)
    start = max(0, min(index[axis] - _LONGEST_ROW // 2, elements.shape[axis] - _LONGEST_ROW))
    part = range(start, min(start + _LONGEST_ROW, elements.shape[axis]))
    view = View(around(index), None, axis).along(axis, part)
    pool = WorstGrid(view, _OVER_BUDGET if elements.has_budget else ULPS, _POINTS)
    errors = pool.measure.of(elements.at(view.box))
    pool.add(view.box, to_keys(errors))
    return row_chart(pool, index[axis], errors.flat[index[axis] - start], elements.has_budget)


def _buffer_panel(
    before: np.ndarray, after: np.ndarray, is_in_view: np.ndarray, index: Index
) -> Markup:
    old, new = before[slices(around(index))], after[slices(around(index))]
    outcome = "outside the view, and unchanged"
    if is_in_view[index]:
        outcome = "inside the view"
    elif old.tobytes() != new.tobytes():
        outcome = "a stray write, outside the view"
    address = f", at {np.ravel_multi_index(index, after.shape):,} in the flat buffer"
    return render(
        "element.html",
        index=list(index),
        noun="Buffer element",
        whose="",
        outcome=outcome + address if after.ndim > 1 else outcome,
        lines=[_line("before", old), _line("after", new, old)],
        is_integer=format_of(after.dtype).is_integer,
        picture="",
    )
