"""The kernel reduces over elements twice, or past the row's end."""

import functools
import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._graph import build
from numtoolkit._graph.formulas import COUNT, POSITION, FormulaNode, step
from numtoolkit._graph.nodes import Node, apply, broadcast, number, walk
from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._hypotheses import masks, selections, subsets
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import TILES, Terms, terms_of_sums, tiles_within
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis


def _and_also(reduction: FormulaNode, others: FormulaNode, mask: FormulaNode) -> FormulaNode:
    """`reduction`, joined with the reduction `others` over the elements that `mask` picks."""
    return step(masks.JOIN[reduction.op], reduction, masks.without(others, step("equal", mask, 0)))


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if sampled.reductions and sampled.length:
        yield from _counted_twice(sampled)
        yield from _last_repeated(sampled)
        yield from _read_past_the_end(sampled)


def _totals(sampled: SampledProblem) -> list[FormulaNode]:
    return [node for node in sampled.reductions if node.op in ACCUMULATIONS]


def _counted_twice(sampled: SampledProblem) -> Iterator[Hypothesis]:
    length = sampled.length
    totals = _totals(sampled)
    usual = [subsets.run_of_elements(0, 1, guessed=2), subsets.last_elements(1, length, guessed=2)]
    usual += _overlaps(length)
    for total in totals:
        fitted = subsets.matching_subsets(sampled, total, +1) if total.op != "prod" else ()
        for subset in (*usual, *fitted):
            for group in dict.fromkeys([(total,), tuple(totals)]):
                twice = functools.partial(
                    lambda node, mask: _and_also(node, node, mask), mask=subset.mask
                )
                yield Hypothesis(
                    f"{subset.words} {'is' if subset.size == 1 else 'are'} counted twice in "
                    f"{reduction_words(group)}",
                    masks.change_each(sampled.formula, group, twice),
                    4,
                    subset.guessed,
                    fix="Give each element to exactly one lane or tile.",
                )


def _overlaps(length: int) -> Iterator[subsets.Subset]:
    """A last tile that is moved back to end with the row covers some of the one before."""
    for tile in (tile for tile in masks.TILES[1:10] if tile < length and length % tile):
        whole = step("sub", COUNT, step("mod", COUNT, tile))
        mask = step("minimum", masks.last(tile), step("less", POSITION, whole))
        words = (
            f"the {-length % tile} elements that a last tile of {tile} shares with the one before"
        )
        yield subsets.Subset(words, mask, 2, guessed=3)


def _last_repeated(sampled: SampledProblem) -> Iterator[Hypothesis]:
    def repeating(total: FormulaNode, times: FormulaNode) -> FormulaNode:
        final = masks.without(total, step("equal", masks.last(1), 0))
        if total.op != "prod":
            return step("add", total, step("mul", times, final))
        size = step("exp", step("mul", times, step("log", step("abs", final))))
        is_negative = step("minimum", step("less", final, 0), step("mod", times, 2))
        return step("mul", total, step("where", is_negative, step("neg", size), size))

    totals = _totals(sampled)
    for extra, tile in masks.paddings(sampled.length) if totals else ():
        for group in masks.groups(totals):
            change = functools.partial(repeating, times=masks.padding(tile))
            yield Hypothesis(
                f"the last element is read {extra} more times in {reduction_words(group)}, as by "
                f"an index clamped to fill a tile of {tile}",
                masks.change_each(sampled.formula, group, change),
                5,
                guessed=3,
            )


