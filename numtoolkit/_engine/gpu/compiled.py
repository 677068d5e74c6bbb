"""What is compiled: the reductions over a tile of the tensors, and the summary of a tile."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Estimate, Partial
from numtoolkit._arithmetic.evaluate import evaluate
from numtoolkit._engine.gpu.record import record
from numtoolkit._engine.gpu.windows import Window, XlaBudget, along_rows
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.verdicts import judge
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.store import Store
from numtoolkit._program.nodes import Node


class Piece(NamedTuple):
    """The part of each tensor that lies in a tile."""

    tensors: Mapping[str, Array]
    # The position in its row of the first element, then the unpadded shape. None if neither
    # matters, which saves an upload.
    where: Array | None


@dataclass(frozen=True)
class TileSpec:
    """All that a compiled program depends on, but for its tensors' types."""

    formula: Node
    working: Format
    store: Store
    uncertainty: tuple[tuple[str, Uncertainty], ...]
    is_comparison: bool
    returns_indices: bool
    shape: Shape
    axes: Shape
    count: int  # the length of a whole row
    places: tuple[tuple[str, Shape], ...]  # the axis of the tile that each tensor's axes lie along
    padded_axes: Shape

    @functools.cached_property
    def problem(self) -> Problem:
        """Without its tensors."""
        return Problem(
            self.formula,
            {},
            self.shape,
            self.axes,
            self.working,
            self.store,
            uncertainty=dict(self.uncertainty),
            returns_indices=self.returns_indices,
            is_comparison=self.is_comparison,
        )

    @property
    def budget(self) -> XlaBudget:
        uncertainty = self.problem.uncertainty
        return XlaBudget(
            self.formula, self.working, self.problem.carrier, jnp, "likely", uncertainty
        )

    def reductions(self, depth: int) -> list[Node]:
        return [node for node in self.formula.nodes if node.reduces and node.depth == depth]

    def placed(self, piece: Piece) -> dict[str, Array]:
        """Each tensor at the tile's rank."""

        def place(tensor: Array, axes: Shape) -> Array:
            missing = [axis for axis in range(len(self.shape)) if axis not in axes]
            return jnp.expand_dims(jnp.transpose(tensor, np.argsort(axes).tolist()), missing)

        places = dict(self.places)
        return {name: place(tensor, places[name]) for name, tensor in piece.tensors.items()}

    def inside(self, piece: Piece, axes: Shape) -> Array | None:
        """False in the padding along `axes`."""
        if piece.where is None:
            return None
        tests = []
        for axis in set(axes) & set(self.padded_axes):
            line = [size if other == axis else 1 for other, size in enumerate(self.shape)]
            tests.append(jax.lax.broadcasted_iota(np.int32, line, axis) < piece.where[1 + axis])
        return functools.reduce(operator.and_, tests) if tests else None

    def window(self, piece: Piece) -> Window:
        inputs = along_rows(self.formula, self.placed(piece), self.shape, self.axes)
        in_row = self.inside(piece, self.axes)
        start = 0 if piece.where is None else piece.where[0]
        return Window(inputs, self.shape, self.axes, self.count, start, in_row)

    def finished(self, partials: list[list[Partial]], window: Window) -> dict[Node, Estimate]:
        """`partials` has the reductions over whole rows, level by level."""
        return {
            node: self.budget.finish(node, partial, window)
            for depth, level in enumerate(partials, 1)
            for node, partial in zip(self.reductions(depth), level, strict=True)
        }


@functools.partial(jax.jit, static_argnums=0)
def fold(
    spec: TileSpec, piece: Piece, partials: list[list[Partial]], carries: list[Partial]
) -> list[Partial]:
    """Take one more piece of the rows into the first level of reductions not in `partials`."""
    window, budget = spec.window(piece), spec.budget
    known, nodes = spec.finished(partials, window), spec.reductions(len(partials) + 1)
    operands = ([evaluate(arg, budget, window, known) for arg in node.args] for node in nodes)
    latest = [budget.fold(*pair, window, None) for pair in zip(nodes, operands, strict=True)]
    return list(map(spec.budget.merge, nodes, carries, latest)) if carries else latest


@functools.partial(jax.jit, static_argnums=0)
def summarise(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> Array:
    """The tile's record. It must have whole rows, unless `partials` has every reduction."""
    problem, window = spec.problem, spec.window(piece)
    estimate = evaluate(spec.formula, spec.budget, window, spec.finished(partials, window))
    judged = judge(problem, estimate, spec.placed(piece)[ACTUAL])
    varying = tuple(axis for axis, size in enumerate(problem.output_shape) if size > 1)
    return record(judged, spec.inside(piece, varying), spec.store.format)
