"""What is compiled: the reductions over a slab of the tensors, and the summary of a slab."""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Estimate, Partial
from numtoolkit._arithmetic.evaluate import evaluate
from numtoolkit._arithmetic.nodes import Node
from numtoolkit._engine.fused.blocks import Shape, holds_rows, is_plain_rows
from numtoolkit._engine.fused.record import Candidates, in_rows_of, record
from numtoolkit._engine.fused.tally import Tally, tally
from numtoolkit._engine.fused.windows import Window, XlaBudget, along_rows
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.store import Store

# The finite kernel does without the instructions for NaN and infinity. If it meets either in the
# output or the reference, its error norm says so.
Method = Literal["xla", "pallas", "pallas, finite"]

_LONG_ROW = 1 << 14  # from which the totals of the lanes of a Pallas kernel cost little
_GROUP = 1024  # elements that share a tally under XLA


class Piece(NamedTuple):
    """The part of each tensor that lies in a slab."""

    tensors: Mapping[str, Array]
    # The position in its row of the first element, then the unpadded shape. None if neither
    # matters, which saves an upload.
    where: Array | None


@dataclass(frozen=True)
class Slab:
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
    places: tuple[tuple[str, Shape], ...]  # the axis of the slab that each tensor's axes lie along
    padded_axes: Shape
    method: Method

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
        """Each tensor at the slab's rank."""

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


def _pallas_reduces_sooner(slab: Slab, node: Node) -> bool:
    """XLA reads plain rows at the memory's speed. For others, it stores the terms in float64."""
    if node.step == "dot":
        return False
    does_arithmetic = bool(node.args[0].args) and slab.count >= _LONG_ROW
    return does_arithmetic or not is_plain_rows(slab.shape, slab.axes)


def _partial(slab: Slab, piece: Piece, node: Node, known: dict[Node, Estimate]) -> Partial:
    """One reduction over the slab. Those inside it are `known`."""
    window = slab.window(piece)
    if slab.method != "xla" and _pallas_reduces_sooner(slab, node):
        from numtoolkit._engine.fused.pallas import reduce_by_pallas

        return reduce_by_pallas(slab.problem, node, window, slab.placed(piece), known)
    scratch = dict(known)
    args = [evaluate(arg, slab.budget, window, scratch) for arg in node.args]
    return slab.budget.fold(node, args, window, None)


@functools.partial(jax.jit, static_argnums=0)
def fold(
    slab: Slab, piece: Piece, partials: list[list[Partial]], carries: list[Partial]
) -> list[Partial]:
    """Take one more piece of the rows into the first level of reductions not in `partials`."""
    known, nodes = slab.finished(partials, slab.window(piece)), slab.reductions(len(partials) + 1)
    latest = [_partial(slab, piece, node, known) for node in nodes]
    return list(map(slab.budget.merge, nodes, carries, latest)) if carries else latest


@functools.partial(jax.jit, static_argnums=0)
def summarise(slab: Slab, piece: Piece, partials: list[list[Partial]]) -> Array:
    """The slab's record. It must have whole rows, unless `partials` has every reduction."""
    problem, formula, window = slab.problem, slab.formula, slab.window(piece)
    tensors, known = slab.placed(piece), slab.finished(partials, window)
    if slab.method == "xla":
        estimate = evaluate(formula, slab.budget, window, known)
        judged = judge(problem, estimate, tensors[ACTUAL])
        varying = tuple(axis for axis, size in enumerate(problem.output_shape) if size > 1)
        return _record_by_xla(judged, slab.inside(piece, varying), slab.store.format)

    from numtoolkit._engine.fused.pallas import record_by_pallas

    in_blocks = formula.varies and holds_rows(slab.shape, slab.axes)
    if partials or not in_blocks or any(formula.find("dot")):
        for node in formula.nodes:
            if node.reduces and node not in known:
                known[node] = slab.budget.finish(node, _partial(slab, piece, node, known), window)
            elif node.depth and formula.varies and not node.varies:
                # What a whole row shares is worked out once, outside the kernel.
                known[node] = evaluate(node, slab.budget, window, dict(known))
    return record_by_pallas(problem, window, tensors, known, slab.method == "pallas, finite")


def _record_by_xla(judged: Judged, inside: Array | None, fmt: Format) -> Array:
    shape = judged.actual.shape
    length = max(min(_GROUP, math.prod(shape)), 1)

    def grouped(field: Array | None, padding: Array) -> Array | None:
        if field is None:
            return None
        field = field if inside is None else jnp.where(inside, field, padding)
        return in_rows_of(jnp.broadcast_to(field, shape), length, padding)

    paddings = Judged(0.0, 0.0, 0.0, 0.0, True, False, False)
    groups = Judged(*map(grouped, judged, paddings))
    index = jnp.arange(groups.ulps.size, dtype=np.int32).reshape(groups.ulps.shape)
    fields = Candidates(index, groups.actual, groups.reference, groups.ulps)

    def tally_group(group: Judged, index: Array) -> Tally:
        return tally(Tally.empty(length), group, index, index[0], fmt, finite=False).totalled()

    tallies = jax.vmap(tally_group)(groups, index)
    return record(tallies, lambda chosen: Candidates(*(field[chosen] for field in fields)))
