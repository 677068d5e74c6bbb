"""Assert, compare, run, check and investigate: one output, or those of two builds."""

from collections.abc import Callable, Mapping
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._case.live import (
    Kernel,
    awaits_output,
    run_kernel,
    true_outputs,
    with_output,
    with_output_of,
)
from numtoolkit._case.owning import keep
from numtoolkit._engine.tensors import as_tensor, borrowed
from numtoolkit._errors import InputError, checked_seconds
from numtoolkit._floats.arrays import Array
from numtoolkit._importers.function import Function, as_function
from numtoolkit._measure.check import is_plainly_accurate
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._ops.definition import Op
from numtoolkit._process import interruptible
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import BuildComparison, Investigation
from numtoolkit._search.findings import describe_change
from numtoolkit._search.investigate import check_allowing, investigate_case


def require_case(case: object) -> Case:
    if not isinstance(case, Case):
        raise InputError(
            f"Expected an nt.Case, but got a {type(case).__name__}. "
            "Build one with nt.Case(op, inputs, actual), or open a file with nt.Case.load(path)."
        )
    case._require_unchanged()
    return case


@interruptible
def compare(actual: Array, reference: Array) -> Comparison:
    """Measure `actual` against `reference`, in ULPs of `actual`'s type. Shapes must match."""
    return compare_tensors(actual, reference)


@interruptible
def reference(case: Case) -> Any:
    """Return the op's true result in float64; integers for indices and casts between integers.

    A function's has the structure that it returns.
    """
    return require_case(case)._structured(true_outputs(case))


@interruptible
def run(
    case: Case,
    *,
    accumulator: object = None,
    steps: object = None,
    order: str | None = None,
    lanes: int | None = None,
    fused: bool = False,
) -> Any:
    """Return the output of the package's JAX kernel, run on the GPU if there is one.

    `accumulator` is the type of running sums and `steps` that of every other step; both default
    to the case's working precision. `order` is "tree", "serial", or "strided" with `lanes` (256)
    running totals and then a tree. `fused` rounds each multiply-add once. A function takes none
    of these: it gives its true result, rounded once to the types that it returns.
    """
    return run_kernel(require_case(case), accumulator, steps, order, lanes, fused)


@interruptible
def check(case: Case) -> Check:
    """Return whether every element is within the error budget, or is off only as `allow` says."""
    result = check_allowing(with_output(require_case(case)))
    if not result.passed:
        keep(result.case)
    return result


@interruptible
def investigate(
    case: Case, kernel: Kernel | None = None, *, seconds: float | None = None
) -> Investigation:
    """Say whether the error is rounding or a fault, and which.

    A live `kernel` settles ties between causes, and gives the output if the case has none.
    `seconds` limits the search for a cause: 20 by default, and more for a huge case.
    """
    seconds = None if seconds is None else checked_seconds(seconds)
    if awaits_output(require_case(case)) and kernel is not None:
        case = with_output_of(kernel, case)
    return investigate_case(with_output(case), kernel, seconds)


@interruptible
def compare_builds(case: Case, before: Any, after: Any) -> BuildComparison:
    """Investigate two outputs for the case's inputs, and say what changed between them.

    For a function, each has the structure that `actual` would.
    """
    cases = []
    for name, output in (("before", before), ("after", after)):
        if output is None or not require_case(case)._is_function:
            as_tensor(output, name)
        outputs = {"actual": output, "indices": None, "destination": None}
        cases.append(Case._from_arguments(case._arguments | outputs, is_derived=False))
    old, new = (one._values.keys() for one in cases)
    if old != new:
        raise InputError(
            f"Only one of `before` and `after` has the output {min(old ^ new)!r}. Give both the "
            "same outputs, with None for any to leave out."
        )
    return describe_change(*map(investigate, cases))


@interruptible
def assert_accurate(
    actual: Array,
    op: str | Op | Function | Callable[..., Any],
    inputs: Mapping[str, Array],
    **params: Any,
) -> None:
    """Raise `AssertionError` unless a correct kernel for `op` could have made `actual`.

    The message is the finding. Keywords are those of `Case`: the op's parameters, `allow` and so
    on. `seconds` limits the search for a cause. Under pytest, a failing case is saved to a file.
    """
    __tracebackhide__ = True
    formula = as_function(op)._formula
    seconds = None if formula and "seconds" in formula.parameters else params.pop("seconds", None)
    if formula and isinstance(inputs, Mapping):
        # For the screen alone, since handing tensors to JAX would take most of the time.
        case = Case(op, {n: borrowed(t) for n, t in inputs.items()}, borrowed(actual), **params)
    else:
        case = Case(op, inputs, actual, **params)
    if case.actual is None:  # the package's own kernel would be judged in its place, and pass
        raise InputError("`actual` is None. Pass the kernel's output; does the kernel return it?")
    seconds = None if seconds is None else checked_seconds(seconds)
    if is_plainly_accurate(case):
        return
    if formula:
        case = Case(op, inputs, actual, **params)
    found = investigate_case(case, None, seconds, explains=False)
    if found.verdict != "rounding":
        error = AssertionError(repr(found))
        vars(error)["_numtoolkit_finding"] = found  # for the pytest plugin
        raise error
