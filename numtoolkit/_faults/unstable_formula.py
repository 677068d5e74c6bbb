"""The kernel uses a form of the op that cancels or underflows."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._faults.flush_to_zero import with_steps_flushed
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import SERIAL, TREE
from numtoolkit._hypotheses import healthy_variants, precision
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, at, with_operand
from numtoolkit._hypotheses.programs.paths import operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_TWO_PASSES = "Subtract the mean before squaring, or use Welford's method."
_LEAST_USE = 0.02  # the budget of a sum is a generous one


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    yield from _underflows(sampled)
    for form, formula in sampled.forms.items():
        if form.fix is None:
            continue
        for variant in (
            healthy_variants.closest(sampled, formula),
            with_steps_flushed(formula, sampled.working),
        ):
            yield Hypothesis(form.description, variant, rarity=3, fix=form.fix)
        for fmt, variant in precision.chained(sampled.problem, formula):
            yield Hypothesis(f"{form.description} in {fmt}", variant, rarity=7, fix=form.fix)
        ordered = [rewrites.accumulated(formula, order) for order in (TREE, SERIAL)]
        if sampled.errs_like(
            formula, *(f for f in ordered if healthy_variants.is_affordable(sampled, f))
        ):
            yield Hypothesis(
                form.description,
                formula,
                rarity=3,
                fix=form.fix,
                fingerprint="The errors are as large as that form makes them on these inputs.",
            )


def _underflows(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """The op's own formula can lose everything to underflow, as squares of tiny values do."""
    for node in sampled.formula.find("square", "mul", "prod"):
        size = np.abs(sampled.exact(node))
        if node.op == "prod" or ((size > 0) & (size < sampled.working.smallest_normal)).any():
            orders = (None, SERIAL, TREE) if node.op == "prod" else (None,)
            for formula in (rewrites.accumulated(sampled.formula, order) for order in orders):
                if (
                    healthy_variants.is_affordable(sampled, formula)
                    and np.isfinite(sampled.actual).all()
                ):
                    yield Hypothesis(f"{node} underflows in {sampled.working}", formula, rarity=2)


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for total in (s for s in sampled.nodes if s.kind == "reduce" and s.op == "sum"):
        squares = operand(total, 0)
        is_square = squares.is_map("square", "mul") and len(set(squares.args)) == 1
        centred = operand(squares, 0) if is_square else total
        if centred.is_map("sub") and centred.args[1].shape == total.shape:
            detail = "the variance is taken as mean(x*x) - mean(x)**2, which cancels"
            yield at([total], _in_one_pass, detail, 2, least_use=_LEAST_USE, fix=_TWO_PASSES)


def _in_one_pass(total: Node) -> Node:
    x, mean = operand(operand(total, 0), 0).args
    result: Node = with_operand(total, 0, x * x) - mean * mean * (x.size // total.size)
    return result


FAULT = Fault(
    "unstable_formula",
    "imprecise",
    "Scale the values by their largest magnitude first, or compute in a type with more range.",
    changes=_changes,
    replays=_replays,
    is_in_the_formula=True,
)
