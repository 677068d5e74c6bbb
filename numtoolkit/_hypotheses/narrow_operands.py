"""The narrow steps that are typical of matrix products: TF32 inputs, and rounded products."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._floats.formats import BFLOAT16, TF32
from numtoolkit._floats.rounding import RoundingMode
from numtoolkit._graph.formulas import FormulaNode, step
from numtoolkit._graph.numerics import SERIAL
from numtoolkit._hypotheses import healthy_variants, precision
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._results.unit_match import TF32_FIX

_INPUT_MODES: dict[RoundingMode, str] = {
    "nearest_even": "rounded",
    "nearest_away": "rounded",
    "toward_zero": "truncated",
}


def inputs(sampled: SampledProblem) -> Iterator[Hypothesis]:
    for fmt in (TF32, BFLOAT16):
        among = precision.roundable(sampled.problem, sampled.formula, fmt)
        in_products = [node for dot in sampled.formula.find("dot") for node in dot.args]
        operands = frozenset(n for n in in_products or sampled.inputs if n in among)
        held = precision.narrowed(sampled.problem, sampled.formula, operands, fmt)
        for mode, verb in _INPUT_MODES.items() if operands else ():
            hypothesis = Hypothesis(
                precision.rounded_words(operands, among, sampled.formula, fmt, verb),
                _rounded_by(held, mode),
                rarity=4 if fmt is TF32 and in_products else 8,
                fix=TF32_FIX if fmt is TF32 else "",
            )
            yield hypothesis
            yield from _with_truncated_totals(sampled, hypothesis)


def _rounded_by(formula: FormulaNode, mode: RoundingMode) -> FormulaNode:
    return formula.rewrite(lambda _, node: node.but(rounding_mode=mode) if node.held_in else node)


def _with_truncated_totals(sampled: SampledProblem, hypothesis: Hypothesis) -> Iterator[Hypothesis]:
    """Over many terms of one sign, a tensor core's truncation outweighs the inputs' rounding."""
    if hypothesis.formula.truncates and not sampled.working.is_integer:
        bias = float(np.median(1 - sampled.actual / sampled.predict(hypothesis.formula)))
        if 4 < bias / sampled.working.unit_roundoff <= sampled.length / 2:
            yield replace(
                hypothesis,
                detail=f"{hypothesis.detail}, and tensor cores truncate as they add",
                formula=step("mul", hypothesis.formula, 1 - bias),
                guessed=2,
            )


def products(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """In C++, `float total += a[k] * b[k]` multiplies in the operands' own type."""
    for fmt in precision.stored_formats(sampled.problem):
        for dot in sampled.formula.find("dot"):
            rounding = dot.but(products_in=fmt, order=SERIAL, truncates=False)
            if healthy_variants.is_affordable(
                sampled, formula := sampled.formula.substitute({dot: rounding})
            ):
                yield Hypothesis(f"each product is rounded to {fmt} before it is added", formula, 5)
