"""What every program on a device starts from: a tile of the tensors, and its estimate."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.gpu.windows import Window, XlaBudget, along_rows
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.sources import Placed
from numtoolkit._engine.tiles import Tiling
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.store import Store
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._interpreters.budget import Estimate, Outlook, Partial
from numtoolkit._interpreters.evaluate import Frame, evaluate


class Piece(NamedTuple):
    """The part of each tensor that lies in a tile."""

    tensors: Mapping[str, Array]
    # The position in its row of the first element, the length of a whole row, and the unpadded
    # shape. None if the tile is the whole problem, which saves an upload.
    where: Array | None


@dataclass(frozen=True)
class TileSpec:
    """All that a compiled program depends on, but for its tensors' types."""

    formula: FormulaNode
    working: Format
    store: Store
    uncertainty: tuple[tuple[str, Uncertainty], ...]
    is_comparison: bool
    outlook: Outlook
    shape: Shape
    axes: Shape
    places: tuple[tuple[str, Shape], ...]  # the axis of the tile that each tensor's axes lie along
    padded_axes: Shape
    splits_rows: bool
    arithmetic: type[XlaBudget] = XlaBudget
    extra: Any = None  # what a particular program is to know

    @classmethod
    def of(cls, tiling: Tiling, padded_axes: Shape, **rest: Any) -> "TileSpec":
        problem, every = tiling.problem, tuple(range(len(tiling.tile)))
        sources = problem.sources.items()
        return cls(
            problem.formula,
            problem.working,
            problem.store,
            tuple(problem.uncertainty.items()),
            problem.is_comparison,
            problem.outlook,
            tiling.tile,
            problem.axes,
            tuple((name, s.axes if isinstance(s, Placed) else every) for name, s in sources),
            padded_axes,
            tiling.tiles_per_panel > 1,
            **rest,
        )

    def but(self, **changes: Any) -> "TileSpec":
        return replace(self, **changes)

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
            is_comparison=self.is_comparison,
        )

    @property
    def output_shape(self) -> Shape:
        return self.problem.output_shape

    @property
    def budget(self) -> XlaBudget:
        carrier, uncertainty = np.dtype(np.float64), self.problem.uncertainty
        return self.arithmetic(self.formula, self.working, carrier, jnp, self.outlook, uncertainty)

    @property
    def of_one_row(self) -> "TileSpec":
        return self.but(shape=tuple(n if a in self.axes else 1 for a, n in enumerate(self.shape)))

    def first_row(self, piece: Piece) -> tuple["TileSpec", Piece]:
        row = self.of_one_row
        boxes = {name: tuple(slice(row.shape[a]) for a in axes) for name, axes in self.places}
        return row, piece._replace(tensors={n: t[boxes[n]] for n, t in piece.tensors.items()})

    def reductions(self, depth: int) -> list[FormulaNode]:
        return [node for node in self.formula.nodes if node.reduces and node.depth == depth]

    def placed(self, piece: Piece) -> dict[str, Array]:
        """Each tensor at the tile's rank."""

        def place(tensor: Array, axes: Shape) -> Array:
            missing = [axis for axis in range(len(self.shape)) if axis not in axes]
            return jnp.expand_dims(jnp.transpose(tensor, np.argsort(axes).tolist()), missing)

        places = dict(self.places)
        return {name: place(tensor, places[name]) for name, tensor in piece.tensors.items()}

    def stored(self, piece: Piece) -> Array:
        return jnp.broadcast_to(self.placed(piece)[ACTUAL], self.output_shape)

    def _inside(self, piece: Piece, axes: Shape) -> Array | None:
        """False in the padding along `axes`."""
        if piece.where is None:
            return None
        tests, extent = [], piece.where[2:].astype(np.int32)
        for axis in sorted(set(axes) & set(self.padded_axes)):
            line = [size if other == axis else 1 for other, size in enumerate(self.shape)]
            tests.append(jax.lax.broadcasted_iota(np.int32, line, axis) < extent[axis])
        return functools.reduce(operator.and_, tests) if tests else None

    def in_output(self, piece: Piece) -> Array:
        """False in the output's padding."""
        inside = self._inside(piece, tuple(a for a, n in enumerate(self.output_shape) if n > 1))
        return jnp.broadcast_to(True if inside is None else inside, self.output_shape)

    def window(self, piece: Piece) -> Window:
        inputs = along_rows(self.formula, self.placed(piece), self.shape, self.axes)
        length = math.prod(self.shape[axis] for axis in self.axes)
        start, count = (0, length) if piece.where is None else piece.where[:2]
        return Window(inputs, self.shape, self.axes, count, start, self._inside(piece, self.axes))

    def start_pass(
        self, piece: Piece, partials: list[list[Partial]]
    ) -> tuple[Window, dict[FormulaNode, Estimate]]:
        """The inputs, and the reductions in `partials`, which has them level by level."""
        window, budget = self.window(piece), self.budget
        known = {
            node: budget.finish(node, partial, window)
            for depth, level in enumerate(partials, 1)
            for node, partial in zip(self.reductions(depth), level, strict=True)
        }
        if known:
            # Behind a barrier, each pass computes its own terms. XLA would store them, in float64.
            piece, hidden = jax.lax.optimization_barrier((piece, list(known.values())))
            window, known = self.window(piece), dict(zip(known, hidden, strict=True))
        return window, known

    def reduced(self, piece: Piece, partials: list[list[Partial]]) -> list[list[Partial]]:
        """Every level. The tile must have whole rows, unless `partials` has them all."""
        while len(partials) < self.formula.depth:
            partials = [*partials, fold(self, piece, partials, [])]
        return partials

    def estimate(self, piece: Piece, partials: list[list[Partial]]) -> Estimate:
        window, known = self.start_pass(piece, self.reduced(piece, partials))
        return evaluate(self.formula, self.budget, window, known)

    def operands(
        self, pick: Callable[[Array], Array], piece: Piece, partials: list[list[Partial]]
    ) -> list[Estimate]:
        """What the last steps start from, at the elements that `pick` takes from an array that
        broadcasts to the output.
        """
        budget, (window, known) = self.budget, self.start_pass(piece, partials)

        def picked(node: FormulaNode) -> Estimate:
            if node.op == "input":
                return budget.leaf(node, pick(window.inputs[node.name]))
            return jax.tree.map(pick, evaluate(node, budget, window, known))  # type: ignore[no-any-return]

        return list(map(picked, self._operand_nodes))

    def last_steps(self, operands: list[Estimate]) -> Estimate:
        known = dict(zip(self._operand_nodes, operands, strict=True))
        return evaluate(self.formula, self.budget, Frame({}, (), (), 0), known)

    @functools.cached_property
    def _operand_nodes(self) -> list[FormulaNode]:
        formula = self.formula

        def is_last(node: FormulaNode) -> bool:
            return bool(node.args) and not node.reduces and node.varies == formula.varies

        needed = {formula}
        for node in reversed(formula.nodes):
            needed.update(node.args if node in needed and is_last(node) else ())
        return [n for n in formula.nodes if n in needed and not is_last(n) and n.op != "constant"]


def fold(
    spec: TileSpec, piece: Piece, partials: list[list[Partial]], carries: list[Partial]
) -> list[Partial]:
    """Take one more piece of the rows into the first level of reductions not in `partials`."""
    (window, known), budget = spec.start_pass(piece, partials), spec.budget
    nodes = spec.reductions(len(partials) + 1)
    operands = ([evaluate(arg, budget, window, known) for arg in node.args] for node in nodes)
    latest = [budget.fold(*pair, window, None) for pair in zip(nodes, operands, strict=True)]
    return list(map(budget.merge, nodes, carries, latest)) if carries else latest
