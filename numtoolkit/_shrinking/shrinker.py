"""The one object that holds the smallest failing input and judges every candidate."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from numtoolkit._case.case import Case
from numtoolkit._errors import InputError
from numtoolkit._measure.check import check_case
from numtoolkit._results.bisection import Cut
from numtoolkit._results.check import Check
from numtoolkit._shrinking.candidate import Candidate


class OutOfBudget(Exception):
    """Its argument says of what."""


@dataclass(frozen=True)
class Best:
    """Replaced in one assignment, so that an interrupt cannot leave half of a step."""

    candidate: Candidate
    check: Check  # of the candidate, with the output that fails
    steps: tuple[Cut, ...] = ()


@dataclass
class Shrinker:
    best: Best
    # Gives a candidate its output, or raises InputError. None if the op does not take such inputs.
    run: Callable[[Candidate], Case | None]
    has_the_cause: Callable[[Check], bool]
    most_calls: int
    deadline: float
    on_step: Callable[[Cut], object] | None
    calls: int = 0
    attempts: int = 1  # for each candidate: more for a kernel that fails only now and then
    errors: list[str] = field(default_factory=list)
    _tried: set[bytes] = field(default_factory=set)

    @property
    def smallest(self) -> Candidate:
        return self.best.candidate

    def consider(self, candidate: Candidate, description: str) -> bool:
        """Make `candidate` the best if it is simpler and fails for the same cause."""
        if not candidate.is_simpler_than(self.smallest):
            return False
        if (digest := candidate.digest()) in self._tried:
            return False
        self._tried.add(digest)
        for _ in range(self.attempts):
            check = self._judge(candidate)
            accepted = check is not None and self._fails_alike(check)
            if check is not None and accepted:
                steps = self.best.steps
                if steps and steps[-1].description == description:
                    steps = steps[:-1]
                step = Cut(description, candidate.elements, candidate.nonzero, self.calls)
                self.best = Best(candidate, check, (*steps, step))
            if self.on_step is not None:
                self.on_step(
                    Cut(description, self.smallest.elements, self.smallest.nonzero, self.calls)
                )
            if accepted or check is None:
                return accepted
        return False

    def run_with(self, run: Callable[[Candidate], Case | None]) -> None:
        self.run, self.best = run, replace(self.best, candidate=self.smallest.for_running())

    def start_again(self, first: Best, also: Callable[[Check], bool]) -> None:
        """Go back to `first`, with a further condition on every cut. The calls stay spent."""
        usual = self.has_the_cause
        self.best, self._tried = first, set()
        self.has_the_cause = lambda check: usual(check) and also(check)

    def passing(self, candidate: Candidate) -> Case | None:
        """Return the candidate with its output, if that is right every time."""
        case = None
        for _ in range(self.attempts):
            check = self._judge(candidate)
            if check is None or not check.passed or self._fails_alike(check):
                return None
            case = check.case
        return case

    def _fails_alike(self, check: Check) -> bool:
        # A fault can be recognised by its bits inside the budget. But once a candidate is outside,
        # which any test can show, never go back in.
        if check.passed and not self.best.check.passed:
            return False
        return self.has_the_cause(check)

    def _judge(self, candidate: Candidate) -> Check | None:
        if self.calls >= self.most_calls:
            raise OutOfBudget("calls")
        if time.monotonic() >= self.deadline:
            raise OutOfBudget("seconds")
        self.calls += 1
        try:
            case = self.run(candidate)
        except InputError as error:
            self.errors.append(str(error))
            return None
        if case is None:
            self.calls -= 1
            return None
        return check_case(case)
