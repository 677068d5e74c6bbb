"""How often a test on random inputs fails."""

import math
from dataclasses import dataclass

from numtoolkit._case.case import Case
from numtoolkit._results import Shown
from numtoolkit._wording import counted, share

_Z = 1.959964  # standard deviations that hold 95% of a normal distribution


@dataclass(frozen=True, eq=False, repr=False)
class Flakiness(Shown):
    """How often a test fails: `rate` with this kernel, and `correct_rate` with a correct one."""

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
