"""Run the main pass, and give its summary as a comparison."""

import itertools

from numtoolkit._engine.binding import bind, input_for
from numtoolkit._engine.passes import summarise_problem
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import HISTOGRAM_EDGES
from numtoolkit._engine.tensors import as_tensor, borrowed
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, format_of
from numtoolkit._floats.rounding import Store
from numtoolkit._results.comparison import Comparison

_BINS = (
    f"≤ {HISTOGRAM_EDGES[0]:g}",
    *(f"{low:g} to {high:g}" for low, high in itertools.pairwise(HISTOGRAM_EDGES)),
    f"> {HISTOGRAM_EDGES[-1]:g}",
    "infinite",
)


def measure(problem: Problem, shape: tuple[int, ...]) -> Comparison:
    """Return the errors from one pass. `shape` is the output's, as the user has it."""
    summary = summarise_problem(problem)
    judged = summary.size - summary.unjudged
    finite = max(judged - summary.histogram[-1], 1)
    return Comparison(
        shape=shape,
        dtype=problem.store.format.name,
        max_ulp=abs(summary.worst[0].ulps) if summary.worst else 0.0,
        mean_ulp=summary.absolute_ulp_sum / finite,
        bias=summary.signed_ulp_sum / finite,
        histogram=dict(zip(_BINS, summary.histogram, strict=True)),
        correctly_rounded=summary.correctly_rounded / judged if judged else 1.0,
        max_absolute_error=summary.max_absolute_error,
        max_relative_error=summary.max_relative_error,
        nan_mismatches=summary.nan_mismatches,
        infinity_mismatches=summary.infinity_mismatches,
        signed_zero_mismatches=summary.signed_zero_mismatches,
        flushed=summary.flushed,
        unjudged=summary.unjudged,
        _problem=problem,
        _summary=summary,
    )


def compare_tensors(actual: Array, reference: Array) -> Comparison:
    actual = as_tensor(borrowed(actual), "actual")
    reference = as_tensor(borrowed(reference), "reference")
    shape = tuple(actual.shape)
    if shape != tuple(reference.shape):
        raise InputError(
            f"`actual` has shape {shape} but `reference` has shape {tuple(reference.shape)}. "
            "Nothing is broadcast: reshape one, or check which tensors were captured."
        )
    root, store = input_for("reference", reference), Store(format_of(actual.dtype))
    problem = bind(root, {"reference": reference}, actual, store, FLOAT64)
    problem = problem.but(working=FLOAT64, is_comparison=True)
    problem.refuse_unrepresentable()
    return measure(problem, shape)
