"""The kernel turns -inf in the input into NaN."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._graph import build
from numtoolkit._graph.formulas import POSITION, step
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses import masks
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums, tile_maxima, tiles_within
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if not np.isnan(sampled.actual[sampled.failing]).all():
        return
    flags = [step("equal", node, -math.inf) for node in sampled.inputs]
    masked, in_row = (masks.anywhere(flags, along) for along in (False, bool(sampled.reductions)))
    if not (sampled.exact(in_row) > 0).any():
        return
    if not sampled.reductions:
        formula = step("where", masked, masks.NAN, sampled.formula)
        yield Hypothesis(
            "each -inf gives NaN", formula, 2, fix="Test for infinite arguments first."
        )
        return
    triggers = {"a row that holds -inf": in_row, "a row of nothing but -inf": step("min", masked)}
    for tile in (1, *(tile for tile in masks.TILES if tile < sampled.length)):
        words = "a row that starts with -inf" if tile == 1 else f"a row whose first {tile} are -inf"
        triggers[words] = step("min", step("where", step("less", POSITION, tile), masked, 1))
    if sampled.formula.varies:
        triggers["each -inf"] = masked
    for words, trigger in triggers.items():
        yield Hypothesis(
            f"{words} gives NaN", step("where", trigger, masks.NAN, sampled.formula), 1
        )
    poisoned = step("minimum", in_row, step("equal", sampled.observed, masks.NAN))
    yield Hypothesis(
        "some rows that hold -inf give NaN",
        step("where", poisoned, masks.NAN, sampled.formula),
        rarity=1,
        fingerprint="Every wrong output is NaN, and lies in a row whose input holds -inf.",
    )


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    if not np.isnan(sampled.part.actual[sampled.part.failing]).any():
        return
    for total, weights, shifted in exponential_sums(sampled):
        axis, scores = total.axis, shifted.args[0]
        length = scores.shape[axis]
        for tile in (length, *tiles_within(length)):
            last = (length - 1) // tile * tile
            parts = {"first": slice(tile), "last": slice(last, None)}
            tops = {
                w: build.reduce("max", build.sliced(scores, axis, p), axis)
                for w, p in parts.items()
            }
            tops["any"] = build.reduce("min", tile_maxima(scores, axis, tile, lambda m: m), axis)
            for which, top in tops.items():
                place = "a row" if tile == length else f"{which} tile of {tile}"
                detail = f"{'the ' * (place[0] != 'a')}{place} gives NaN if it is masked throughout"
                edits: dict[Node, Edit] = {weights: lambda s, top=top: s + top * 0}
                yield Change(detail, edits, 1 + (tile < length), total.origin)
    for stage in (s for s in sampled.nodes if s.is_map("where") and s in sampled.carries_data):
        for kept, filled in ((1, 2), (2, 1)):
            if number_in(stage.args[filled]) == 0:
                detail = "the mask multiplies by 0, which keeps NaN and makes it of infinity"
                yield at([stage], lambda s, p=kept: s + s.args[p] * 0, detail, 3)


FAULT = Fault(
    "nan_from_mask",
    "wrong",
    "Guard (-inf) - (-inf) and 0 * inf: while the running maximum is -inf, subtract 0 instead.",
    changes=_changes,
    leaves_blanks=True,
    replays=_replays,
)
