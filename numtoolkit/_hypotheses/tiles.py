"""The tiles that a kernel cuts a row into, and what an online softmax knows in each."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, broadcast
from numtoolkit._graph.structure import subtracted_max, uncast

TILES = (64, 32, 128, 16, 256, 8, 512, 1024, 4, 2048, 4096)  # commonest first


def tiles_within(length: int) -> list[int]:
    return [tile for tile in TILES if tile < length]


def powers_of_two(start: int, stop: int) -> list[int]:
    """Return those in range(start, stop)."""
    return [1 << power for power in range(stop.bit_length()) if start <= 1 << power < stop]


def remainders(length: int, tiles: list[int]) -> dict[int, list[int]]:
    """Return each number of elements that some of the tiles leave over, with those tiles."""
    counts = filter(None, (length % tile for tile in tiles))
    return {count: [tile for tile in tiles if length % tile == count] for count in counts}


def paddings(length: int) -> dict[int, list[int]]:
    """Return each number of elements that fills a last tile, with those tiles, smallest first."""
    return remainders(-length, powers_of_two(2, max(2 * length, 2048)))


def in_tiles(x: Node, axis: int, tile: int, fill: float, change: Callable[[Node], Node]) -> Node:
    """Return what `change` makes of `x` with `axis` split in two: the tile, and the place in it."""
    padded = build.pad(x, axis, 0, -x.shape[axis] % tile, fill)
    split = build.reshape(padded, (*x.shape[:axis], -1, tile, *x.shape[axis + 1 :]))
    merged = build.reshape(broadcast(change(split), split.shape), padded.shape)
    return build.sliced(merged, axis, slice(x.shape[axis]))


class ExpSum(NamedTuple):
    """`total` is the sum of `weights`, which are `exp(scores - top)`."""

    total: Node
    weights: Node
    scores: Node
    top: Node

    def maxima(self, tile: int, running: Callable[[int, Node], Node]) -> Node:
        """Return, for each score, what `running(axis, maxima)` gives at that score's tile."""
        axis = self.total.axis

        def of_tiles(split: Node) -> Node:
            return running(axis, build.reduce("max", split, axis + 1))

        return in_tiles(self.scores, axis, tile, -math.inf, of_tiles)


def so_far(axis: int, maxima: Node) -> Node:
    return build.scan("max", maxima, axis)


def exp_sums(nodes: Iterable[Node]) -> Iterator[ExpSum]:
    """Yield each `sum(exp(x - max(x)))`."""
    for total in (node for node in nodes if node.kind == "reduce" and node.op == "sum"):
        weights = uncast(total.args[0])
        if weights.is_map("exp") and subtracted_max(shifted := uncast(weights.args[0])):
            yield ExpSum(total, weights, *shifted.args)
