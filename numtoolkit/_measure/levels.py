"""One output of a function, held to each level of its budget in turn."""

from numtoolkit._arithmetic.variance import Level
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._measure.outputs import as_judged, compare_at, with_unit
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison


def function_problem(check: Check) -> ProgramProblem:
    assert isinstance(check.case, FunctionCase)
    return check.case._problem


def at_each_level(check: Check) -> dict[Level, Comparison]:
    """Of the output that the check is about, the tightest first."""
    output, own = check._output, check._outputs[check._output]
    problem = with_unit(as_judged(function_problem(check)), own.unit)
    stage = problem.stage_of(output)
    return {
        level: own.comparison if level is own.level else compare_at(problem, output, stage, level)
        for level in problem.levels(stage)
    }
