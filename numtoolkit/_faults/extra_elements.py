"""The kernel reduces over elements twice, or past the row's end."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._hypotheses import masks, selections, subsets
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._program.nodes import COUNT, POSITION, Node, step
from numtoolkit._program.steps import ACCUMULATIONS
from numtoolkit._results.hypothesis import Hypothesis


def _and_also(reduction: Node, others: Node, mask: Node) -> Node:
    """`reduction`, joined with the reduction `others` over the elements that `mask` picks."""
    return step(
        masks.JOIN[reduction.step], reduction, masks.without(others, step("equal", mask, 0))
    )


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if sampled.reductions and sampled.length:
        yield from _counted_twice(sampled)
        yield from _last_repeated(sampled)
        yield from _read_past_the_end(sampled)


def _totals(sampled: SampledProblem) -> list[Node]:
    return [node for node in sampled.reductions if node.step in ACCUMULATIONS]


def _counted_twice(sampled: SampledProblem) -> Iterator[Hypothesis]:
    length = sampled.length
    totals = _totals(sampled)
    usual = [subsets.run_of_elements(0, 1, guessed=2), subsets.last_elements(1, length, guessed=2)]
    usual += _overlaps(length)
    for total in totals:
        fitted = subsets.matching_subsets(sampled, total, +1) if total.step != "prod" else ()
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
    def repeating(total: Node, times: Node) -> Node:
        final = masks.without(total, step("equal", masks.last(1), 0))
        if total.step != "prod":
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

    def next_row(node: Node) -> Node:
        return node.but(name=f"{node.name}@next") if f"{node.name}@next" in following else node

    def read_on(node: Node, extra: int) -> Node:
        others = node.but(args=tuple(masks.reading(arg, next_row) for arg in node.args))
        return _and_also(node, others, step("less", POSITION, extra))

    def reading_on(group: list[Node], extra: int) -> Node:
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


FAULT = Fault(
    "extra_elements",
    "wrong",
    "Mask the loads at the row's end, and give masked lanes the reduction's identity.",
    _propose,
    can_hide=True,
)
