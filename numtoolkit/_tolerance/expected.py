"""Hold the test's expected values to the same standard as the kernel."""

from dataclasses import replace
from typing import Literal

import numpy as np

from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.programs.choices import following_orders
from numtoolkit._engine.sources import Placed
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.printed import with_uncertainty
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._measure.compare import measure
from numtoolkit._measure.outputs import check_output
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import ExpectedReview
from numtoolkit._wording import amount, counted, quoted


def review_expected(check: Check) -> ExpectedReview | None:
    """Of several outputs, it is about the one that the check is."""
    case, kernel, problem = check.case, check.comparison, check.comparison._problem
    if (expected := check._expected) is None:
        return None
    fmt, printed = problem.store.format, getattr(expected, "uncertainty", None)
    stored = expected
    if format_of(expected.dtype).dtype != fmt.dtype:  # judged once rounded as the output is
        wide = np.asarray(expected).astype(problem.carrier)
        stored = encode(round_to(wide, fmt, problem.store.rounding_mode), fmt)
        if printed:  # it may have tipped that rounding too
            relative = printed.relative + (0 if fmt.is_integer else fmt.epsilon)
            stored = with_uncertainty(stored, replace(printed, relative=relative))
    errors, outside = (_of_formula if case._plans else _of_nodes)(check, expected, stored)
    is_blurred = not case._plans and case._problem.printed_inputs

    if (printed or problem.uncertainty or is_blurred) and not (outside or check.outside):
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


def _of_formula(check: Check, expected: Array, stored: Array) -> tuple[Comparison, int]:
    """The errors of `expected`, and how many elements of `stored` are outside the budget."""
    case, shape = check.case, check.comparison.shape
    judging = case._plan_for(case._defined, stored, "expected").problem
    if stored is expected:
        errors = measure(judging, shape)
        return errors, errors._summary.outside
    placed = case._plan.geometry.place_output("expected", expected)
    return measure(case._plan.problem.but(actual=placed), shape), summarise_problem(judging).outside


def _of_nodes(check: Check, expected: Array, stored: Array) -> tuple[Comparison, int]:
    case, output, shape = check.case, check._output, check.comparison.shape
    # The test's own indices say how it broke ties.
    orders = {n: t for n, t in case._expected.items() if format_of(t.dtype).is_integer}
    problem = case._problem_for(case._outputs | orders | {output: stored})
    problem = following_orders(problem if problem.is_on_gpu else problem.on_host)
    placed = Placed(as_tensor(expected, "expected"), tuple(range(len(shape))), shape)
    errors = measure(check.comparison._problem.but(actual=placed), shape)
    return errors, check_output(problem, output).outside
