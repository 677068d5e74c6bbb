"""What a correct kernel may output for a small case, as arrays of the output's own type."""

from dataclasses import dataclass

import numpy as np

from numtoolkit._case.outputs import Destination
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import reference_of
from numtoolkit._engine.problem import ACTUAL
from numtoolkit._engine.tensors import native
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.nodes import broadcast
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.accumulate import rows_last
from numtoolkit._reproducer.literals import distinct_names
from numtoolkit._results.check import Check


@dataclass(frozen=True, eq=False)
class Answer:
    right: np.ndarray
    low: np.ndarray
    high: np.ndarray
    observed: np.ndarray
    working: Format
    ties: list[list[int]] | None = None  # for each row, if any of its equal extremes may be chosen

    @property
    def is_exact(self) -> bool:
        return self.low.tobytes() == self.right.tobytes() == self.high.tobytes()


def answers_of(check: Check) -> dict[str, Answer]:
    """Return each output's by the prefix of its names, or else that of the buffer around it."""
    case, start = check.case, "GRAD_" if check.case._is_backward else "OUTPUT_"
    answers = [_answer(check, name) for name in case._outputs]
    if case.destination is not None:
        return {"": _in_buffer(answers[0], case.destination)}
    prefixes = [f"{start}{name}_" for name in distinct_names([n.upper() for n in case._outputs])]
    is_plain = len(answers) == 1 or INDICES in case._outputs
    return dict(zip(["", "INDICES_"] if is_plain else prefixes, answers, strict=False))


def _answer(check: Check, output: str) -> Answer:
    case, own, ties = check.case, check._outputs[output], None
    problem, observed = own.comparison._problem.on_host, native(case._outputs[output])
    if not own.outside:  # a mended kernel may round elsewhere
        problem = problem.but(level=problem.levels[-1])
    if problem.rows and any(node.name == ACTUAL for node in problem.nodes):
        rows, problem = problem.rows, problem.but(root=case._bound(output).root)
        # An index is the least or greatest of the positions where this condition holds.
        condition = broadcast(problem.root.args[0].args[0], rows.shape)
        is_extreme = reference_of(problem.but(root=condition))
        by_row = rows_last(is_extreme, rows.axes).reshape(rows.count, rows.length)
        ties = [np.flatnonzero(row).tolist() for row in by_row]
    store, fmt, budget = problem.store, problem.store.format, problem.budget()
    with np.errstate(all="ignore"):
        value, bound, also = budget.estimate(Evaluator(problem.inputs, budget)(problem.root))
        value = np.broadcast_to(np.asarray(value, problem.carrier), problem.shape)
        reach = np.where(np.isfinite(value), 0 if bound is None else bound, 0)
        ends = [store.round(v) for v in (value, value - reach, value + reach, *also)]
        least, most = (pick.reduce(np.broadcast_arrays(*ends)) for pick in (np.fmin, np.fmax))
        if (is_free := store.has_no_answer(value, bound)) is not None:
            least = np.where(is_free, float(fmt.lowest), least)
            most = np.where(is_free, float(fmt.largest), most)
        right, low, high = (
            np.reshape(encode(v, fmt), observed.shape) for v in (ends[0], least, most)
        )
    return Answer(right, low, high, observed, problem.working, ties)


def _in_buffer(answer: Answer, destination: Destination) -> Answer:
    def written(values: np.ndarray) -> np.ndarray:
        buffer = destination.before.flatten()
        destination._view(buffer)[...] = values
        return buffer

    right, low, high = map(written, (answer.right, answer.low, answer.high))
    return Answer(right, low, high, destination.after.reshape(-1), answer.working)
