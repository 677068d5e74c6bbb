"""A kernel's arithmetic with no limit on the exponent, so that only its result can overflow.

Each value is a fraction and a power of two. Scaling by powers of two is exact, so the roundings
are those of the wrapped arithmetic. Rows come whole, and are reduced in a tree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import TREE
from numtoolkit._interpreters import accumulate
from numtoolkit._interpreters.emulation import Emulation
from numtoolkit._interpreters.interpreter import Estimate

_EXPONENT_OF_ZERO = -(1 << 48)  # so low that zero never sets the scale of a sum
_MULTIPLY = Node("input", (), ()) * Node("input", (), ())
_POWERS = {"mul": (1, 1), "div": (1, -1), "square": (2,), "abs": (1,), "neg": (1,)}


class Scaled(NamedTuple):
    value: Array  # the fraction
    exponent: Array

    def each(self, change: Callable[[Array], Array]) -> "Scaled":
        return Scaled(*map(change, self))

    def over(self, exponent: Array) -> Array:
        """The float64 value of this number divided by `2**exponent`."""
        shift = (self.exponent - exponent).clip(-2044, 2046)
        halves = (shift >> 1, shift - (shift >> 1))  # each power of two is then a normal number
        first, second = (((half + 1023) << 52).view(np.float64) for half in halves)
        return self.value * first * second


@dataclass(frozen=True)
class Unbounded:
    """Other ops, such as exp and matrix products, take their operands as float64."""

    model: Emulation

    @property
    def xp(self) -> Any:
        return self.model.xp

    def _split(self, value: Array, exponent: Array = 0) -> Scaled:
        own = self.xp.maximum(value.view(np.int64) >> 52 & 0x7FF, 1) - 1023
        fraction = Scaled(value, 0).over(own)
        return Scaled(fraction, self.xp.where(value == 0, _EXPONENT_OF_ZERO, own + exponent))

    def leaf(self, node: Node, array: Array) -> Scaled:
        return self._split(self.model.leaf(node, array).value)

    def apply(self, node: Node, args: list[Scaled]) -> Scaled:
        if node.op == "prod":
            return self._product(args[0], node.axes)
        operands, exponent = [arg.value for arg in args], 0
        if node.op in _POWERS:
            exponent = sum(p * a.exponent for p, a in zip(_POWERS[node.op], args, strict=True))
        elif node.op in ("sqrt", "rsqrt"):
            half = args[0].exponent >> 1
            operands, exponent = [args[0].over(2 * half)], half if node.op == "sqrt" else -half
        else:
            if node.op in ("add", "sub"):
                exponent = self.xp.maximum(args[0].exponent, args[1].exponent)
            elif node.op == "sum":
                exponent = args[0].exponent.max(node.axes, keepdims=True, initial=_EXPONENT_OF_ZERO)
            operands = [arg.over(exponent) for arg in args]
        return self._split(self.model.apply(node, list(map(Estimate, operands))).value, exponent)

    def _product(self, factors: Scaled, axes: tuple[int, ...]) -> Scaled:
        carried = [accumulate.rows_last(factors.exponent, axes)]

        def join(a: Array, b: Array) -> Array:
            product = self._split(self.model.apply(_MULTIPLY, [Estimate(a), Estimate(b)]).value)
            carried.append(product.exponent)
            return product.value

        rows = accumulate.rows_last(factors.value, axes)
        fraction = accumulate.combine_lanes(rows, TREE, join, 1.0)
        exponent = sum(exponents.sum(-1) for exponents in carried)
        return self._split(*(self.xp.expand_dims(part, axes) for part in (fraction, exponent)))
