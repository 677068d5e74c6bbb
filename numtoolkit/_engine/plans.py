"""Which box of each node some outputs need, what that costs, and how to cut it into tiles."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box, Span, volume
from numtoolkit._engine.memo import Memo
from numtoolkit._graph.nodes import REDUCTIONS, Node, walk

IsKnown: TypeAlias = Callable[[Node, Box], bool]
_PRODUCTS_AN_ELEMENT = 64  # that BLAS does in the time of one elementwise op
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
        extra = sum(products) // _PRODUCTS_AN_ELEMENT + _SHORT_RUN * sum(runs)
        return sum(self.sizes.values()) + extra

    def long_reductions(self, most: int) -> list[Node]:
        """Return those whose result can be held, and whose operands cannot."""
        return [
            node
            for node, box in self.boxes.items()
            if node.kind in REDUCTIONS and volume(box) <= most
            if any(volume(part) > most for _, part in self.operands.get(node, ()))
        ]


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


class _Cost(NamedTuple):
    work_an_element: float
    inner_counts: list[int]  # of equal costs, the cut along an outer axis comes first
    plan: Plan


def counts_of_tiles(
    roots: Sequence[Node], parts: Sequence[Box], room: Room, plan: Callable[[dict[Node, Box]], Plan]
) -> list[int]:
    """Return how many tiles to make along each axis, of all the roots at once.

    The first tile is halved again and again, along the axis where that repeats least work.
    """

    def first_tile(counts: list[int]) -> _Cost:
        wanted = wanted_of(zip(roots, _tile(parts, counts, [0] * len(counts)), strict=True))
        made = plan(wanted)
        return _Cost(made.work / max(sum(map(volume, wanted.values())), 1), counts[::-1], made)

    now = first_tile([1] * max(map(len, parts)))
    # Planning can take longer than a pass, so graphs with the same boxes share their counts.
    nodes = (
        (node.kind, node.axes, box, node in now.plan.known) for node, box in now.plan.boxes.items()
    )
    return list(_recall(hash((room, *parts, *nodes)), lambda: _halved(now, room, first_tile)))


def _halved(now: _Cost, room: Room, first_tile: Callable[[list[int]], _Cost]) -> list[int]:
    axes = range(len(now.inner_counts))
    while now.plan.largest > room.best:
        counts, work = now.inner_counts[::-1], now.plan.work
        finer = (first_tile([n << (a == axis) for a, n in enumerate(counts)]) for axis in axes)
        useful = [one for one in finer if one.plan.work < _LEAST_CUT * work]
        best = min(useful, key=lambda one: one[:2], default=None)
        # Long operands of a product are folded, and only a result that is too large must be cut.
        is_over = any(node.args and n > room.most for node, n in now.plan.sizes.items())
        allowed = _REPEATED_TO_FIT if is_over else _REPEATED
        if best is None or best.work_an_element > allowed * now.work_an_element:
            break
        now = best
    return now.inner_counts[::-1]


def tiles_of(parts: Sequence[Box], counts: Sequence[int]) -> list[tuple[Box, ...]]:
    """Return each tile's box of each root. Some of a tile's boxes may be empty, but not all."""
    every = (_tile(parts, counts, place) for place in itertools.product(*map(range, counts)))
    return [tile for tile in every if any(map(volume, tile))]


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
) -> list[tuple[int, tuple[Box, ...]]]:
    """Return runs of a reduction's rows, in order: each one's start, and its operands' boxes."""
    axes = reduction.axes
    row = tuple(reduction.args[0].shape[axis] for axis in axes)
    wanted = max(elements * reduction.length // max(map(volume, operands)), 1)
    steps = boxes.lengths(boxes.around(row, [0] * len(row), wanted))
    cuts = ([range(n)[i : i + s] for i in range(0, n, s)] for n, s in zip(row, steps, strict=True))

    def piece(spans: tuple[range, ...]) -> tuple[int, tuple[Box, ...]]:
        cut = dict(zip(axes, spans, strict=True))
        parts = tuple(tuple(cut.get(a, span) for a, span in enumerate(box)) for box in operands)
        return boxes.offset_of(row, [span.start for span in spans]), parts

    return list(map(piece, itertools.product(*cuts)))
