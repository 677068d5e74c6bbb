"""The one evaluation loop, and the one way of cutting its work into tiles.

A tile is a box of some outputs, small enough that no value on the way to it is large. Where rows
are too long for that, their reductions are folded first, a piece at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from numtoolkit._engine import boxes, plans
from numtoolkit._engine.boxes import Box, volume
from numtoolkit._engine.host import threaded
from numtoolkit._engine.memo import Memo
from numtoolkit._engine.plans import Plan, Room
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._engine.views import read, viewed
from numtoolkit._floats.arrays import Array, namespace, widen
from numtoolkit._graph.nodes import REDUCTIONS, VIEWS, Node
from numtoolkit._graph.structure import sources_of
from numtoolkit._interpreters.values import Estimate, Interpreter, Value, Values

Result = TypeVar("Result")
_FOLDS_KEPT = 8
_NOTHING = Node("number", (), (), value=0.0)
_recall = Memo(128)
AWAITED: ContextVar[list[tuple[Callable[[np.ndarray], object], Array]]] = ContextVar("awaited")


@dataclass(frozen=True, eq=False)
class Backend:
    """Where tiles are computed: in NumPy, on threads of our own, unless a subclass differs."""

    # Smaller tiles suit the cache better, but threads then spend their time passing Python's lock.
    room: Room = Room(1 << 18, 1 << 20)  # noqa: RUF009
    is_threaded: bool = False  # whether each large op is shared among PyTorch's threads instead
    xp: ClassVar[Any] = np

    def settings(self) -> AbstractContextManager[Any]:
        """Return the context that any arithmetic outside `map` needs."""
        return np.errstate(all="ignore")

    def read(self, node: Node, box: Box, inputs: Mapping[str, Array]) -> Array:
        """Return a box of a stored node."""
        array = read(node, box, inputs)
        return threaded.threaded(array) if self.is_threaded else array

    def map(self, reduce: Callable[["Tile"], Result], tiles: Iterable["Tile"]) -> Iterator[Result]:
        """Yield what `reduce` makes of each tile, in order. It may be called on several threads."""
        return in_order(reduce, tiles, 1 if self.is_threaded else host_workers())


HOST = Backend()


@dataclass(frozen=True, eq=False)
class Tile:
    """A box of each of some roots. Some boxes may be empty."""

    evaluator: "Evaluator[Any]"
    roots: tuple[Node, ...]
    parts: tuple[Box, ...]

    @property
    def wanted(self) -> list[tuple[Node, Box]]:
        return list(zip(self.roots, self.parts, strict=True))

    @cached_property
    def plan(self) -> Plan:
        return self.evaluator.plan(plans.wanted_of(self.wanted))

    def results(self) -> list[Any]:
        """Return what the interpreter carries for each root."""
        done = self.evaluator.run(self.plan, self.roots)
        return [self.evaluator.part(root, done, box) for root, box in self.wanted]

    def estimate(self) -> Estimate:
        """Return the first root's values and their budget."""
        return self.evaluator.interpreter.estimate(self.results()[0])

    def but(self, **changes: Any) -> "Tile":
        """Return the same boxes, with a changed evaluator."""
        return replace(self, evaluator=self.evaluator.but(**changes))

    def stored(self, node: Node, place: int = 0) -> Array:
        """Return a stored node in its own type, over the box of one of the roots."""
        evaluator, box = self.evaluator, self.parts[place]
        if not node.args:
            return evaluator.backend.read(node, box, evaluator.inputs)
        plain = Evaluator(evaluator.inputs, Values(evaluator.backend.xp), evaluator.backend)
        return _cropped(*plain.run(plain.plan({node: box}))[node], box).value


@dataclass(frozen=True, eq=False)
class Reducer(Generic[Result]):
    """A function that a device may compile: it gives arrays, and ignores the tile's place."""

    reduce: Callable[[Tile], Result]
    key: Hashable  # all that it depends on, but for the tile
    # Each other node that it evaluates, with the place of the root whose box it takes.
    others: tuple[tuple[Node, int], ...] = ()
    is_small: bool = True  # whether the results of many tiles can be held at once

    def __call__(self, tile: Tile) -> Result:
        return self.reduce(tile)


