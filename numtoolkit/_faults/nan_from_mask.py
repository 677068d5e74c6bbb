"""The kernel turns -inf in the input into NaN."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._hypotheses import masks
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._program.nodes import POSITION, step
from numtoolkit._results.hypothesis import Hypothesis


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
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


FAULT = Fault(
    "nan_from_mask",
    "wrong",
    "Guard (-inf) - (-inf) and 0 * inf: while the running maximum is -inf, subtract 0 instead.",
    _propose,
)
