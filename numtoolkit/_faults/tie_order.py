"""The kernel picks another of the equal extremes."""

from collections.abc import Iterator

from numtoolkit._engine.problem import Problem
from numtoolkit._graph.formulas import POSITION, step
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._ops.selections import accepting
from numtoolkit._results.hypothesis import Hypothesis


def _picks_a_position(problem: Problem) -> bool:
    formula = problem.formula
    return formula.op in SELECTIONS and formula.args[0].args[1:-1] == (POSITION,)


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    is_extreme, position, _ = sampled.formula.args[0].args
    ends = ("first", "last", "max") if sampled.formula.op == "min" else ("last", "first", "min")
    wanted, other, reduction = ends
    instead = f"of the equal extremes, where the case says the {wanted}"
    from_other_end = step(reduction, step("where", is_extreme, position, IDENTITY[reduction]))
    yield Hypothesis(f"the index is that of the {other} {instead}", from_other_end, rarity=1)
    yield Hypothesis(
        f"the index is that of another {instead}",
        accepting(sampled.formula, sampled.observed),
        rarity=0,
        fingerprint="Every index returned points at a value that equals the extreme.",
    )


FAULT = Fault(
    "tie_order",
    "convention",
    "Break ties by index when partial results are combined; or, if any will do, pass ties='any'.",
    fix_in_a_function="Break ties by index when partial results are combined; or, if any will do,"
    " judge only the values.",
    replays=_replays,
    applies_to=_picks_a_position,
)
