"""Text and tables that cards, reports and the explorer share."""

import math
from collections.abc import Mapping

from numtoolkit._case.case import Case
from numtoolkit._faults import FAULTS
from numtoolkit._floats.formats import Format
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.plausibility import admits_zeros
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import amount, counted, listing, share

_FROM_A_MODEL = (
    "This output came from a model of the kernel, not from the kernel itself. "
    "Run the kernel on these inputs to confirm it."
)
_MOST_LISTED = 16
_UP_TO_THE_FIX = ("Finding", "Cause", "Also", "Fix")


def title_of(finding: Investigation) -> str:
    """Return what follows the verdict. It claims no more than the finding does."""
    if finding.cause is not None:
        tied = dict.fromkeys((finding.cause, *(other.cause for other in finding.alternatives)))
        further = finding.causes[1:]
        return " or ".join(tied) + (f", and also {listing(further)}" if further else "")
    if finding.verdict == "inconclusive":
        return "too little can be judged"
    title = f"only the allowed {listing(finding.allowed)}" if finding.allowed else "no fault found"
    unjudged = finding.comparison.unjudged
    return f"{title}, with {counted(unjudged, 'element')} not judged" if unjudged else title


def sections_of(finding: Investigation) -> list[tuple[str, str]]:
    """Return the finding's labelled sentences, with a fix for each of its causes."""
    sections = [part for part in finding._sections() if part[1]]
    others = [cause for cause in finding.causes[1:] if cause in FAULTS]
    end = max(n for n, (label, _) in enumerate(sections, 1) if label in _UP_TO_THE_FIX)
    sections[end:end] = [("Fix", f"For {cause}: {FAULTS[cause].fix}") for cause in others]
    return sections


def origin_of(case: Case) -> list[tuple[str, str]]:
    return [("Origin", _FROM_A_MODEL)] if case._is_modelled else []


def value_text(value: float | int, fmt: Format, spare_digits: int = 0) -> str:
    """Return the digits that tell any two numbers of `fmt` apart, and `spare_digits` more."""
    if isinstance(value, int):
        return str(value)
    digits = math.ceil(fmt.precision * math.log10(2)) + 1 + spare_digits
    return repr(value) if digits >= 17 else f"{value:.{digits}g}"


def ulp_text(ulps: float) -> str:
    return f"{'+' if ulps > 0 else ''}{amount(ulps)}"


def worst_table(
    errors: Comparison, most: int | None = None, values: bool = True
) -> list[list[str]]:
    """Return a header and the worst elements; nothing if all are correctly rounded."""
    fmt = errors._problem.store.format
    rows = [
        [
            str(list(element.index)),
            ulp_text(element.ulps),
            value_text(element.actual, fmt),
            value_text(element.reference, fmt, spare_digits=3),
            element.actual_bits,
            element.reference_bits,
        ]
        for element in errors.worst[:most]
        if element.actual_bits != element.reference_bits
    ]
    header = ["index", "error (ULP)", "actual", "reference", "actual bits", "correct bits"]
    return [row[: None if values else 2] for row in (header, *rows)] if rows else []


def name_of(check: Check) -> str:
    """Return the name of the output that the check is about."""
    noun = "gradient of" if check.case._is_backward else "output"
    return "indices" if check._output == INDICES else f"{noun} {check._output}".strip()


def by_gravity(check: Check) -> list[Check]:
    """Return a check about each output: its own, then those that fail, then the rest."""
    checks = map(check._about, check._outputs)
    return sorted(checks, key=lambda c: (c._output != check._output, outcome_of(c) != "failed"))


def outcome_of(check: Check) -> str:
    own = check._own
    if own.outside or (own.unit and own.unit.cause) or check._output in check._wrong_types:
        return "failed"
    return "inconclusive" if own.inconclusive else "passed"


def outputs_table(check: Check) -> list[list[str]]:
    """Return a header and a row for each output; nothing where there is only one."""
    if len(check._outputs) < 2:
        return []
    rows = [
        [
            name_of(one),
            outcome_of(one),
            f"{one.comparison._summary.outside:,} of {one.comparison.size:,}",
            share(one.comparison.correctly_rounded) if one.comparison.size else "",
        ]
        for one in by_gravity(check)
    ]
    if rest := rows[_MOST_LISTED:]:
        failed = sum(row[1] == "failed" for row in rest)
        rows[_MOST_LISTED:] = [[f"{len(rest):,} more", f"{failed:,} failed", "", ""]]
    return [["output", "check", "outside the budget", "correctly rounded"], *rows]


def level_text(check: Check, level: Level) -> str:
    """Return what a kernel rounds at this level."""
    problem = check.comparison._problem
    return {
        Level.WORKING: f"nothing below {problem.working}",
        Level.OPERANDS: f"also the operands of products, to {problem.storage}",
        Level.SCALED_OPERANDS: f"also a scaled operand, to {problem.storage}",
        Level.DECLARED: "also what the function holds in a narrow type",
    }[level]


def levels_table(check: Check, levels: Mapping[Level, Comparison]) -> list[list[str]]:
    def remark(level: Level, errors: Comparison) -> str:
        is_lax = level is not Level.WORKING and errors.size > 0 and admits_zeros(errors)
        remarks = {"judged here": level is check._own.level, "zeros would pass": is_lax}
        return "; ".join(text for text, holds in remarks.items() if holds)

    rows = [
        [level_text(check, n), f"{errors._summary.outside:,} of {errors.size:,}", remark(n, errors)]
        for n, errors in levels.items()
    ]
    return [["if a kernel may round", "outside the budget", ""], *rows]


def levels_summary(check: Check, levels: Mapping[Level, Comparison]) -> str:
    if len(levels) == 1:
        return "This output has one level: nothing on the way to it may be rounded any further."
    if not check._own.outside:
        return "A correct kernel may work at any of these levels."
    if any(not errors._summary.outside for errors in levels.values()):
        return (
            "A wider level would pass it, but many of its rows meet a tighter one, and a kernel "
            "has one precision throughout."
        )
    return "No rounding that a correct kernel may do accounts for these errors."
