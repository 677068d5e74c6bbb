"""Try changes to a program on a part of a failing output, and confirm the best on the whole."""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from numtoolkit._arithmetic.variance import DEVIATIONS, UNKNOWN, Level, Spread
from numtoolkit._diagnosis.programs.fitting import fitted
from numtoolkit._engine.host.passes import summarise_on_host
from numtoolkit._engine.programs.boxes import slices
from numtoolkit._engine.programs.problem import BOUND
from numtoolkit._hypotheses.programs.change import Change, Fit, ProgramFault
from numtoolkit._hypotheses.programs.sampled_output import FAR, SampledOutput, part_of_formula
from numtoolkit._measure.compare import measure
from numtoolkit._program.stages import Stage
from numtoolkit._results.comparison import Comparison

_MENDED = 0.75  # the share of the failures, and of the squared error, that a cause must remove
_ROUNDING = 1.15  # the root mean square of errors that are only rounding, in deviations
_EVEN = 8.0  # their kurtosis; a fault in a few places has a higher one
_UNRELATED = 0.5  # their correlation with the true values
_WORTH = 200  # independent elements, at most, that a comparison of two models' errors is worth
_CAP, _EXACT = 1e4, 0.02  # squared deviations: the most and the least that an error counts for
_TIE = 1.0  # nats, as are the next three
_BEYOND_CHANCE = 8.0  # that a model must gain over its rarity, as a thousand are tried
_UNTELLING = 4.0  # zeros and NaN have many causes, so a fault that seldom gives them pays this
_DECISIVE = 1.5  # of rarity, past which nothing can overtake a model that leaves only rounding
_FAR_BETTER = 100  # times, in squared error
_MOST_CONFIRMED = 8
_LEAST_JUDGED = 0.5  # the share of the failures that a model must give values for
# A proposal may not suit every stage, as when an index leaves its tensor.
_UNSUITED = (ValueError, IndexError, StopIteration)


@dataclass(frozen=True)
class Candidate:
    fault: ProgramFault
    change: Change
    root: Stage
    cost: float  # in nats: its rarity, less what it gains over the unchanged program
    left: float = 0.0  # the share of the sample's failures that stay
    errors: Comparison | None = None  # from the changed program, once it is confirmed


