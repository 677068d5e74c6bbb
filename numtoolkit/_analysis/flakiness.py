"""How often a test on random inputs fails, and whether a correct kernel would too."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from numtoolkit._analysis.check import judge_case
from numtoolkit._analysis.tolerance_rules import rule_for
from numtoolkit._analysis.wording import counted, share
from numtoolkit._arithmetic import rewrites
from numtoolkit._arithmetic.order import TREE
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._engine.host import reference_of, replay

_Z = 1.959964  # standard deviations that hold 95% of a normal distribution


@dataclass(frozen=True, eq=False, repr=False)
class FailureRates:
    trials: int
    failures: int  # trials in which the kernel failed the test's tolerance
    correct_failures: int  # the same for a correct kernel, on the same inputs
    outside_budget: int  # trials in which the kernel did what no correct kernel does
    case: Case | None  # the first that failed the test, preferring one outside the budget

    @property
    def rate(self) -> float:
        return self.failures / self.trials

    @property
    def correct_rate(self) -> float:
        return self.correct_failures / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for `rate`."""
        count, trials = self.failures, self.trials
        centre = (count + _Z**2 / 2) / (trials + _Z**2)
        half = _Z / (trials + _Z**2) * math.sqrt(count * (trials - count) / trials + _Z**2 / 4)
        return (centre - half if count else 0.0), (centre + half if count < trials else 1.0)

    def _title(self) -> str:
        return f"the test fails {self.failures:,} of {counted(self.trials, 'trial')}"

    def _sections(self) -> list[tuple[str, str]]:
        low, high = map(share, self.interval)
        outside = f"{self.outside_budget:,}" if self.outside_budget else "none"
        return [
            ("Kernel", f"Fails {share(self.rate)} of runs ({low} to {high}, at 95% confidence)."),
            ("Correct", f"A correct kernel fails {share(self.correct_rate)} of the same runs."),
            ("Budget", f"The kernel is outside the error budget in {outside} of them."),
            ("Conclusion", self._conclusion()),
        ]

    def _conclusion(self) -> str:
        if self.outside_budget:
            also = " The tolerance is also too tight." if self.correct_failures else ""
            return f"The kernel does more than round. Investigate the result's `case`.{also}"
        if self.failures or self.correct_failures:
            return "The kernel only rounds, and the tolerance is too tight for that."
        return "No sign of flakiness. A rarer failure needs more trials."

    def __repr__(self) -> str:
        lines = [f"{label:<12}{text}" for label, text in self._sections()]
        return "\n".join([self._title(), "", *lines])


def estimate(
    cases: Iterable[Case],
    kernel: Kernel | None,
    expected: Kernel | None,
    on_trial: Callable[[], object],
) -> FailureRates:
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
        fails, is_outside = not rule.passes(actual, wanted), not judge_case(case)
        if (is_outside, fails) > example_rank:
            example, example_rank = case, (is_outside, fails)
        trials += 1
        failures += fails
        outside_budget += is_outside
        correct_failures += not rule.passes(correct, wanted)
        on_trial()
    return FailureRates(trials, failures, correct_failures, outside_budget, example)


def _correct_output(case: Case) -> np.ndarray:
    """Every step correctly rounded in the working precision, and sums by a tree."""
    plan = case._plan
    order = None if plan.problem.is_matrix_product else TREE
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
