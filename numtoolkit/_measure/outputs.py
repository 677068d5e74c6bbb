"""Hold an output to the tightest level of its budget that it meets."""

import numpy as np

from numtoolkit._engine import boxes, passes
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, apply, constant
from numtoolkit._graph.structure import softmaxes
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure import plausibility
from numtoolkit._measure.compare import measure
from numtoolkit._measure.screen import bias_if_usual
from numtoolkit._results.check import Check, OutputCheck
from numtoolkit._results.comparison import Comparison

_SAMPLE = 1 << 12  # elements, on which a large output's level is picked


def check_output(problem: Problem, shape: Shape, least: Level = Level.WORKING) -> OutputCheck:
    """Return the check at the tightest level, from `least` on, that holds, or else the widest."""
    levels = problem.levels
    open_levels = levels[sum(level <= least for level in levels) - 1 :]
    for level in open_levels[_first_likely(problem, open_levels) :]:
        if not (errors := compare_at(problem, shape, level))._summary.outside:
            break
    else:
        return OutputCheck(errors)
    if level is not Level.WORKING and (ruined := plausibility.ruined_rows(errors)).any():
        # A kernel has one precision throughout, so it cannot plead this level for a few rows.
        for lower in levels[: levels.index(level)]:
            tighter = compare_at(problem, shape, lower)
            if tighter._summary.outside and plausibility.shows_the_level(tighter, ruined):
                return OutputCheck(tighter)
    found = OutputCheck(errors, _proves_nothing(errors))
    return check_output(problem, shape) if found.inconclusive and least else found


def sample_of(problem: Problem) -> boxes.Box:
    return boxes.around(problem.shape, [length // 2 for length in problem.shape], _SAMPLE)


def _first_likely(problem: Problem, levels: list[Level]) -> int:
    """Return the place of the first level that a sample meets. No other is worth a whole pass."""
    if problem.root.size <= 4 * _SAMPLE:
        return 0
    for place, level in enumerate(levels[:-1]):
        if not passes.summarise_problem(problem.but(level=level), sample_of(problem)).outside:
            return place
    return len(levels) - 1


def compare_at(problem: Problem, shape: Shape, level: Level) -> Comparison:
    """Return the errors at one level. A row that is masked throughout may be NaN or zeros."""
    problem = problem if level is problem.level else problem.but(level=level)
    errors = measure(problem, shape)
    guarded = _with_empty_rows_as_zeros(problem.root) if errors.nan_mismatches else problem.root
    if guarded is problem.root:
        return errors
    is_filled = passes.collect(
        problem, lambda j: (j.reference != j.reference) & (j.actual == j.actual), bool
    )
    if not is_filled.any():
        return errors
    if not (errors := measure(problem.but(root=guarded), shape)).nan_mismatches:
        return errors
    either = apply("where", constant(is_filled.view(np.int8)), guarded, problem.root)
    return measure(problem.but(root=either), shape)


def _with_empty_rows_as_zeros(root: Node) -> Node:
    def guarded(node: Node) -> Node:
        (softmax,) = softmaxes([node])
        top = build.reduce("max", softmax.scores, softmax.total.axes)
        return apply("where", apply("same", top, -np.inf), 0, node)

    return rewrites.each(root, lambda node: any(softmaxes([node])), guarded)


def _proves_nothing(errors: Comparison) -> bool:
    """Return whether an output inside its budget could as well have been zeros, or anything."""
    problem = errors._problem
    if errors.size == errors.unjudged:
        return errors.size > 0 and (problem.store.format.has_nan or not problem.is_bounded)
    if plausibility.has_unbounded(errors):
        # The screen holds such elements to a bound that is finite.
        return not problem.is_bounded or bias_if_usual(problem, by_row=False) is None
    if problem.working.precision >= FLOAT32.precision:
        return problem.level is not Level.WORKING and plausibility.admits_zeros(errors)
    if not plausibility.admits_zeros(errors):
        return False
    single = compare_at(problem.but(working=FLOAT32), errors.shape, Level.WORKING)
    return single._summary.outside > 0


def at_each_level(check: Check) -> dict[Level, Comparison]:
    """Return the errors of the output that the check is about, the tightest level first."""
    own, problem = check.comparison, check.comparison._problem
    return {
        level: own if level is problem.level else compare_at(problem, own.shape, level)
        for level in problem.levels
    }
