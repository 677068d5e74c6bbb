"""Which box of each node some outputs need, what that costs, and how to cut it into tiles."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box, Span, volume
from numtoolkit._engine.memo import Memo
from numtoolkit._graph.nodes import Node, walk

IsKnown = Callable[[Node, Box], bool]
PRODUCTS_AN_ELEMENT = 64  # that BLAS does in the time of one elementwise op
_SPARSE = 4  # a view that takes less than one element in this many is read element by element
_SHORT_RUN = 512  # elements; to read a run of a tensor costs as much again as reading this many
_LEAST_CUT = 0.8  # the share of a tile's work that halving it may leave
_REPEATED, _REPEATED_TO_FIT = 1.08, 1.3  # the factor by which that may raise the work of all
_recall = Memo(256)


class Room(NamedTuple):
    """The elements of a tile's largest node: as many as is best, and as can be held at once."""

    best: int
    most: int


@dataclass(frozen=True, eq=False)
class Plan:
    boxes: dict[Node, Box]  # each node after its operands
    # The boxes that each node to compute takes. Any other is known, or is read from tensors.
    operands: dict[Node, list[tuple[Node, Box]]]
    known: set[Node]

    @classmethod
    def of(
        cls, wanted: Mapping[Node, Box], is_known: IsKnown | None = None, picks: bool = False
    ) -> "Plan":
        """With `picks`, a sparse view of tensors is read at its own elements."""
        asked, operands, known = dict(wanted), {}, set()
        order = itertools.count()
        # A node is taller than its operands, so all its readers have asked by the time it is met.
        pending = sorted((-node.height, next(order), node) for node in wanted)
        while pending:
            node = heapq.heappop(pending)[2]
            if is_known and is_known(node, asked[node]):
                known.add(node)
            elif node.args and volume(asked[node]):
                box = boxes.computed_box(node, asked[node])
                parts = boxes.operand_boxes(node, box)
                if picks and _is_sparse(node, asked[node], parts):
                    continue
                asked[node], operands[node] = box, parts
                for arg, part in parts:
                    if arg not in asked:
                        heapq.heappush(pending, (-arg.height, next(order), arg))
                    asked[arg] = boxes.joined(asked.get(arg, part), part)
        # In this order, few values are held at once.
        depth_first = walk(wanted, stop=lambda node: node not in operands)
        return cls({node: asked[node] for node in depth_first if node in asked}, operands, known)

    @cached_property
    def sizes(self) -> dict[Node, int]:
        """The elements of the nodes that take memory. A tensor that is only indexed takes none."""
        readers = self.operands.items()
        widened = {arg for node, parts in readers for arg, _ in parts[node.kind == "gather" :]}
        indexed = {parts[0][0] for node, parts in readers if node.kind == "gather"} - widened
        return {
            node: volume(box)
            for node, box in self.boxes.items()
            if node.kind != "permute" and node not in self.known
            if node.args or node not in indexed
        }

    @property
    def largest(self) -> int:
        return max(self.sizes.values(), default=0)

    @property
    def work(self) -> int:
        """The elements that must be made, with products and scattered reads counted as some."""
        products = (n * node.length for node, n in self.sizes.items() if node.kind == "contract")
        runs = (
            _runs(node, self.boxes[node]) for node in self.sizes if node.format and not node.args
        )
        extra = sum(products) // PRODUCTS_AN_ELEMENT + _SHORT_RUN * sum(runs)
        return sum(self.sizes.values()) + extra


def _is_sparse(node: Node, box: Box, parts: list[tuple[Node, Box]]) -> bool:
    if not node.is_stored or node.kind == "permute":
        return False
    return sum(volume(part) for _, part in parts) > _SPARSE * volume(box) + _SHORT_RUN


def _runs(tensor: Node, box: Box) -> int:
    """Return how many separate runs of memory a box takes, beyond the first."""
    cut = [axis for axis, span in enumerate(box) if len(span) < tensor.shape[axis]]
    return volume(box[: cut[-1]]) - 1 if cut and volume(box) else 0


