"""Text that cards, reports and the explorer share."""

import math

from numtoolkit._faults import FAULTS
from numtoolkit._floats.formats import Format
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import amount, counted, listing

FROM_A_MODEL = (
    "This output came from a model of the kernel, not from the kernel itself. "
    "Run the kernel on these inputs to confirm it."
)
_UP_TO_THE_FIX = ("Finding", "Cause", "Also", "Fix")


def describe(errors: Comparison) -> str:
    return f"{counted(errors.size, 'element')} of {errors.dtype}, shape {errors.shape}"


def title_of(finding: Investigation) -> str:
    """What follows the verdict. It claims no more than the finding does."""
    if finding.cause is not None:
        tied = dict.fromkeys((finding.cause, *(other.cause for other in finding.alternatives)))
        further = finding.causes[1:]
        return " or ".join(tied) + f", and also {listing(further)}" * bool(further)
    if finding.verdict == "inconclusive":
        return "too little can be judged"
    title = f"only the allowed {listing(finding.allowed)}" if finding.allowed else "no fault found"
    unjudged = finding.comparison.unjudged
    return title + f", with {counted(unjudged, 'element')} not judged" * bool(unjudged)


def sections_of(finding: Investigation) -> list[tuple[str, str]]:
    """Return the finding's labelled sentences, with a fix for each of its causes."""
    sections = [part for part in finding._sections() if part[1]]
    others = [cause for cause in finding.causes[1:] if cause in FAULTS]
    end = max(n for n, (label, _) in enumerate(sections, 1) if label in _UP_TO_THE_FIX)
    sections[end:end] = [("Fix", f"For {cause}: {FAULTS[cause].fix}") for cause in others]
    return sections


def value_text(value: float | int, fmt: Format, spare_digits: int = 0) -> str:
    """With digits enough to tell any two numbers of `fmt` apart, and `spare_digits` more."""
    if isinstance(value, int):
        return str(value)
    digits = math.ceil(fmt.precision * math.log10(2)) + 1 + spare_digits
    return repr(value) if digits >= 17 else f"{value:.{digits}g}"


def ulp_text(ulps: float) -> str:
    return f"{'+' * (ulps > 0)}{amount(ulps)}"


def worst_table(
    errors: Comparison, most: int | None = None, values: bool = True
) -> list[list[str]]:
    """A header and the worst elements; nothing if all are correctly rounded."""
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


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
