"""The kernel truncates, or breaks ties another way."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import RoundingMode, spacing
from numtoolkit._graph.formulas import step
from numtoolkit._graph.nodes import (
    Node,
    apply,
)
from numtoolkit._hypotheses import selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at, with_operand
from numtoolkit._hypotheses.programs.paths import followed, paths_from
from numtoolkit._hypotheses.programs.roundings import rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_WORDS: dict[RoundingMode, str] = {
    "toward_zero": "toward zero",
    "nearest_even": "to nearest, ties to even",
    "nearest_away": "to nearest, ties away from zero",
    "toward_negative": "down",
    "toward_positive": "up",
}


_IEEE_FIX = "Use the instruction that rounds to nearest, as IEEE 754 asks."
_MODES = ("toward_zero", "nearest_away", "toward_negative", "toward_positive")
_WHOLE = {"floor": "down", "ceil": "up", "trunc": "toward zero", "rint": "to nearest"}


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    store, formula = sampled.problem.store, sampled.formula
    instead = f"where the case says {_WORDS[store.rounding_mode]}"
    # These have no parameter for their rounding, and a fast version can mimic a directed one.
    is_ieee = formula.stands_alone and formula.op in ("sqrt", "div")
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
    if formula.stands_alone and formula.op in ("input", "mul") and sampled.summary.outside > 1:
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


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    fmt = sampled.format
    for mode in () if fmt.is_integer else _MODES:
        words = mode.replace("_", " ")
        yield at([sampled.root], rounded_to(fmt, mode), f"the output is rounded {words}", 2)
        for group in sampled.sites(lambda s: s.kind == "convert" and s not in sampled.whole):
            detail = f"the cast to {group[0].format} rounds {words}"
            yield at(group, lambda s, mode=mode: s.but(op=mode), detail, 2)
    for group in sampled.sites(lambda s: s.kind == "cast" and s not in sampled.whole):
        detail = f"the cast to {group[0].format} truncates"
        yield at(group, lambda s: s.but(kind="convert", op="toward_zero"), detail, 3)
    if (storage := sampled.problem.storage) is not None:
        truncated = rounded_to(storage, "toward_zero")
        for group in sampled.sites(lambda s: s.kind == "contract"):
            detail = f"the operands of {as_written(group[0])} are truncated to {storage}"
            yield at(group, lambda s: s.but(args=tuple(map(truncated, s.args))), detail, 3)
    for group in sampled.sites(lambda s: s.is_map(*_WHOLE) or _truncates(sampled, s)):
        first = group[0]
        is_exponent = any(followed(first, path)[-1].is_map("log2") for path in paths_from(first, 2))
        rule = ", which is the other rule for a block's scale" * is_exponent
        for other in (name for name in _WHOLE if name != first.op):
            detail = f"{as_written(first.args[0])} is rounded {_WHOLE[other]}{rule}"
            yield at(group, partial(_made_whole, partial(apply, other)), detail, 1.5)
        detail = f"{as_written(first.args[0])} is rounded with ties"
        yield at(group, partial(_made_whole, _ties_away), f"{detail} away from zero", 1.5)
        yield at(group, partial(_made_whole, lambda x: apply("floor", x + 0.5)), f"{detail} up", 2)


def _truncates(sampled: SampledOutput, stage: Node) -> bool:
    return stage.kind == "convert" and stage in sampled.whole and stage.args[0] not in sampled.whole


def _made_whole(rounding: Edit, stage: Node) -> Node:
    return with_operand(stage, 0, rounding(stage.args[0]))


def _ties_away(x: Node) -> Node:
    return apply("trunc", x + 0.5 * apply("sign", x))


FAULT = Fault(
    "rounding_mode",
    "convention",
    "Convert with the rounding that the case names; or, if this one is meant, pass `rounding=`.",
    fix_in_a_function="Round as the function does; or, if the kernel's way is meant, write it "
    "into the function.",
    changes=_changes,
    replays=_replays,
    typical=_typical,
    resembles=("approximate_function",),
    can_hide=True,
    applies_to=selections.gives_values,
)
