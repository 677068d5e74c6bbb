"""A result as a saved file may show it: without folders, and if asked, without values.

Where an output is 0, its error in ULPs is the reference's significand. So large errors become
ranges, from one power of two to the next.

Any number in a sentence may have been fitted to the data. So each is left out unless the words
around it show that it is a count or a place: a new sentence can lose a number, but not leak one.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.file import params_record
from numtoolkit._case.parameters import Text, plain
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import binade
from numtoolkit._private_paths import without_folders
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import CallError, Located
from numtoolkit._wording import public_fields, share

_EXACT_BELOW = 16  # ULPs
_LEFT_OUT = "(a value left out)"

_INTEGER = r"\d+(?:,\d{3})*(?![\w%/]|[.,]\d)"
_RUN = rf"{_INTEGER}(?:(?:,| to| and| of| modulo) {_INTEGER})*"
_COUNTED = "element|indice|term|product|row|lane|part|step|bit|model|call|fault"
_HARMLESS = (
    r"[^\W\d]\w*(?:\.\w+)*",  # a name, such as float16 or layers.0
    rf"(?:[01](?![\w%/]|\.\d|,\d)|(?:0|100)%|\d+(?:st|nd|rd|th)\b|{_INTEGER}(?=-bit))",
    rf"{_INTEGER}(?: of {_INTEGER})?(?= (?:sampled |strided |wrong |float8 )?(?:{_COUNTED})s?\b)",
    rf"{_INTEGER}(?= were outside)|[\d.]+%(?= bit for bit| correctly rounded)",
)
_PLACES = (
    rf"(?:index|axis|line|element|lane|modulo|(?:tiles?|multiple|period|steps) of) {_INTEGER}",
    rf"(?:indices|axes|elements|terms|lanes) [(\[]?{_RUN}",
)
_DECIMAL = r"\d*\.?\d+(?:e[-+]?\d+)?"
_NUMBER = r"(?<!\w)[-+]?\.?\d(?:e[-+]\d|[.,/]\d|[\w%⁻])*"


class Range(float):
    """As a number it is the end that is further from zero."""

    def __format__(self, spec: str) -> str:
        return f"{float(self) / 2:{spec}} to {float(self):{spec.lstrip('+')}}"


def coarsened(ulps: Array, fmt: Format) -> Array:
    """Return each large error rounded away from zero to a power of two."""
    exact_below = 2 if fmt.is_integer else min(_EXACT_BELOW, 2 ** (fmt.precision - 2))
    with np.errstate(all="ignore"):
        return namespace(ulps).where(abs(ulps) < exact_below, ulps, _next_power(ulps))


def _next_power(values: Array) -> Array:
    xp = namespace(values)
    return xp.copysign(xp.fmin(2 * binade(values), abs(values) * 2), values)


def _as_range(ulps: float, fmt: Format) -> float:
    end = float(coarsened(np.asarray(ulps, float), fmt))
    return ulps if end == ulps else Range(end)


def coarse(errors: Comparison) -> Comparison:
    """Return the comparison with each large error as a range."""
    fmt, summary = errors._problem.store.format, errors._summary
    worst = tuple(replace(element, ulps=_as_range(element.ulps, fmt)) for element in summary.worst)
    figures = {"max_ulp": _as_range(errors.max_ulp, fmt)}
    if any(isinstance(element.ulps, Range) for element in worst):  # one error may be the whole mean
        figures |= {"mean_ulp": _octave(errors.mean_ulp), "bias": _octave(errors.bias)}
    return replace(errors, **figures, _summary=replace(summary, worst=worst))  # type: ignore[arg-type]


def _octave(error: float) -> float:
    """Return an error as the powers of two around it. Zero, NaN and infinity stay."""
    return Range(_next_power(np.asarray(error))) if 0 < abs(error) < np.inf else error


def without_numbers(text: str, public: Collection[str] = ()) -> str:
    """Return the text with only its counts, its places and the `public` phrases as numbers."""
    kept = "|".join([*map(re.escape, public), *_PLACES, *_HARMLESS])
    return re.sub(f"({kept})|{_NUMBER}", lambda m: m[1] or _LEFT_OUT, without_folders(text))


def _reworded(value: Any, change: Callable[[str], str]) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        parts = {one.name: _reworded(getattr(value, one.name), change) for one in fields(value)}
        return replace(value, **parts)
    if isinstance(value, tuple):
        return tuple(_reworded(item, change) for item in value)
    return change(value) if isinstance(value, str) else value


def params_of(case: Case, values: bool) -> dict[str, Any]:
    """Return the parameters for JSON. Without values, the only numbers are a built-in's axes."""

    def hidden(value: Any) -> Any:
        if isinstance(value, tuple) and all(isinstance(item, str) for item in value):
            return tuple(map(hidden, value))
        is_word = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w.]*", value)
        return value if is_word or isinstance(value, bool | None) else Text(_LEFT_OUT)

    shown = case.params if values else [] if case._is_function else ["axis"]
    return {n: v if n in shown else hidden(v) for n, v in params_record(case.params).items()}


