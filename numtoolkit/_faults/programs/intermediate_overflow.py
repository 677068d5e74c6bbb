"""A step overflows, though the result would fit."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._floats.formats import FLOAT16, FLOAT32, Format
from numtoolkit._hypotheses.programs.change import Change, ProgramFault, at
from numtoolkit._hypotheses.programs.paths import operand
from numtoolkit._hypotheses.programs.roundings import rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program.stages import (
    Stage,
    apply,
    table,
)

_NEAR_THE_TOP = 64  # a result within this factor of overflow may have had a step beyond it


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for fmt in (FLOAT16, FLOAT32):
        overflowing = [
            stage
            for stage in sampled.stages
            if sampled.computes(stage) and sampled.overflows(stage, fmt)
        ]
        for group in [[stage] for stage in overflowing[:8]] + [overflowing] * (
            len(overflowing) > 1
        ):
            detail = f"{formula(group[0])} overflows {fmt}"
            yield at(group, rounded_to(fmt), detail, 1 + 0.01 * overflowing.index(group[0]))
            yield at(
                group, partial(_saturated, fmt), f"{detail}, and stops at its largest value", 3
            )
        for _, weights, shifted in exponential_sums(sampled):
            bare = rounded_to(fmt)(apply("exp", shifted.args[0]))
            if sampled.value(shifted.args[0]).max(initial=0) > math.log(fmt.largest):
                detail = f"the maximum is not subtracted, so exp overflows {fmt}"
                yield at([weights], lambda _, s=bare: s, detail, 1.5)
        for group in sampled.sites(lambda s: s.is_map("exp") and operand(s, 0).is_map("sub")):
            if sampled.value(operand(group[0], 0).args[0]).max(initial=0) > math.log(fmt.largest):
                detail = (
                    f"{formula(group[0])} is taken as a ratio of two exps, which overflow {fmt}"
                )
                yield at(group, partial(_as_a_ratio, fmt), detail, 2)
    yield from _in_another_order(sampled)


def _as_a_ratio(fmt: Format, stage: Stage) -> Stage:
    return apply("div", *(rounded_to(fmt)(apply("exp", arg)) for arg in operand(stage, 0).args))


def _saturated(fmt: Format, stage: Stage) -> Stage:
    return rounded_to(fmt)(apply("maximum", apply("minimum", stage, fmt.largest), fmt.lowest))


def _in_another_order(sampled: SampledOutput) -> Iterator[Change]:
    """The step may be one that the function does not have, such as a sum before it is scaled."""
    part = sampled.part
    if not np.isinf(part.actual[part.failing]).all() or sampled.problem.storage is not FLOAT16:
        return
    seen, truth = sampled.actual[sampled.outside].astype(float), sampled.truth[sampled.outside]
    least = max(FLOAT16.largest / _NEAR_THE_TOP, np.median(abs(sampled.truth)))
    if (np.sign(truth) * seen == np.inf).all() and abs(truth).min() > least:
        infinities = table(np.where(sampled.outside, sampled.actual.astype(np.float32), 0))
        yield Change(
            "a value overflows float16 before a later step brings it into range",
            {sampled.root: lambda s: s + infinities},
            5,
            fingerprint="Each failing element is infinite, with the sign of a large true value.",
        )


FAULT = ProgramFault(
    "intermediate_overflow",
    "wrong",
    "Hold that value in a type with more range, or scale it down first.",
    _propose,
    leaves_blanks=True,
)
