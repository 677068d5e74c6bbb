"""Compare two builds of a kernel."""

from typing import Any

from numtoolkit._api.judging import investigate, require_case
from numtoolkit._case.case import Case
from numtoolkit._diagnosis.builds import describe_change
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._process import interruptible
from numtoolkit._results.builds import BuildComparison


@interruptible
def compare_builds(case: Case, before: Any, after: Any) -> BuildComparison:
    """Investigate two outputs for the case's inputs, and say what changed between them.

    For a function, each has the structure that `actual` would.
    """
    cases = []
    for name, output in (("before", before), ("after", after)):
        if output is None or not require_case(case)._is_traced:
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