def _read_past_the_end(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """What follows a row in memory is the next row; after the last row, it is unknown."""
    problem, length = sampled.problem, sampled.length
    first = problem.axes[0] if problem.axes else 0
    is_one_run = problem.axes == tuple(range(first, first + len(problem.axes)))
    if not (problem.has_stored_rows and is_one_run):
        return
    strides = row_major_strides(problem.shape)
    following = {
        f"{name}@next": Strided(source, problem.shape, strides, math.prod(problem.shape[first:]))
        for name, source in problem.on_host().inputs.items()
        if isinstance(source, np.ndarray) and source.shape == problem.shape
    }

    def next_row(node: FormulaNode) -> FormulaNode:
        return node.but(name=f"{node.name}@next") if f"{node.name}@next" in following else node

    def read_on(node: FormulaNode, extra: int) -> FormulaNode:
        others = node.but(args=tuple(masks.reading(arg, next_row) for arg in node.args))
        return _and_also(node, others, step("less", POSITION, extra))

    def reading_on(group: list[FormulaNode], extra: int) -> FormulaNode:
        formula = masks.change_each(sampled.formula, group, functools.partial(read_on, extra=extra))
        keys = masks.reading(group[0].args[0], next_row)
        return selections.counting_on(sampled, formula, read_on(group[0], extra), keys)

    reasons = {extra: f", up to a multiple of {tile}" for extra, tile in masks.paddings(length)}
    changes = {"inputs": {**problem.inputs, **following}}
    for extra in (extra for extra in dict.fromkeys([*reasons, 1, 2, 3, 4]) if extra <= length):
        for group in masks.groups(sampled.reductions):
            yield Hypothesis(
                f"{reduction_words(group)} {'reads' if len(group) == 1 else 'read'} {extra} "
                f"element{'s' * (extra > 1)} past the row's end{reasons.get(extra, '')}",
                reading_on(group, extra),
                3 + (len(group) > 1) / 4,
                guessed=3,
                changes=changes,
                reads_unknown_memory=True,
            )


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for terms in terms_of_sums(sampled):
        for (start, stop), (words, rarity) in _shared_spans(terms.length).items():
            detail = f"{terms.words} counts terms {start:,} to {stop - 1:,} twice, {words}"
            edits = terms.counted(lambda p, a=start, b=stop: 1 + (p >= a) * (p < b))
            yield Change(detail, edits, rarity, terms.origin)
        for parts, width in itertools.product((3, 4, 8), (1, 8, 16, 32, 64)):
            if width < (size := math.ceil(terms.length / parts)):
                detail = f"{terms.words} is split in {parts} parts that overlap by {width}"
                edits = terms.counted(partial(_at_each_seam, size, width))
                yield Change(detail, edits, 5, terms.origin)
        if all(stage.kind == "reduce" and stage.op == "sum" for stage in terms.axes):
            yield from _past_the_end(terms)


def _shared_spans(length: int) -> dict[tuple[int, int], tuple[str, float]]:
    found = {}
    for tile in (1, *tiles_within(length // 2)):
        for seam in {length // 2, math.ceil(length / 2 / tile) * tile}:
            for span in ((seam, seam + tile), (seam - tile, seam)):
                found[span] = "where two parts overlap", 4.0
        found[0, tile] = "its first tile", 5.0
        found[length - tile, length] = "its last tile", 5.0
    for tile in (tile for tile in tiles_within(length) if length % tile):
        found[length - tile, length // tile * tile] = "as when the last tile is moved back", 3.5
        found[0, -length % tile] = "as when the last tile wraps around", 4.5
    return found


def _at_each_seam(size: int, width: int, position: Node) -> Node:
    count: Node = 1 + (position >= size) * (apply("mod", position, size) < width)
    return count


def _past_the_end(terms: Terms) -> Iterator[Change]:
    paddings = {-terms.length % tile: tile for tile in sorted(TILES, reverse=True)}
    for extra, tile in paddings.items():
        if not 0 < extra < max(terms.length, 128):
            continue
        what = f"{terms.words} also counts the {extra:,}"
        edits = {s: partial(_with_padding, axis, extra) for s, axis in terms.axes.items()}
        detail = f"{what} zeros that would pad it to a multiple of {tile}"
        tiles = tuple((len(terms.axes), one) for one in TILES if -terms.length % one == extra)
        yield Change(detail, edits, 1.5, terms.origin, habits=tiles)
        edits = {s: partial(_with_next_row, axis, extra) for s, axis in terms.axes.items()}
        detail = f"{what} elements after the row, to a multiple of {tile}"
        yield Change(detail, edits, 4, terms.origin, reads_unknown_memory=True)


def _elementwise_in(total: Node, axis: int, loaded: Edit) -> Node:
    """The terms, with something else in place of each tensor that they read along the axis."""
    done: dict[Node, Node] = {}

    def is_read(stage: Node) -> bool:
        return stage.kind not in ("map", "cast") or stage.shape[axis] == 1

    for stage in walk([total.args[0]], stop=is_read):
        if is_read(stage):
            done[stage] = stage if stage.shape[axis] == 1 else loaded(stage)
        else:
            args = [done[arg] for arg in stage.args]
            done[stage] = apply(stage.op, *args) if stage.kind == "map" else args[0]
    return done[total.args[0]]


def _with_padding(axis: int, extra: int, total: Node) -> Node:
    zero = _elementwise_in(total, axis, lambda x: number(0, x.ndim))
    others = [other for other in total.axes if other != axis]
    lane = broadcast(zero, build.with_length(total.args[0].shape, axis, 1))
    result: Node = total + build.reduce("sum", lane, others) * extra
    return result


def _with_next_row(axis: int, extra: int, total: Node) -> Node:
    def following(x: Node) -> Node:
        flat = build.pad(build.reshape(x, (x.size,)), 0, -x.shape[-1], x.shape[-1], math.nan)
        return build.sliced(build.reshape(flat, x.shape), axis, slice(extra))

    result: Node = total + build.reduce("sum", _elementwise_in(total, axis, following), total.axes)
    return result


FAULT = Fault(
    "extra_elements",
    "wrong",
    "Mask the terms themselves at the end of each row or part, and not only the loads.",
    changes=_changes,
    replays=_replays,
    can_hide=True,
)
