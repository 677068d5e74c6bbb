"""A step overflows although the result fits."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._faults.flush_to_zero import with_steps_flushed
from numtoolkit._floats.formats import FLOAT16, FLOAT32, FORMATS, Format
from numtoolkit._graph import rewrites
from numtoolkit._graph.formulas import FormulaNode, formula_constant, step
from numtoolkit._graph.nodes import (
    Node,
    apply,
    constant,
)
from numtoolkit._graph.numerics import SERIAL, TREE
from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._hypotheses import healthy_variants, precision
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, at
from numtoolkit._hypotheses.programs.paths import operand
from numtoolkit._hypotheses.programs.roundings import rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_NEAR_THE_TOP = 64  # a result within this factor of overflow may have had a step beyond it


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if sampled.working.is_integer:
        yield from _wrapped_totals(sampled)
        return
    yield from _without_maximum(sampled)
    wrecked = ~np.isfinite(sampled.actual) | (sampled.actual == 0)
    # An overflow leaves infinity, NaN or zero, unless something is added afterwards.
    rarity = 2 if wrecked[sampled.failing].all() else 10
    tried: set[FormulaNode] = set()
    for form in (sampled.formula, *sampled.forms.values()):
        steps = [node for node in form.nodes if node.rounds and node not in tried]
        tried.update(steps)
        words = "" if form is sampled.formula else f", in the form {form}"
        for fmt in (sampled.working, *precision.narrow_formats(sampled.problem)):
            for node in (node for node in steps if _can_overflow(sampled, node, fmt)):
                for formula in _overflowing(sampled, form, node, fmt):
                    detail = f"{node} overflows {fmt}{words}"
                    yield Hypothesis(detail, formula, rarity + bool(words) / 2)


def _wrapped_totals(sampled: SampledProblem) -> Iterator[Hypothesis]:
    for node in sampled.formula.find(*ACCUMULATIONS):
        for fmt in (fmt for fmt in FORMATS.values() if fmt.is_integer and 7 <= fmt.precision <= 32):
            wrapped = step("mod", step("sub", node, fmt.lowest), fmt.largest - fmt.lowest + 1)
            formula = sampled.formula.substitute({node: step("add", wrapped, fmt.lowest)})
            yield Hypothesis(f"{node} wraps around in {fmt}", formula, rarity=2)


def _without_maximum(sampled: SampledProblem) -> Iterator[Hypothesis]:
    exponents = [node.args[0] for node in sampled.formula.find("exp")]
    shifts = [e.args[1] for e in exponents if e.op == "sub" and any(e.args[1].find("max"))]
    if not shifts:
        return
    unshifted = sampled.formula.substitute({shift: formula_constant(0) for shift in shifts})
    ways = {sampled.working: [unshifted, with_steps_flushed(unshifted, sampled.working)]}
    for fmt in precision.stored_formats(sampled.problem):
        among = precision.roundable(sampled.problem, unshifted, fmt)
        ways[fmt] = [rewrites.held(unshifted, n, fmt) for n in (list(unshifted.find("exp")), among)]
    for fmt, formulas in ways.items():
        # The reciprocal of a subnormal sum overflows, where a division by it does not.
        for formula in (r for f in formulas for r in healthy_variants.with_reciprocals(f)):
            yield Hypothesis(
                f"no maximum is subtracted before exp, whose values then leave {fmt}'s range",
                formula,
                rarity=1 if fmt is sampled.working else 7,
                fix="Subtract each row's maximum before exp.",
            )


def _can_overflow(sampled: SampledProblem, node: FormulaNode, fmt: Format) -> bool:
    if node.op == "sum":  # a running total can overflow where the whole one does not
        node = node.but(args=(step("abs", node.args[0]),))
    elif node.op == "prod":
        node = node.but(args=(step("maximum", step("abs", node.args[0]), 1),))
    return bool((np.abs(sampled.exact(node)) > fmt.largest).any())


def _overflowing(
    sampled: SampledProblem, form: FormulaNode, node: FormulaNode, fmt: Format
) -> Iterator[FormulaNode]:
    among = precision.roundable(sampled.problem, form, fmt)
    for nodes in ([node], among):
        held = rewrites.held(form, nodes, fmt)
        ordered = [rewrites.accumulated(held, order, fmt) for order in (TREE, SERIAL)]
        yield from (f for f in (held, *ordered) if healthy_variants.is_affordable(sampled, f))
    if fmt is not sampled.working:  # whatever else the kernel rounds, it has this range
        too_large = step("less", fmt.largest, step("abs", node))
        yield form.substitute({node: step("where", too_large, step("mul", node, math.inf), node)})


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for fmt in (FLOAT16, FLOAT32):
        overflowing = [
            stage
            for stage in sampled.nodes
            if sampled.computes(stage) and sampled.overflows(stage, fmt)
        ]
        for group in [[stage] for stage in overflowing[:8]] + [overflowing] * (
            len(overflowing) > 1
        ):
            detail = f"{as_written(group[0])} overflows {fmt}"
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
                    f"{as_written(group[0])} is taken as a ratio of two exps, which overflow {fmt}"
                )
                yield at(group, partial(_as_a_ratio, fmt), detail, 2)
    yield from _in_another_order(sampled)


def _as_a_ratio(fmt: Format, stage: Node) -> Node:
    return apply("div", *(rounded_to(fmt)(apply("exp", arg)) for arg in operand(stage, 0).args))


def _saturated(fmt: Format, stage: Node) -> Node:
    return rounded_to(fmt)(apply("maximum", apply("minimum", stage, fmt.largest), fmt.lowest))


def _in_another_order(sampled: SampledOutput) -> Iterator[Change]:
    """The step may be one that the function does not have, such as a sum before it is scaled."""
    part = sampled.part
    if not np.isinf(part.actual[part.failing]).all() or sampled.problem.storage is not FLOAT16:
        return
    seen, truth = sampled.actual[sampled.outside].astype(float), sampled.truth[sampled.outside]
    least = max(FLOAT16.largest / _NEAR_THE_TOP, np.median(abs(sampled.truth)))
    if (np.sign(truth) * seen == np.inf).all() and abs(truth).min() > least:
        infinities = constant(np.where(sampled.outside, sampled.actual.astype(np.float32), 0))
        yield Change(
            "a value overflows float16 before a later step brings it into range",
            {sampled.root: lambda s: s + infinities},
            5,
            fingerprint="Each failing element is infinite, with the sign of a large true value.",
        )


FAULT = Fault(
    "intermediate_overflow",
    "wrong",
    "Compute that step in a type with more range, or scale by the largest magnitude first.",
    changes=_changes,
    leaves_blanks=True,
    replays=_replays,
    is_in_the_formula=True,
)
