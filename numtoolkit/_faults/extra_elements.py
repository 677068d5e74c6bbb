"""The kernel reduces over elements twice, or past the row's end."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, broadcast, compact
from numtoolkit._graph.primitives import SELECTIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, fault
from numtoolkit._hypotheses.paths import or_else
from numtoolkit._hypotheses.recovery import Subset, last, run, seams
from numtoolkit._hypotheses.terms import Terms, joined, only, padding, read_off, reading, terms_in
from numtoolkit._hypotheses.tiles import paddings, powers_of_two, tiles_within
from numtoolkit._hypotheses.variants import is_matrix_product
from numtoolkit._wording import counted

_TWICE = 4  # bits


@fault(
    "wrong",
    "Mask the terms themselves at the end of each row or part, and not only the loads.",
    can_hide=True,
)
def extra_elements(sample: Sample) -> Proposals:
    for terms in terms_in(sample):
        if any(node.op not in SELECTIONS for node in terms.axes):
            yield Family(_TWICE + 2, map(partial(_counted_twice, terms), _overlaps(terms.length)))
            if sample.rows is not None:
                yield Family(8, _last_repeated(terms))
        if all(node.kind in ("reduce", "contract") for node in terms.axes):
            yield Family(6, _past_the_end(sample, terms))
        if sample.rows is None:  # such as keys past the end, which lack a mask and not an identity
            yield from terms.padded_with_zeros()
    yield Family(_TWICE + 4, itertools.starmap(_counted_twice, read_off(sample, +1)))


def _counted_twice(terms: Terms, subset: Subset) -> Hypothesis:
    return terms.edited(
        lambda node, axes: joined(node, only(subset.mask, node, axes)),
        f"{subset.words} counted twice in {terms.words}{subset.reason}",
        _TWICE + subset.prior,
        fitted=subset.fitted,
        fix="Give each element to exactly one lane or tile.",
    )


def _overlaps(length: int) -> Iterator[Subset]:
    def moved_back(tile: int, p: Node, n: Node) -> Node:
        return apply("minimum", p >= n - tile, p < n - apply("mod", n, tile))

    yield from (run(0, 1, 2), last(1, length, 2))
    for tile in (tile for tile in powers_of_two(4, min(8192, length)) if length % tile):
        shared = f"that a last tile of {tile} shares with the one before"
        yield Subset(f"the {-length % tile} elements {shared} are", partial(moved_back, tile), 3)
        yield run(0, -length % tile, 4.5, ", as when the last tile wraps around")
    for tile in (1, *tiles_within(length // 2)):
        middles = {length // 2, math.ceil(length / 2 / tile) * tile}
        for start in sorted(middles | {middle - tile for middle in middles}):
            yield run(start, start + tile, 4, ", where two parts overlap")
        yield from (run(0, tile, 5), last(tile, length, 5)) if tile > 1 else ()
    for parts, width in itertools.product((3, 4, 8), (1, 8, 16, 32, 64)):
        if width < (size := math.ceil(length / parts)):
            yield seams(size, width, 5)


def _last_repeated(terms: Terms) -> Proposals:
    def repeating(tile: int, total: Node, axes: Shape) -> Node:
        final = only(last(1, terms.length).mask, total, axes)
        times = padding(total.args[0], axes, tile)
        if total.op in SELECTIONS:
            return total
        return joined(total, apply("pow" if total.op == "prod" else "mul", final, times))

    for extra, (tile, *_) in paddings(terms.length).items():
        reason = f"as by an index clamped to fill a tile of {tile}"
        detail = f"the last element is read {extra} more times in {terms.words}, {reason}"
        yield terms.edited(partial(repeating, tile), detail, 8)


def _past_the_end(sample: Sample, terms: Terms) -> Proposals:
    """What follows a row in memory is the next row; after the last row, it is unknown."""
    first, axes = next(iter(terms.axes.items()))
    is_one_run = axes == tuple(range(axes[0], axes[-1] + 1))
    if not is_one_run or is_matrix_product(first) or math.prod(first.args[0].shape[: axes[0]]) == 1:
        return
    reasons = {n: f", up to a multiple of {t[0]}" for n, t in paddings(terms.length).items()}
    reads = f"{terms.words} {'read' if sample.rows and len(terms.axes) > 1 else 'reads'}"
    for extra in (n for n in dict.fromkeys([*reasons, 1, 2, 3, 4]) if n <= terms.length):
        detail = f"{reads} {counted(extra, 'element')} past the row's end{reasons.get(extra, '')}"
        found = terms.edited(partial(_reading_on, extra), detail, 6, reads_unknown_memory=True)
        is_index = sample.rows and sample.problem.gives_positions
        yield found.also({sample.root: partial(_counting_on, extra, first)}) if is_index else found


def _of_next_row(node: Node, axes: Shape) -> Node:
    """Return the reduction of the next row's terms, with this row's totals and weights."""
    shape = Rows.of(node).shape

    def following(x: Node) -> Node:
        if compact(x).shape != shape or x.is_index:
            return x
        rows = build.reshape(x, (-1, *shape[axes[0] :]))
        return build.reshape(build.pad(rows, 0, -1, 1, math.nan), shape)

    return node.but(args=tuple(broadcast(reading(x, axes, following), x.shape) for x in node.args))


def _reading_on(extra: int, node: Node, axes: Shape) -> Node:
    return joined(node, only(lambda p, _: p < extra, _of_next_row(node, axes), axes))


def _counting_on(extra: int, selection: Node, index: Node) -> Node:
    """Return an argmax that points past the row's end when the extreme lies there."""
    rows, extreme = Rows.of(selection), _reading_on(extra, selection, selection.axes)
    keys = _of_next_row(selection, rows.axes).args[0]
    beyond = rows.counted() + rows.first(apply("equal", keys, extreme))
    return or_else(index, apply("where", apply("equal", extreme, math.nan), math.nan, beyond))
