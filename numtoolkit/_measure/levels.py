"""One output, held to each level of its budget in turn."""

from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.outputs import as_judged, compare_at, with_unit
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison


def at_each_level(check: Check) -> dict[Level, Comparison]:
    """Of the output that the check is about, the tightest first. A formula has one level."""
    output, own = check._output, check._own
    if check.case._plans:
        return {own.level: own.comparison}
    problem = with_unit(as_judged(check.case._problem), own.unit)
    stage = problem.node_of(output)
    return {
        level: own.comparison if level is own.level else compare_at(problem, output, stage, level)
        for level in problem.levels(stage)
    }