@dataclass
class Search:
    sampled: SampledOutput
    deadline: float
    favoured: Collection[str] = ()  # causes that win a tie
    tried: dict[str, int] = field(default_factory=dict)  # models, by cause
    nearest: Candidate | None = None  # of those that explain only a part
    timed_out: bool = False

    def run(self, faults: Iterable[ProgramFault]) -> list[Candidate]:
        """The best explanation, and then one for each other cause that does as well."""
        proposals = [(fault, one) for fault in faults for one in self._proposed(fault)]
        proposals.sort(key=lambda pair: pair[1].rarity)
        loose = [p for p in proposals if isinstance(p[1], Change) and p[1].least_use is not None]
        exact = [pair for pair in proposals if pair not in loose]
        found = self._confirmed(self._screened(exact))
        if not found and self.sampled.is_imprecise_throughout:
            widened = (self._widened(*pair) for pair in loose if not self._is_late())  # type: ignore[arg-type]
            found = self._confirmed(list(filter(None, widened)))
        return found

    def _is_late(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self.deadline
        return self.timed_out

    def _proposed(self, fault: ProgramFault) -> Iterator[Change | Fit]:
        with suppress(*_UNSUITED):
            yield from () if self._is_late() else fault.propose(self.sampled)

    def _screened(self, proposals: list[tuple[ProgramFault, Change | Fit]]) -> list[Candidate]:
        """By value alone, against the unchanged function's budget."""
        found, enough, unchanged = [], math.inf, self.sampled.part.unchanged
        for fault, proposal in proposals:
            if proposal.rarity > enough or self._is_late():
                break
            is_fit = isinstance(proposal, Fit)
            with suppress(*_UNSUITED):
                for change in (
                    fitted(proposal, self._residuals, unchanged) if is_fit else [proposal]
                ):  # type: ignore[arg-type]
                    self.tried[fault.cause] = self.tried.get(fault.cause, 0) + 1
                    root = change.applied_to(self.sampled.root)
                    value = self.sampled.predict(root)
                    candidate = self._weighed(fault, change, root, value)
                    if candidate.left <= 1 - _MENDED:
                        found += [candidate] * (candidate.cost < -_BEYOND_CHANCE)
                        if self._is_decisive(candidate, value):
                            enough = min(enough, change.rarity + _DECISIVE)
                    if candidate.left < (self.nearest.left if self.nearest else 0.5):
                        self.nearest = self.nearest if change.fingerprint else candidate
        return found

    def _residuals(self, change: Change) -> np.ndarray:
        value = self.sampled.predict(change.applied_to(self.sampled.root))
        return self.sampled.part.residuals(value)

    def _weighed(
        self, fault: ProgramFault, change: Change, root: Stage, value: np.ndarray
    ) -> Candidate:
        part = self.sampled.part
        known = ~np.isnan(value) if change.reads_unknown_memory else np.ones(value.shape, bool)
        errors, failures = part.residuals(value), max(np.count_nonzero(part.failing), 1)
        # Outliers are capped: the changed program's own budget will judge them.
        squares = np.where(known, np.minimum(errors**2, _CAP), 1.0)
        earlier = np.minimum(part.unchanged**2, _CAP)
        left = max(
            np.count_nonzero((abs(errors) > DEVIATIONS) & known) / failures,
            squares[part.failing].sum() / max(earlier[part.failing].sum(), 1),
        )
        if (part.failing & ~known).sum() > (
            1 - _LEAST_JUDGED
        ) * failures and not change.fingerprint:
            left = math.inf
        gain = (
            min(errors.size, _WORTH)
            / 2
            * math.log((earlier.mean() + _EXACT) / (squares.mean() + _EXACT))
        )
        rarity = change.rarity + _UNTELLING * (part.is_blank and not fault.leaves_blanks)
        return Candidate(
            fault, change, root, rarity - gain - _TIE * (fault.cause in self.favoured), left
        )

    def _is_decisive(self, candidate: Candidate, value: np.ndarray) -> bool:
        """Whether it takes large errors down to the least that any model could leave."""
        change, part = candidate.change, self.sampled.part
        if change.fingerprint or change.reads_unknown_memory or part.is_blank:
            return False
        errors = part.residuals(value)
        is_tight = abs(errors).max() < 4 and _FAR_BETTER * np.mean(errors**2) < np.mean(
            part.unchanged**2
        )
        return bool(
            is_tight and part.failing.sum() > _WORTH / 4 and self._holds_elsewhere(candidate)
        )

    def _holds_elsewhere(self, candidate: Candidate) -> bool:
        for part in self.sampled.other_parts:
            value = self.sampled.predict(candidate.root, part)
            is_outside = abs(part.residuals(value)) > DEVIATIONS
            is_outside &= ~(np.isnan(value) & candidate.change.reads_unknown_memory)
            if is_outside.sum() > (1 - _MENDED) * max(part.failing.sum(), is_outside.size / 16):
                return False
        return True

    def _widened(self, fault: ProgramFault, change: Change) -> Candidate | None:
        """For a rounding that cannot be replayed: whether the errors look like its own."""
        sampled, part = self.sampled, self.sampled.part
        self.tried[fault.cause] = self.tried.get(fault.cause, 0) + 1
        root = change.applied_to(sampled.root)
        spread = sampled.problem.spread(root, sampled.level, part.box)
        deviation = part.deviation_of(spread)
        is_judged = (part.truth != 0) & np.isfinite(part.truth)
        errors = part.residuals(spread.value, deviation)[is_judged]
        if errors.size < 4 or not 0 < abs(errors).max() < min(DEVIATIONS + 2, FAR):
            return None
        size, signal = math.sqrt(np.mean(errors**2)), (part.truth / deviation)[is_judged]
        lean = np.mean(errors * signal) / (size * math.sqrt(np.mean(signal**2)))
        is_even = np.mean(errors**4) <= _EVEN * size**4
        is_unrelated = abs(lean) < _UNRELATED + 2 / math.sqrt(errors.size)
        if not (change.least_use or 0) <= size <= _ROUNDING or not (is_even and is_unrelated):
            return None
        # The best has the errors' spread from element to element, and then their size.
        spread_out = min(errors.size, _WORTH) * np.mean(np.log(deviation[is_judged] * size))
        return Candidate(
            fault, change, root, spread_out + change.rarity - 3 * math.log(min(size, 1))
        )

    def _confirmed(self, candidates: list[Candidate]) -> list[Candidate]:
        found: list[Candidate] = []
        passes = 0
        for candidate in sorted(candidates, key=lambda one: one.cost):
            if found and (candidate.cost > found[0].cost + _TIE or self._is_late()):
                break
            if any(candidate.fault is one.fault for one in found) or passes >= _MOST_CONFIRMED:
                continue
            with suppress(*_UNSUITED):
                is_loose = candidate.change.least_use is not None
                if is_loose or (
                    self._holds_on_sample(candidate) and self._holds_elsewhere(candidate)
                ):
                    passes += 1 + _MOST_CONFIRMED * self._is_late()
                    errors = on_the_whole(
                        self.sampled, self.sampled.output, self.sampled.errors, candidate
                    )
                    found += [replace(candidate, errors=errors)] * (not errors._summary.outside)
        return found

    def _holds_on_sample(self, candidate: Candidate) -> bool:
        """Against the changed program's own budget, with errors no larger than rounding's."""
        sampled, part = self.sampled, self.sampled.part
        spread = sampled.problem.spread(candidate.root, _widest(sampled), part.box)
        spread = _allowing(
            part_of_formula(sampled.errors, BOUND)[slices(part.box)], spread, candidate.change
        )
        errors = part.residuals(spread.value, part.deviation_of(spread))
        if np.mean(errors**2) > _ROUNDING**2 + 8 / errors.size:
            return False
        problem = sampled.problem.as_formula(sampled.output, spread, part.box)
        return not summarise_on_host(problem).outside


def on_the_whole(
    sampled: SampledOutput, output: str, before: Comparison, candidate: Candidate
) -> Comparison:
    """An output against the changed program. It may be another than the one that was searched."""
    problem, root = sampled.problem, candidate.root
    if output != sampled.output:
        root = candidate.change.applied_to(problem.stage_of(output))
    spread = sampled.on_device.spread(root, _widest(sampled))
    spread = _allowing(part_of_formula(before, BOUND), spread, candidate.change)
    return measure(problem.as_formula(output, spread), root.shape)


def _widest(sampled: SampledOutput) -> Level:
    """A change may bring new operands to round, unless the output was held to a tighter level."""
    is_held_down = sampled.level < sampled.problem.levels(sampled.root)[-1]
    return sampled.level if is_held_down else Level.DECLARED


def _allowing(bound: np.ndarray, spread: Spread, change: Change) -> Spread:
    """A faulty kernel may still round what the function does, so its `bound` holds as well."""
    value, variance = np.asarray(spread.value), np.minimum((bound / DEVIATIONS) ** 2, UNKNOWN)
    if spread.variance is not None:
        variance = np.maximum(variance, np.asarray(spread.variance))
    if change.reads_unknown_memory:
        value, variance = np.nan_to_num(value, nan=0), np.where(np.isnan(value), UNKNOWN, variance)
    return Spread(value, variance)
