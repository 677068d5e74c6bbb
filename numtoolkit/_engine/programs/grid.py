"""Cut several nodes into tiles at once, so that each tile makes what they share only once."""

import hashlib
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.memo import memo
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box, joint_demands
from numtoolkit._engine.programs.compiling import can_compile, described, numbered, structure
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import integer_nodes, unviewed

_LEAST_CUT = 0.8  # the share of a tile's work that halving it may leave
_REPEATED, _REPEATED_TO_FIT = 1.1, 1.3  # the factor by which that may raise the work of all
_recall = memo(64)


class Room(NamedTuple):
    """The elements of a tile's largest node: as many as is best, and as can be held at once."""

    best: int
    most: int
    is_compiled: bool = False


@dataclass(frozen=True, eq=False)
class Kind:
    """What tiles have in common if they differ only in place, so that one program serves them."""

    key: Hashable
    leaves: tuple[int, ...]  # those that it reads, by their place in a walk of the roots


@dataclass(frozen=True, eq=False)
class Tile:
    """It holds no node, and so no tensor."""

    parts: tuple[Box, ...]  # of each root; some may be empty
    fits: bool
    kind: Kind | None = None  # None unless it is to be compiled
    starts: tuple[int, ...] = ()  # of its boxes of the leaves, one after another

    def wanted(self, roots: Sequence[Node]) -> dict[Node, Box]:
        return _wanted(roots, self.parts)


class _Cost(NamedTuple):
    work_an_element: float
    work: int
    largest: int
    counts: list[int]


def tiles_of(roots: Sequence[Node], room: Room) -> list[Tile]:
    """Planning takes longer than a GPU's work, so programs of one structure share a plan."""
    order = numbered(roots)
    key = structure(order), tuple(map(order.get, roots)), tuple(map(_places, order)), room
    return _recall(key, lambda: _plan(roots, room))  # type: ignore[no-any-return]


def _places(node: Node) -> Hashable:
    """The only values that boxes depend on."""
    index = unviewed(node.args[1]).value if node.kind == "gather" else None
    if isinstance(index, np.ndarray):
        return hashlib.sha256(index.tobytes()).digest()
    return node.value if node.kind == "positions" else None


def _plan(roots: Sequence[Node], room: Room) -> list[Tile]:
    counts, order = _counts(roots, room), numbered(roots)
    compiles = room.is_compiled and can_compile(order, integer_nodes(order))
    kinds: dict[Hashable, Kind] = {}

    def tile(parts: tuple[Box, ...]) -> Tile:
        asked = joint_demands(wanted := _wanted(roots, parts))
        fits = max(boxes.sizes(asked)) <= room.most
        if not (fits and compiles):
            return Tile(parts, fits)
        leaves = [node for node in asked if not node.args and node.kind != "number"]
        ends = [r in wanted and (order[r], boxes.slices(wanted[r], asked[r])) for r in roots]
        key = described(asked, leaves), repr(ends)
        kind = kinds.setdefault(key, Kind(key, tuple(order[leaf] for leaf in leaves)))
        return Tile(parts, fits, kind, tuple(part.start for s in leaves for part in asked[s]))

    every = (_parts(roots, counts, place) for place in itertools.product(*map(range, counts)))
    return [tile(parts) for parts in every if any(map(boxes.volume, parts))]


def _counts(roots: Sequence[Node], room: Room) -> list[int]:
    """Of tiles along each axis. The first is halved again and again, where that repeats least."""

    def first_tile(counts: list[int]) -> _Cost:
        wanted = _wanted(roots, _parts(roots, counts, [0] * len(counts)))
        work = boxes.work(asked := joint_demands(wanted))
        each = work / sum(map(boxes.volume, wanted.values()))
        return _Cost(each, work, max(boxes.sizes(asked)), counts)

    axes = range(max(root.ndim for root in roots))
    now = first_tile([1 for _ in axes])
    while now.largest > room.best:
        finer = (first_tile([n << (a == axis) for a, n in enumerate(now.counts)]) for axis in axes)
        best = min((one for one in finer if one.work < _LEAST_CUT * now.work), default=None)
        allowed = _REPEATED_TO_FIT if now.largest > room.most else _REPEATED
        if best is None or best.work_an_element > allowed * now.work_an_element:
            break
        now = best
    return now.counts


def _parts(roots: Sequence[Node], counts: Sequence[int], place: Sequence[int]) -> tuple[Box, ...]:
    def along(length: int, count: int, index: int) -> range:
        step = math.ceil(length / count)
        return range(length)[index * step : (index + 1) * step]

    # A root with fewer axes goes with the first tile along those that it lacks.
    return tuple(
        (range(0),) if any(place[root.ndim :]) else tuple(map(along, root.shape, counts, place))
        for root in roots
    )


def _wanted(roots: Sequence[Node], parts: Sequence[Box]) -> dict[Node, Box]:
    return {root: box for root, box in zip(roots, parts, strict=True) if boxes.volume(box)}
