"""What a correct kernel may output for a small case, as arrays of the output's own type."""

from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.plan import Plan
from numtoolkit._engine.host.passes import reference_of
from numtoolkit._engine.tensors import native
from numtoolkit._engine.tiles import Tiling
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.rounding import encode


@dataclass(frozen=True, eq=False)
class Answer:
    right: np.ndarray
    low: np.ndarray
    high: np.ndarray
    observed: np.ndarray
    ties: list[list[int]] | None  # for each row, if any of its equal extremes may be chosen

    @property
    def is_exact(self) -> bool:
        return self.low.tobytes() == self.right.tobytes() == self.high.tobytes()


def answers_of(case: Case) -> list[Answer]:
    """For the output, or the whole buffer around it, and then for any indices."""
    answer = _answer(case._plan, case.actual)
    if case.destination is not None:
        return [_in_buffer(answer, case.destination)]
    twin = case._index_plan
    return [answer] if twin is None else [answer, _answer(twin, case.indices)]


def _answer(plan: Plan, observed: Array) -> Answer:
    problem = plan.problem.but(formula=plan.strict).on_host()
    store, tiling = problem.store, Tiling.of(problem)
    fmt = store.format
    right, low, high = (np.empty(problem.output_shape, fmt.dtype) for _ in range(3))

    def work(panel: tuple[slice, ...]) -> None:
        for box, (value, bound, also) in tiling.evaluate(panel, problem.budget()):
            reach = np.where(np.isfinite(value), 0 if bound is None else bound, 0)
            ends = [store.round(v) for v in (value, value - reach, value + reach, *also)]
            least, most = (pick.reduce(np.broadcast_arrays(*ends)) for pick in (np.fmin, np.fmax))
            if (is_free := store.has_no_answer(value, bound)) is not None:
                least = np.where(is_free, float(fmt.lowest), least)
                most = np.where(is_free, float(fmt.largest), most)
            right[box], low[box], high[box] = (encode(v, fmt) for v in (ends[0], least, most))

    list(tiling.map(work))
    shape = plan.shape
    return Answer(
        right.reshape(shape), low.reshape(shape), high.reshape(shape), native(observed), _ties(plan)
    )


def _ties(plan: Plan) -> list[list[int]] | None:
    if plan.strict == plan.problem.formula:
        return None
    # An index is the least or greatest of the positions where this condition holds.
    problem = plan.problem.but(formula=plan.strict.args[0].args[0])
    rows = problem.gather_rows(reference_of(problem, False), np.arange(problem.row_count))
    return [np.flatnonzero(row).tolist() for row in rows]


def _in_buffer(answer: Answer, destination: Destination) -> Answer:
    def written(values: np.ndarray) -> np.ndarray:
        buffer = destination.before.flatten()
        destination._view(buffer)[...] = values
        return buffer

    buffers = {name: written(getattr(answer, name)) for name in ("right", "low", "high")}
    return replace(answer, **buffers, observed=destination.after.reshape(-1), ties=None)