def demands(root: Node, box: Box) -> dict[Node, Box]:
    """Return the box of each node that a box of `root` needs."""
    return Plan.of({root: box}).boxes


def work_of(root: Node, box: Box | None = None) -> int:
    return Plan.of({root: boxes.whole(root.shape) if box is None else box}).work


def wanted_of(parts: Iterable[tuple[Node, Box]]) -> dict[Node, Box]:
    """Return one box for each node, which holds all its parts that are not empty."""
    wanted: dict[Node, Box] = {}
    for node, box in parts:
        if volume(box):
            wanted[node] = boxes.joined(wanted.get(node, box), box)
    return wanted


class _Cut(NamedTuple):
    counts: list[int]  # of tiles along each axis
    plan: Plan  # of the first tile
    work_an_element: float


def tiles_of(
    roots: Sequence[Node], parts: Sequence[Box], room: Room, plan: Callable[[dict[Node, Box]], Plan]
) -> list[tuple[Box, ...]]:
    """Return each tile's box of each root. Some of a tile's boxes may be empty, but not all."""

    def cut(counts: list[int]) -> _Cut:
        wanted = wanted_of(zip(roots, _tile(parts, counts, [0] * len(counts)), strict=True))
        first = plan(wanted)
        return _Cut(counts, first, first.work / max(sum(map(volume, wanted.values())), 1))

    uncut = cut([1] * max(map(len, parts)))
    # Planning can take longer than a pass, so graphs with the same boxes share their counts.
    nodes = ((n.kind, n.axes, box, n in uncut.plan.known) for n, box in uncut.plan.boxes.items())
    counts = _recall(hash((room, *parts, *nodes)), lambda: _halved(uncut, room, cut))
    every = (_tile(parts, counts, place) for place in itertools.product(*map(range, counts)))
    return [tile for tile in every if any(map(volume, tile))]


def _halved(now: _Cut, room: Room, cut: Callable[[list[int]], _Cut]) -> list[int]:
    """Return the counts after halving tiles, again and again, where that repeats least work."""
    while now.plan.largest > room.best:
        counts, work = now.counts, now.plan.work
        finer = (cut([*counts[:a], 2 * n, *counts[a + 1 :]]) for a, n in enumerate(counts))
        useful = [one for one in finer if one.plan.work < _LEAST_CUT * work]
        best = min(useful, key=lambda one: one.work_an_element, default=None)
        # Long operands of a product are folded, and only a result that is too large must be cut.
        is_over = any(node.args and n > room.most for node, n in now.plan.sizes.items())
        allowed = _REPEATED_TO_FIT if is_over else _REPEATED
        if best is None or best.work_an_element > allowed * now.work_an_element:
            break
        now = best
    return now.counts


def _tile(parts: Sequence[Box], counts: Sequence[int], place: Sequence[int]) -> tuple[Box, ...]:
    def along(span: Span, count: int, index: int) -> Span:
        step = math.ceil(len(span) / count)
        return span[index * step : (index + 1) * step]

    # A root with fewer axes goes with the first tile along those that it lacks.
    return tuple(
        (range(0),) if any(place[len(box) :]) else tuple(map(along, box, counts, place))
        for box in parts
    )


def pieces_of(
    reduction: Node, operands: Sequence[Box], elements: int
) -> Iterator[tuple[int, tuple[Box, ...]]]:
    """Yield runs of a reduction's rows, in order: each one's start, and its operands' boxes."""
    row = tuple(reduction.args[0].shape[axis] for axis in reduction.axes)
    length = elements * reduction.length // max(map(volume, operands))
    for run in boxes.pieces(boxes.whole(row), length):
        cut = dict(zip(reduction.axes, run, strict=True))
        parts = tuple(tuple(cut.get(a, span) for a, span in enumerate(box)) for box in operands)
        yield boxes.offset_of(row, [span[0] for span in run]), parts
