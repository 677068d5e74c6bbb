"""The kernel skips NaN, or propagates it where the case says to skip."""

import math
from functools import partial

import numpy as np

from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._hypotheses import Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import reduction_words, with_operand
from numtoolkit._hypotheses.paths import holding

_SKIP_FIX = "Use fmax or fmin, which skip NaN; or, if NaN should win, pass nan='propagate'."


@fault(
    "convention",
    "Test for NaN beside the comparison, since fmax and fmin skip it; or, if skipping is meant, "
    "pass nan='skip'.",
    fix_in_a_function="Test for NaN beside the comparison, since fmax and fmin skip it; or, if "
    "skipping is meant, write it into the function.",
    leaves_blanks=True,
)
def nan_dropped(sample: Sample) -> Proposals:
    if sample.rows is None:
        return
    has_nan = holding(sample, math.nan, in_the_row=True)
    if not sample.exact(has_nan).any():
        return
    skips = any(node.numerics.skips_nan for node in sample.reductions)
    fix = _SKIP_FIX if skips else ""
    if sample.reductions:
        verb = "propagates NaN, where the case says to skip it" if skips else "skips NaN"
        detail = f"{reduction_words(sample.reductions[-1:])} {verb}"
        yield at(sample.reductions[::-1], _toggled, detail, 1, fix=fix)
    lost = np.isnan(sample.judged.reference) & ~np.isnan(sample.actual)
    if skips or not sample.format.has_nan or lost[sample.failing].all():
        effect = "changes the result" if skips else "is lost"
        detail = f"a NaN in the input {effect}, as with a comparison that is false for NaN"
        seen = "Only the outputs that have a NaN among their inputs are wrong."
        as_given = partial(apply, "where", has_nan, sample.observed)
        yield at([sample.root], as_given, detail, 1, fix=fix, fingerprint=seen)


def _toggled(node: Node) -> Node:
    if node.op in SELECTIONS:
        return node.using(skips_nan=not node.numerics.skips_nan)
    terms = node.args[0]
    numbers = apply("where", apply("equal", terms, math.nan), IDENTITY[node.op], terms)
    return with_operand(node, 0, numbers)
