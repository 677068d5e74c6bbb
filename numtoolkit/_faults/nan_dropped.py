"""The kernel skips NaN, or propagates it where the case says to skip."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic.nodes import Node, step
from numtoolkit._arithmetic.steps import SELECTIONS
from numtoolkit._faults import masks
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._faults.words import reduction_words

_SKIP_FIX = "Use fmax or fmin, which skip NaN; or, if NaN should win, pass nan='propagate'."


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    flags = [step("equal", node, masks.NAN) for node in scene.inputs]
    has_nan = masks.anywhere(flags, along_rows=bool(scene.reductions))
    if not (scene.exact(has_nan) > 0).any():
        return

    def toggled(node: Node) -> Node:
        if node.step in SELECTIONS:
            return node.but(skips_nan=not node.skips_nan)
        return masks.without(node, step("equal", node.args[0], masks.NAN))

    skips = any(node.skips_nan for node in scene.reductions)
    fix = _SKIP_FIX if skips else ""
    if scene.reductions:
        verb = "propagates NaN, where the case says to skip it" if skips else "skips NaN"
        other = masks.change_each(scene.formula, scene.reductions, toggled)
        yield Hypothesis(f"{reduction_words(scene.reductions[-1:])} {verb}", other, 1, fix=fix)
    lost = np.isnan(scene.judged.reference) & ~np.isnan(scene.actual)
    if skips or scene.problem.returns_indices or lost[scene.failing].all():
        effect = "changes the result" if skips else "is lost"
        yield Hypothesis(
            f"a NaN in the input {effect}, as with a comparison that is false for NaN",
            step("where", has_nan, scene.observed, scene.formula),
            rarity=1,
            fix=fix,
            fingerprint="Only the outputs that have a NaN among their inputs are wrong.",
        )


FAULT = Fault(
    "nan_dropped",
    "convention",
    "Test for NaN beside the comparison, since fmax and fmin skip it; or, if skipping is meant, "
    "pass nan='skip'.",
    _propose,
)
