"""Cut several stages into tiles at once, so that each tile makes what they share only once."""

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
from numtoolkit._engine.programs.compiling import described, numbered, structure
from numtoolkit._program.stages import Stage
from numtoolkit._program.structure import unviewed

_LEAST_CUT = 0.8  # the share of a tile's work that halving it may leave
_REPEATED, _REPEATED_TO_FIT = 1.1, 1.3  # the factor by which that may raise the work of all
_recall = memo(64)


class Room(NamedTuple):
    """The elements of a tile's largest stage: as many as is best, and as can be held at once."""

    best: int
    most: int


@dataclass(frozen=True, eq=False)
class Tile:
    """It holds no stage, and so no tensor."""

    parts: tuple[Box, ...]  # of each root; some may be empty
    fits: bool
    kind: Hashable  # equal for tiles that differ only in `starts`
    leaves: tuple[int, ...]  # those that it reads, by their place in a walk of the roots
    starts: np.ndarray  # of its boxes of them, one after another

    def wanted(self, roots: Sequence[Stage]) -> dict[Stage, Box]:
        return _wanted(roots, self.parts)


class _Cost(NamedTuple):
    work_an_element: float
    work: int
    largest: int
    counts: list[int]


def tiles_of(roots: Sequence[Stage], room: Room) -> list[Tile]:
    """Planning takes longer than a GPU's work, so programs of one structure share a plan."""
    order = numbered(roots)
    key = structure(order), tuple(map(order.get, roots)), tuple(map(_places, order)), room
    return _recall(key, lambda: _plan(roots, room))  # type: ignore[no-any-return]


def _places(stage: Stage) -> Hashable:
    """The only values that boxes depend on."""
    index = unviewed(stage.args[1]).value if stage.kind == "gather" else None
    if isinstance(index, np.ndarray):
        return hashlib.sha256(index.tobytes()).digest()
    return stage.value if stage.kind == "positions" else None


def _plan(roots: Sequence[Stage], room: Room) -> list[Tile]:
    counts, tiles, order = _counts(roots, room), [], numbered(roots)
    kinds: dict[Hashable, Hashable] = {}
    for place in itertools.product(*map(range, counts)):
        parts = _parts(roots, counts, place)
        if wanted := _wanted(roots, parts):
            asked = joint_demands(wanted)
            leaves = [stage for stage in asked if not stage.args and stage.kind != "number"]
            ends = [r in wanted and (order[r], boxes.slices(wanted[r], asked[r])) for r in roots]
            kind: Hashable = described(asked, leaves), repr(ends)
            starts = np.array([part.start for leaf in leaves for part in asked[leaf]], np.int64)
            fits, kind = max(boxes.sizes(asked)) <= room.most, kinds.setdefault(kind, kind)
            tiles.append(Tile(parts, fits, kind, tuple(order[leaf] for leaf in leaves), starts))
    return tiles


def _counts(roots: Sequence[Stage], room: Room) -> list[int]:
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


def _parts(roots: Sequence[Stage], counts: Sequence[int], place: Sequence[int]) -> tuple[Box, ...]:
    def along(length: int, count: int, index: int) -> range:
        step = math.ceil(length / count)
        return range(length)[index * step : (index + 1) * step]

    # A root with fewer axes goes with the first tile along those that it lacks.
    return tuple(
        (range(0),) if any(place[root.ndim :]) else tuple(map(along, root.shape, counts, place))
        for root in roots
    )


def _wanted(roots: Sequence[Stage], parts: Sequence[Box]) -> dict[Stage, Box]:
    return {root: box for root, box in zip(roots, parts, strict=True) if boxes.volume(box)}
