"""Boil each tile of a program's outputs down to a few numbers, and keep nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from numtoolkit._arithmetic.variance import Level, Spread, Variances
from numtoolkit._engine.device import load_jax, own_jax_settings
from numtoolkit._engine.programs.boxes import joint_demands, lengths
from numtoolkit._engine.programs.compiling import can_compile, run_compiled
from numtoolkit._engine.programs.grid import Room, Tile, tiles_of
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator, tensor_of
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._floats.arrays import Array
from numtoolkit._program.stages import NEW, Stage, arrange, rewrite, table, walk

_ON_HOST, _ON_DEVICE = Room(1 << 17, 1 << 21), Room(1 << 24, 1 << 24)

# From an output's format, its values and their truth, to some float64 numbers.
Tally: TypeAlias = Callable[[Any, Array, Spread], Array]


@dataclass(frozen=True, eq=False)
class Sweep:
    problem: ProgramProblem
    outputs: Sequence[str]  # none may be empty
    tally: Tally

    @cached_property
    def _pairs(self) -> list[tuple[Stage, Stage]]:
        """Each output as the function has it, and as the kernel gave it."""
        problem, roots = self.problem, [self.problem.stage_of(output) for output in self.outputs]
        if problem.is_on_gpu:
            roots = rewrite(roots, lambda _, stage: _untransposed(stage))
        return list(zip(roots, (table(problem.actual[n]) for n in self.outputs), strict=True))

    @cached_property
    def _roots(self) -> list[Stage]:
        return [stage for pair in self._pairs for stage in pair]

    @cached_property
    def tiles(self) -> list[Tile]:
        return tiles_of(self._roots, _ON_DEVICE if self.problem.is_on_gpu else _ON_HOST)

    @cached_property
    def _stages(self) -> list[Stage]:
        return walk(self._roots)

    @cached_property
    def _on_device(self) -> dict[int, Array]:
        """Each leaf's tensor, by the leaf's place."""
        xp, used = load_jax().numpy, {place for tile in self.tiles for place in tile.leaves}
        inputs = self.problem.inputs
        return {place: xp.asarray(tensor_of(self._stages[place], inputs)) for place in used}

    def over(self, tiles: Sequence[Tile], kind: type[Variances], level: Level) -> np.ndarray:
        """The tallies, as (tiles, outputs, numbers)."""
        on_gpu = self.problem.is_on_gpu
        arithmetic = self.problem.arithmetic(self._roots, level, on_gpu, kind)
        evaluator = Evaluator(self.problem.inputs, arithmetic, is_outermost=len(tiles) < 3)
        if not on_gpu:
            tallies = in_order(partial(self._tallied, evaluator), tiles, host_workers())
            return np.array(list(tallies))
        steps = [stage for stage in self._stages if stage.args]
        compiles, key = can_compile(steps, arithmetic.whole), arithmetic.key(self._stages)
        with own_jax_settings():
            # Nothing waits for the device until every tile is on its way.
            started = [
                run_compiled(
                    partial(self._cut_and_tallied, evaluator, tile),
                    (self.tally, key, tile.kind),
                    [self._on_device[place] for place in tile.leaves],
                    tile.starts,
                )
                if compiles and tile.fits
                else self._tallied(evaluator, tile)
                for tile in tiles
            ]
            return np.array(load_jax().device_get(started))

    def _cut_and_tallied(
        self, evaluator: Evaluator, tile: Tile, tensors: list[Array], starts: Array
    ) -> Array:
        asked, known, corner = joint_demands(tile.wanted(self._roots)), {}, iter(starts)
        for place, tensor in zip(tile.leaves, tensors, strict=True):
            box = asked[leaf := self._stages[place]]
            part = load_jax().lax.dynamic_slice(tensor, [next(corner) for _ in box], lengths(box))
            known[leaf] = box, evaluator.arithmetic.leaf(leaf, part)
        return self._tallied(replace(evaluator, known=known), tile)

    def _tallied(self, evaluator: Evaluator, tile: Tile) -> Array:
        xp, wanted = evaluator.arithmetic.xp, tile.wanted(self._roots)
        if tile.fits:
            found = evaluator.together(wanted)
        else:
            found = {stage: evaluator(stage, box) for stage, box in wanted.items()}
        nothing = Spread(xp.zeros(0))
        return xp.stack(
            [
                self.tally(kernel.format, found.get(kernel, nothing).value, found.get(own, nothing))
                for own, kernel in self._pairs
            ]
        )


def _untransposed(product: Stage) -> Stage:
    """A product with its axes in its larger operand's order, so that XLA need not copy that."""
    if product.kind != "contract":
        return product
    larger = max(product.args, key=lambda operand: operand.size)
    sources = larger.axes if larger.kind == "arrange" else ()
    places = [place for place, axis in enumerate(sources) if axis != NEW]
    moves = dict(zip(places, sorted(places, key=sources.__getitem__), strict=True))
    order = [moves.get(place, place) for place in range(product.ndim)]
    if order == sorted(order):
        return product
    back = np.argsort(order).tolist()
    inner = product.but(
        args=tuple(arrange(operand, order) for operand in product.args),
        shape=tuple(product.shape[place] for place in order),
        axes=tuple(sorted(back[axis] for axis in product.axes)),
    )
    return arrange(inner, back)
