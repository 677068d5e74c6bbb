"""Hold the test's expected values to the same standard as the kernel."""

from dataclasses import replace
from typing import Literal

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.printed import with_uncertainty
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, constant
from numtoolkit._measure.check import check_instead
from numtoolkit._measure.compare import measure
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import ExpectedReview
from numtoolkit._wording import amount, counted


def review_expected(check: Check) -> ExpectedReview | None:
    """Return the review of the output that the check is about, if the test expected one."""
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
    # The test's own indices say how it broke ties.
    tensors = {**case._values, **case._expected}.items()
    given = {n: t for n, t in tensors if format_of(t.dtype).is_integer} | {check._output: stored}
    own = check_instead(case, given)._outputs[check._output]
    errors, outside = own.comparison, own.outside
    if stored is not expected:
        errors = measure(problem.but(actual=laid_as(expected, problem)), kernel.shape)

    if (printed or problem.printed) and not (outside or check.outside):
        summary = "The printed digits cannot tell whether the test's expected values are closer to "
        summary += "the truth than the kernel's output. Both are inside the budget."
        return ExpectedReview("neither", False, errors.max_ulp, summary)

    ours, theirs = ((e._summary.histogram[-1], e.mean_ulp) for e in (kernel, errors))
    closer: Literal["actual", "expected", "neither"]
    closer = "actual" if ours < theirs else "expected" if theirs < ours else "neither"
    figures = (
        f"{amount(errors.max_ulp)} ULP at worst, against the kernel's {amount(kernel.max_ulp)}"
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


def laid_as(expected: Array, problem: Problem) -> Node:
    return build.reshape(constant(as_tensor(expected, "expected")), problem.shape)
