"""The kernel truncates, or breaks ties another way."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import RoundingMode, spacing
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._program.nodes import step
from numtoolkit._results.hypothesis import Hypothesis

_WORDS: dict[RoundingMode, str] = {
    "toward_zero": "toward zero",
    "nearest_even": "to nearest, ties to even",
    "nearest_away": "to nearest, ties away from zero",
    "toward_negative": "down",
    "toward_positive": "up",
}


_IEEE_FIX = "Use the instruction that rounds to nearest, as IEEE 754 asks."


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    store, formula = sampled.problem.store, sampled.formula
    instead = f"where the case says {_WORDS[store.rounding_mode]}"
    # These have no parameter for their rounding, and a fast version can mimic a directed one.
    is_ieee = formula.stands_alone and formula.step in ("sqrt", "div")
    # Where the output is in the working precision, the last step is what rounds.
    last_steps = [formula, formula.but(held_in=FLOAT64)] if formula.rounds else [formula]
    for rank, (mode, words) in enumerate(_WORDS.items()):
        for variant in last_steps if mode != store.rounding_mode else ():
            detail = f"the result is rounded {words}, {instead}"
            changes = {"store": replace(store, rounding_mode=mode)}
            rarity = 2 if rank < 3 and not is_ieee else 5
            yield Hypothesis(detail, variant, rarity, fix=_IEEE_FIX * is_ieee, changes=changes)
    if sampled.output.is_integer:
        for mode, words in (("toward_negative", "floor"), ("toward_zero", "truncation")):
            yield Hypothesis(
                f"the result is the {words} of x + 0.5, {instead}",
                step("add", formula, 0.5),
                rarity=4,
                changes={"store": replace(store, rounding_mode=mode)},
            )
    if formula.stands_alone and formula.step in ("input", "mul") and sampled.summary.outside > 1:
        gap = 1.0 if sampled.output.is_integer else sampled.output.smallest_subnormal
        relative = 0.0 if sampled.output.is_integer else sampled.output.epsilon
        if _looks_stochastic(sampled):
            yield Hypothesis(
                f"the result is rounded by no fixed rule, as in stochastic rounding, {instead}",
                formula,
                rarity=8,
                changes={"uncertainty": {ACTUAL: Uncertainty(gap, relative)}},
                fingerprint="Every output is one of the true value's two neighbours.",
            )


def _looks_stochastic(sampled: SampledProblem) -> bool:
    """Each value then takes the farther neighbour as often as it is near it, on either side."""
    reference, usual = sampled.judged.reference, sampled.rows.unbiased
    chances = np.nan_to_num(abs(sampled.truth - reference) / spacing(reference, sampled.output))
    expected = chances[usual].mean() * sampled.summary.size
    outward = (abs(sampled.actual) > abs(reference))[sampled.failing]
    is_one_sided = len(outward) >= 8 and outward.mean() in (0, 1)
    is_common = sampled.summary.outside > expected / 2
    return bool(abs(sampled.judged.ulps).max() < 1 and is_common and not is_one_sided)


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    if problem.store.rounding_mode == "nearest_even":
        truncating = replace(problem.store, rounding_mode="toward_zero")
        yield Hypothesis("a truncating store", problem.formula, changes={"store": truncating})


FAULT = Fault(
    "rounding_mode",
    "convention",
    "Convert with the rounding that the case names; or, if this one is meant, pass `rounding=`.",
    _propose,
    _typical,
    resembles=("approximate_function",),
    can_hide=True,
    only_in="values",
)
