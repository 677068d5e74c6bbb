"""A JAX device as the place where tiles are computed."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain, islice
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.borrowed import Borrowed
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.device import own_jax_settings
from numtoolkit._engine.evaluation import Evaluator, Reducer, Tile
from numtoolkit._engine.gpu import executables
from numtoolkit._engine.gpu.bounds import XlaBound, XlaLowerBound
from numtoolkit._engine.gpu.kinds import Kind, Numbered, numbered
from numtoolkit._engine.plans import Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import download, is_resident, native
from numtoolkit._engine.views import read, tensor_of
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._graph.nodes import REDUCTIONS, Node, walk
from numtoolkit._interpreters.bound import Bound
from numtoolkit._interpreters.emulation import Emulation
from numtoolkit._interpreters.lazy_bound import LowerBound

Result = TypeVar("Result")
HELD = 1 << 24  # elements of a tile, where XLA holds several of its nodes in float64
_MOST_UPLOADED = 1 << 29  # elements
_LOOPED = 64  # tiles in one launch; Python could not start them as fast as a GPU ends them


@dataclass(frozen=True, eq=False)
class Device:
    """Each tensor is uploaded once, so make one for each pass."""

    room: Room = field(default_factory=lambda: Room(HELD, HELD))
    tensors: Mapping[Node, Array] = field(default_factory=dict)  # in place of some leaves' own
    # If the graph is a family's: the part of its frame that is not padding.
    extent: Sequence[Array] = ()
    streams: bool = False  # whether each tile uploads its own part of the tensors instead
    has_folded: bool = False  # in a compiled tile: whether its rows were reduced beforehand
    _uploads: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    xp = jnp
    settings = staticmethod(own_jax_settings)

    @classmethod
    def of(cls, problem: Problem, fused: int) -> "Device":
        """Return one with tiles of `fused` elements if XLA can fuse the graph into its sums."""
        if not problem.is_resident and sum(leaf.size for leaf in problem.leaves) > _MOST_UPLOADED:
            return cls(streams=True)
        is_fused = problem.is_bounded and all(node.kind != "contract" for node in problem.nodes)
        return cls(Room(fused, fused)) if is_fused else cls()

    def read(self, node: Node, box: Box, inputs: Mapping[str, Array]) -> Array:
        if node.kind == "number":
            return jnp.full(node.shape, node.value)
        if node.kind == "positions":
            return jnp.arange(len(box[0]), dtype=float) + (node.value + box[0][0])
        return self._uploaded([node], inputs)[0][boxes.slices(box)]

    def _uploaded(self, leaves: list[Node], inputs: Mapping[str, Array]) -> list[Array]:
        """Return their tensors, all on the device that has some of them already."""
        tensors = [self.tensors[n] if n in self.tensors else tensor_of(n, inputs) for n in leaves]
        device = None
        for tensor in sorted(tensors, key=is_resident, reverse=True):
            if id(tensor) not in self._uploads:
                # Both are kept: one for its identity, and the other for the memory that it owns.
                own = tensor.cut() if isinstance(tensor, Borrowed) else tensor
                self._uploads[id(tensor)] = (tensor, own), _for_jax(own, device)
            device = self._uploads[id(tensor)][1].device
        return [self._uploads[id(tensor)][1] for tensor in tensors]

    def map(self, reduce: Callable[[Tile], Result], tiles: Iterable[Tile]) -> Iterator[Result]:
        """Yield small results on the host, and others on the device."""
        assert isinstance(reduce, Reducer)
        tiles, graph = iter(tiles), None
        while batch := list(islice(tiles, _LOOPED if reduce.is_small and not self.streams else 1)):
            graph = graph or numbered(batch[0].roots, reduce.others)
            alike: dict[Any, list[tuple[Tile, Kind]]] = {}
            found: dict[Tile, Result] = {}
            for tile, kind in ((tile, graph.kind_of(tile)) for tile in batch):
                loops = kind.key is not None and not kind.known
                alike.setdefault(kind.key if loops else tile, []).append((tile, kind))
            with own_jax_settings():
                for group in alike.values():
                    results = self._reduced(reduce, graph, group)
                    found.update(zip((tile for tile, _ in group), results, strict=True))
            yield from (found[tile] for tile in batch)

    def _reduced(
        self, reducer: Reducer[Result], graph: Numbered, group: list[tuple[Tile, Kind]]
    ) -> list[Result]:
        tile, kind = group[0]
        if kind.key is None:  # the roots are made op by op, and only the reducer is compiled
            done = tile.evaluator.run(tile.plan, tile.roots)
            tile = replace(tile, evaluator=tile.evaluator.but(known=done))
            group = [(tile, kind := graph.kind_of(tile))]
        is_whole = all(map(boxes.contains, tile.parts, (boxes.whole(r.shape) for r in tile.roots)))
        loops = reducer.is_small and not (is_whole or kind.known or self.streams)
        found = reducer(tile) if kind.key is None else self._launch(reducer, graph, group, loops)
        found = jax.tree.map(download, found) if reducer.is_small else found
        if not loops:
            return [found]
        return [jax.tree.map(lambda array: array[n], found) for n in range(len(group))]  # noqa: B023

    def _launch(
        self, reducer: Reducer[Any], graph: Numbered, group: list[tuple[Tile, Kind]], loops: bool
    ) -> Any:
        (tile, kind), nodes = group[0], graph.nodes
        evaluator, leaves = tile.evaluator, {nodes[n]: box for n, box in kind.leaves.items()}
        stored = [leaf for leaf in leaves if leaf.kind != "positions"]
        cut = {leaf: read(leaf, leaves[leaf], evaluator.inputs) for leaf in stored if self.streams}
        tensors = (Device(tensors=cut) if cut else self)._uploaded(stored, evaluator.inputs)
        held = (evaluator.part(nodes[n], evaluator.known, box) for n, box in kind.known.items())
        known = [value.each(lambda array: array) for value in held]  # with nothing pending
        rows = [(len(group), *self.extent, *_starts(nodes, kind)) for _, kind in group]
        rows += rows[:1] * (_LOOPED - len(rows) if loops else 0)

        def of_tile(tensors: list[Array], known: list[Any], row: Array) -> Any:
            numbers, whole = iter(row[1:]), dict(zip(stored, tensors, strict=True))
            extent = [next(numbers).astype(np.int32) for _ in self.extent]
            parts = {n: _sliced(whole.get(n), box, numbers) for n, box in leaves.items()}
            pairs = zip(kind.known.items(), known, strict=True)
            given = {nodes[n]: (box, value) for (n, box), value in pairs}
            backend = _Tracing(self.room, parts, extent, has_folded=bool(known), held=leaves)
            traced = Evaluator({}, evaluator.interpreter, backend, given)
            return reducer(for_xla(Tile(traced, tile.roots, tile.parts)))

        def program(tensors: list[Array], known: list[Any], rows: Array) -> Any:
            if not loops:
                return of_tile(tensors, known, rows[0])
            each = functools.partial(jax.jit(of_tile), tensors, known)

            def step(n: Array, found: Any) -> Any:
                return jax.tree.map(lambda all_, one: all_.at[n].set(one), found, each(rows[n]))

            types = jax.eval_shape(each, rows[0])
            blank = jax.tree.map(lambda one: jnp.zeros((_LOOPED, *one.shape), one.dtype), types)
            return jax.lax.fori_loop(0, rows[0, 0], step, blank)

        numbers = _numbers(tuple(rows), tensors[0].device if tensors else None)
        settings = evaluator.interpreter.key(nodes), reducer.key, loops
        return executables.run((graph.key, kind.key, settings), program, tensors, known, numbers)


@dataclass(frozen=True, eq=False)
class _Tracing(Device):
    """The device as a compiled program sees it: its `tensors` are the boxes `held` of leaves."""

    held: Mapping[Node, Box] = field(default_factory=dict)

    def read(self, node: Node, box: Box, inputs: Mapping[str, Array]) -> Array:
        if node.kind == "number":
            return super().read(node, box, inputs)
        return boxes.cropped(self.tensors[node], self.held[node], box)


def _for_jax(tensor: Array, device: Any) -> Array:
    if isinstance(tensor, Borrowed):
        return tensor.glimpse()
    return tensor if is_resident(tensor) else jax.device_put(native(tensor), device)


@functools.lru_cache(maxsize=1024)
def _numbers(rows: tuple[Shape, ...], device: Any) -> Array:
    return jax.device_put(np.array(rows, np.int64), device)


def _starts(nodes: list[Node], kind: Kind) -> Iterable[int]:
    firsts = (nodes[n].value if nodes[n].kind == "positions" else 0 for n in kind.leaves)
    pairs = zip(firsts, kind.leaves.values(), strict=True)
    return chain(*([first + span[0] for span in box] for first, box in pairs))


def _sliced(tensor: Array | None, box: Box, starts: Iterator[Array]) -> Array:
    """Return a part of a tensor, or of the positions, that has the box's size."""
    corner, shape = [next(starts) for _ in box], boxes.lengths(box)
    if tensor is None:
        return jnp.arange(shape[0], dtype=float) + corner[0]
    return tensor if tensor.shape == shape else jax.lax.dynamic_slice(tensor, corner, shape)


