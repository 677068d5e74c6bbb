"""A JAX device as the place where tiles are computed.

Tiles are of one kind if they differ only in place, and then one compiled program serves them.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import chain, pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine import boxes, plans
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import Backend, Evaluator, Reducer, Tile
from numtoolkit._engine.gpu import executables
from numtoolkit._engine.gpu.bounds import XlaBound, XlaLowerBound
from numtoolkit._engine.memo import Memo
from numtoolkit._engine.plans import Plan, Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import Borrowed, download, is_resident, native, own_jax_settings
from numtoolkit._engine.views import read, tensor_of
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._graph.nodes import REDUCTIONS, Node, walk
from numtoolkit._graph.structure import unviewed
from numtoolkit._interpreters.bound import Bound
from numtoolkit._interpreters.emulation import Emulation
from numtoolkit._interpreters.lazy_bound import LowerBound

Result = TypeVar("Result")
HELD = 1 << 24  # elements of a tile, where XLA holds several of its nodes in float64
_MOST_UPLOADED = 1 << 29  # elements
# XLA takes minutes over an unrolled loop, or overflows its stack. Op by op, each iteration reuses
# the kernels of the first.
_MOST_NODES = 500
_graphs, _kinds = Memo(256), Memo(4096)


class Kind(NamedTuple):
    """It names nodes by their numbers, and so holds no tensor."""

    key: int | None  # None if the tile cannot be compiled
    leaves: dict[int, Box]  # the tensors and positions that it reads
    known: dict[int, Box]


class Numbered:
    """The nodes of a reducer's tiles. Planning takes longer than a GPU's work, so it is cached."""

    def __init__(self, roots: tuple[Node, ...], others: tuple[tuple[Node, int], ...]) -> None:
        roots = *roots, *(node for node, _ in others)
        self.others, self.nodes = others, walk(roots)
        self.numbers = numbers = {node: number for number, node in enumerate(self.nodes)}
        structure = tuple(
            (
                *(node.kind, node.op, node.axes, node.shape, node.name, node.format, node.numerics),
                *(repr(node.value) if node.kind == "number" else "", *map(numbers.get, node.args)),
            )
            for node in self.nodes
        )
        ends = *map(numbers.get, roots), *(place for _, place in self.others)
        self.key = hash((structure, ends))
        self._places = hash(tuple(map(_places, self.nodes)))

    @classmethod
    def of(cls, roots: tuple[Node, ...], others: tuple[tuple[Node, int], ...]) -> "Numbered":
        nodes = *roots, *(node for node, _ in others)
        return _graphs.of_graph(nodes, (roots, others), lambda: cls(roots, others))

    def kind_of(self, tile: Tile) -> Kind:
        known = [(self.numbers.get(node), box) for node, (box, _) in tile.evaluator.known.items()]
        return _kinds((self.key, self._places, tile.parts, *known), lambda: self._planned(tile))  # type: ignore[no-any-return]

    def _planned(self, tile: Tile) -> Kind:
        others = [(node, tile.parts[place]) for node, place in self.others]
        further = Plan.of(plans.wanted_of(others))
        numbers, leaves, facts = self.numbers, dict[Node, Box](), list[Hashable]()
        for plan in (tile.plan, further):
            for node, box in plan.boxes.items():
                if not (node.args or node.kind == "number" or node in plan.known):
                    leaves[node] = boxes.joined(leaves.get(node, box), box)
        for plan, wanted in ((tile.plan, tile.wanted), (further, others)):
            facts += [node in plan.boxes and _within(box, plan.boxes[node]) for node, box in wanted]
            for node, box in plan.boxes.items():
                place = _within(box, leaves.get(node, box))
                facts += [numbers[node], node in plan.known, place, *_reads(node, plan)]
        todo = {*tile.plan.operands, *further.operands}
        compiles = len(todo) <= _MOST_NODES and all(map(_is_fixed, todo))
        return Kind(
            hash(tuple(facts)) if compiles else None,
            {numbers[node]: box for node, box in leaves.items()},
            {numbers[n]: box for n, box in tile.plan.boxes.items() if n in tile.plan.known},
        )


def _places(node: Node) -> Hashable:
    """Return the only values of a node that boxes depend on."""
    index = unviewed(node.args[1]).value if node.kind == "gather" else None
    return index.tobytes() if isinstance(index, np.ndarray) else repr(index)


def _within(inner: Box, outer: Box) -> Hashable:
    return tuple((part.start, part.stop) for part in boxes.slices(inner, outer))


def _reads(node: Node, plan: Plan) -> Iterator[Hashable]:
    """Yield where a node finds its operands in the boxes that are made of them."""
    parts = plan.operands.get(node, [])
    yield from ((node.args.index(arg), _within(part, plan.boxes[arg])) for arg, part in parts)
    if parts and node.kind == "reshape":
        picks = boxes.reshape_picks(node, plan.boxes[node], parts[0][1])
        yield from (wanted is not None and wanted.tobytes() for _, wanted in picks)


def _is_fixed(node: Node) -> bool:
    """Return whether an op does the same whatever its values, and has no index to refuse."""
    if node.kind != "gather":
        return node.kind not in ("argsort", "scatter")
    index, length = unviewed(node.args[1]), node.args[0].shape[node.axis]
    if index.kind == "constant" and isinstance(index.value, np.ndarray):
        return bool(((index.value >= 0) & (index.value < length)).all())
    return index.kind == "positions" and 0 <= index.value <= length - index.size


@dataclass(frozen=True, eq=False)
class Device(Backend):
    """Each tensor is uploaded once, so make one for each pass."""

    room: Room = field(default_factory=lambda: Room(HELD, HELD))
    tensors: Mapping[Node, Array] = field(default_factory=dict)  # in place of some leaves' own
    # If the graph is a family's: the part of its frame that is not padding.
    extent: Sequence[Array] = ()
    streams: bool = False  # whether each tile uploads its own part of the tensors instead
    has_folded: bool = False  # in a compiled tile: whether its rows were reduced beforehand
    _uploads: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    xp: ClassVar[Any] = jnp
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
        if not reduce.is_small:
            return self._launched(reduce, tiles)
        # Each is downloaded only once the next has been launched, so that the device never waits.
        pairs = pairwise(chain(self._launched(reduce, tiles), [None]))
        return (jax.tree.map(download, found) for found, _ in pairs)

    def _launched(self, reducer: Reducer[Result], tiles: Iterable[Tile]) -> Iterator[Result]:
        graph = None
        for tile in tiles:
            graph = graph or Numbered.of(tile.roots, reducer.others)
            with own_jax_settings():
                if (kind := graph.kind_of(tile)).key is None:
                    # The roots are made op by op, and only the reducer is compiled.
                    tile = tile.but(known=tile.evaluator.run(tile.plan, tile.roots))
                    kind = graph.kind_of(tile)
                found = reducer(tile) if kind.key is None else self._run(reducer, tile, graph, kind)
            yield found

    def _run(self, reducer: Reducer[Any], tile: Tile, graph: Numbered, kind: Kind) -> Any:
        """Return what the kind's program makes of a tile. Its place is one of the arguments."""
        evaluator, nodes = tile.evaluator, graph.nodes
        leaves = {nodes[n]: box for n, box in kind.leaves.items()}
        known = {nodes[n]: box for n, box in kind.known.items()}
        stored = [leaf for leaf in leaves if leaf.kind != "positions"]

        def program(tensors: list[Array], values: list[Any], place: Array) -> Any:
            numbers, whole = iter(place), dict(zip(stored, tensors, strict=True))
            extent = [next(numbers).astype(np.int32) for _ in self.extent]
            parts = {n: _sliced(whole.get(n), box, numbers) for n, box in leaves.items()}
            given = dict(zip(known, zip(known.values(), values, strict=True), strict=True))
            backend = _Tracing(tensors=parts, extent=extent, held=leaves, has_folded=bool(known))
            traced = Evaluator({}, evaluator.interpreter, backend, given)
            return reducer(for_xla(replace(tile, evaluator=traced)))

        cut = {leaf: read(leaf, leaves[leaf], evaluator.inputs) for leaf in stored if self.streams}
        tensors = (Device(tensors=cut) if cut else self)._uploaded(stored, evaluator.inputs)
        held = (evaluator.part(node, evaluator.known, box) for node, box in known.items())
        values = [value.each(lambda array: array) for value in held]  # with nothing pending
        place = _numbers((*self.extent, *_starts(leaves)), tensors[0].device if tensors else None)
        key = graph.key, kind.key, evaluator.interpreter.key(nodes), reducer.key
        return executables.run(key, program, tensors, values, place)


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
def _numbers(numbers: Shape, device: Any) -> Array:
    return jax.device_put(np.array(numbers, np.int64), device)


