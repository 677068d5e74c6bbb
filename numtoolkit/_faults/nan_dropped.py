"""The kernel skips NaN, or propagates it where the case says to skip."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis, at, with_operand
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.selections import holding
from numtoolkit._hypotheses.words import reduction_words

_SKIP_FIX = "Use fmax or fmin, which skip NaN; or, if NaN should win, pass nan='propagate'."


def _propose(sample: Sample) -> Iterator[Hypothesis]:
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
        yield at(
            [sample.root],
            lambda root: apply("where", has_nan, sample.observed, root),
            f"a NaN in the input {effect}, as with a comparison that is false for NaN",
            1,
            fix=fix,
            fingerprint="Only the outputs that have a NaN among their inputs are wrong.",
        )


def _toggled(node: Node) -> Node:
    if node.op in SELECTIONS:
        return node.using(skips_nan=not node.numerics.skips_nan)
    terms = node.args[0]
    numbers = apply("where", apply("equal", terms, math.nan), IDENTITY[node.op], terms)
    return with_operand(node, 0, numbers)


FAULT = Fault(
    "nan_dropped",
    "convention",
    "Test for NaN beside the comparison, since fmax and fmin skip it; or, if skipping is meant, "
    "pass nan='skip'.",
    _propose,
    fix_in_a_function="Test for NaN beside the comparison, since fmax and fmin skip it; or, if "
    "skipping is meant, write it into the function.",
    leaves_blanks=True,
)
