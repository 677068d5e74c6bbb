"""Bounds that are worked out only where they are needed, and a cheap lower bound on them.

Most outputs of a narrow type are correctly rounded, and those pass whatever their bound.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, total
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph.nodes import REDUCTIONS, Node, walk
from numtoolkit._graph.structure import masks_of
from numtoolkit._interpreters import exact
from numtoolkit._interpreters.bound import Bound, Partial, may_cancel
from numtoolkit._interpreters.values import Estimate

# The share of a lower bound that may be relied on. The rest covers its uncompensated float64 sums.
GUARD = 1 - 2.0**-6
STEEP = ("exp", "exp2", "div", "rsqrt", "log", "log2")


@dataclass(frozen=True)
class Pending:
    """A node's value, and what its bound can be worked out from."""

    node: Node
    value: Array
    args: list["Pending | Estimate"]
    estimate: Callable[[list[Estimate]], Estimate]

    def each(self, change: Callable[[Array], Array]) -> Estimate:
        return resolved(self).each(change)


def resolved(result: Pending | Estimate, pick: Callable[[Array], Array] | None = None) -> Estimate:
    """Return the estimate, at the elements that `pick` takes from an array of its shape."""
    done: dict[int, Estimate] = {}

    def visit(one: Pending | Estimate) -> Estimate:
        if isinstance(one, Estimate):
            return one if pick is None else one.each(pick)
        if id(one) not in done:
            done[id(one)] = one.estimate(list(map(visit, one.args)))
        return done[id(one)]

    return visit(result)


class DeferredBound(Bound):
    """The same bounds as `Bound`, with those of the last elementwise ops left pending."""

    def apply(self, node: Node, args: list[Any]) -> Any:
        now = partial(Bound.apply, self, node)
        if node.kind == "map" and not self.stands_alone and self._can_wait(node, args):
            return Pending(node, self._value(node, [arg.value for arg in args]), args, now)
        return now(args if node.kind in REDUCTIONS else list(map(resolved, args)))

    @cached_property
    def _last_ops(self) -> set[Node]:
        """Return those of the output's shape whose bounds no reduction needs."""
        nodes = walk([self.last] if self.last else [])
        needed = set(walk(node for node in nodes if node.kind != "map"))
        return {node for node in nodes if node.shape == nodes[-1].shape} - needed

    def _can_wait(self, node: Node, args: list[Any]) -> bool:
        """A row's total with no digit left can leave its elements with no bound, so unjudged."""
        totals = (arg for own, arg in zip(node.args, args, strict=True) if own.size < node.size)
        lost = (x.bound > abs(x.value) for x in totals if x.bound is not None)
        return node in self._last_ops and not any(map(np.any, lost))

    def joined(self, parts: list[Any], join: Callable[[list[Array]], Array]) -> Estimate:
        return super().joined(list(map(resolved, parts)), join)

    def estimate(self, result: Any) -> Estimate:
        return resolved(result)


class LowerBound(DeferredBound):
    """The same values as `Bound`, and a bound that its own is sure to reach.

    Every rule grows with its operands' bounds, so leaving some out only narrows it. A sum is
    allowed its own roundings only, and so the bounds of its terms are never computed.
    """

    def _can_wait(self, node: Node, args: list[Any]) -> bool:
        return self.last is None or node.size >= self.last.size  # or else a row shares it

    def _bounds(self, node: Node, args: Sequence[Estimate]) -> list[Array | None]:
        """An exponent or divisor with no digit left counts as exact, or anything would pass."""
        bounds, last = super()._bounds(node, args), args[-1]
        if last.bound is not None and node.op in STEEP:
            most = 0.5 if node.op in ("exp", "exp2") else abs(last.value) / 2
            bounds[-1] = self.xp.where(last.bound < most, last.bound, 0.0)
        return bounds

    def partial(self, node: Node, args: list[Any]) -> Partial:
        if node.op == "sum":
            return self._sum(node, args[0].value)
        args = list(map(resolved, args))
        if node.op != "dot" or any(arg.bound is not None for arg in args):
            return super().partial(node, args)
        a, b = (arg.value for arg in args)
        return Partial(exact.contracted(a, b, node.axes), None, self._magnitude(a, b, node.axes))

    def finish(self, node: Node, carry: Partial) -> Any:
        finish = partial(super().finish, node)
        if node.op != "dot" or carry.squares is not None:
            return finish(carry)

        def estimate(args: list[Estimate]) -> Estimate:
            count = self._length(node)
            magnitude = self._least_magnitude(args[1].value, count)
            # The squares have the least sum when all the terms are equal in size.
            return finish(Partial(args[0].value, None, magnitude, magnitude * magnitude / count))

        sums: list[Pending | Estimate] = [Estimate(carry.value), Estimate(carry.magnitude)]
        return Pending(node, carry.value, sums, estimate)

    def _sum(self, node: Node, terms: Array) -> Partial:
        xp, value = self.xp, terms.sum(node.axes, keepdims=True)
        if not may_cancel(node):
            return Partial(value, squares=xp.zeros_like(value))
        squares = exact.sum_of_squares(terms, node.axes)
        squares = xp.where(squares < np.inf, squares, 0.0)
        return Partial(value, None, xp.maximum(xp.sqrt(squares), abs(value)), squares)

    def _magnitude(self, a: Array, b: Array, axes: Shape) -> Array:
        """Return the sum of the products' sizes. Operands with no bound are float32 numbers."""
        a, b = (abs(operand.astype(np.float32)) for operand in (a, b))
        return exact.contracted(a, b, axes)

    def _least_magnitude(self, rough: Array, count: Array) -> Array:
        """Return it less all that rounding, overflow and underflow could have added."""
        finite = self.xp.where(rough < np.inf, rough, 0).astype(np.float64)
        sure = finite / (1 + count * FLOAT32.epsilon) - count * FLOAT32.smallest_subnormal
        return self.xp.maximum(sure, 0.0)

    def rough_bound(self, result: Pending | Estimate) -> Array | None:
        """Return a lower one still, in a pass or two: what the last ops take from their rows."""
        if isinstance(result, Estimate):
            return result.bound
        if result.node.op in ("add", "sub"):
            return total(*map(self.rough_bound, result.args))
        if (node := result.node).op == "dot":  # each product may be rounded
            magnitude = self._least_magnitude(result.args[1].value, self._length(node))
            return self._unit(node.numerics.accumulator) * magnitude
        relative = self._relative_bound(result)
        return None if relative is None else relative * abs(result.value)

    def _relative_bound(self, result: Pending | Estimate) -> Array | None:
        if isinstance(result, Estimate):
            return None if result.bound is None else result.bound / abs(result.value)
        if result.node.op not in ("mul", "div") or masks_of(result.node):
            return None
        own = self._unit(result.node.numerics.format)
        return total(own, *map(self._relative_bound, result.args))
