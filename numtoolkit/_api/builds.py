"""Compare two builds of a kernel."""

from numtoolkit._api.judging import investigate, require_case
from numtoolkit._case.case import Case
from numtoolkit._diagnosis.builds import describe_change
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._floats.arrays import Array
from numtoolkit._results.builds import BuildComparison


def compare_builds(case: Case, before: Array, after: Array) -> BuildComparison:
    """Investigate two outputs for the case's inputs, and say what changed between them."""
    cases = []
    for name, output in (("before", before), ("after", after)):
        as_tensor(output, name)
        cases.append(require_case(case)._replace(actual=output, indices=None, destination=None))
    return describe_change(*map(investigate, cases))
