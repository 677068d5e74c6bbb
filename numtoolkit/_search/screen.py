"""Whether an output is so plainly healthy that no search is made."""

import math

from numtoolkit._case.case import Case
from numtoolkit._engine.main_pass import bias_if_usual
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._hypotheses.sampled_rows import rows_wanted
from numtoolkit._measure.check import stray_addresses
from numtoolkit._measure.output_type import wrong_types
from numtoolkit._measure.products import Products
from numtoolkit._measure.program_screen import surely_passes

_FEWEST_ROWS = 16  # that can show a bias
_WORST_ROWS = 10  # which a sample adds to those that it draws, and which are likely to lean
# Both are a little below what the search asks of its sample, which may stray from the whole.
_DEVIATIONS = 3
_ONE_SIDED = 0.85
_LARGE = 1.5  # ULPs an element: the search's 2, less the half that the sums may leave out


def is_plainly_accurate(case: Case) -> bool:
    """If so, an investigation would say `rounding`. If not, it still may."""
    if case.destination is not None and len(stray_addresses(case.destination)):
        return False
    if not case._plans:
        return not wrong_types(case) and surely_passes(case._problem)
    return all(looks_healthy(plan.problem) for plan in case._plans.values())


def looks_healthy(problem: Problem) -> bool:
    """Whether no error is larger than rounding makes it on unsorted terms, and none is biased."""
    if problem.working.precision < FLOAT32.precision or 0 in problem.shape:
        return False  # such a budget may be too wide to prove anything
    if (products := Products.of(problem)) and products.may_be_narrow:
        return False  # only a replay tells whether a float8 sum is promoted
    if any(node.truncates for node in problem.formula.nodes):  # tensor cores have a bias
        return bias_if_usual(problem, by_row=False) is not None
    sampled = min(rows_wanted(problem), problem.row_count)
    bias = bias_if_usual(problem, by_row=sampled > _FEWEST_ROWS)
    if bias is None:
        return False
    leaning = bias.leaning_rows
    seen = min(leaning, leaning * sampled / problem.row_count + _WORST_ROWS)
    if abs(bias.net_lean) * math.sqrt(seen) > _DEVIATIONS * leaning:
        return False
    is_large = bias.absolute_ulp_sum > _LARGE * math.prod(problem.output_shape)
    is_one_sided = abs(bias.signed_ulp_sum) > _ONE_SIDED * bias.absolute_ulp_sum
    return not (problem.row_count >= _FEWEST_ROWS and is_large and is_one_sided)
