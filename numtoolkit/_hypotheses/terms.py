"""The terms of a sum, a product of matrices or a softmax, and ways to take only some of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, Origin, apply, broadcast
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.structure import subtracted_max, uncast
from numtoolkit._hypotheses.programs.change import Edit, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written

TILES = (64, 32, 128, 16, 256, 8, 512, 1024, 4, 2048, 4096)  # commonest first
Count = Callable[..., Node]  # from a term's position, how many times it counts


@dataclass(frozen=True)
class Terms:
    """Nodes that combine terms along axes of one length, and that a kernel walks in one loop."""

    axes: dict[Node, int]
    length: int
    words: str
    origin: Origin | None

    def counted(self, count: Count) -> dict[Node, Edit]:
        return {node: _counted(axis, count) for node, axis in self.axes.items()}


def _counted(axis: int, count: Count) -> Edit:
    def edit(node: Node) -> Node:
        if node.is_map("exp"):
            return node * count(build.positions(node.shape[axis], axis, node.ndim))
        place = min(range(1 + (node.kind == "contract")), key=lambda p: node.args[p].size)
        terms = node.args[place]
        times = count(build.positions(terms.shape[axis], axis, terms.ndim))
        kept = terms * times if node.op in ("sum", "dot") else terms
        return with_operand(node, place, apply("where", times, kept, IDENTITY[node.op]))

    return edit


def terms_of_sums(sampled: SampledOutput) -> Iterator[Terms]:
    singles = []
    kinds = ("reduce", "contract", "scatter")
    for group in sampled.sites(lambda s: s.kind in kinds and s in sampled.carries_data):
        first = group[0]
        if any(subtracted_max(reader) for reader in sampled.readers[first]):
            continue
        for place, axis in enumerate(first.axes):
            length = first.args[0].shape[axis]
            axes = {s: s.axes[place] for s in group if len(s.axes) == len(first.axes)}
            axes = {s: own for s, own in axes.items() if s.args[0].shape[own] == length}
            if length == 1 or len(axes) == 1 < len(group):
                continue
            which = f", along its axis of {length:,}," * (len(first.axes) > 1)
            words = (
                f"{as_written(first)}{', like the others of its line,' * (len(axes) > 1)}{which}"
            )
            terms = Terms(axes, length, words, first.origin)
            singles += [terms] * (len(group) == 1 and first.kind == "reduce")
            yield terms
    for length in {terms.length for terms in singles}:
        together = [terms for terms in singles if terms.length == length]
        if len(together) > 1:
            axes = {node: axis for terms in together for node, axis in terms.axes.items()}
            yield Terms(axes, length, "each sum", together[0].origin)
    for total, weights, _ in exponential_sums(sampled):
        length = weights.shape[total.axis]
        yield Terms({weights: total.axis}, length, "the softmax", total.origin)


def exponential_sums(sampled: SampledOutput) -> Iterator[tuple[Node, Node, Node]]:
    """Each `sum(exp(x - max(x)))`, with its `exp` and its subtraction."""
    for total in sampled.nodes:
        if total.kind == "reduce" and total.op == "sum" and len(total.axes) == 1:
            weights = uncast(total.args[0])
            if weights.is_map("exp") and subtracted_max(shifted := uncast(weights.args[0])):
                yield total, weights, shifted


def tiles_within(length: int) -> list[int]:
    return [tile for tile in TILES if tile < length]


def in_tiles(x: Node, axis: int, tile: int, fill: float, change: Edit) -> Node:
    """`change` gets `x` with `axis` split in two: the tile, and the place within it."""
    length = x.shape[axis]
    count = math.ceil(length / tile)
    padded = build.pad(x, axis, 0, count * tile - length, fill)
    split = build.reshape(padded, (*x.shape[:axis], count, tile, *x.shape[axis + 1 :]))
    merged = build.reshape(broadcast(change(split), split.shape), padded.shape)
    return build.sliced(merged, axis, slice(length))


def tile_maxima(scores: Node, axis: int, tile: int, running: Callable[[Node], Node]) -> Node:
    """For each score, what `running` makes of the maxima of the tiles, at that score's tile."""
    return in_tiles(
        scores, axis, tile, -math.inf, lambda split: running(build.reduce("max", split, axis + 1))
    )
