"""One search over some faults: weigh their proposals, rank what fits, and confirm the best.

Evidence, guesses and surprise are all in bits, so that they can be set against one another.
"""

import contextlib
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._graph import rewrites
from numtoolkit._graph.rewrites import at_working_precision
from numtoolkit._hypotheses import healthy_variants
from numtoolkit._hypotheses.distance import description_bits, steps_apart
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import OutOfTime, SampledProblem
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._search import weighing
from numtoolkit._search.weighing import Confirmation, Trial

REPLAYED = 0.99
_FEW = 2  # different failing values, up to which a replay proves no more than a fingerprint
_LUCK = 10  # of a thousand models, one gains this much by chance
FITTED = 8  # guessed bits past which a hypothesis has a free number, and could mimic another
_CONCLUSIVE = 16  # evidence beyond the guess, to stop searching
_OVERRULING = 24  # evidence beyond the guess, to overrule the budget
CLOSE = 5  # a gain that leaves a thirtieth of each error
_TIE = 5  # surprise beyond the best, past which a cause that also fits is not listed
_MOST_LISTED = 4
_MOST_WASTED_PASSES = 4
_GRACE_SECONDS = 2  # for a search that ran out of time to confirm what it has


@dataclass(frozen=True)
class Explanation:
    trial: Trial
    confirmation: Confirmation | None  # None for a fingerprint

    @property
    def hypothesis(self) -> Hypothesis:
        return self.trial.hypothesis

    @property
    def replay(self) -> float:
        return 0.0 if self.confirmation is None else self.confirmation.replay


def surprise(trial: Trial) -> float:
    """How unlikely a hypothesis is before the data are seen."""
    hypothesis = trial.hypothesis
    return hypothesis.rarity + min(hypothesis.guessed, 30) + 2 * bool(hypothesis.fingerprint)


def _is_close(trial: Trial) -> bool:
    return trial.replay >= REPLAYED or (trial.gain >= CLOSE and trial.left_over == 0)


def _could_mimic(trial: Trial) -> bool:
    """A fitted number can account for most of another fault's error, but not for all of it."""
    return trial.hypothesis.guessed > FITTED and trial.replay < REPLAYED and trial.gain < _LUCK


