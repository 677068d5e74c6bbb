"""The kernel turns -inf in the input into NaN."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic.nodes import POSITION, step
from numtoolkit._faults import masks
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    if not np.isnan(scene.actual[scene.failing]).all():
        return
    flags = [step("equal", node, -math.inf) for node in scene.inputs]
    masked, in_row = (masks.anywhere(flags, along) for along in (False, bool(scene.reductions)))
    if not (scene.exact(in_row) > 0).any():
        return
    if not scene.reductions:
        formula = step("where", masked, masks.NAN, scene.formula)
        yield Hypothesis(
            "each -inf gives NaN", formula, 2, fix="Test for infinite arguments first."
        )
        return
    triggers = {"a row that holds -inf": in_row, "a row of nothing but -inf": step("min", masked)}
    for tile in (1, *(tile for tile in masks.TILES if tile < scene.length)):
        words = "a row that starts with -inf" if tile == 1 else f"a row whose first {tile} are -inf"
        triggers[words] = step("min", step("where", step("less", POSITION, tile), masked, 1))
    if scene.formula.varies:
        triggers["each -inf"] = masked
    for words, trigger in triggers.items():
        yield Hypothesis(f"{words} gives NaN", step("where", trigger, masks.NAN, scene.formula), 1)
    poisoned = step("minimum", in_row, step("equal", scene.observed, masks.NAN))
    yield Hypothesis(
        "some rows that hold -inf give NaN",
        step("where", poisoned, masks.NAN, scene.formula),
        rarity=1,
        fingerprint="Every wrong output is NaN, and lies in a row whose input holds -inf.",
    )


FAULT = Fault(
    "nan_from_mask",
    "wrong",
    "Guard (-inf) - (-inf) and 0 * inf: while the running maximum is -inf, subtract 0 instead.",
    _propose,
)