def for_xla(tile: Tile) -> Tile:
    """Return the tile with an interpreter that XLA will neither rewrite nor slow down."""
    evaluator, interpreter, backend = tile.evaluator, tile.evaluator.interpreter, device_of(tile)
    if isinstance(interpreter, Emulation):
        zero = jax.lax.optimization_barrier(jnp.zeros((), np.int64))
        return replace(
            tile, evaluator=evaluator.but(interpreter=replace(interpreter, runtime_zero=zero))
        )
    if not isinstance(interpreter, Bound):
        return tile
    pending = [node for node in tile.plan.operands if node.kind in REDUCTIONS]
    settings = {one.name: getattr(interpreter, one.name) for one in fields(Bound)}
    settings["length"] = backend.extent[pending[0].axis] if pending and backend.extent else None
    kind = XlaLowerBound if isinstance(interpreter, LowerBound) else XlaBound
    evaluator = evaluator.but(interpreter=kind(**settings))
    while pending:
        level = [node for node in pending if not set(pending).intersection(walk(node.args))]
        parts = [tile.plan.boxes[node] for node in level]
        found = Tile(evaluator, tuple(level), tuple(parts)).results()
        # Behind a barrier, each level computes its own terms. XLA would store them, in float64.
        tensors, found = jax.lax.optimization_barrier((list(backend.tensors.values()), found))
        backend = replace(backend, tensors=dict(zip(backend.tensors, tensors, strict=True)))
        known = dict(zip(level, zip(parts, found, strict=True), strict=True))
        evaluator = evaluator.but(backend=backend, known={**evaluator.known, **known})
        pending = [node for node in pending if node not in known]
    return replace(tile, evaluator=evaluator)


def device_of(tile: Tile) -> Device:
    assert isinstance(tile.evaluator.backend, Device)
    return tile.evaluator.backend


def unpadded(tile: Tile) -> Array:
    """Return where a tile of one root is not a family's padding."""
    shape, found = boxes.lengths(tile.parts[0]), jnp.asarray(True)
    for axis, length in enumerate(device_of(tile).extent):
        line = [n if other == axis else 1 for other, n in enumerate(shape)]
        found &= jax.lax.broadcasted_iota(np.int32, line, axis) < length
    return jnp.broadcast_to(found, shape)
