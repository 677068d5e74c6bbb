"""The kernel treats subnormal inputs or outputs as zero."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._graph.formulas import FormulaNode, formula_constant, step
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis


def _flushed(node: FormulaNode, fmt: Format) -> FormulaNode:
    return node if fmt.is_integer else step("flush", node, fmt.smallest_normal)


def with_steps_flushed(formula: FormulaNode, fmt: Format) -> FormulaNode:
    return formula.rewrite(lambda old, new: _flushed(new, fmt) if old.rounds else new)


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    formula, output, working = sampled.formula, sampled.output, sampled.working
    read_as_zero = formula.substitute({n: _flushed(n, fmt) for n, fmt in sampled.inputs.items()})
    ways = [
        ("results", _flushed(formula, output)),
        ("inputs", read_as_zero),
        ("inputs and results", _flushed(read_as_zero, output)),
        ("steps", with_steps_flushed(formula, working)),
        ("inputs and steps", with_steps_flushed(read_as_zero, working)),
    ]
    if not output.is_integer:
        rounds_up = output.smallest_normal - output.smallest_subnormal / 2
        least = formula_constant(rounds_up).but(held_in=FLOAT64)
        ways.append(("results, once rounded,", step("flush", formula, least)))
    # Hardware flushes float32. It takes code to flush a type with less range.
    rarity = 2 if output.is_integer or output.min_exponent <= working.min_exponent else 4
    keeps_sign = np.signbit(sampled.actual[sampled.failing]).any()
    for rank, (what, flushed) in enumerate(ways):
        flushed = flushed if keeps_sign else flushed.rewrite(_to_positive_zero)
        yield Hypothesis(f"subnormal {what} are treated as zero", flushed, rarity + rank / 8)


def _to_positive_zero(_: FormulaNode, node: FormulaNode) -> FormulaNode:
    if node.op != "flush":
        return node
    value, least = node.args
    return step("where", step("less", step("abs", value), least), 0, value)


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    yield Hypothesis(
        "subnormal results flushed to zero", _flushed(problem.formula, problem.store.format)
    )


FAULT = Fault(
    "flush_to_zero",
    "convention",
    "Switch flushing off (-ftz=false, no fast-math; XLA on a CPU always flushes), or give the test "
    "an atol of the smallest normal number.",
    replays=_replays,
    typical=_typical,
)
