"""The kernel selects a value that is not the extreme."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._graph.formulas import COUNT, POSITION, FormulaNode, step
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._hypotheses import masks, selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._wording import ordinal, quoted


def _second(formula: FormulaNode, extreme: FormulaNode) -> FormulaNode:
    return formula.substitute({extreme: masks.without(extreme, selections.is_extreme(extreme))})


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    extreme = selections.lone_selection(sampled.formula)
    if extreme is None or not sampled.failing.any():
        return
    key, observed = extreme.args[0], sampled.observed
    yield Hypothesis(_words(sampled, extreme, rank=2), _second(sampled.formula, extreme), rarity=2)
    opposite = extreme.but(op="min" if extreme.op == "max" else "max")
    yield Hypothesis(
        f"the comparison is the wrong way round, and finds {reduction_words([opposite])}",
        sampled.formula.substitute({extreme: opposite}),
        rarity=2.5,
        fix="Turn the comparison round, and its start value with it.",
    )
    if any(node.rounds for node in sampled.formula.nodes):
        return
    by_index = sampled.formula.gives_positions
    is_picked = step("equal", POSITION if by_index else key, observed)
    picked = extreme.but(args=(step("where", is_picked, key, IDENTITY[extreme.op]),))
    beats = step("less", *((picked, key) if extreme.op == "max" else (key, picked)))
    row = int(np.argmax(sampled.failing.any(1)))
    rank = int(sampled.exact(step("sum", beats))[row, 0]) + 1
    in_row = step("minimum", step("less", -1, observed), step("less", observed, COUNT))
    if 1 < rank <= sampled.length:
        yield Hypothesis(
            _words(sampled, extreme, rank),
            step("where", in_row, observed, sampled.formula) if by_index else picked,
            rarity=3,
            fingerprint="Every output is an element of its row, but not always the extreme.",
        )


def _words(sampled: SampledProblem, extreme: FormulaNode, rank: int) -> str:
    row = int(np.argmax(sampled.failing.any(1)))
    position = selections.position_of(sampled, extreme)[row, 0]
    most = "largest" if extreme.op == "max" else "smallest"
    words = f"the kernel returned the {ordinal(rank)} {most} value"
    if not np.isfinite(position):
        return words
    index = tuple(int(i) for i in sampled.rows.index_of(row, int(position)))
    example = f" in one of {sampled.summary.outside:,} wrong rows" * (sampled.summary.outside > 1)
    value = quoted(f"{sampled.exact(extreme)[row, 0]:.9g}")
    return f"{words}{example}; the {most}, {value}, is at index {index}"


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    if extreme := selections.lone_selection(problem.formula):
        yield Hypothesis("the runner-up in place of the extreme", _second(problem.formula, extreme))


FAULT = Fault(
    "runner_up",
    "wrong",
    "Check how partial results are combined: a missing barrier or a skipped partial loses the "
    "extreme. Test selections for exact equality.",
    replays=_replays,
    typical=_typical,
    is_about_places=True,
)
