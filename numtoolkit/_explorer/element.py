"""One element in full: its inputs, its bits, its budget and its row."""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from markupsafe import Markup

from numtoolkit._engine.host.passes import collect
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode
from numtoolkit._measure.elements import Elements, Tile, around, relative_to
from numtoolkit._measure.measures import budget_in_ulps
from numtoolkit._measure.rows import errors_along, inputs_at, terms_pooled
from numtoolkit._report.svg import as_svg
from numtoolkit._report.tables import ulp_text, value_text
from numtoolkit._report.templating import render
from numtoolkit._wording import amount, counted
from numtoolkit.plots._row import row_chart, terms_chart

Field = list[tuple[str, bool]]  # each bit, and whether it differs
_MOST_INPUTS = 16


def _bits(stored: np.ndarray) -> str:
    fmt = format_of(stored.dtype)
    return f"{native(stored).view(fmt.bit_pattern).item():0{fmt.bits}b}"[-fmt.bits :]


def _fields(stored: np.ndarray, correct: np.ndarray | None) -> list[Field]:
    """Sign, exponent and mantissa; the bytes of an integer or a lone exponent."""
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
    is_whole = fmt.is_integer and bool(np.isfinite(value) and value == int(value))
    return value_text(int(value) if is_whole else float(value), fmt, spare_digits)


def _line(label: str, stored: np.ndarray, correct: np.ndarray | None = None) -> tuple[Any, ...]:
    return label, _text(stored, format_of(stored.dtype)), _fields(stored, correct)


def _is_unjudged(elements: Elements, tile: Tile) -> bool:
    if not elements.errors.unjudged or tile.ulps.item():  # it is given its own value as reference
        return False
    rows = elements.in_problem(tile.box)
    marks = collect(elements.problem.within(rows), lambda j: np.asarray(j.unjudged, bool), bool)
    return bool(marks[relative_to(elements.in_problem(tile.box, whole_rows=False), rows)].any())


def _outcome(elements: Elements, tile: Tile, of_indices: bool) -> str:
    if of_indices:
        return "wrong" if tile.outside.item() else "right"
    verdict = f", {'outside' if tile.outside.item() else 'within'} the budget"
    return f"{ulp_text(tile.ulps.item())} ULP{verdict * elements.has_budget}"


def element_panel(
    elements: Elements,
    index: tuple[int, ...],
    axis: int,
    width: int,
    *,
    of_indices: bool = False,
    whose: str = "",
    beside: np.ndarray | None = None,
    proviso: str = "",
    reads: Callable[[tuple[int, ...]], Mapping[str, Array]] = lambda _: {},
) -> Markup:
    """The row runs along `axis`, unless the op has its own.

    For a model's output, `whose` names the model and `beside` is the user's own output. For a
    function's, `reads` gives the parts of the inputs that an element depends on.
    """
    box, fmt = around(index), elements.problem.store.format
    tile, inputs = elements.at(box), inputs_at(elements, index)
    terms = {name: values for name, values in inputs.items() if values.size != 1}
    with np.errstate(all="ignore"):
        is_judged = not _is_unjudged(elements, tile)
        correct = encode(tile.store.round(tile.reference), fmt)
        lines = [
            (name, counted(values.size, "term"), []) if name in terms else _line(name, values)
            for name, values in inputs.items()
        ]
        lines += [
            _line(name, np.asarray(part))
            if part.size == 1
            else (name, counted(part.size, "value"), [])
            for name, part in list(reads(index).items())[:_MOST_INPUTS]
        ]
        lines += [_line("what-if" if whose else "actual", tile.stored, correct)]
        lines += [] if beside is None else [_line("yours", beside[box], correct)]
        lines += [] if tile.given is None else [_line("expected", tile.given, correct)]
        if of_indices:
            lines += [_line("right", correct)]
        elif is_judged:
            lines += [_line("correctly rounded", correct)]
            lines += [("reference", _text(tile.reference, fmt, spare_digits=6), [])]
            budget = f"±{amount(budget_in_ulps(tile).item())} ULP"
            lines += [("budget", budget, [])] * elements.has_budget
        outcome = ", ".join(filter(None, [_outcome(elements, tile, of_indices), proviso]))
        if terms:
            chart = terms_chart({n: terms_pooled(values) for n, values in terms.items()})
        else:
            chart = row_chart(errors_along(elements, index, axis), elements.has_budget)
    has_row = bool(terms) or elements.errors.size > 1
    return render(
        "element.html",
        index=list(index[: len(elements.errors.shape)]),
        noun="The index at" if of_indices else "Element",
        whose=whose,
        outcome=outcome if is_judged else "not judged, since it has no one right answer",
        lines=lines,
        legend=_legend(fmt),
        picture=as_svg(chart, width, 110) if has_row else "",
    )


def buffer_panel(
    before: np.ndarray, after: np.ndarray, is_in_view: np.ndarray, index: tuple[int, ...]
) -> Markup:
    old, new = before[around(index)], after[around(index)]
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
        outcome=outcome + address * (after.ndim > 1),
        lines=[_line("before", old), _line("after", new, old)],
        legend=_legend(format_of(after.dtype)),
        picture="",
    )


def _legend(fmt: Format) -> str:
    return "bits" if fmt.is_integer else "sign, exponent, mantissa"
