"""The one object that holds the smallest failing input and judges every candidate."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from numtoolkit._case.case import Case
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._measure.check import check_case
from numtoolkit._results.bisection import Cut
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.causes import shows_again
from numtoolkit._search.investigate import investigate_case
from numtoolkit._shrinking.candidate import Candidate, recorded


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
    finding: Investigation  # of the original
    best: Best
    most_calls: int
    deadline: float
    on_step: Callable[[Cut], object] | None
    calls: int
    attempts: int  # for each candidate: more for a kernel that fails only now and then
    # Gives a candidate its output, or raises InputError. None if the op does not take such inputs.
    run: Callable[[Candidate], Case | None] = recorded
    errors: list[str] = field(default_factory=list)
    _is_strict: bool = False  # whether every cause is tried on a cut, and not just the original's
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
        check = next(filter(self._fails_alike, self._checks(candidate)), None)
        if check is not None:
            steps = self.best.steps
            earlier = steps[:-1] if steps and steps[-1].description == description else steps
            self.best = Best(candidate, check, (*earlier, self._cut_to(candidate, description)))
        if self.on_step is not None:
            self.on_step(self._cut_to(self.smallest, description))
        return check is not None

    def run_with(self, run: Callable[[Candidate], Case | None]) -> None:
        """Leave the dump's output behind, and take printed inputs as exact."""
        inputs = {name: native(tensor) for name, tensor in self.smallest.inputs.items()}
        apart = replace(self.smallest, inputs=inputs, is_recorded=False)
        self.run, self.best = run, replace(self.best, candidate=apart)

    def start_again(self, first: Best) -> None:
        """Go back to `first`, and from now on investigate every cut. The calls stay spent."""
        self.best, self.run, self._tried, self._is_strict = first, recorded, set(), True

    def passing(self, candidate: Candidate) -> Case | None:
        """Return the candidate with its output, if that is right every time."""
        checks = self._checks(candidate)
        right = list(takewhile(lambda one: one.passed and not self._fails_alike(one), checks))
        return right[-1].case if len(right) == self.attempts else None

    def marked(self, case: Case) -> Case:
        """Return it with the cause that the whole showed, since a few numbers fit several."""
        if self.finding.support not in ("replayed", "fits"):
            return case
        return case._replace(origin=case.origin | {"bisected_for": self.finding.cause})

    def shows_the_cause(self, check: Check) -> bool:
        """Return whether a search of every cause names the original's."""
        if (finding := self.finding).cause == "unexplained":
            return True
        found = investigate_case(self.marked(check.case), None, None, False)
        return found.cause in {*finding.causes, *(other.cause for other in finding.alternatives)}

    def _cut_to(self, candidate: Candidate, description: str) -> Cut:
        return Cut(description, candidate.elements, candidate.nonzero, self.calls)

    def _fails_alike(self, check: Check) -> bool:
        # A fault can be recognised by its bits inside the budget. But once a candidate is outside,
        # which any test can show, never go back in.
        if check.passed and not self.best.check.passed:
            return False
        output = self.smallest.output
        is_alike = output in check._outputs and shows_again(self.finding, check, output)
        return is_alike and (not self._is_strict or self.shows_the_cause(check))

    def _checks(self, candidate: Candidate) -> Iterator[Check]:
        """Yield the check of each attempt, until one gives no output."""
        for _ in range(self.attempts):
            if self.calls >= self.most_calls:
                raise OutOfBudget("calls")
            if time.monotonic() >= self.deadline:
                raise OutOfBudget("seconds")
            self.calls += 1
            try:
                case = self.run(candidate)
            except InputError as error:
                self.errors.append(str(error))
                return
            if case is None:
                self.calls -= 1
                return
            yield check_case(case)
