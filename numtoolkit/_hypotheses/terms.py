"""The terms that a kernel walks in one loop, the tiles it cuts them into, and edits of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build
from numtoolkit._graph.nodes import LENGTH, Node, Origin, apply, broadcast, compact, number, walk
from numtoolkit._graph.primitives import IDENTITY, JOINS
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import inputs_of, subtracted_max, uncast
from numtoolkit._hypotheses.hypothesis import Edit, Hypothesis, with_operand
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.words import as_written, reduction_words

TILES = (64, 32, 128, 16, 256, 8, 512, 1024, 4, 2048, 4096)  # commonest first
POWERS_OF_TWO = tuple(2**power for power in range(1, 25))
# Picks terms by their position and their number, so that a model also suits a shorter row.
Mask: TypeAlias = Callable[[Node, Node], Node]


@dataclass(frozen=True)
class Terms:
    """Nodes that combine equally many terms, each along some of its axes.

    The `exp` of a softmax may stand for all the sums that its weights go into.
    """

    axes: Mapping[Node, Shape]
    length: int
    words: str
    origin: Origin | None
    prior: float = 0.0  # added to that of a fault in them

    def edited(
        self, edit: Callable[[Node, Shape], Node], detail: str, prior: float, **rest: Any
    ) -> Hypothesis:
        """Return the same edit at each node. It also gets the node's axes."""
        edits: dict[Node, Edit] = {
            node: lambda new, axes=axes: edit(new, axes) for node, axes in self.axes.items()
        }
        return Hypothesis(detail, edits, prior + self.prior, self.origin, **rest)

    def habits(self, tiles: Sequence[int], slip: str) -> tuple[Any, ...]:
        return tuple((slip, next(iter(self.axes)).op, len(self.axes), tile) for tile in tiles)


def terms_in(sample: Sample) -> list[Terms]:
    """Return each loop in which a kernel could take too few terms or too many."""
    if terms_in not in sample.cache:
        found = _along_rows(sample) if sample.rows else _of_each_line(sample)
        sample.cache[terms_in] = [terms for terms in found if terms.length]
    return sample.cache[terms_in]  # type: ignore[no-any-return]


def _along_rows(sample: Sample) -> Iterator[Terms]:
    """A fault is in every reduction of a kernel, or in one."""
    every = sample.reductions
    for group in dict.fromkeys([tuple(every), *((node,) for node in every)] if every else []):
        last, words, prior = group[-1], reduction_words(group), (len(group) > 1) / 4
        yield Terms(dict.fromkeys(group, last.axes), last.length, words, last.origin, prior)
        if len(last.axes) > 1 and len(group) == len(every):
            yield from _along_each_axis(group, words, 3)


def _along_each_axis(group: Sequence[Node], words: str, prior: float = 0.0) -> Iterator[Terms]:
    first = group[0]
    for place, axis in enumerate(first.axes):
        length = first.args[0].shape[axis]
        alike = (node for node in group if len(node.axes) == len(first.axes))
        axes = {n: (n.axes[place],) for n in alike if n.args[0].shape[n.axes[place]] == length}
        if length > 1 and (len(axes) > 1 or len(group) == 1):
            which = f" along its axis of {length:,}" if len(first.axes) > 1 else ""
            yield Terms(axes, length, words + which, first.origin, prior)


def _of_each_line(sample: Sample) -> Iterator[Terms]:
    kinds = ("reduce", "contract", "scatter")
    reductions: dict[int, list[Terms]] = {}
    for group in sample.sites(lambda node: node.kind in kinds and node in sample.carries_data):
        first = group[0]
        if any(subtracted_max(reader) for reader in sample.readers[first]):
            continue
        words = as_written(first) + (" and the others of its line" if group[1:] else "")
        for terms in _along_each_axis(group, words):
            if group == [first] and first.kind == "reduce":
                reductions.setdefault(terms.length, []).append(terms)
            yield terms
    for length, together in reductions.items():
        if len(together) > 1:
            axes = {node: own for terms in together for node, own in terms.axes.items()}
            yield Terms(axes, length, "each sum", together[0].origin, 0.25)
    for total, weights, _ in exponential_sums(sample):
        yield Terms({weights: total.axes}, total.length, "the softmax", total.origin)


def exponential_sums(sample: Sample) -> Iterator[tuple[Node, Node, Node]]:
    """Yield each `sum(exp(x - max(x)))`, with its `exp` and its subtraction."""
    for total in sample.nodes:
        if total.kind == "reduce" and total.op == "sum":
            weights = uncast(total.args[0])
            if weights.is_map("exp") and subtracted_max(shifted := uncast(weights.args[0])):
                yield total, weights, shifted


def picked(mask: Mask, terms: Node, axes: Shape) -> Node:
    """Return 1 at each position that the mask picks along some axes, and 0 elsewhere."""
    rows = Rows(terms.shape, axes)
    return mask(rows.positions(), rows.counted())


