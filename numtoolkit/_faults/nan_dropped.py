"""The kernel skips NaN, or propagates it where the case says to skip."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._graph.formulas import FormulaNode, step
from numtoolkit._graph.primitives import SELECTIONS
from numtoolkit._hypotheses import masks
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis

_SKIP_FIX = "Use fmax or fmin, which skip NaN; or, if NaN should win, pass nan='propagate'."


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    flags = [step("equal", node, masks.NAN) for node in sampled.inputs]
    has_nan = masks.anywhere(flags, along_rows=bool(sampled.reductions))
    if not (sampled.exact(has_nan) > 0).any():
        return

    def toggled(node: FormulaNode) -> FormulaNode:
        if node.op in SELECTIONS:
            return node.but(skips_nan=not node.skips_nan)
        return masks.without(node, step("equal", node.args[0], masks.NAN))

    skips = any(node.skips_nan for node in sampled.reductions)
    fix = _SKIP_FIX if skips else ""
    if sampled.reductions:
        verb = "propagates NaN, where the case says to skip it" if skips else "skips NaN"
        other = masks.change_each(sampled.formula, sampled.reductions, toggled)
        yield Hypothesis(f"{reduction_words(sampled.reductions[-1:])} {verb}", other, 1, fix=fix)
    lost = np.isnan(sampled.judged.reference) & ~np.isnan(sampled.actual)
    if skips or not sampled.output.has_nan or lost[sampled.failing].all():
        effect = "changes the result" if skips else "is lost"
        yield Hypothesis(
            f"a NaN in the input {effect}, as with a comparison that is false for NaN",
            step("where", has_nan, sampled.observed, sampled.formula),
            rarity=1,
            fix=fix,
            fingerprint="Only the outputs that have a NaN among their inputs are wrong.",
        )


FAULT = Fault(
    "nan_dropped",
    "convention",
    "Test for NaN beside the comparison, since fmax and fmin skip it; or, if skipping is meant, "
    "pass nan='skip'.",
    fix_in_a_function="Test for NaN beside the comparison, since fmax and fmin skip it; or, if "
    "skipping is meant, write it into the function.",
    replays=_replays,
)
