"""The kernel reduces over elements twice, or past the row's end."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic.nodes import POSITION, Node, step
from numtoolkit._engine.sources import Strided, row_major_strides
from numtoolkit._faults import masks, subsets
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.recovery import sums_of
from numtoolkit._faults.scene import Scene
from numtoolkit._faults.words import reduction_words


def _and_also(reduction: Node, others: Node, mask: Node) -> Node:
    """`reduction`, joined with the reduction `others` over the elements that `mask` picks."""
    return step(
        masks.JOIN[reduction.step], reduction, masks.without(others, step("equal", mask, 0))
    )


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    if scene.reductions and scene.length:
        yield from _counted_twice(scene)
        yield from _read_past_the_end(scene)


def _counted_twice(scene: Scene) -> Iterator[Hypothesis]:
    length = scene.length
    totals = [node for node in scene.reductions if node.step in ("sum", "dot", "prod")]
    usual = [subsets.run_of_elements(0, 1, guessed=2), subsets.last_elements(1, length, guessed=2)]
    for total in totals:
        fitted = subsets.matching_subsets(scene, total, +1) if total.step != "prod" else ()
        for subset in (*usual, *fitted):
            for group in dict.fromkeys([(total,), tuple(totals)]):
                twice = functools.partial(
                    lambda node, mask: _and_also(node, node, mask), mask=subset.mask
                )
                yield Hypothesis(
                    f"{subset.words} {'is' if subset.size == 1 else 'are'} counted twice in "
                    f"{reduction_words(group)}",
                    masks.change_each(scene.formula, group, twice),
                    4,
                    subset.guessed,
                    fix="Give each element to exactly one lane or tile.",
                )
    for total in sums_of(scene):
        for extra, tile in masks.paddings(length):
            final = masks.without(total, step("equal", masks.last(1), 0))
            repeated = step("add", total, step("mul", masks.padding(tile), final))
            yield Hypothesis(
                f"the last element is read {extra} more times in {reduction_words([total])}, as "
                f"by an index clamped to fill a tile of {tile}",
                scene.formula.substitute({total: repeated}),
                5,
                guessed=3,
            )


def _read_past_the_end(scene: Scene) -> Iterator[Hypothesis]:
    """What follows a row in memory is the next row; after the last row, it is unknown."""
    problem, length = scene.problem, scene.length
    first = problem.axes[0] if problem.axes else 0
    is_one_run = problem.axes == tuple(range(first, first + len(problem.axes)))
    if problem.is_matrix_product or not (problem.axes and is_one_run):
        return
    strides = row_major_strides(problem.shape)
    following = {
        f"{name}@next": Strided(source, problem.shape, strides, math.prod(problem.shape[first:]))
        for name, source in problem.inputs.items()
        if isinstance(source, np.ndarray) and source.shape == problem.shape
    }

    def next_row(node: Node) -> Node:
        return node.but(name=f"{node.name}@next") if f"{node.name}@next" in following else node

    def read_on(node: Node, extra: int) -> Node:
        others = node.but(args=tuple(masks.reading(arg, next_row) for arg in node.args))
        return _and_also(node, others, step("less", POSITION, extra))

    reasons = {extra: f", up to a multiple of {tile}" for extra, tile in masks.paddings(length)}
    changes = {"inputs": {**problem.inputs, **following}}
    for extra in (extra for extra in dict.fromkeys([*reasons, 1, 2, 3, 4]) if extra <= length):
        for group in masks.groups(scene.reductions):
            yield Hypothesis(
                f"{reduction_words(group)} {'reads' if len(group) == 1 else 'read'} {extra} "
                f"element{'s' * (extra > 1)} past the row's end{reasons.get(extra, '')}",
                masks.change_each(scene.formula, group, functools.partial(read_on, extra=extra)),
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
