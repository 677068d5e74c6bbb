"""The one object that holds the smallest failing input and judges every candidate."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from numtoolkit._analysis.check import Judgement, judge_case
from numtoolkit._analysis.diagnosis import has_cause
from numtoolkit._analysis.shrinking.result import Step
from numtoolkit._analysis.shrinking.sample import Sample
from numtoolkit._case.case import Case
from numtoolkit._errors import InputError


class OutOfBudget(Exception):
    """Its argument says of what."""


@dataclass(frozen=True)
class Best:
    """Replaced in one assignment, so that an interrupt cannot leave half of a step."""

    sample: Sample
    judgement: Judgement  # of the sample, with the output that fails
    steps: tuple[Step, ...] = ()


@dataclass
class Shrinker:
    best: Best
    run: Callable[[Sample], Case]  # gives a candidate its output, or raises InputError
    causes: Collection[str]
    most_calls: int
    deadline: float
    on_step: Callable[[Step], object] | None
    calls: int = 0
    attempts: int = 1  # for each candidate: more for a kernel that fails only now and then
    errors: list[str] = field(default_factory=list)
    _tried: set[bytes] = field(default_factory=set)

    @property
    def sample(self) -> Sample:
        return self.best.sample

    def consider(self, candidate: Sample, description: str) -> bool:
        """Make `candidate` the best if it is simpler and fails for the same cause."""
        if not candidate.is_simpler_than(self.sample):
            return False
        if (digest := candidate.digest()) in self._tried:
            return False
        self._tried.add(digest)
        for _ in range(self.attempts):
            judgement = self._judge(candidate)
            accepted = judgement is not None and self._fails_alike(judgement)
            if judgement is not None and accepted:
                steps = self.best.steps
                if steps and steps[-1].description == description:
                    steps = steps[:-1]
                step = Step(description, candidate.elements, candidate.nonzero, self.calls)
                self.best = Best(candidate, judgement, (*steps, step))
            if self.on_step is not None:
                self.on_step(
                    Step(description, self.sample.elements, self.sample.nonzero, self.calls)
                )
            if accepted or judgement is None:
                return accepted
        return False

    def passing(self, candidate: Sample) -> Case | None:
        """The candidate with its output, if that is right every time."""
        case = None
        for _ in range(self.attempts):
            judgement = self._judge(candidate)
            if judgement is None or not judgement.passed or self._fails_alike(judgement):
                return None
            case = judgement.case
        return case

    def _fails_alike(self, judgement: Judgement) -> bool:
        # A fault can be recognised by its bits inside the budget. But once a sample is outside,
        # which any test can show, never go back in.
        if judgement.passed and not self.best.judgement.passed:
            return False
        return has_cause(judgement.case, self.causes)

    def _judge(self, candidate: Sample) -> Judgement | None:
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
        return judge_case(case)