def _settled_results(tile: Tile) -> list[Any]:
    return [result.each(lambda array: array) for result in tile.results()]


_RESULTS = Reducer(_settled_results, _settled_results, is_small=False)


@dataclass(frozen=True, eq=False)
class Evaluator(Generic[Value]):
    inputs: Mapping[str, Array]
    interpreter: Interpreter[Value] = field(default_factory=Values)  # type: ignore[arg-type]
    backend: Backend = HOST
    known: Mapping[Node, tuple[Box, Value]] = field(default_factory=dict)
    # If given, it gains every value by its node's key, so that a variant is quick to evaluate.
    memo: dict[int, tuple[Box, Value]] | None = None
    advance: Callable[[float], object] = lambda share: None  # is told each tile's share of the work
    # The latest folded rows, which the next box along them needs too.
    _folds: dict[Any, Value] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Evaluator[Any]":
        return replace(self, **changes)

    def __call__(self, node: Node, box: Box | None = None) -> Value:
        """Return all that the interpreter carries for a box of a node, or for the whole of it."""
        box = boxes.whole(node.shape) if box is None else box
        with self.backend.settings():
            if (plan := self.plan({node: box})).largest <= self.backend.room.most:
                return self.part(node, self.run(plan), box)
            tiles = list(self.tiles((node,), (box,)))
            found = zip(tiles, self.backend.map(_RESULTS, tiles), strict=True)
            return self._assembled([(tile.parts[0], value) for tile, (value,) in found])

    def _assembled(self, pieces: list[tuple[Box, Value]], axis: int = 0) -> Value:
        if len(pieces) == 1:
            return pieces[0][1]
        groups = defaultdict(list)
        for box, value in pieces:
            groups[box[axis]].append((box, value))
        slabs = [self._assembled(group, axis + 1) for group in groups.values()]
        xp = self.backend.xp
        return self.interpreter.joined(slabs, lambda arrays: xp.concatenate(arrays, axis))

    def _recalled(self, node: Node, box: Box) -> tuple[Box, Value] | None:
        for found in (self.known.get(node), self.memo and self.memo.get(node.key)):
            if found and boxes.contains(found[0], box):
                return found
        return None

    def plan(self, wanted: Mapping[Node, Box]) -> Plan:
        picks = self.backend.xp is np
        if self.known or self.memo is not None:
            return Plan.of(wanted, lambda *part: self._recalled(*part) is not None, picks)
        # A test asks for the same ones again and again.
        key = picks, *wanted.items()
        return _recall.of_graph(wanted, key, lambda: Plan.of(wanted, picks=picks))

    def run(self, plan: Plan, kept: Sequence[Node] = ()) -> dict[Node, tuple[Box, Value]]:
        """Return the plan's roots, and `kept`. Any other value goes after its last use."""
        interpreter, memo = self.interpreter, self.memo
        readers = Counter(arg for parts in plan.operands.values() for arg, _ in parts)
        readers.update(kept)
        # First, since a twin of a known node may take its place in the memo.
        done: dict[Node, Any] = {n: self._recalled(n, plan.boxes[n]) for n in plan.known}
        for node, box in plan.boxes.items():
            parts = plan.operands.get(node)
            if node in plan.known:
                continue
            if parts is None:
                value = self._load(node, box)
            elif node.kind in VIEWS:
                args = [_cropped(done[arg][0], done[arg][1], part) for arg, part in parts]
                value = viewed(interpreter, node, box, args, [part for _, part in parts])
            else:
                value = interpreter.apply(node, [self.part(a, done, part) for a, part in parts])
            done[node] = box, value
            if memo is not None and volume(box) <= self.backend.room.most:
                memo[node.key] = box, value
            for arg, _ in parts or ():
                readers[arg] -= 1
                if not readers[arg]:
                    del done[arg]
        return done

    def _load(self, node: Node, box: Box) -> Value:
        if node.args and not volume(box):
            return self._empty(box)
        array = self.backend.read(node, box, self.inputs)
        # A view that is read element by element is loaded as its tensor would be.
        source = max(sources_of(node), key=lambda one: one.size) if node.args else node
        return self.interpreter.leaf(source if not source.args else _NOTHING, array)

    def _empty(self, box: Box) -> Value:
        return self.interpreter.leaf(_NOTHING, self.backend.xp.zeros(boxes.lengths(box)))

    def part(self, node: Node, done: Mapping[Node, tuple[Box, Value]], box: Box) -> Value:
        """Return a box of a value that `run` has made, in the interpreter's carrier."""
        x = _cropped(*done[node], box) if volume(box) else self._empty(box)
        carrier = self.interpreter.carrier
        return x if x.value.dtype == carrier else x._replace(value=widen(x.value, carrier))  # type: ignore[no-any-return]

    def tiles(
        self, roots: tuple[Node, ...], parts: tuple[Box, ...], share: float = 1.0
    ) -> Iterator[Tile]:
        """Yield tiles that cover a box of each root."""
        room, whole = self.backend.room, Tile(self, roots, parts)
        if whole.plan.largest <= room.best:
            self.advance(share)
            yield whole
            return
        panels = plans.tiles_of(roots, parts, room, self.plan)
        first, share = Tile(self, roots, panels[0]), share / len(panels)
        is_long = first.plan.largest > room.most and self._foldable(first.plan)
        for panel in panels:
            tile = Tile(self, roots, panel)
            if is_long and (ahead := self._with_long_rows(tile, share / 2)) is not self:
                yield from ahead.tiles(roots, panel, share / 2)
            else:
                self.advance(share)
                yield tile

    def _foldable(self, plan: Plan) -> list[Node]:
        """Return the reductions whose result can be held, and whose operands cannot."""
        most = self.backend.room.most
        return [
            node
            for node, box in plan.boxes.items()
            if node.kind in REDUCTIONS and volume(box) <= most and self.interpreter.can_fold(node)
            if any(volume(part) > most for _, part in plan.operands.get(node, ()))
        ]

    def _with_long_rows(self, tile: Tile, share: float) -> "Evaluator[Value]":
        """Return an evaluator that knows the tile's reductions of rows that are too long for it."""
        ahead, long = self, self._foldable(tile.plan)
        for node in long:
            box = tile.plan.boxes[node]
            if (found := self._folds.get(key := (self.interpreter, node, box))) is None:
                found = ahead._folded(node, tile.plan.operands[node], share / len(long))
                if len(self._folds) >= _FOLDS_KEPT:
                    self._folds.clear()
                self._folds[key] = found
            ahead = ahead.but(known={**ahead.known, node: (box, found)})
            if self.memo is not None:
                self.memo[node.key] = ahead.known[node]
        return ahead

    def _folded(self, node: Node, operands: list[tuple[Node, Box]], share: float) -> Value:
        # A product does much work for each element that it reads, so its pieces are larger.
        room, interpreter = self.backend.room, self.interpreter
        size = room.most if node.kind == "contract" else room.best
        pieces = list(plans.pieces_of(node, [box for _, box in operands], size))
        passing = self.but(memo=None)

        def tile(parts: tuple[Box, ...]) -> Tile:
            self.advance(share / len(pieces))
            made = Tile(passing, node.args, parts)
            ahead = passing._with_long_rows(made, 0.0)
            return made if ahead is passing else replace(made, evaluator=ahead)

        def partial(piece: Tile) -> Any:
            return piece.evaluator.interpreter.partial(node, piece.results())

        carry, tiles = None, (tile(parts) for _, parts in pieces)
        with self.backend.settings():
            if interpreter.merges:
                reducer = Reducer(partial, (node.key, interpreter.key([node])), is_small=False)
                for later in self.backend.map(reducer, tiles):
                    carry = later if carry is None else interpreter.merge(node, carry, later)
            else:
                results = self.backend.map(_RESULTS, tiles)
                for (start, _), args in zip(pieces, results, strict=True):
                    carry = interpreter.fold(node, args, start, carry)
            return interpreter.finish(node, carry)


def _cropped(held: Box, value: Any, box: Box) -> Any:
    return value if held == box else value.each(lambda array: boxes.cropped(array, held, box))


def deliver(take: Callable[[np.ndarray], object], array: Array) -> None:
    """`take(array)`: at once, or if JAX is tracing the array, when it has been computed."""
    if namespace(array) is np:
        take(array)
    else:
        AWAITED.get().append((take, array))
