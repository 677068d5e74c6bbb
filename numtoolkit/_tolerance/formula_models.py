"""What correct and faulty kernels of a formula give, for a tolerance to be tried on."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.host.passes import replay
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.sources import gather
from numtoolkit._faults import FAULTS
from numtoolkit._graph.numerics import SERIAL, TREE, Order
from numtoolkit._graph.rewrites import accumulated
from numtoolkit._hypotheses.sampled_rows import LONGEST_WHOLE_ROW, portion

EXPECTED = "@expected"  # the test's values, among a problem's inputs
_PLANTED_ELEMENTS = 1 << 18
_LARGEST_KEPT = 1 << 22  # outputs, for each planted fault


class FormulaModels:
    """`whole` judges the output. The models give the part of it that `some` judges."""

    def __init__(self, case: Case, output: str) -> None:
        plan, self.expected = case._plans[output], case._expected.get(output)
        inputs = dict(plan.problem.inputs)
        if self.expected is not None:
            inputs[EXPECTED] = plan.geometry.place_output("expected", self.expected)
        # The test itself sees every bit, so lost digits must not loosen what it is told to use.
        self.whole = plan.problem.but(inputs=inputs, formula=plan.strict, uncertainty={}).on_host()
        printed = {name: one for name, one in plan.problem.uncertainty.items() if name != ACTUAL}
        # The same, with a budget that covers the digits which printed inputs lost.
        self.blurred = self.whole.but(uncertainty=printed) if printed else None
        self.printed_actual = plan.problem.uncertainty.get(ACTUAL)
        self.takes_any_tie = plan.problem.formula != plan.strict
        self.computes = any(node.rounds for node in plan.strict.nodes)
        self.is_one_step = plan.strict.stands_alone
        self.some = portion(self.whole, _PLANTED_ELEMENTS << 3 * (not plan.problem.formula.varies))
        if math.prod(self.some.output_shape) > _LARGEST_KEPT:  # one huge row: plant in its start
            self.some = _start_of_row(self.some, np.arange(LONGEST_WHOLE_ROW))

    def faulty(self) -> Iterator[tuple[str, np.ndarray]]:
        for fault in FAULTS.values():
            for hypothesis in fault.typical(self.some) if fault.applies_to(self.some) else ():
                if hypothesis.formula != self.some.formula or hypothesis.changes:
                    yield hypothesis.detail, replay(hypothesis.applied_to(self.some))

    def correct(self) -> Iterator[np.ndarray]:
        """With different orders of summation."""
        some = self.some
        orders: list[Order | None] = [None]
        if some.is_quick_in_order and some.row_length <= LONGEST_WHOLE_ROW:
            orders += [TREE, Order(32), *[SERIAL] * (some.row_length <= 4096)]
        formulas = dict.fromkeys(accumulated(some.formula, order) for order in orders)
        return (replay(some.but(formula=formula)) for formula in formulas)


def _start_of_row(problem: Problem, positions: np.ndarray) -> Problem:
    """A problem of one row, cut down to `positions`."""
    grid = np.unravel_index(positions, problem.shape)
    inputs = {name: gather(source, grid).reshape(1, -1) for name, source in problem.inputs.items()}
    assert problem.actual is not None
    actual = gather(problem.actual, grid).reshape(1, -1)
    return problem.but(inputs=inputs, actual=actual, shape=(1, len(positions)), axes=(1,))
