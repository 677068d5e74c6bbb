"""The same values as `Variances` gives, and cheaply, a variance that its own is sure to reach.

Every rule grows with its operands' variances, so leaving terms out can only lower it. Only the
roundings to narrow types are kept. They dwarf the rest, and what comes before them costs nothing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, total
from numtoolkit._floats.formats import BFLOAT16, FLOAT32
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._interpreters.tensor_values import contracted, value_of
from numtoolkit._interpreters.variance import Level, Spread, Variances

_LARGEST = 2.0**44  # of a factor, so that no sum of products overflows float32
_LEAST_SUM = 2.0**-100  # below which its subnormal terms may count


class VarianceFloor(Variances):
    def leaf(self, node: Node, value: Array) -> Spread:
        return Spread(value)

    def compute(self, node: Node, args: list[Spread]) -> Spread:
        jumps = node.kind == "map" and (ELEMENTWISE[node.op].jumps or node.op == "same")
        if jumps or node.kind in ("convert", "argsort"):
            return Spread(value_of(self.xp, node, [arg.value for arg in args]))
        # Shared errors have signs, so a part of them may be larger than the whole.
        return super().compute(node, args)._replace(shared=None)

    def _rounds(self, node: Node) -> bool:
        is_narrow = node.format is not None and self.precision.level >= Level.DECLARED
        return is_narrow and super()._rounds(node)

    def _combined(
        self, node: Node, value: Array, x: Spread, count: Any, over: Callable[[str, Array], Array]
    ) -> Spread:
        if node.op != "sum":
            return super()._combined(node, value, x, count, over)
        inherited = None if x.variance is None else over("sum", x.variance)
        aligned = None if node in self.whole else self._aligned(node.args[0], value)
        return Spread(value, total(inherited, aligned))

    def _contract(self, node: Node, value: Array, a: Spread, b: Spread) -> Spread:
        parts = self._from_operands(node, value, a, b)
        return Spread(value, total(*parts))

    def _summed_squares(self, a: Array, b: Array, axes: Shape) -> Array:
        """On a device, by tensor cores, less all that their roundings could add."""
        if (xp := self.xp) is np:
            return contracted(a, b, axes)

        def narrow(x: Array) -> Array:
            normal = xp.where(x > BFLOAT16.smallest_normal, xp.minimum(x, _LARGEST), 0.0)
            return normal.astype(np.float32).astype(BFLOAT16.dtype)

        matmul = partial(xp.matmul, preferred_element_type=np.float32)
        rough = contracted(narrow(a), narrow(b), axes, matmul).astype(float)
        count = math.prod(a.shape[axis] for axis in axes)
        growth = (1 + 2 * BFLOAT16.epsilon) * (1 + FLOAT32.epsilon) ** count
        return xp.where(rough > _LEAST_SUM, rough * (1 / growth), 0.0)
