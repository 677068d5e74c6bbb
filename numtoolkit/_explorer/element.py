"""One element in full: its inputs, its bits, its budget and its row."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from markupsafe import Markup

from numtoolkit._engine.tensors import native
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode
from numtoolkit._measure.elements import Elements, around
from numtoolkit._measure.measures import budget_in_ulps
from numtoolkit._measure.rows import errors_along, inputs_at, terms_pooled
from numtoolkit._report.svg import as_svg
from numtoolkit._report.tables import ulp_text, value_text
from numtoolkit._report.templating import render
from numtoolkit._wording import amount, counted
from numtoolkit.plots._row import row_chart, terms_chart

Field = list[tuple[str, bool]]  # each bit, and whether it differs


def _bits(stored: np.ndarray) -> str:
    fmt = format_of(stored.dtype)
    width = 8 * stored.itemsize if fmt.is_integer else ml_dtypes.finfo(fmt.dtype).bits
    return f"{native(stored).view(fmt.bit_pattern).item():0{width}b}"[-width:]


def _fields(stored: np.ndarray, correct: np.ndarray | None) -> list[Field]:
    """Sign, exponent and mantissa; an integer's bytes."""
    bits, fmt = _bits(stored), format_of(stored.dtype)
    comparable = correct is not None and format_of(correct.dtype) is fmt
    other = _bits(correct) if correct is not None and comparable else bits
    marked = [(bit, bit != right) for bit, right in zip(bits, other, strict=True)]
    if fmt.is_integer:
        return [marked[start : start + 8] for start in range(0, len(bits), 8)]
    mantissa = 1 + ml_dtypes.finfo(fmt.dtype).nexp
    return [marked[:1], marked[1:mantissa], marked[mantissa:]]


def _text(value: Any, fmt: Format, spare_digits: int = 0) -> str:
    value = np.ravel(value)[0]
    is_whole = fmt.is_integer and bool(np.isfinite(value) and value == int(value))
    return value_text(int(value) if is_whole else float(value), fmt, spare_digits)


def _line(label: str, stored: np.ndarray, correct: np.ndarray | None = None) -> tuple[Any, ...]:
    return label, _text(stored, format_of(stored.dtype)), _fields(stored, correct)


def element_panel(
    elements: Elements, index: tuple[int, ...], axis: int, others: Mapping[str, np.ndarray]
) -> Markup:
    """`others` are more outputs to list. The row runs along `axis`, unless the op has its own."""
    box, fmt = around(index), elements.problem.store.format
    tile, inputs = elements.at(box), inputs_at(elements, index)
    terms = {name: values for name, values in inputs.items() if values.size != 1}
    with np.errstate(all="ignore"):
        correct = encode(tile.store.round(tile.reference), fmt)
        ulps, budget = tile.ulps.item(), budget_in_ulps(tile).item()
        lines = [
            (name, counted(values.size, "term"), []) if name in terms else _line(name, values)
            for name, values in inputs.items()
        ]
        lines += [_line("actual", tile.stored, correct)]
        lines += [] if tile.given is None else [_line("expected", tile.given, correct)]
        lines += [_line(label, output[box], correct) for label, output in others.items()]
        lines += [_line("correctly rounded", correct)]
        lines += [("reference", _text(tile.reference, fmt, spare_digits=6), [])]
        if elements.has_budget:
            lines += [("budget", f"±{amount(budget)} ULP", [])]
        if terms:
            chart = terms_chart({n: terms_pooled(values) for n, values in terms.items()})
        else:
            chart = row_chart(errors_along(elements, index, axis), elements.has_budget)
    has_row = bool(terms) or elements.errors.size > 1
    return render(
        "element.html",
        index=list(index[: len(elements.errors.shape)]),
        ulps=ulp_text(ulps),
        outside=tile.outside.item() if elements.has_budget else None,
        lines=lines,
        legend="bits" if fmt.is_integer else "sign, exponent, mantissa",
        picture=as_svg(chart, 780, 110) if has_row else "",
    )
