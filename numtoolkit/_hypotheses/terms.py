"""The terms that a kernel walks in one loop, and edits that take fewer of them or more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, Origin, apply, broadcast, compact, number, walk
from numtoolkit._graph.primitives import IDENTITY, JOINS
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import subtracted_max
from numtoolkit._hypotheses.hypothesis import Edit, Hypothesis, reduction_words, with_operand
from numtoolkit._hypotheses.recovery import Mask, Subset, matching, sums_of
from numtoolkit._hypotheses.sample import Sample, alone_and_together
from numtoolkit._hypotheses.tiles import exp_sums, paddings


class Terms(NamedTuple):
    """Nodes that combine equally many terms, each along some of its axes.

    The `exp` of a softmax may stand for all the sums that its weights go into.
    """

    axes: Mapping[Node, Shape]
    length: int
    words: str
    origin: Origin | None
    prior: float = 0.0  # added to that of a fault in them

    def edited(
        self, edit: Edit, detail: str, prior: float, tiles: Sequence[int] = (), **rest: Any
    ) -> Hypothesis:
        """Return the same edit at each node, with its `axes`. `tiles` would give it in a loop."""
        edits = {node: partial(edit, axes=axes) for node, axes in self.axes.items()}
        habits = tuple((next(iter(edits)).op, len(edits), tile) for tile in tiles)
        return Hypothesis(detail, edits, prior + self.prior, self.origin, habits=habits, **rest)

    def padded_with_zeros(self) -> Iterator[Hypothesis]:
        """Lanes past the row's end load zeros, which are harmless only if they stay zeros."""
        is_changed = any(node.op == "sum" and not node.args[0].is_stored for node in self.axes)
        if is_changed and all(node.kind == "reduce" for node in self.axes):
            detail = f"one more element, a zero, takes part in {self.words}"
            yield self.edited(partial(_with_zeros, 0), detail, 6)
            take_part = f"take part in {self.words}"
            for extra, tiles in paddings(self.length).items():
                size = f"{self.length + extra:,}, a multiple of {tiles[0]}"
                detail = f"the row is padded with zeros to {size}, and they {take_part}"
                yield self.edited(partial(_with_zeros, tiles[0]), detail, 5, tiles)


def terms_in(sample: Sample) -> list[Terms]:
    """Return each loop in which a kernel could take too few terms or too many."""
    if terms_in not in sample.cache:
        found = _along_rows(sample) if sample.rows else _of_each_line(sample)
        sample.cache[terms_in] = [terms for terms in found if terms.length]
    return sample.cache[terms_in]  # type: ignore[no-any-return]


def _along_rows(sample: Sample) -> Iterator[Terms]:
    """A fault is in every reduction of a kernel, which comes first, or in one."""
    for site in reversed(alone_and_together(sample.reductions)):
        last, words, prior = site[-1], reduction_words(site), (len(site) > 1) / 4
        yield Terms(dict.fromkeys(site, last.axes), last.length, words, last.origin, prior)
        if len(last.axes) > 1 and len(site) == len(sample.reductions):
            yield from _along_each_axis(site, words, 3)


def _along_each_axis(site: Sequence[Node], words: str, prior: float = 0.0) -> Iterator[Terms]:
    first = site[0]
    for place, axis in enumerate(first.axes):
        length = first.args[0].shape[axis]
        alike = (node for node in site if len(node.axes) == len(first.axes))
        axes = {n: (n.axes[place],) for n in alike if n.args[0].shape[n.axes[place]] == length}
        if length > 1 and (len(axes) > 1 or len(site) == 1):
            which = f" along its axis of {length:,}" if len(first.axes) > 1 else ""
            yield Terms(axes, length, words + which, first.origin, prior)


def _of_each_line(sample: Sample) -> Iterator[Terms]:
    kinds = ("reduce", "contract", "scatter")
    reductions: dict[int, list[Terms]] = {}
    for site in sample.sites(lambda node: node.kind in kinds and node in sample.carries_data):
        first = site[0]
        if any(subtracted_max(reader) for reader in sample.readers[first]):
            continue
        words = f"{site} and the others of its line" if site[1:] else str(site)
        for terms in _along_each_axis(site, words):
            if len(site) == 1 and first.kind == "reduce":
                reductions.setdefault(terms.length, []).append(terms)
            yield terms
    for length, together in reductions.items():
        if len(together) > 1:
            axes = {node: own for terms in together for node, own in terms.axes.items()}
            yield Terms(axes, length, "each sum", together[0].origin, 0.25)
    for total, weights, *_ in exp_sums(sample.nodes):
        yield Terms({weights: total.axes}, total.length, "the softmax", total.origin)


def read_off(sample: Sample, sign: int) -> Iterator[tuple[Terms, Subset]]:
    """Yield the subsets that a sum's recovered values are off by, `sign` times, in each loop."""
    for total in sums_of(sample) if sample.has_whole_rows else ():
        loops = [terms for terms in terms_in(sample) if terms.axes.get(total) == total.axes]
        for subset in matching(sample, total, sign) if total.length > 1 else ():
            yield from ((terms, subset) for terms in loops)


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


def reading(terms: Node, axes: Shape, loaded: Callable[[Node], Node]) -> Node:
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


def padding(terms: Node, axes: Shape, tile: int) -> Node:
    """Return how many elements fill the last tile, as a number that follows a resizing."""
    return apply("mod", number(0) - Rows(terms.shape, axes).counted(), tile)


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
