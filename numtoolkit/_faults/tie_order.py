"""The kernel picks another of the equal extremes."""

from collections.abc import Iterator

from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._ops.selections import accepting
from numtoolkit._program.nodes import step
from numtoolkit._program.steps import IDENTITY
from numtoolkit._results.hypothesis import Hypothesis


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    is_extreme, position, _ = sampled.formula.args[0].args
    ends = ("first", "last", "max") if sampled.formula.step == "min" else ("last", "first", "min")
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
    _propose,
    only_in="indices",
)
