"""The kernel reduces over elements twice, or past the row's end."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, broadcast, compact
from numtoolkit._graph.primitives import SELECTIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._hypotheses import subsets
from numtoolkit._hypotheses.hypothesis import Family, Fault, Hypothesis, Proposal
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.selections import or_else
from numtoolkit._hypotheses.subsets import Subset
from numtoolkit._hypotheses.terms import (
    POWERS_OF_TWO,
    Terms,
    joined,
    only,
    padded_with_zeros,
    padding,
    paddings,
    reading,
    terms_in,
    tiles_within,
)
from numtoolkit._hypotheses.variants import is_matrix_product
from numtoolkit._wording import counted

_TWICE = 4  # bits


def _propose(sample: Sample) -> Iterator[Proposal]:
    for terms in terms_in(sample):
        if any(node.op not in SELECTIONS for node in terms.axes):
            overlaps = partial(map, partial(_counted_twice, terms), _overlaps(terms.length))
            yield Family(_TWICE + 2, overlaps)
            if sample.rows is not None:
                yield Family(8, partial(_last_repeated, terms))
        if all(node.kind in ("reduce", "contract") for node in terms.axes):
            yield Family(6, partial(_past_the_end, sample, terms))
        if sample.rows is None:  # such as keys past the end, which lack a mask and not an identity
            yield from padded_with_zeros(terms)
    yield Family(_TWICE + 4, partial(_read_off, sample))


def _counted_twice(terms: Terms, subset: Subset, fitted: float = 0.0) -> Hypothesis:
    return terms.edited(
        lambda node, axes: joined(node, only(subset.mask, node, axes)),
        f"{subset.words} counted twice in {terms.words}{subset.reason}",
        _TWICE + subset.prior,
        fitted=fitted,
        fix="Give each element to exactly one lane or tile.",
    )


def _read_off(sample: Sample) -> Iterator[Hypothesis]:
    for total, subset, bits in subsets.matching(sample, +1):
        holding = (terms for terms in terms_in(sample) if terms.axes.get(total) == total.axes)
        yield from (_counted_twice(terms, subset, bits) for terms in holding)


def _overlaps(length: int) -> Iterator[Subset]:
    def moved_back(tile: int, p: Node, n: Node) -> Node:
        return apply("minimum", p >= n - tile, p < n - apply("mod", n, tile))

    yield from (subsets.run(0, 1, 2), subsets.last(1, length, 2))
    for tile in (tile for tile in POWERS_OF_TWO[1:12] if tile < length and length % tile):
        shared = f"that a last tile of {tile} shares with the one before"
        yield Subset(f"the {-length % tile} elements {shared} are", partial(moved_back, tile), 3)
        yield subsets.run(0, -length % tile, 4.5, ", as when the last tile wraps around")
    for tile in (1, *tiles_within(length // 2)):
        seams = {length // 2, math.ceil(length / 2 / tile) * tile}
        for start in sorted(seams | {seam - tile for seam in seams}):
            yield subsets.run(start, start + tile, 4, ", where two parts overlap")
        yield from (subsets.run(0, tile, 5), subsets.last(tile, length, 5)) if tile > 1 else ()
    for parts, width in itertools.product((3, 4, 8), (1, 8, 16, 32, 64)):
        if width < (size := math.ceil(length / parts)):
            yield subsets.seams(size, width, 5)


def _last_repeated(terms: Terms) -> Iterator[Hypothesis]:
    def repeating(tile: int, total: Node, axes: Shape) -> Node:
        final = only(subsets.last(1, terms.length).mask, total, axes)
        times = padding(total.args[0], axes, tile)
        if total.op in SELECTIONS:
            return total
        return joined(total, apply("pow" if total.op == "prod" else "mul", final, times))

    for extra, (tile, *_) in paddings(terms.length).items():
        detail = (
            f"the last element is read {extra} more times in {terms.words}, as by an index "
            f"clamped to fill a tile of {tile}"
        )
        yield terms.edited(partial(repeating, tile), detail, 8)


def _past_the_end(sample: Sample, terms: Terms) -> Iterator[Hypothesis]:
    """What follows a row in memory is the next row; after the last row, it is unknown."""
    first, axes = next(iter(terms.axes.items()))
    is_one_run = axes == tuple(range(axes[0], axes[-1] + 1))
    if not is_one_run or is_matrix_product(first) or math.prod(first.args[0].shape[: axes[0]]) == 1:
        return
    reasons = {n: f", up to a multiple of {t[0]}" for n, t in paddings(terms.length).items()}
    for extra in (n for n in dict.fromkeys([*reasons, 1, 2, 3, 4]) if n <= terms.length):
        detail = (
            f"{terms.words} {'read' if sample.rows and len(terms.axes) > 1 else 'reads'} "
            f"{counted(extra, 'element')} past the row's end{reasons.get(extra, '')}"
        )
        found = terms.edited(partial(_reading_on, extra), detail, 6, reads_unknown_memory=True)
        if sample.rows and sample.problem.gives_positions:
            index = partial(_counting_on, extra, first)
            found = replace(found, edits={**found.edits, sample.root: index})
        yield found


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


FAULT = Fault(
    "extra_elements",
    "wrong",
    "Mask the terms themselves at the end of each row or part, and not only the loads.",
    _propose,
    can_hide=True,
)
