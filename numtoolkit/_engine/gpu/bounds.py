"""`Bound` and `LowerBound` in code that XLA compiles well, over rows that may end in padding."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._graph.nodes import LENGTH, Node
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._interpreters.bound import Bound, Partial
from numtoolkit._interpreters.exact import contracted, extreme_of
from numtoolkit._interpreters.lazy_bound import LowerBound, resolved
from numtoolkit._interpreters.values import Estimate


@dataclass(frozen=True, eq=False)
class XlaBound(Bound):
    length: Array | None = None  # of a row without its padding, if it has any

    def _length(self, node: Node) -> Array:
        return node.length if self.length is None else self.length

    def leaf(self, node: Node, array: Array) -> Estimate:
        if self.length is not None and (node.kind, node.name) == ("number", LENGTH):
            array = jnp.full(array.shape, self.length, float)
        return super().leaf(node, array)

    def fold(self, node: Node, args: list[Estimate], start: int, carry: Any) -> Any:
        if self.length is not None:
            line = [node.length if axis in node.axes else 1 for axis in range(node.ndim)]
            inside = jnp.arange(node.length, dtype=np.int32).reshape(line) < self.length
            ignored = np.nan if node.numerics.skips_nan else IDENTITY[node.op]
            args = [
                Estimate(
                    jnp.where(inside, value, ignored),
                    None if bound is None else jnp.where(inside, bound, 0.0),
                )
                for value, bound, _ in args
            ]
        return super().fold(node, args, start, carry)

    def _value(self, node: Node, values: list[Array]) -> Array:
        if node.op != "div":
            return super()._value(node, values)
        # XLA would multiply by the reciprocal of a shared divisor, and 3x/3 would not be x.
        top, bottom = values
        return top / jnp.where(top != top, top, bottom)

    def partial(self, node: Node, args: list[Estimate]) -> Partial:
        """Return an extreme from one reduction, which reads each term once."""
        value, error, _ = args[0]
        if node.op not in SELECTIONS or error is not None:
            return super().partial(node, args)
        start = np.float64(np.nan if node.numerics.skips_nan else IDENTITY[node.op])
        extreme = jax.lax.reduce(value, start, partial(extreme_of, node), node.axes)
        return Partial(jnp.expand_dims(extreme, node.axes))


class XlaLowerBound(LowerBound, XlaBound):
    """Nothing is left pending: the compiler drops the bounds that nobody reads."""

    def _value(self, node: Node, values: list[Array]) -> Array:
        if node.op == "div" and node.args[1].size < node.size and not node.args[1].is_stored:
            # A row's divisor is inverted once. The guard band covers the last bit that this loses.
            return values[0] * (1 / values[1])
        return super()._value(node, values)

    def apply(self, node: Node, args: list[Estimate]) -> Estimate:
        return XlaBound.apply(self, node, args)

    def finish(self, node: Node, carry: Partial) -> Estimate:
        return resolved(super().finish(node, carry))

    def _magnitude(self, a: Array, b: Array, axes: Shape) -> Array:
        """Return it from operands cut to bfloat16, which tensor cores take fastest."""

        def cut(operand: Array) -> Array:
            bits = abs(operand.astype(np.float32)).view(np.uint32) >> 16
            return bits.astype(np.uint16).view(jnp.bfloat16)

        matmul = partial(jnp.matmul, preferred_element_type=np.float32)
        return contracted(cut(a), cut(b), axes, matmul)