class Search:
    """A model must come nearer to the output than `baseline`. A `trusting` search takes the causes
    as known, and stops at the first fit. The `favoured` causes win ties.
    """

    def __init__(
        self,
        sampled: SampledProblem,
        baseline: np.ndarray,
        trusting: bool,
        favoured: Collection[str],
    ) -> None:
        self.sampled, self.baseline = sampled, baseline
        self.trusting, self.favoured = trusting, favoured
        self.timed_out = False
        self.refuted: dict[str, tuple[int, ...]] = {}  # outputs that a cause's best model missed
        self._proposals = 0
        self._trials: list[Trial] = []
        self._confirmed: dict[Hypothesis, Explanation | None] = {}

    @property
    def tried(self) -> int:
        return self._proposals + self.sampled.models_tried

    @property
    def near_misses(self) -> tuple[Trial, ...]:
        """For each cause, its best model among those that leave too much unexplained."""
        best: dict[str | None, Trial] = {}
        # A model that moves the output was weighed against noise, and may be worse than none.
        plain = description_bits(
            steps_apart(self.sampled.actual, self.baseline, self.sampled.output)
        )
        nearer = (trial for trial in self._trials if trial.bits < plain)
        for trial in sorted(nearer, key=lambda trial: trial.bits + surprise(trial)):
            is_sound = trial.evidence >= trial.hypothesis.guessed + _LUCK
            if is_sound and not (trial.fits and self._confirmed.get(trial.hypothesis, True)):
                best.setdefault(trial.hypothesis.cause, trial)
        return tuple(best.values())

    def run(self, faults: list[Fault], deadline: float) -> tuple[Explanation, ...]:
        """The best explanation, and then one for each cause that ties with it."""
        self.sampled.deadline = deadline
        try:
            self._try_all(faults)
        except OutOfTime:
            self.timed_out = True
        explanations = self._explanations()
        self.sampled.deadline = math.inf
        return explanations

    def _try_all(self, faults: list[Fault]) -> None:
        for rank, fault in enumerate(faults):
            if self._try(fault, fault.replays(self.sampled)):
                return
            if self._is_settled():
                best = self._ranked()[0][0]
                if not (best.left_over or fault.is_mistakable(best.hypothesis)):
                    return
                for rival in (f for f in faults[rank + 1 :] if f.cause in fault.resembles):
                    self._try(rival, rival.replays(self.sampled))
                return
        for fault in faults:
            if self._is_well_explained() or self._try(fault, fault.long_shots(self.sampled)):
                return

    def _try(self, fault: Fault, proposals: Iterable[Hypothesis]) -> bool:
        """Whether a trusting search has its answer."""
        for proposal in proposals:
            self._proposals += 1
            hypothesis = replace(proposal, cause=fault.cause)
            if fault.verdict == "imprecise":  # lost digits must not account for an overflow too
                formula = rewrites.with_range_of(proposal.formula, self.sampled.working)
                hypothesis = replace(hypothesis, formula=formula)
            if trial := weighing.weigh(self.sampled, hypothesis, self.baseline):
                self._trials.append(trial)
                if self.trusting and self._accepts(trial) and self._confirm(trial):
                    return True
        return False

    def _accepts(self, trial: Trial) -> bool:
        if not trial.fits:
            return False
        if not self.sampled.summary.outside:
            return self._overrules_budget(trial)
        if self.trusting or trial.hypothesis.fingerprint:
            return True
        is_telling = trial.bits == 0 or trial.gain * self.sampled.summary.outside >= _LUCK
        return is_telling and trial.evidence >= trial.hypothesis.guessed

    def _overrules_budget(self, trial: Trial) -> bool:
        """Inside the budget, a fault needs proof that no healthy kernel gives this output."""
        sampled, hypothesis = self.sampled, trial.hypothesis
        if hypothesis.fingerprint or hypothesis.guessed > min(FITTED, trial.evidence):
            return False
        if trial.evidence >= hypothesis.guessed + _OVERRULING:
            is_proved = trial.replay >= REPLAYED or trial.gain >= 3
        else:
            is_proved = trial.replay >= REPLAYED and bool(sampled.unusual.any())
        widened = at_working_precision(hypothesis.formula)
        return is_proved and (
            widened == hypothesis.formula or sampled.cost(widened) > 2 * trial.bits
        )

    def _ranked(self) -> list[list[Trial]]:
        """Groups that the data cannot tell apart, best first, each from the likeliest cause."""
        groups: list[list[Trial]] = []
        for trial in sorted(filter(self._accepts, self._trials), key=lambda trial: trial.bits):
            if groups and trial.hypothesis.fingerprint and self.sampled.variety <= _FEW:
                groups[0].append(trial)
            elif groups and trial.bits <= 1.5 * groups[-1][0].bits + 1:
                groups[-1].append(trial)
            else:
                groups.append([trial])
        return [
            sorted(
                group, key=lambda t: (t.hypothesis.cause not in self.favoured, surprise(t), t.bits)
            )
            for group in groups
        ]

    def _is_settled(self) -> bool:
        """Whether a model explains so many different values that no other cause could."""
        if not (groups := self._ranked()):
            return False
        best = groups[0][0]
        spare = best.evidence - best.hypothesis.guessed
        if best.hypothesis.changes.keys() == {"store"} and best.replay >= REPLAYED:
            spare = max(spare, best.gain * self.sampled.variety)  # it acts on each element anew
        if self.sampled.rows.has_whole_rows:
            is_varied = self.sampled.variety >= (6 if spare >= 4 * _CONCLUSIVE else 32)
            is_strong = is_varied and spare >= _CONCLUSIVE and not _could_mimic(best)
        else:  # each further model costs a pass over the row, so a common fault is enough
            is_strong = spare >= _LUCK and surprise(best) <= _TIE
        return is_strong and _is_close(best) and self._confirm(best) is not None

    def _is_well_explained(self) -> bool:
        """Whether a long shot could at best tie."""
        accepted = (trial for group in self._ranked() for trial in group)
        return any(surprise(t) < _TIE or (_is_close(t) and not _could_mimic(t)) for t in accepted)

    def _explanations(self) -> tuple[Explanation, ...]:
        wasted = 0
        for group in self._ranked():
            found: dict[str | None, Explanation] = {}
            for trial in group:
                far_fetched = any(
                    surprise(trial) > surprise(e.trial) + _TIE for e in found.values()
                )
                if trial.hypothesis.cause in found or far_fetched or wasted > _MOST_WASTED_PASSES:
                    continue
                if explanation := self._confirm(trial):
                    found[trial.hypothesis.cause] = explanation
                else:
                    wasted += self.sampled.summary.size > 1 << 20
            if found:
                return tuple(found.values())[:_MOST_LISTED]
        return ()

    def _confirm(self, trial: Trial) -> Explanation | None:
        if trial.hypothesis not in self._confirmed:
            self._confirmed[trial.hypothesis] = self._on_whole_tensor(trial)
        return self._confirmed[trial.hypothesis]

    def _on_whole_tensor(self, trial: Trial) -> Explanation | None:
        sampled, hypothesis = self.sampled, trial.hypothesis
        if hypothesis.fingerprint:
            holds = weighing.holds_throughout(sampled.problem, hypothesis)
            return Explanation(trial, None) if holds else None
        if trial.replay < 1 and not (hypothesis.changes or self.trusting):
            with contextlib.suppress(OutOfTime):
                polished = healthy_variants.closest(sampled, hypothesis.formula)
                trial = replace(trial, hypothesis=replace(hypothesis, formula=polished))
        failing_share = sampled.summary.outside / sampled.summary.size
        deadline = max(sampled.deadline, time.monotonic() + _GRACE_SECONDS)
        tally = weighing.confirm(sampled.problem, trial.hypothesis, failing_share, deadline)
        self.timed_out |= time.monotonic() > deadline
        if tally.counterexamples and trial.replay >= REPLAYED > tally.replay:
            self.refuted.setdefault(str(hypothesis.cause), tally.counterexamples)
        holds = tally.unexplained <= weighing.LEFT_OVER * failing_share * tally.size
        return Explanation(trial, tally) if holds else None
