"""How often a test on random inputs fails, and whether a correct kernel would too."""

from collections.abc import Callable, Iterable

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._diagnosis.investigate import check_allowing
from numtoolkit._engine.host.passes import reference_of, replay
from numtoolkit._program import rewrites
from numtoolkit._program.order import TREE
from numtoolkit._results.flakiness import Flakiness
from numtoolkit._tolerance.rules import rule_for


def estimate(
    cases: Iterable[Case],
    kernel: Kernel | None,
    expected: Kernel | None,
    on_trial: Callable[[], object],
) -> Flakiness:
    """The cases have a tolerance and no output. Without a kernel, the correct one is tested."""
    trials = failures = correct_failures = outside_budget = 0
    example, example_rank = None, (False, False)
    for blank in cases:
        case = blank if kernel is None else with_output_of(kernel, blank)
        correct = _correct_output(case)
        wanted = _expected_output(case, expected)
        actual = correct if case.actual is None else case.actual
        case = case._replace(actual=actual, expected=wanted)
        assert case.tolerance is not None
        rule = rule_for(case.tolerance, case)
        fails, is_outside = not rule.passes(actual, wanted), not check_allowing(case)
        if (is_outside, fails) > example_rank:
            example, example_rank = case, (is_outside, fails)
        trials += 1
        failures += fails
        outside_budget += is_outside
        correct_failures += not rule.passes(correct, wanted)
        on_trial()
    return Flakiness(trials, failures, correct_failures, outside_budget, example)


def _correct_output(case: Case) -> np.ndarray:
    """Every step correctly rounded in the working precision, and sums by a tree."""
    plan = case._plan
    order = TREE if plan.problem.is_quick_in_order else None
    formula = rewrites.accumulated(plan.strict, order, None)
    return replay(plan.problem.but(formula=formula)).reshape(plan.shape)


def _expected_output(case: Case, expected: Kernel | None) -> np.ndarray:
    plan = case._plan
    if expected is None:
        return reference_of(plan.problem.but(formula=plan.strict), True).reshape(plan.shape)
    # The test's own reference may well be of a wider type than the kernel's output.
    params = {name: value for name, value in case.params.items() if name != "to"}
    output = with_output_of(expected, case._replace(params=params)).actual
    return np.asarray(output).reshape(plan.shape)