def without(mask: Mask, node: Node, axes: Shape) -> Node:
    """Return a node of `Terms` over those that the mask does not pick."""
    if node.is_map("exp"):
        return apply("where", picked(mask, node, axes), 0, node)
    place = min(range(2 if node.kind == "contract" else 1), key=lambda p: node.args[p].size)
    terms = node.args[place]
    kept = apply("where", picked(mask, terms, axes), IDENTITY[node.op], terms)
    return with_operand(node, place, kept)


def only(mask: Mask, node: Node, axes: Shape) -> Node:
    return without(lambda position, n: apply("not", mask(position, n)), node, axes)


def joined(node: Node, more: Node | float) -> Node:
    """Return a node of `Terms`, combined with a further partial result."""
    return apply(JOINS.get(node.op, "add"), node, more)


def reading(terms: Node, axes: Shape, loaded: Edit) -> Node:
    """Return the terms with what `loaded` gives for each tensor that they read along the axes."""
    varies, done = Rows(terms.shape, axes).varies, dict[Node, Node]()

    def is_read(node: Node) -> bool:
        return node.kind not in ("map", "cast") or not varies(node)

    for node in walk([terms := compact(terms)], stop=is_read):
        if is_read(node):
            done[node] = loaded(node) if varies(node) else node
        else:
            args = [done[arg] for arg in node.args]
            done[node] = apply(node.op, *args) if node.kind == "map" else args[0]
    return done[terms]


def divisions_by_length(nodes: Sequence[Node]) -> list[Node]:
    """Return the divisions by a row's length, or by a number made from it, such as n - 1."""
    divisions = (node for node in nodes if node.is_map("div") and not inputs_of(node.args[1]))
    return [node for node in divisions if any(n.name == LENGTH for n in walk(node.args[1:]))]


def tiles_within(length: int) -> list[int]:
    return [tile for tile in TILES if tile < length]


def partial_tiles(length: int) -> dict[int, list[int]]:
    """Return each number of elements that tiles leave over, with those tiles, smallest first."""
    return _by_count((length % tile, tile) for tile in POWERS_OF_TWO if tile < length)


def paddings(length: int) -> dict[int, list[int]]:
    """Return each number of elements that fills a last tile, with those tiles, smallest first."""
    tiles = (tile for tile in POWERS_OF_TWO if tile < max(2 * length, 2048))
    return _by_count((-length % tile, tile) for tile in tiles)


def _by_count(pairs: Iterator[tuple[int, int]]) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for count, tile in pairs:
        if count:
            found.setdefault(count, []).append(tile)
    return found


def padding(terms: Node, axes: Shape, tile: int) -> Node:
    """Return how many elements fill the last tile, as a number that follows a resizing."""
    return apply("mod", number(0) - Rows(terms.shape, axes).counted(), tile)


def padded_with_zeros(terms: Terms) -> Iterator[Hypothesis]:
    """Lanes past the row's end load zeros, which are harmless only if they stay zeros."""
    if any(node.kind != "reduce" for node in terms.axes) or all(
        node.op != "sum" or node.args[0].is_stored for node in terms.axes
    ):
        return
    detail = f"one more element, a zero, takes part in {terms.words}"
    yield terms.edited(partial(_with_zeros, 0), detail, 6)
    for extra, tiles in paddings(terms.length).items():
        detail = (
            f"the row is padded with zeros to {terms.length + extra:,}, a multiple of {tiles[0]}, "
            f"and they take part in {terms.words}"
        )
        habits = terms.habits(tiles, "padding")
        yield terms.edited(partial(_with_zeros, tiles[0]), detail, 5, habits=habits)


def _with_zeros(tile: int, node: Node, axes: Shape) -> Node:
    """Return a reduction that also takes the zeros that fill a tile, or with no tile, one."""
    (terms,) = node.args
    count = padding(terms, axes, tile) if tile else number(1)
    zero = reading(terms, axes, lambda x: number(0, x.ndim))
    lane = broadcast(zero, Rows(terms.shape, axes).reduced_shape)
    more = build.reduce(node.op, lane, [a for a in node.axes if a not in axes])  # type: ignore[arg-type]
    if node.op == "sum":
        return joined(node, count * more)
    return apply("where", count, joined(node, more), node)


def in_tiles(x: Node, axis: int, tile: int, fill: float, change: Edit) -> Node:
    """Return what `change` makes of `x` with `axis` split in two: the tile, and the place in it."""
    length = x.shape[axis]
    count = math.ceil(length / tile)
    padded = build.pad(x, axis, 0, count * tile - length, fill)
    split = build.reshape(padded, (*x.shape[:axis], count, tile, *x.shape[axis + 1 :]))
    merged = build.reshape(broadcast(change(split), split.shape), padded.shape)
    return build.sliced(merged, axis, slice(length))


def tile_maxima(scores: Node, axis: int, tile: int, running: Callable[[Node], Node]) -> Node:
    """Return, for each score, what `running` makes of the tiles' maxima at that score's tile."""
    return in_tiles(
        scores, axis, tile, -math.inf, lambda split: running(build.reduce("max", split, axis + 1))
    )
