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
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis, at
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.selections import holding
from numtoolkit._hypotheses.terms import POWERS_OF_TWO, exponential_sums, picked, tile_maxima


def _propose(sample: Sample) -> Iterator[Hypothesis]:
    is_nan = np.isnan(sample.actual[sample.failing])
    if not is_nan.any():
        return
    if sample.rows is not None and is_nan.all():
        yield from _from_the_inputs(sample, sample.rows)
    for total, weights, shifted in exponential_sums(sample):
        for words, top, prior in _masked_parts(shifted.args[0], total):
            detail = f"{words} gives NaN"
            yield at([weights], partial(_poisoned, top), detail, prior, origin=total.origin)
    for node in (n for n in sample.nodes if n.is_map("where") and n in sample.carries_data):
        for kept, filled in ((1, 2), (2, 1)):
            if number_in(node.args[filled]) == 0:
                detail = "the mask multiplies by 0, which keeps NaN and makes it of infinity"
                yield at([node], lambda n, kept=kept: _poisoned(n.args[kept], n), detail, 6.5)


def _poisoned(source: Node, node: Node) -> Node:
    """Return a node that is NaN wherever `source` is not finite."""
    return apply("add", node, source * 0)


def _from_the_inputs(sample: Sample, rows: Rows) -> Iterator[Hypothesis]:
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
    yield nan_at(
        apply("minimum", in_row, apply("equal", sample.observed, math.nan)),
        "some rows that hold -inf give NaN",
        fingerprint="Every wrong output is NaN, and lies in a row whose input holds -inf.",
    )


def _masked_parts(scores: Node, total: Node) -> Iterator[tuple[str, Node, float]]:
    """Yield the maximum of each part of a row that an online softmax may find all -inf."""

    def top_of(start: int, stop: int) -> Node:
        inside = picked(lambda p, _: apply("minimum", p >= start, p < stop), scores, total.axes)
        return build.reduce("max", apply("where", inside, scores, -math.inf), total.axes)

    length, axis = total.length, total.axis
    yield "a row that is masked throughout", build.reduce("max", scores, total.axes), 1.5
    yield "a row that starts with -inf", top_of(0, 1), 1.5
    for tile in (tile for tile in POWERS_OF_TWO if tile < length):
        yield f"a row whose first {tile} are -inf", top_of(0, tile), 1.5
        last = top_of((length - 1) // tile * tile, length)
        yield f"a row whose last tile of {tile} is masked throughout", last, 3
        if total.axes == (axis,):
            lowest = build.reduce("min", tile_maxima(scores, axis, tile, lambda top: top), axis)
            yield f"any tile of {tile} that is masked throughout", lowest, 3


FAULT = Fault(
    "nan_from_mask",
    "wrong",
    "Guard (-inf) - (-inf) and 0 * inf: while the running maximum is -inf, subtract 0 instead.",
    _propose,
    leaves_blanks=True,
)
