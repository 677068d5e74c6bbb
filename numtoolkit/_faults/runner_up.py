"""The kernel selects a value that is not the extreme."""

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.rows import Rows
from numtoolkit._hypotheses import Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import reduction_words, with_operand
from numtoolkit._hypotheses.paths import is_extreme, lone_selection, position_of
from numtoolkit._wording import ordinal


def _typical(problem: Problem) -> Proposals:
    if extreme := lone_selection(problem):
        yield at([extreme], _second, "the runner-up in place of the extreme", 2)


@fault(
    "wrong",
    "Check how partial results are combined: a missing barrier or a skipped partial loses the "
    "extreme. Test selections for exact equality.",
    typical=_typical,
    is_about_places=True,
)
def runner_up(sample: Sample) -> Proposals:
    if (extreme := lone_selection(sample.problem)) is None or not sample.failures:
        return
    row = int(np.argmax(sample.failing.any(1)))
    yield at([extreme], _second, _words(sample, extreme, row, rank=2), 2)
    opposite = extreme.but(op="min" if extreme.op == "max" else "max")
    detail = f"the comparison is the wrong way round, and finds {reduction_words([opposite])}"
    fix = "Turn the comparison round, and its start value with it."
    yield at([extreme], opposite, detail, 2.5, fix=fix)
    rows, (key,), observed = Rows.of(extreme), extreme.args, sample.observed
    if sample.problem.computes or rows.varies(sample.root):
        return
    by_index = sample.problem.gives_positions
    is_picked = apply("equal", rows.positions() if by_index else key, observed)
    picked = with_operand(extreme, 0, apply("where", is_picked, key, IDENTITY[extreme.op]))
    beats = key > picked if extreme.op == "max" else key < picked
    rank = int(sample.exact(rows.reduce("sum", beats))[row, 0]) + 1
    is_in_row = apply("minimum", observed >= 0, observed < rows.counted())
    if 1 < rank <= rows.length:
        model = apply("where", is_in_row, observed, sample.root) if by_index else picked
        detail = _words(sample, extreme, row, rank)
        seen = "Every output is an element of its row, but not always the extreme."
        yield Hypothesis(detail, {sample.root: model}, 3, extreme.origin, fingerprint=seen)


def _second(extreme: Node) -> Node:
    others = apply("where", is_extreme(extreme), IDENTITY[extreme.op], extreme.args[0])
    return with_operand(extreme, 0, others)


def _words(sample: Sample, extreme: Node, row: int, rank: int) -> str:
    most = "largest" if extreme.op == "max" else "smallest"
    words = f"the kernel returned the {ordinal(rank)} {most} value"
    if not np.isfinite(position := position_of(sample, extreme)[row]):
        return words
    index = np.array(np.unravel_index(sample.flat_indices[row, 0], sample.root.shape))
    lengths = [extreme.args[0].shape[axis] for axis in extreme.axes]
    index[list(extreme.axes)] = np.unravel_index(int(position), lengths)
    wrong = sample.summary.outside
    example = f" in one of {wrong:,} wrong rows" if wrong > 1 else ""
    value = f"{sample.exact(extreme)[row, 0]:.9g}"
    return f"{words}{example}; the {most}, {value}, is at index {tuple(index.tolist())}"
