"""Tiles are of one kind if they differ only in place, and then one compiled program serves them."""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numtoolkit._engine import boxes, plans
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import Tile
from numtoolkit._engine.memo import Memo
from numtoolkit._engine.plans import Plan
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.structure import unviewed

# XLA takes minutes over an unrolled loop, or overflows its stack. Op by op, each iteration reuses
# the kernels of the first.
_MOST_NODES = 500
_recall = Memo(4096)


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

    def kind_of(self, tile: Tile) -> Kind:
        known = [(self.numbers.get(node), box) for node, (box, _) in tile.evaluator.known.items()]
        return _recall((self.key, self._places, tile.parts, *known), lambda: self._planned(tile))  # type: ignore[no-any-return]

    def _planned(self, tile: Tile) -> Kind:
        own = list(zip(tile.roots, tile.parts, strict=True))
        others = [(node, tile.parts[place]) for node, place in self.others]
        further = Plan.of(plans.wanted_of([n for n, _ in others], [box for _, box in others]))
        numbers, leaves, facts = self.numbers, dict[Node, Box](), list[Hashable]()
        for plan in (tile.plan, further):
            for node, box in plan.boxes.items():
                if not (node.args or node.kind == "number" or node in plan.known):
                    leaves[node] = boxes.joined(leaves.get(node, box), box)
        for plan, wanted in ((tile.plan, own), (further, others)):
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


def numbered(roots: tuple[Node, ...], others: tuple[tuple[Node, int], ...]) -> Numbered:
    # A cache must not keep a function's weights alive.
    has_tensors = any(node.has_constants for node in (*roots, *(node for node, _ in others)))
    return Numbered(roots, others) if has_tensors else _cached(roots, others)


_cached = lru_cache(256)(Numbered)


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
