"""Hold each output of a function to the tightest level of its budget that it meets."""

from dataclasses import replace

import numpy as np

from numtoolkit._engine.host.passes import summarise_on_host
from numtoolkit._engine.programs.boxes import Box, around
from numtoolkit._engine.programs.choices import following_orders, with_empty_rows_as_zeros
from numtoolkit._engine.programs.problem import ProgramProblem, work_of
from numtoolkit._engine.tensors import native
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph.nodes import Node
from numtoolkit._interpreters.variance import Level, Spread
from numtoolkit._measure.compare import measure
from numtoolkit._measure.plausibility import (
    admits_zeros,
    is_unbounded,
    ruined_rows,
    shows_the_level,
)
from numtoolkit._measure.program_products import replayed_product
from numtoolkit._results.check import OutputCheck
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.unit_match import UnitMatch

_SAMPLE = 1 << 12  # elements, on which a large output's level is picked


def as_judged(problem: ProgramProblem) -> ProgramProblem:
    return following_orders(problem if problem.is_on_gpu else problem.on_host)


def with_unit(problem: ProgramProblem, unit: UnitMatch | None) -> ProgramProblem:
    """No budget tells a float8 sum that is promoted in time from one that never is."""
    return problem.but(float8_loss=0.0) if unit and unit.cause else problem


def check_outputs(problem: ProgramProblem) -> dict[str, OutputCheck]:
    problem = as_judged(problem)
    found: dict[str, OutputCheck] = {}

    def work(output: str) -> int:
        return (
            work_of(node := problem.node_of(output), _sample(node))
            if problem.actual[output].size
            else 0
        )

    for output in sorted(problem.actual, key=work):
        # A kernel has one precision throughout, so what one output needed is not tried again.
        least = max((one.level for one in found.values() if not one.outside), default=Level.WORKING)
        found[output] = check_output(problem, output, least)
        if found[output].inconclusive and least:  # unless that says nothing
            found[output] = check_output(problem, output)
    return {output: found[output] for output in problem.actual}


def check_output(problem: ProgramProblem, output: str, least: Level = Level.WORKING) -> OutputCheck:
    unit = replayed_product(problem, output, any_type=False)
    return replace(_at_tightest_level(with_unit(problem, unit), output, least), unit=unit)


def _at_tightest_level(problem: ProgramProblem, output: str, least: Level) -> OutputCheck:
    node = problem.node_of(output)
    levels = problem.levels(node)
    open_levels = levels[sum(level <= least for level in levels) - 1 :]
    for level in open_levels[_first_likely(problem, output, node, open_levels) :]:
        errors = compare_at(problem, output, node, level)
        if not errors._summary.outside:
            break
    else:
        return OutputCheck(level, errors)
    if level is not Level.WORKING and (ruined := ruined_rows(errors)).any():
        # A kernel has one precision throughout, so it cannot plead this level for a few rows.
        for lower in levels[: levels.index(level)]:
            tighter = compare_at(problem, output, node, lower)
            if tighter._summary.outside and shows_the_level(tighter, ruined):
                return OutputCheck(lower, tighter)
    is_tight = level is Level.WORKING and problem.working.precision >= FLOAT32.precision
    is_unjudged = errors.unjudged > 0 and (errors.size == errors.unjudged or is_unbounded(errors))
    is_empty = is_unjudged or (not is_tight and errors.size > 0 and admits_zeros(errors))
    return OutputCheck(level, errors, is_empty and not _meets_float32(problem, output, errors))


def _sample(node: Node) -> Box:
    return around(node.shape, [length // 2 for length in node.shape], _SAMPLE)


def _first_likely(problem: ProgramProblem, output: str, node: Node, levels: list[Level]) -> int:
    """A level that a sample fails is not worth a whole pass."""
    if node.size <= 4 * _SAMPLE:
        return 0
    box = _sample(node)
    for place, level in enumerate(levels[:-1]):
        sample = problem.as_formula(output, problem.spread(node, level, box), box)
        if not summarise_on_host(sample.on_host()).outside:
            return place
    return len(levels) - 1


def compare_at(problem: ProgramProblem, output: str, node: Node, level: Level) -> Comparison:
    spread = problem.spread(node, level)
    errors = measure(problem.as_formula(output, spread), node.shape)
    if not errors.nan_mismatches or (guarded := with_empty_rows_as_zeros(node)) is node:
        return errors
    plain, other = spread.each(np.asarray), problem.spread(guarded, level).each(np.asarray)
    is_guarded = np.isnan(plain.value) & ~np.isnan(native(problem.actual[output]))
    pairs = zip(other[:2], plain[:2], strict=True)
    either = Spread(*(np.where(is_guarded, a, b) for a, b in pairs))
    return measure(problem.as_formula(output, either), node.shape)


def _meets_float32(problem: ProgramProblem, output: str, errors: Comparison) -> bool:
    if problem.accumulate is None or errors.unjudged:
        return False
    exact = problem.but(accumulate=None)
    return not compare_at(exact, output, exact.node_of(output), Level.WORKING)._summary.outside
