"""The kernel uses a fast square root, divide, exponential or logarithm."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.host.passes import reference_of, replay
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.formats import TF32
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.nodes import (
    Node,
    broadcast,
)
from numtoolkit._graph.primitives import ACTIVATIONS, FUNCTIONS
from numtoolkit._hypotheses import fast_functions
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, at
from numtoolkit._hypotheses.programs.roundings import held_in
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_HARDWARE_ESTIMATE = 2.0**-10  # no instruction is rougher; beyond it, the error must be a curve
_CRUDEST = 2.0**-4  # the bit trick for exp
_LEAST_USE = 0.01  # fast functions are mostly better than they promise


def _name(node: FormulaNode) -> str:
    return "the division" if node.op == "div" else node.op


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    for node in sampled.formula.find(*FUNCTIONS):
        slight = fast_functions.nearly_exact(node) if sampled.formula.stands_alone else ()
        for words, recipe in (*slight, *fast_functions.from_a_table(node)):
            formula = sampled.formula.substitute({node: recipe})
            is_root = sampled.formula.stands_alone and "sqrt" in node.op
            fix = _keep_or_fix(sampled, formula) if is_root and sampled.cost(formula) == 0 else ""
            yield Hypothesis(f"{_name(node)} {words}", formula, rarity=3, fix=fix)
        yield from _within_promise(sampled, node)


def _long_shots(sampled: SampledProblem) -> Iterator[Hypothesis]:
    for node in sampled.formula.find(*FUNCTIONS):
        for words, recipe in (*fast_functions.bit_tricks(node), *fast_functions.cut_short(node)):
            formula = sampled.formula.substitute({node: recipe})
            yield Hypothesis(f"{_name(node)} {words}", formula, rarity=5, guessed=4)


def _keep_or_fix(sampled: SampledProblem, formula: FormulaNode) -> str:
    """A root's relative error repeats every two binades, so a sweep of [1, 4) shows its worst."""
    sweep = {
        node.name: np.linspace(1, 4, 1 << 18).astype(fmt.dtype)
        for node, fmt in sampled.inputs.items()
    }
    problem = Problem(
        sampled.formula, sweep, (1 << 18,), (), sampled.working, sampled.problem.store
    )
    error = replay(problem.but(formula=formula)).astype(float) / reference_of(problem, False) - 1
    worst = float(np.abs(error).max()) + sampled.output.unit_roundoff
    unit = 10.0 ** math.floor(math.log10(worst))
    rtol = math.ceil(worst / unit) * unit
    return f"{FAULT.fix} For this method, rtol={rtol:.0e} covered a sweep of [1, 4)."


def _within_promise(sampled: SampledProblem, node: FormulaNode) -> Iterator[Hypothesis]:
    """No model has a vendor's tables, so ask whether the error is of the size and kind promised."""
    if sampled.formula.stands_alone:
        errors = (sampled.actual - sampled.judged.reference)[sampled.rows.unbiased]
        is_widespread = np.count_nonzero(
            abs(errors) > sampled.resolution[sampled.rows.unbiased] / 2
        )
        slight = abs(sampled.judged.ulps).max() < 1
        if is_widespread < 0.02 * errors.size and not slight:
            return
    elif not (sampled.formula.varies and node.args[-1].varies):
        return  # one rough value a row cannot be told from a rough sum
    is_curve = _follows_argument(sampled, node)
    unit = sampled.working.unit_roundoff
    for level in (16 * unit, 256 * unit, 2.0**-16, _HARDWARE_ESTIMATE, 2.0**-7, _CRUDEST):
        if is_curve or (sampled.formula.stands_alone and level <= _HARDWARE_ESTIMATE):
            # Fast logarithms promise an absolute error near 1, where the result is near 0.
            near_one = {ACTUAL: Uncertainty(absolute=level)} if node.op == "log" else {}
            kind = "absolute or relative" if near_one else "relative"
            yield Hypothesis(
                f"{_name(node)} is a fast approximation",
                sampled.formula.substitute({node: node.but(slack=level)}),
                rarity=7 + level,
                changes={"uncertainty": near_one},
                fingerprint=f"Allowing {_name(node)} {level:.1e} of {kind} error accounts for the "
                "output" + (", and its error is a curve in its argument." if is_curve else "."),
            )


def _follows_argument(sampled: SampledProblem, node: FormulaNode) -> bool:
    """Whether close arguments have close errors, as with a polynomial and not with noise."""
    nudged = sampled.exact_given({node: sampled.exact(node) * (1 + 1e-6)}, sampled.reductions)
    sensitivity = (nudged - sampled.exact(sampled.formula)) / 1e-6
    error = ((sampled.actual - sampled.judged.reference) / sensitivity).astype(float)
    argument = np.broadcast_to(sampled.exact(node.args[-1]), error.shape)
    if not sampled.problem.axes:
        error, argument = error.reshape(1, -1), argument.reshape(1, -1)
    alike = unlike = 0.0
    for errors, arguments in zip(error, argument, strict=True):
        _, first = np.unique(arguments, return_index=True)
        ranks = np.argsort(np.argsort(errors[first][np.isfinite(errors[first])])).astype(float)
        if len(ranks) >= 32:
            ranks -= ranks.mean()
            alike, unlike = alike + ranks[1:] @ ranks[:-1], unlike + ranks @ ranks
    return alike > 0.5 * unlike > 0


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    for node in problem.formula.find(*FUNCTIONS):
        rough = problem.formula.substitute({node: node.but(held_in=fast_functions.with_bits(12))})
        yield Hypothesis(f"{_name(node)} good to only 12 bits", rough)
        return


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for group in () if sampled.is_gross else sampled.sites(lambda s: s.is_map(*ACTIVATIONS[1:])):
        detail = f"{as_written(group[0])} is an approximation, good to eleven bits or more"
        yield at(group, _roughly, detail, 4, least_use=_LEAST_USE)


def _roughly(stage: Node) -> Node:
    """Each of these is built on a tanh, whose error does not shrink in the tails."""
    noise = held_in(TF32)(broadcast(1 + 2**-20, stage.shape))
    reach = stage.args[0] if stage.op in ("gelu", "gelu_tanh", "silu") else 1
    result: Node = stage + (noise - (1 + 2**-20)) * reach
    return result


FAULT = Fault(
    "approximate_function",
    "imprecise",
    "Use the precise function (no fast-math flag, intrinsic or reciprocal), or keep the fast one "
    "on purpose and give the test its documented error.",
    changes=_changes,
    replays=_replays,
    typical=_typical,
    long_shots=_long_shots,
)
