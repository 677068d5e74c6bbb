"""The kernel turns -inf in the input into NaN."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses import Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.paths import holding
from numtoolkit._hypotheses.recovery import run
from numtoolkit._hypotheses.terms import picked
from numtoolkit._hypotheses.tiles import ExpSum, exp_sums, powers_of_two


@fault(
    "wrong",
    "Guard (-inf) - (-inf) and 0 * inf: while the running maximum is -inf, subtract 0 instead.",
    leaves_blanks=True,
)
def nan_from_mask(sample: Sample) -> Proposals:
    is_nan = np.isnan(sample.actual[sample.failing])
    if not is_nan.any():
        return
    if sample.rows is not None and is_nan.all():
        yield from _from_the_inputs(sample, sample.rows)
    for found in exp_sums(sample.nodes):
        for words, top, prior in _masked_parts(found):
            edits = {found.weights: partial(_poisoned, top)}
            yield Hypothesis(f"{words} gives NaN", edits, prior, found.total.origin)
    for node in (n for n in sample.nodes if n.is_map("where") and n in sample.carries_data):
        for kept, filled in ((1, 2), (2, 1)):
            if number_in(node.args[filled]) == 0:
                detail = "the mask multiplies by 0, which keeps NaN and makes it of infinity"
                yield at([node], lambda n, kept=kept: _poisoned(n.args[kept], n), detail, 6.5)


def _poisoned(source: Node, node: Node) -> Node:
    """Return a node that is NaN wherever `source` is not finite."""
    return apply("add", node, source * 0)


def _from_the_inputs(sample: Sample, rows: Rows) -> Proposals:
    def nan_at(trigger: Node, detail: str, prior: float = 1, **rest: Any) -> Hypothesis:
        return at([sample.root], partial(apply, "where", trigger, math.nan), detail, prior, **rest)

    masked, in_row = (holding(sample, -math.inf, in_the_row=whole) for whole in (False, True))
    if not sample.exact(in_row).any():
        return
    if not sample.reductions:
        yield nan_at(masked, "each -inf gives NaN", 2, fix="Test for infinite arguments first.")
        return
    yield nan_at(in_row, "a row that holds -inf gives NaN")
    yield nan_at(rows.reduce("min", masked), "a row of nothing but -inf gives NaN")
    if rows.varies(sample.root):
        yield nan_at(masked, "each -inf gives NaN")
    is_nan = apply("minimum", in_row, apply("equal", sample.observed, math.nan))
    seen = "Every wrong output is NaN, and lies in a row whose input holds -inf."
    yield nan_at(is_nan, "some rows that hold -inf give NaN", fingerprint=seen)


def _masked_parts(found: ExpSum) -> Iterator[tuple[str, Node, float]]:
    """Yield the maximum of each part of a row that an online softmax may find all -inf."""
    scores, length, axes = found.scores, found.total.length, found.total.axes

    def top_of(start: int, stop: int) -> Node:
        inside = picked(run(start, stop).mask, scores, axes)
        return build.reduce("max", apply("where", inside, scores, -math.inf), axes)

    yield "a row that is masked throughout", build.reduce("max", scores, axes), 1.5
    yield "a row that starts with -inf", top_of(0, 1), 1.5
    for tile in powers_of_two(2, length):
        yield f"a row whose first {tile} are -inf", top_of(0, tile), 1.5
        last = top_of((length - 1) // tile * tile, length)
        yield f"a row whose last tile of {tile} is masked throughout", last, 3
        if len(axes) == 1:
            lowest = build.reduce("min", found.maxima(tile, lambda _, top: top), axes)
            yield f"any tile of {tile} that is masked throughout", lowest, 3
