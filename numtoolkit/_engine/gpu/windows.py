"""The budget over boxes that overhang their tensors, in code that XLA compiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._interpreters.budget import Budget, Estimate, Partial, may_cancel
from numtoolkit._interpreters.deferred import resolved
from numtoolkit._interpreters.evaluate import Frame
from numtoolkit._interpreters.exact import extreme_of, is_matrix_product
from numtoolkit._interpreters.floor import Floor


@dataclass(frozen=True)
class Window(Frame):
    """A frame of a fixed shape, of which the end may be padding."""

    in_row: Array | None = None  # False past the end of the rows; None if nothing is


def along_rows(
    formula: FormulaNode, inputs: Mapping[str, Array], shape: tuple[int, ...], axes: tuple[int, ...]
) -> dict[str, Array]:
    """Stretch each input that varies along a row to the row's whole length."""

    def stretched(array: Array) -> Array:
        own = array.shape or (1,) * len(shape)
        return jnp.broadcast_to(array, [shape[a] if a in axes else n for a, n in enumerate(own)])

    varying = {node.name for node in formula.find("input") if node.varies}
    return {name: stretched(array) if name in varying else array for name, array in inputs.items()}


def _without_padding(
    node: FormulaNode, args: list[Estimate], in_row: Array | None
) -> list[Estimate]:
    """A reduction's operands, with what it ignores in place of the padding."""
    if in_row is None:
        return args
    ignored = np.nan if node.skips_nan else IDENTITY[node.op]
    return [
        Estimate(
            jnp.where(in_row, value, ignored),
            None if bound is None else jnp.where(in_row, bound, 0.0),
        )
        for value, bound, _ in args
    ]


class XlaBudget(Budget):
    def fold(
        self, node: FormulaNode, args: list[Estimate], frame: Frame, carry: Partial | None
    ) -> Partial:
        assert isinstance(frame, Window)
        return super().fold(node, _without_padding(node, args, frame.in_row), frame, carry)

    def _value(self, node: FormulaNode, values: list[Array]) -> Array:
        if node.op != "div":
            return super()._value(node, values)
        # XLA would multiply by the reciprocal of a shared divisor, and 3x/3 would not be x.
        top, bottom = values
        return top / jnp.where(top != top, top, bottom)

    def _partial(self, node: FormulaNode, args: list[Estimate], frame: Frame) -> Partial:
        """Where it can be, one reduction, which reads each term once."""
        if node.op in SELECTIONS and args[0].bound is None:
            start = np.float64(np.nan if node.skips_nan else IDENTITY[node.op])
            extreme = jax.lax.reduce(args[0].value, start, partial(extreme_of, node), frame.axes)
            return Partial(jnp.expand_dims(extreme, frame.axes))
        is_plain = self.outlook != "typical" and _is_consecutive(frame.shape, frame.axes)
        if node.op != "sum" or not is_plain:
            return super()._partial(node, args, frame)
        value, error, _ = args[0]
        terms = Partial(value, None if error is None else jnp.broadcast_to(error, value.shape))
        if may_cancel(node):
            terms = terms._replace(magnitude=abs(value), rest=jnp.zeros_like(value))
        zeros = jax.tree.map(lambda _: np.float64(0), terms)
        totals = jax.lax.reduce(terms, zeros, partial(self.merge, node), frame.axes)
        return Partial(*jax.tree.map(lambda total: jnp.expand_dims(total, frame.axes), totals))


class XlaFloor(Floor, XlaBudget):
    """Nothing is left pending: the compiler drops the bounds that nobody reads."""

    def _value(self, node: FormulaNode, values: list[Array]) -> Array:
        if node.op == "div" and node.varies and not (node.args[1].varies or node.stands_alone):
            # A row's divisor is inverted once. The guard band covers the last bit that this loses.
            return values[0] * (1 / values[1])
        return super()._value(node, values)

    def apply(self, node: FormulaNode, args: list[Estimate]) -> Estimate:
        return XlaBudget.apply(self, node, args)

    def finish(self, node: FormulaNode, carry: Partial, frame: Frame) -> Estimate:
        return resolved(super().finish(node, carry, frame))

    def _magnitude(self, a: Array, b: Array, axes: Shape) -> Array:
        """Cut to bfloat16, which can only lower it, and which tensor cores take fastest."""

        def cut(operand: Array) -> Array:
            bits = abs(operand.astype(np.float32)).view(np.uint32) >> 16
            return bits.astype(np.uint16).view(jnp.bfloat16)

        if not is_matrix_product(a, b, axes):
            return super()._magnitude(a, b, axes)
        left, right = cut(a)[..., 0, :], cut(b)[..., 0, :, :].mT
        return jnp.matmul(left, right, preferred_element_type=np.float32)[..., None]


def _is_consecutive(shape: Shape, axes: Shape) -> bool:
    """Whether each row is one run in memory."""
    return all(axis in axes or shape[axis] == 1 for axis in range(min(axes, default=0), len(shape)))
