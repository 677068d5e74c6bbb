"""What a heatmap can show, an output or the buffer around a view, and one element of it in full."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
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
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.nodes import REDUCTIONS
from numtoolkit._measure import elements as measures
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._measure.elements import MEASURES, ULPS, Elements, Measure, Verdicts, around
from numtoolkit._measure.pooling import Layer
from numtoolkit._report.cards import ulp_text, value_text
from numtoolkit._report.charts import Chart, row_chart, terms_chart
from numtoolkit._report.svg import as_svg
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import amount, counted

Tensor = Comparison | Check | Destination  # two bare tensors, the output of a check, or a buffer
Index = tuple[int, ...]
# From an element's index, the axis across and the width in pixels.
Describe = Callable[[Index, int, int], Markup]
# By name, how to make each and to describe its elements. The first is shown.
Layers = dict[str, tuple[Callable[[], Layer], Describe]]

_MOST_INPUTS = 16
_LONGEST_ROW = 1 << 17  # of errors, around the element
_OVER_BUDGET = Measure(
    "error ÷ budget", lambda tile: np.copysign(MEASURES["budget"].of(tile), tile.ulps), True
)
_PLACES_OFF = Measure("places off", lambda tile: abs(tile.ulps) * tile.outside, harmless=0.5)
_UNJUDGED = Measure("not judged", lambda tile: tile.ulps, harmless=0.5)


def layers_of(tensor: Tensor, finding: Investigation | None) -> Layers:
    if isinstance(tensor, Destination):
        return _of_buffer(tensor)
    errors = tensor.comparison if isinstance(tensor, Check) else tensor
    elements = Elements(errors, tensor._expected if isinstance(tensor, Check) else None).held()
    describe = partial(element_panel, elements)
    if errors._problem.gives_positions:
        return {_PLACES_OFF.label: (partial(Layer, elements, _PLACES_OFF), describe)}
    names = ["ulps", "absolute", "relative", *(["budget"] if elements.has_budget else [])]
    offered = measures.telling(errors), *(MEASURES[name] for name in names)
    layers: Layers = {one.label: (partial(Layer, elements, one), describe) for one in offered}
    if errors.unjudged:
        layers[_UNJUDGED.label] = cache(lambda: _unjudged(elements)), describe
    output = tensor._output if isinstance(tensor, Check) else None
    if finding and finding._model is not None and output == finding._check._output:
        left = MEASURES["residual"]
        layers[left.label] = cache(lambda: Layer(measures.after_replay(finding), left)), describe
    return layers


def _unjudged(elements: Elements) -> Layer:
    """Return a layer with an error of 1 wherever there is no right answer."""
    marks = collect(elements.problem, lambda judged: np.asarray(judged.unjudged), np.int8)
    zeros = np.broadcast_to(np.int8(0), marks.shape)
    return Layer(Elements(compare_tensors(marks, zeros)), _UNJUDGED)


def _of_buffer(destination: Destination) -> Layers:
    before, after = np.atleast_1d(destination.before, destination.after)
    is_in_view = np.zeros(after.shape, bool)
    destination._view(is_in_view)[...] = True
    elements = Elements(compare_tensors(after, before), before).held()

    def changed_bits(tile: Verdicts) -> np.ndarray:
        """Count bits, since a NaN or a zero may have been written over another."""
        old, new = (native(t).view(f"u{after.itemsize}") for t in (tile.given, tile.stored))
        return np.where(is_in_view[slices(tile.box)], 0.0, np.bitwise_count(old ^ new))

    def describe(index: Index, *_: int) -> Markup:
        old, new = before[slices(around(index))], after[slices(around(index))]
        outcome = "outside the view, and unchanged"
        if is_in_view[index]:
            outcome = "inside the view"
        elif old.tobytes() != new.tobytes():
            outcome = "a stray write, outside the view"
        if after.ndim > 1:
            outcome += f", at {np.ravel_multi_index(index, after.shape):,} in the flat buffer"
        lines = [_line("before", old), _line("after", new, old)]
        is_integer = format_of(after.dtype).is_integer
        about = {"index": list(index), "noun": "Buffer element", "whose": "", "outcome": outcome}
        return render("element.html", **about, lines=lines, is_integer=is_integer, picture="")

    measure = Measure("stray bits changed", changed_bits, harmless=0.5)
    return {measure.label: (partial(Layer, elements, measure), describe)}


def _bits(stored: np.ndarray) -> str:
    fmt = format_of(stored.dtype)
    return f"{native(stored).view(fmt.bit_pattern).item():0{fmt.bits}b}"[-fmt.bits :]


def _line(label: str, stored: np.ndarray, correct: np.ndarray | None = None) -> tuple[Any, ...]:
    """Return a row of the table: its label, the value, and each bit with whether it differs.

    The bits come as sign, exponent and mantissa; or as the bytes of an integer or a lone exponent.
    """
    fmt = format_of(stored.dtype)
    other = correct if correct is not None and format_of(correct.dtype) is fmt else stored
    marked = [(bit, bit != right) for bit, right in zip(_bits(stored), _bits(other), strict=True)]
    in_bytes = fmt.is_integer or not fmt.has_zero
    starts = range(0, fmt.bits, 8) if in_bytes else (0, 1, 1 + ml_dtypes.finfo(fmt.dtype).nexp)
    fields = [marked[start:stop] for start, stop in pairwise([*starts, fmt.bits])]
    return label, value_text(stored.flat[0], fmt), fields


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
            lines += [("reference", value_text(tile.reference.flat[0], fmt, spare_digits=6), [])]
            if elements.has_budget:
                lines += [("budget", f"±{amount(measures.budget_in_ulps(tile).item())} ULP", [])]
                outcome += [f"{'outside' if tile.outside.item() else 'within'} the budget"]
        chart = terms_chart(terms) if terms else _chart_of_row(elements, index, axis)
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


def _chart_of_row(elements: Elements, index: Index, axis: int) -> Chart:
    """Return the errors along the op's own last axis if it has one, and else along `axis`."""
    axis = max(elements.row_axes, default=axis)
    start = max(0, min(index[axis] - _LONGEST_ROW // 2, elements.shape[axis] - _LONGEST_ROW))
    part = range(start, min(start + _LONGEST_ROW, elements.shape[axis]))
    box = tuple(part if a == axis else one for a, one in enumerate(around(index)))
    measure = _OVER_BUDGET if elements.has_budget else ULPS
    return row_chart(measure.of(elements.at(box)).ravel(), axis, part, index[axis], measure)
