"""An assertion for tests that needs no tolerance."""

from collections.abc import Callable, Mapping
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._engine.tensors import borrowed
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._importers.function import Function, is_function
from numtoolkit._limits import checked_seconds
from numtoolkit._measure.check import is_plainly_accurate
from numtoolkit._ops.definition import Op, definition_of
from numtoolkit._process import interruptible
from numtoolkit._search.investigate import investigate_case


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
    is_the_ops = not is_function(op) and "seconds" in definition_of(op).parameters
    seconds = None if is_the_ops else params.pop("seconds", None)
    case = _borrowing(op, inputs, actual, params)
    if case.actual is None:  # the package's own kernel would be judged in its place, and pass
        raise InputError("`actual` is None. Pass the kernel's output; does the kernel return it?")
    seconds = None if seconds is None else checked_seconds(seconds)
    if is_plainly_accurate(case):
        return
    if not is_function(op):
        case = Case(op, inputs, actual, **params)
    found = investigate_case(case, None, seconds, explains=False)
    if found.verdict != "rounding":
        error = AssertionError(repr(found))
        vars(error)["_numtoolkit_finding"] = found  # for the pytest plugin
        raise error


def _borrowing(op: Any, inputs: Mapping[str, Array], actual: Array, params: dict[str, Any]) -> Case:
    """Return a case for the screen alone, since handing tensors to JAX takes most of the time."""
    if not is_function(op) and isinstance(inputs, Mapping):
        inputs, actual = {name: borrowed(t) for name, t in inputs.items()}, borrowed(actual)
    return Case(op, inputs, actual, **params)
