"""One output, held to each level of its budget in turn."""

from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.outputs import compare_at
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison


def at_each_level(check: Check) -> dict[Level, Comparison]:
    """Return the errors of the output that the check is about, the tightest level first."""
    own, problem = check.comparison, check.comparison._problem
    return {
        level: own if level is problem.level else compare_at(problem, own.shape, level)
        for level in problem.levels
    }
