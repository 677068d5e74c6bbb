"""Hold the test's expected values to the same standard as the kernel."""

from dataclasses import replace
from typing import Literal

import numpy as np

from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.printed import with_uncertainty
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._measure.compare import measure
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import ExpectedReview
from numtoolkit._wording import amount, counted, quoted


def review_expected(check: Check, expected: Array) -> ExpectedReview:
    case, kernel = check.case, check.comparison
    problem, definition = case._plan.problem, case._definition
    assert definition is not None
    fmt, printed = problem.store.format, getattr(expected, "uncertainty", None)
    if format_of(expected.dtype).dtype == fmt.dtype:
        errors = measure(case._plan_for(definition, expected, "expected").problem, kernel.shape)
        outside = errors._summary.outside
    else:  # measured as they are, but judged once rounded as the output is
        placed = case._plan.geometry.place_output("expected", expected)
        errors = measure(problem.but(actual=placed), kernel.shape)
        wide = np.asarray(expected).astype(problem.carrier)
        stored = encode(round_to(wide, fmt, problem.store.rounding_mode), fmt)
        if printed:  # it may have tipped that rounding too
            relative = printed.relative + (0 if fmt.is_integer else fmt.epsilon)
            stored = with_uncertainty(stored, replace(printed, relative=relative))
        outside = summarise_problem(case._plan_for(definition, stored, "expected").problem).outside

    if (printed or problem.uncertainty) and not (outside or check.outside):
        summary = "The printed digits cannot tell whether the test's expected values are closer to "
        summary += "the truth than the kernel's output. Both are inside the budget."
        return ExpectedReview("neither", False, errors.max_ulp, summary)

    ours, theirs = ((e._summary.histogram[-1], e.mean_ulp) for e in (kernel, errors))
    closer: Literal["actual", "expected", "neither"]
    closer = "actual" if ours < theirs else "expected" if theirs < ours else "neither"
    figures = (
        f"{quoted(amount(errors.max_ulp))} ULP at worst, "
        f"against the kernel's {quoted(amount(kernel.max_ulp))}"
    )
    relation = {"actual": "further from", "expected": "closer to", "neither": "as close to"}[closer]
    summary = (
        f"The test's expected values are {relation} the truth "
        f"{'as' if closer == 'neither' else 'than'} the kernel's output ({figures})."
    )
    if outside:
        blame = "They are at fault too" if check.outside else "They are the ones at fault"
        summary += f" {blame}, with {counted(outside, 'element')} outside the budget."
    if outside or closer == "actual":
        summary += " Compute them in float64."
    return ExpectedReview(closer, bool(outside), errors.max_ulp, summary)