def _starts(leaves: Mapping[Node, Box]) -> Iterator[int]:
    for leaf, box in leaves.items():
        yield from (span[0] + (leaf.value if leaf.kind == "positions" else 0) for span in box)


def _sliced(tensor: Array | None, box: Box, starts: Iterator[Array]) -> Array:
    """Return a part of a tensor, or of the positions, that has the box's size."""
    corner, shape = [next(starts) for _ in box], boxes.lengths(box)
    if tensor is None:
        return jnp.arange(shape[0], dtype=float) + corner[0]
    return tensor if tensor.shape == shape else jax.lax.dynamic_slice(tensor, corner, shape)


def for_xla(tile: Tile) -> Tile:
    """Return the tile with an interpreter that XLA will neither rewrite nor slow down."""
    interpreter, backend = tile.evaluator.interpreter, device_of(tile)
    if isinstance(interpreter, Emulation):
        zero = jax.lax.optimization_barrier(jnp.zeros((), np.int64))
        return tile.but(interpreter=replace(interpreter, runtime_zero=zero))
    if not isinstance(interpreter, Bound):
        return tile
    pending = [node for node in tile.plan.operands if node.kind in REDUCTIONS]
    settings = {one.name: getattr(interpreter, one.name) for one in fields(Bound)}
    settings["length"] = backend.extent[pending[0].axis] if pending and backend.extent else None
    kind = XlaLowerBound if isinstance(interpreter, LowerBound) else XlaBound
    evaluator = tile.evaluator.but(interpreter=kind(**settings))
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


def reducer(
    reduce: Callable[[Problem, Tile], Any], problem: Problem, *key: Hashable, is_small: bool = True
) -> Reducer[Any]:
    """Return one that judges the problem's output. `key` is whatever else it depends on."""
    key = reduce.__code__, settings_of(problem), problem.rows, key
    return Reducer(functools.partial(reduce, problem), key, ((problem.output, 0),), is_small)


def settings_of(problem: Problem) -> Hashable:
    return problem.store, problem.is_comparison, *problem.printed.items()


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
