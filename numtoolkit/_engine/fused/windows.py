"""The budget over boxes that overhang their tensors, in code that XLA and Triton compile."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Budget, Estimate, Partial, may_cancel
from numtoolkit._arithmetic.evaluate import Frame
from numtoolkit._arithmetic.exact import compensated_sum, select
from numtoolkit._arithmetic.nodes import Node
from numtoolkit._arithmetic.steps import IDENTITY, SELECTIONS
from numtoolkit._engine.fused.blocks import is_plain_rows
from numtoolkit._floats.arrays import Array


@dataclass(frozen=True)
class Window(Frame):
    """A frame of a fixed shape, of which the end may be padding."""

    in_row: Array | None = None  # False past the end of the rows; None if nothing is
    position: Array | None = None  # of each element in its row, if not simply consecutive

    def positions(self, xp: Any) -> Array:
        return super().positions(xp) if self.position is None else self.position


def along_rows(
    formula: Node, inputs: Mapping[str, Array], shape: tuple[int, ...], axes: tuple[int, ...]
) -> dict[str, Array]:
    """Stretch each input that varies along a row to the row's whole length."""

    def stretched(array: Array) -> Array:
        own = array.shape or (1,) * len(shape)
        return jnp.broadcast_to(array, [shape[a] if a in axes else n for a, n in enumerate(own)])

    varying = {node.name for node in formula.find("input") if node.varies}
    return {name: stretched(array) if name in varying else array for name, array in inputs.items()}


def without_padding(node: Node, args: list[Estimate], in_row: Array | None) -> list[Estimate]:
    """A reduction's operands, with what it ignores in place of the padding."""
    if in_row is None:
        return args
    ignored = np.nan if node.skips_nan else IDENTITY[node.step]
    return [
        Estimate(
            jnp.where(in_row, value, ignored),
            None if bound is None else jnp.where(in_row, bound, 0.0),
        )
        for value, bound, _ in args
    ]


class WindowBudget(Budget):
    def fold(
        self, node: Node, args: list[Estimate], frame: Frame, carry: Partial | None
    ) -> Partial:
        assert isinstance(frame, Window)
        return super().fold(node, without_padding(node, args, frame.in_row), frame, carry)


class XlaBudget(WindowBudget):
    def apply(self, node: Node, args: list[Estimate]) -> Estimate:
        if node.step == "div":
            # XLA would multiply by the reciprocal of a shared divisor, and 3x/3 would not be x.
            top, bottom = args
            opaque = jnp.where(top.value != top.value, top.value, bottom.value)
            quotient = super().apply(node, [top, bottom._replace(value=opaque)]).value
            return super().apply(node, args)._replace(value=quotient)
        return super().apply(node, args)

    def _partial(self, node: Node, args: list[Estimate], frame: Frame) -> Partial:
        """A plain row's sum is one reduction with several results, which reads each term once."""
        if node.step != "sum" or not is_plain_rows(frame.shape, frame.axes):
            return super()._partial(node, args, frame)
        terms = one_term(self, node, args)
        zeros = jax.tree.map(lambda _: np.float64(0), terms)
        totals = jax.lax.reduce(terms, zeros, partial(self.merge, node), frame.axes)
        return Partial(*jax.tree.map(lambda total: jnp.expand_dims(total, frame.axes), totals))


def one_term(budget: Budget, node: Node, args: list[Estimate]) -> Partial:
    """Each element, as a reduction over itself alone."""
    terms, error, _ = args[0]
    if node.step != "sum":
        return budget.fold(node, args, Window({}, terms.shape, (), 1), None)
    error = None if error is None else jnp.broadcast_to(error, terms.shape)
    if not may_cancel(node):
        return Partial(terms, error)
    return Partial(terms, error, abs(terms), rest=jnp.zeros_like(terms))


def merge_along(node: Node, parts: Partial, axes: tuple[int, ...]) -> Partial:
    """Merge the partial sums, maxima or minima that lie along `axes`."""
    if node.step in SELECTIONS:
        return Partial(*jax.tree.map(lambda part: select(node, part, axes, None), parts))
    totals = Partial(*jax.tree.map(lambda part: part.sum(axes, keepdims=True), parts))
    if totals.rest is None:
        return totals
    value, rest = compensated_sum(parts.value, totals.magnitude, axes)
    return totals._replace(value=value, rest=totals.rest + rest)


class TritonNumpy:
    """`jax.numpy`, mended where Triton departs from it. Its maximum and minimum drop NaN."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def asarray(values: Array) -> Array:
        # The bits of a literal cannot be taken, but those of a product can.
        return jnp.float64(values) * 1 if isinstance(values, int | float) else values

    @staticmethod
    def maximum(a: Array, b: Array) -> Array:
        return jnp.where((a > b) | (a != a), a, b)

    @staticmethod
    def minimum(a: Array, b: Array) -> Array:
        return jnp.where((a < b) | (a != a), a, b)