def remarks_of(case: Case, values: bool) -> tuple[str | None, dict[str, str]]:
    """Return the note and the origin. A command line or a test's id may repeat a parameter."""
    params = (plain(value) for value in case.params.values() if not getattr(value, "ndim", 0))
    secret = set() if values else {abs(v) for v in params if isinstance(v, float)} - {0, 1}

    def shown(text: str) -> str:
        text = without_folders(text)
        return re.sub(_DECIMAL, lambda m: _LEFT_OUT if float(m[0]) in secret else m[0], text)

    return case.note and shown(case.note), {key: shown(str(v)) for key, v in case.origin.items()}


def subject_of(case: Case, values: bool) -> str:
    """Return the op with its types, shapes and parameters."""
    if not values:
        state = vars(case) | {"params": params_of(case, values)}
        vars(case := object.__new__(Case)).update(state)
    return str(without_folders(repr(case)))


def finding_to_save(finding: Investigation, values: bool) -> Investigation:
    """Return the finding with every sentence, in whichever field, fit for a file."""
    case = finding.case
    shares = finding.replay, finding.healthy_replay, finding.comparison.correctly_rounded
    public = [f"`{name}`" for name in (*case.inputs, *case._outputs)]
    public += [f"{share(one)} of" for one in shares if 0 <= one <= 1]
    change = without_folders if values else lambda text: without_numbers(text, public)
    names = public_fields(finding).keys() - {"output"}
    texts = {name: _reworded(getattr(finding, name), change) for name in (*names, "_further")}
    if finding.step is not None:  # its file tells whether the listing holds it
        texts["step"] = replace(finding.step, text=change(finding.step.text))
    finding, fmt = replace(finding, **texts), finding.comparison._problem.store.format
    if values:
        return finding
    review, after_fix = finding.expected, finding.max_ulp_after_fix
    outputs = {
        name: replace(one, comparison=coarse(one.comparison))
        for name, one in finding._check._outputs.items()
    }
    errors = coarse(finding.comparison)
    return replace(
        finding,
        expected=review and replace(review, max_ulp=_as_range(review.max_ulp, fmt)),
        max_ulp_after_fix=after_fix and _as_range(after_fix, fmt),
        audit=None,
        _check=replace(finding._check, comparison=errors, _outputs=outputs),
    )


def located_to_save(located: Located, values: bool) -> Located:
    """Return what was found in a model, with every sentence and finding fit for a file."""
    names = [f"`{row.name}`" for row in located._rows]
    change = without_folders if values else lambda text: without_numbers(text, names)
    finders = ((one, partial(finding_to_save, one.finding, values)) for one in located.culprits)
    located = replace(
        located,
        culprits=tuple(replace(one, _find=find) for one, find in finders),
        unjudged={name: change(reason) for name, reason in located.unjudged.items()},
        notes=tuple(map(change, located.notes)),
    )
    if values:
        return located
    # A relative error gives away the factor by which a part is off.
    return replace(
        located,
        shares={name: round(share, 1) for name, share in located.shares.items()},
        error=located.error and _octave(located.error),
        remaining={name: _octave(error) for name, error in located.remaining.items()},
        _rows=tuple(CallError(r.name, _octave(r.own), _octave(r.carried)) for r in located._rows),
    )
