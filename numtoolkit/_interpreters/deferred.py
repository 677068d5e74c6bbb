"""A budget that leaves its last steps' bounds until they are asked for.

Most outputs of a narrow type are correctly rounded, and those pass whatever their bound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._interpreters.budget import Budget, Estimate

_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "exp": np.exp}


@dataclass(frozen=True)
class Pending:
    """A step's value, and what its bound can be worked out from."""

    node: FormulaNode
    value: Array
    args: list["Pending | Estimate"]
    estimate: Callable[[list[Estimate]], Estimate]


def resolved(
    result: Pending | Estimate, pick: Callable[[Array], Array] = lambda whole: whole
) -> Estimate:
    """The estimate, at the elements that `pick` takes from an array of the result's shape."""
    return _resolved(result, pick, {})


def _resolved(
    result: Pending | Estimate, pick: Callable[[Array], Array], done: dict[int, Estimate]
) -> Estimate:
    if isinstance(result, Estimate):
        value, bound, also = result
        return Estimate(pick(value), None if bound is None else pick(bound), tuple(map(pick, also)))
    if id(result) not in done:
        done[id(result)] = result.estimate([_resolved(arg, pick, done) for arg in result.args])
    return done[id(result)]


def _is_lost(total: Estimate) -> bool:
    """A row's total with no digit left can leave its elements with no bound, and so unjudged."""
    return total.bound is not None and bool((total.bound > abs(total.value)).any())


class Deferring(Budget):
    @cached_property
    def _last_steps(self) -> set[FormulaNode]:
        """Those that no reduction needs, and only one step each: none is worked out twice."""
        formula = self.formula
        needed = {inner for node in formula.nodes if node.reduces for inner in node.nodes}
        uses = [arg for node in formula.nodes for arg in node.args]
        last = {node for node in formula.nodes if node.varies and node not in needed}
        is_tree = all(uses.count(node) <= 1 for node in last if node.args)
        last = {node for node in last if uses.count(node) <= 1}
        return last if is_tree and not formula.stands_alone else set()

    def leaf(self, node: FormulaNode, array: Array) -> Any:
        if node.op != "input" or node not in self._last_steps:
            return super().leaf(node, array)
        leaf = partial(super().leaf, node)
        value = array.astype(self.carrier)
        return Pending(node, value, [Estimate(array)], lambda args: leaf(args[0].value))

    def apply(self, node: FormulaNode, args: list[Any]) -> Any:
        if node not in self._last_steps:
            return super().apply(node, args)
        if any(not n.varies and _is_lost(arg) for n, arg in zip(node.args, args, strict=True)):
            return super().apply(node, list(map(resolved, args)))
        # Nothing else reads a pending operand's value. Writing over it keeps a tile in the cache.
        values = [arg.value for arg in args]
        shape = np.broadcast(*values).shape
        spent = [a.value for a in args if isinstance(a, Pending) and a.value.shape == shape]
        if spent and shape and node.op in _UFUNCS:
            value = _UFUNCS[node.op](*values, out=spent[0])
        else:
            value = ELEMENTWISE[node.op].compute(np, *values)
            value = value.copy() if any(value is operand for operand in values) else value
        return Pending(node, value, args, partial(super().apply, node))
