"""The exact value of each element, and cheaply, a bound that its budget is sure to reach.

Every rule of the budget grows with its operands' bounds, so leaving some out only narrows it.
"""

from functools import partial
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array, total
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._interpreters import exact
from numtoolkit._interpreters.budget import Budget, Estimate, Partial, may_cancel
from numtoolkit._interpreters.deferred import Pending, resolved
from numtoolkit._interpreters.evaluate import Frame

# The share of a floor that may be relied on. The rest covers its uncompensated float64 sums.
GUARD = 1 - 2.0**-6
_STEEP = ("exp", "exp2", "div", "rsqrt", "log", "log2")


class Floor(Budget):
    """A sum is allowed its own roundings only, so the bounds of its terms are never computed."""

    def apply(self, node: FormulaNode, args: list[Any]) -> Any:
        is_shared = self.formula.varies and not node.varies
        if is_shared or (node is self.formula and node.stands_alone):
            return super().apply(node, list(map(resolved, args)))
        value = ELEMENTWISE[node.op].compute(self.xp, *(arg.value for arg in args))
        return Pending(node, value, args, partial(super().apply, node))

    def _bounds(self, node: FormulaNode, args: list[Estimate]) -> list[Array | None]:
        """An exponent or divisor with no digit left counts as exact, or anything would pass."""
        bounds, last = super()._bounds(node, args), args[-1]
        if last.bound is not None and node.op in _STEEP:
            most = 0.5 if node.op in ("exp", "exp2") else abs(last.value) / 2
            bounds[-1] = self.xp.where(last.bound < most, last.bound, 0.0)
        return bounds

    def finish(self, node: FormulaNode, carry: Partial, frame: Frame) -> Any:
        finish = partial(super().finish, node, frame=frame)
        if node.op != "dot" or carry.squares is not None:
            return finish(carry)

        def estimate(args: list[Estimate]) -> Estimate:
            value, magnitude = args[0].value, self._least_magnitude(args[1].value, frame)
            # The squares have the least sum when all the terms are equal in size.
            return finish(Partial(value, None, magnitude, magnitude * magnitude / frame.count))

        return Pending(
            node, carry.value, [*map(Estimate, (carry.value, carry.magnitude))], estimate
        )

    def _partial(self, node: FormulaNode, args: list[Any], frame: Frame) -> Partial:
        if node.op == "sum":
            return self._sum(node, args[0].value, frame.axes)
        args = list(map(resolved, args))
        if node.op != "dot" or any(arg.bound is not None for arg in args):
            return super()._partial(node, args, frame)
        a, b = (arg.value for arg in args)
        return Partial(exact.contract(a, b, frame.axes), None, self._magnitude(a, b, frame.axes))

    def _sum(self, node: FormulaNode, terms: Array, axes: tuple[int, ...]) -> Partial:
        xp, value = self.xp, terms.sum(axes, keepdims=True)
        if not may_cancel(node):
            return Partial(value, squares=xp.zeros_like(value))
        squares = exact.sum_of_squares(terms, axes)
        squares = xp.where(squares < np.inf, squares, 0.0)
        return Partial(value, None, xp.maximum(xp.sqrt(squares), abs(value)), squares)

    def _magnitude(self, a: Array, b: Array, axes: tuple[int, ...]) -> Array:
        """The sum of a product's sizes, in float32. Operands with no bound are float32 numbers."""
        a, b = (abs(operand.astype(np.float32)) for operand in (a, b))
        return exact.contract(a, b, axes)

    def _least_magnitude(self, rough: Array, frame: Frame) -> Array:
        """Less all that rounding, overflow and underflow could have added."""
        xp, count = self.xp, frame.count
        finite = xp.where(rough < np.inf, rough, 0).astype(np.float64)
        sure = finite / (1 + count * FLOAT32.epsilon) - count * FLOAT32.smallest_subnormal
        return xp.maximum(sure, 0.0)

    def rough_bound(self, result: Pending | Estimate) -> Array | None:
        """Lower still, in a pass or two: what the last factors and terms take from their rows."""
        if isinstance(result, Estimate):
            return result.bound
        if result.node.op in ("add", "sub"):
            return total(*map(self.rough_bound, result.args))
        relative = self._relative_bound(result)
        return None if relative is None else relative * abs(result.value)

    def _relative_bound(self, result: Pending | Estimate) -> Array | None:
        if isinstance(result, Estimate):
            return None if result.bound is None else result.bound / abs(result.value)
        if result.node.op not in ("mul", "div"):
            return None
        return total(self._unit(result.node.held_in), *map(self._relative_bound, result.args))
