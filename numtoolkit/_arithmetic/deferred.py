"""A budget that leaves its last steps' bounds until they are asked for.

Most outputs of a narrow type are correctly rounded, and those pass whatever their bound.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

from numtoolkit._arithmetic.budget import Budget, Estimate
from numtoolkit._floats.arrays import Array
from numtoolkit._program.nodes import Node
from numtoolkit._program.steps import ELEMENTWISE


@dataclass(frozen=True)
class Pending:
    """A step's value, and what its bound can be worked out from."""

    value: Array
    args: list["Pending | Estimate"]
    estimate: Callable[[list[Estimate]], Estimate]


def resolved(
    result: Pending | Estimate, pick: Callable[[Array], Array] = lambda whole: whole
) -> Estimate:
    """The estimate, at the elements that `pick` takes from an array of the result's shape."""
    if isinstance(result, Pending):
        return result.estimate([resolved(arg, pick) for arg in result.args])
    value, bound, also = result
    return Estimate(pick(value), None if bound is None else pick(bound), tuple(map(pick, also)))


def _is_lost(total: Estimate) -> bool:
    """A row's total with no digit left can leave its elements with no bound, and so unjudged."""
    return total.bound is not None and bool((total.bound > abs(total.value)).any())


class Deferring(Budget):
    @cached_property
    def _last_steps(self) -> set[Node]:
        """Those that no reduction needs, and only one step each: none is worked out twice."""
        formula = self.formula
        needed = {inner for node in formula.nodes if node.reduces for inner in node.nodes}
        uses = [arg for node in formula.nodes for arg in node.args]
        last = {node for node in formula.nodes if node.varies and node not in needed}
        is_tree = all(uses.count(node) <= 1 for node in last if node.args)
        return last if is_tree and not formula.stands_alone else set()

    def apply(self, node: Node, args: list[Any]) -> Any:
        if node not in self._last_steps:
            return super().apply(node, args)
        if any(not n.varies and _is_lost(arg) for n, arg in zip(node.args, args, strict=True)):
            return super().apply(node, list(map(resolved, args)))
        value = ELEMENTWISE[node.step].compute(self.xp, *(arg.value for arg in args))
        return Pending(value, args, partial(super().apply, node))

    @classmethod
    def of(cls, budget: Budget) -> "Deferring":
        return cls(*(getattr(budget, field.name) for field in fields(budget)))
