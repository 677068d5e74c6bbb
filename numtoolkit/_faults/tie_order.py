"""The kernel picks another of the equal extremes."""

from collections.abc import Iterator

from numtoolkit._arithmetic.nodes import step
from numtoolkit._arithmetic.steps import IDENTITY
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._ops.selections import accepting


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    if not scene.problem.returns_indices:
        return
    is_extreme, position, _ = scene.formula.args[0].args
    ends = ("first", "last", "max") if scene.formula.step == "min" else ("last", "first", "min")
    wanted, other, reduction = ends
    instead = f"of the equal extremes, where the case says the {wanted}"
    from_other_end = step(reduction, step("where", is_extreme, position, IDENTITY[reduction]))
    yield Hypothesis(f"the index is that of the {other} {instead}", from_other_end, rarity=1)
    yield Hypothesis(
        f"the index is that of another {instead}",
        accepting(scene.formula, scene.observed),
        rarity=0,
        fingerprint="Every index returned points at a value that equals the extreme.",
    )


FAULT = Fault(
    "tie_order",
    "convention",
    "Break ties by index when partial results are combined; or, if any will do, pass ties='any'.",
    _propose,
)
