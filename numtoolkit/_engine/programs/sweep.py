"""Boil each tile of a program's outputs down to a few numbers, and keep nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from numtoolkit._engine.device import load_jax, own_jax_settings
from numtoolkit._engine.host import threaded
from numtoolkit._engine.programs.boxes import joint_demands, lengths, volume
from numtoolkit._engine.programs.compiling import run_compiled
from numtoolkit._engine.programs.grid import Room, Tile, tiles_of
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator, tensor_of
from numtoolkit._engine.tensors import download
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format
from numtoolkit._graph.nodes import NEW, Node, constant, permute, rewrite, walk
from numtoolkit._interpreters.variance import Level, Spread, Variances

_ON_HOST, _THREADED = Room(1 << 17, 1 << 21), Room(1 << 19, 1 << 21)
_ON_DEVICE = Room(1 << 24, 1 << 24, True)

# From an output's format, its values and their truth, to some float64 numbers.
Tally: TypeAlias = Callable[[Format, Array, Spread], Array]


@dataclass(frozen=True, eq=False)
class Sweep:
    problem: ProgramProblem
    outputs: Sequence[str]  # none may be empty
    tally: Tally
    width: int  # the numbers in a tally

    @cached_property
    def _pairs(self) -> list[tuple[Node, Node]]:
        """Each output as the function has it, and as the kernel gave it."""
        problem, roots = self.problem, [self.problem.node_of(output) for output in self.outputs]
        if problem.is_on_gpu:
            roots = rewrite(roots, lambda _, node: _untransposed(node))
        return list(zip(roots, (constant(problem.actual[n]) for n in self.outputs), strict=True))

    @cached_property
    def _roots(self) -> list[Node]:
        return [node for pair in self._pairs for node in pair]

    @cached_property
    def _is_threaded(self) -> bool:
        return not self.problem.is_on_gpu and threaded.has_threads()

    @cached_property
    def tiles(self) -> list[Tile]:
        """Empty if much of an output must be made at once, as after a sum over all of it."""
        on_host = _THREADED if self._is_threaded else _ON_HOST
        room = _ON_DEVICE if self.problem.is_on_gpu else on_host
        tiles = tiles_of(self._roots, room)
        return tiles if max(map(volume, tiles[0].parts)) <= room.most else []

    def over(self, tiles: Sequence[Tile], kind: type[Variances], level: Level) -> np.ndarray:
        """The tallies, as (tiles, outputs, width); zeros where a tile has none of an output."""
        on_gpu = self.problem.is_on_gpu
        arithmetic = self.problem.arithmetic(self._roots, level, on_gpu, kind)
        workers = 1 if self._is_threaded or len(tiles) < 3 else host_workers()
        evaluator = Evaluator(
            self.problem.inputs,
            arithmetic,
            is_outermost=workers == 1,
            is_threaded=self._is_threaded,
        )
        of_tile = partial(self._tallied, evaluator)
        if not on_gpu:
            return np.array(list(in_order(of_tile, tiles, workers)))
        found: dict[Tile, Array] = {}
        with own_jax_settings():
            for tile in tiles:
                if tile.kind is None:
                    found[tile] = of_tile(tile)
                elif tile not in found:
                    alike = [other for other in tiles if other.kind is tile.kind]
                    found.update(zip(alike, self._in_one_loop(arithmetic, alike), strict=False))
            return np.array([found[tile] for tile in tiles])

    @cached_property
    def _leaves(self) -> dict[int, tuple[Node, Array]]:
        """By place, each with its tensor on the device."""
        xp, inputs, nodes = load_jax().numpy, self.problem.inputs, walk(self._roots)
        places = {place for kind in {t.kind for t in self.tiles} if kind for place in kind.leaves}
        return {n: (nodes[n], xp.asarray(tensor_of(nodes[n], inputs))) for n in places}

    def _in_one_loop(self, arithmetic: Variances, tiles: list[Tile]) -> np.ndarray:
        """Python could not start tiles as fast as a GPU ends them. These are all of one kind."""
        jax, first = load_jax(), tiles[0]
        assert first.kind is not None
        leaves, tensors = zip(*(self._leaves[place] for place in first.kind.leaves), strict=True)

        def of_tile(tensors: list[Array], starts: Array) -> Array:
            asked, known, corner = joint_demands(first.wanted(self._roots)), {}, iter(starts)
            for leaf, tensor in zip(leaves, tensors, strict=True):
                box = asked[leaf]
                part = jax.lax.dynamic_slice(tensor, [next(corner) for _ in box], lengths(box))
                known[leaf] = box, arithmetic.leaf(leaf, part)
            return self._tallied(Evaluator({}, arithmetic, known), first)

        def run(tensors: list[Array], starts: Array, count: Array) -> Array:
            def step(row: Array, tallies: Array) -> Array:
                return tallies.at[row].set(of_tile(tensors, starts[row]))

            blank = jax.numpy.zeros((len(starts), len(self.outputs), self.width))
            return jax.lax.fori_loop(0, count, step, blank)

        # With room for every tile, one program serves any number of them.
        starts = np.resize(
            np.array([t.starts for t in tiles], np.int64), (len(self.tiles), len(first.starts))
        )
        key = self.tally, arithmetic.key(walk(self._roots)), first.kind.key
        return download(run_compiled(run, key, list(tensors), starts, np.array(len(tiles))))

    def _tallied(self, evaluator: Evaluator, tile: Tile) -> Array:
        xp, wanted = evaluator.arithmetic.xp, tile.wanted(self._roots)
        if tile.fits:
            found = evaluator.together(wanted)
        else:
            found = {node: evaluator(node, box) for node, box in wanted.items()}
        tallies = [
            self.tally(self.problem.format_of(output), found[given].value, found[own])
            if given in found
            else xp.zeros(self.width)
            for output, (own, given) in zip(self.outputs, self._pairs, strict=True)
        ]
        return xp.stack(tallies)


def _untransposed(product: Node) -> Node:
    """A product with its axes in its larger operand's order, so that XLA need not copy that."""
    if product.kind != "contract":
        return product
    larger = max(product.args, key=lambda operand: operand.size)
    sources = larger.axes if larger.kind == "permute" else ()
    places = [place for place, axis in enumerate(sources) if axis != NEW]
    moves = dict(zip(places, sorted(places, key=sources.__getitem__), strict=True))
    order = [moves.get(place, place) for place in range(product.ndim)]
    if order == sorted(order):
        return product
    back = np.argsort(order).tolist()
    inner = product.but(
        args=tuple(permute(operand, order) for operand in product.args),
        shape=tuple(product.shape[place] for place in order),
        axes=tuple(sorted(back[axis] for axis in product.axes)),
    )
    return permute(inner, back)
