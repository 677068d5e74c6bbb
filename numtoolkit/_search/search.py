"""The one search: try hypotheses on a sample, likeliest first, and confirm the best on the whole.

Faults only propose. Whatever is returned has come far nearer to the failing elements than a healthy
kernel does, by more than its own bits and chance allow, and has held on the whole output. The
search stops early only at a confirmed model that the untried ones could not beat or tie with.
"""

import heapq
import itertools
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.passes import summarise_problem
from numtoolkit._engine.replaying import Replay, Tally
from numtoolkit._errors import InputError
from numtoolkit._graph import rewrites
from numtoolkit._hypotheses import variants
from numtoolkit._hypotheses.choosing import portion, sample_box
from numtoolkit._hypotheses.hypothesis import Family, Fault, Proposal, in_every_iteration
from numtoolkit._hypotheses.sample import OutOfTime, Sample
from numtoolkit._search.score import LEFT_OVER, REPLAYED, Scales, Trial, model_of

_LOG = logging.getLogger(__name__)
FITTED = 8  # bits past which a hypothesis has a free number, and could mimic another
CLOSE = 5  # a gain that leaves a thirtieth of each error
_FEW = 2  # different failing values, up to which a replay proves no more than a fingerprint
_LUCK = 10  # of a thousand models, one gains this much by chance
_CONCLUSIVE = 16  # evidence beyond the fitted bits, from which no other cause could do as well
OVERRULING = 24  # evidence beyond the fitted bits, to overrule the budget or a cause that fits
_TIE = 5  # bits beyond the best score, up to which another cause is listed
_NEAR_TIE = 1.5  # the same, behind a conclusive model
_MOST_LISTED = 4
_MOST_WASTED_PASSES = 6
_GRACE_SECONDS = 2  # for a search that ran out of time to confirm what it has
_LARGEST_LOOPED = 1 << 23  # products that a model adds one after another
# What a fault may raise on a graph that its author did not foresee. Tests forgive none.
FORGIVEN: tuple[type[Exception], ...] = (ValueError, LookupError, StopIteration)


@dataclass(frozen=True)
class Explanation:
    trial: Trial
    tally: Tally | None  # None for a fingerprint

    @property
    def replay(self) -> float:
        return 0.0 if self.tally is None else self.tally.replay


def _is_close(trial: Trial) -> bool:
    """A fitted number can account for most of another fault's error, but not for all of it."""
    if trial.replay >= REPLAYED and trial.telling_replay >= REPLAYED:
        return True
    could_mimic = trial.hypothesis.fitted > FITTED and trial.gain < _LUCK
    return not could_mimic and (trial.is_tight or (trial.gain >= CLOSE and not trial.left_over))


class Search:
    """A `trusting` search takes its causes as known, and stops at the first fit."""

    def __init__(
        self, sample: Sample, baseline: np.ndarray, trusting: bool, favoured: Collection[str]
    ) -> None:
        self.sample, self.scales = sample, Scales(sample, baseline)
        self.trusting, self.favoured = trusting, favoured
        self.timed_out = False
        self.tried: Counter[str] = Counter()  # hypotheses, by cause
        self.refuted: dict[str, tuple[int, ...]] = {}  # outputs that a cause's best model missed
        self._trials: list[Trial] = []
        self._confirmed: dict[Trial, Explanation | None] = {}
        self._queue: list[tuple[bool, float, int, Fault, Proposal]] = []
        self._order = itertools.count()
        self._horizon = math.inf  # the prior beyond which nothing could tie with the best
        self._rules_out_rounding = False  # whether a graver cause is conclusive
        self._wasted = 0

    def run(self, faults: Iterable[Fault], deadline: float) -> tuple[Explanation, ...]:
        """Return the best explanation, and then one for each cause that ties with it."""
        self.sample.deadline = self._deadline = deadline
        try:
            for fault in faults:
                with _proposing():
                    self._push(fault, in_every_iteration(fault.propose(self.sample)))
            self._work_through_queue()
        except OutOfTime:
            self.timed_out = True
        self.sample.deadline = math.inf
        return self._explanations()

    def _push(self, fault: Fault, proposals: Iterable[Proposal], is_slow: bool = False) -> None:
        for one in proposals:
            self.sample.keep_time()
            slow = is_slow or (isinstance(one, Family) and one.is_long_shot)
            bits = one.bits - (_TIE if fault.cause in self.favoured else 0)
            heapq.heappush(self._queue, (slow, bits, next(self._order), fault, one))

    def _work_through_queue(self) -> None:
        while self._queue:
            is_slow, bits, _, fault, proposal = heapq.heappop(self._queue)
            if is_slow and self._is_well_explained():
                return
            if bits > self._horizon or (self._rules_out_rounding and fault.verdict == "imprecise"):
                continue
            self.sample.keep_time()
            with _proposing():
                if isinstance(proposal, Family):
                    self._push(fault, proposal.members())
                    continue
                model = model_of(self.sample.problem, fault, proposal)
                if not is_slow and self.sample.is_costly(model):
                    self._push(fault, [proposal], is_slow=True)
                    continue
                self.tried[fault.cause] += 1
                trial = self.scales.weigh(fault, proposal, model)
                _LOG.debug("%s, %s: %s", fault.cause, proposal.detail, trial or "no nearer")
                if trial is not None:
                    self._note(trial)

    def _note(self, trial: Trial) -> None:
        if trial.fault.cause in self.favoured:
            trial = replace(trial, prior=trial.prior - _TIE)
        self._trials.append(trial)
        if not self._accepts(trial) or not (self.trusting or _is_close(trial)):
            return
        is_conclusive = self._is_conclusive(trial)
        if self.trusting:
            horizon = -math.inf
        elif is_conclusive:  # only a plainer cause could replace a fitted number that is so sure
            horizon = min(trial.prior, max(trial.hypothesis.prior, FITTED)) + _NEAR_TIE
        elif trial.corrections == 0 or trial.is_tight:
            horizon = trial.prior + _TIE
        else:
            return
        if horizon < self._horizon and self._confirm(trial):
            self._horizon = horizon
            is_exact = trial.corrections == 0 or trial.gain >= _LUCK
            self._rules_out_rounding = is_conclusive and is_exact and trial.fault.verdict == "wrong"

    def _is_conclusive(self, trial: Trial) -> bool:
        """Whether a model explains so many different values that no other cause could."""
        sample, spare = self.sample, trial.evidence - trial.hypothesis.fitted
        if not sample.has_whole_rows:  # each further model costs a pass, so a common fault will do
            return spare >= _LUCK and trial.prior <= _TIE
        if trial.hypothesis.store and trial.replay >= REPLAYED:
            spare = max(spare, trial.gain * sample.variety)  # it acts on each element anew
        return sample.variety >= (6 if spare >= 4 * _CONCLUSIVE else 32) and spare >= _CONCLUSIVE

    def _is_well_explained(self) -> bool:
        """Whether a long shot could at best tie."""
        likely = (t for t in self._ranked() if t.hypothesis.bits < _TIE or _is_close(t))
        return any(self._confirmed.get(trial, True) for trial in likely)

    def _accepts(self, trial: Trial) -> bool:
        sample = self.sample
        if not trial.fits:
            return False
        if not sample.summary.outside:
            return self._overrules_budget(trial)
        if self.trusting or trial.hypothesis.fingerprint:
            return True
        whole = max(trial.gain * sample.summary.outside, trial.evidence)
        is_telling = trial.corrections == 0 or whole >= _LUCK
        return is_telling and trial.evidence >= trial.hypothesis.fitted

    def _overrules_budget(self, trial: Trial) -> bool:
        """Inside the budget, a fault needs proof that no healthy kernel gives this output."""
        sample, hypothesis, root = self.sample, trial.hypothesis, trial.model.root
        if hypothesis.fingerprint or hypothesis.fitted > min(FITTED, trial.evidence):
            return False
        if trial.evidence >= hypothesis.fitted + OVERRULING:
            is_proved = trial.replay >= REPLAYED or trial.gain >= 3
        else:
            is_proved = trial.replay >= REPLAYED and bool(sample.unusual.any())
        wide = rewrites.at_working_precision(root)
        return is_proved and (wide is root or sample.cost(wide) > 2 * trial.corrections)

    def _ranked(self) -> list[Trial]:
        """Return what is accepted, best first, with each fingerprint's misfit beside the models'.

        A fingerprint predicts no value, so any model that fits beats it, unless the failing
        elements have so few values that there is nothing to predict.
        """
        accepted = list(filter(self._accepts, self._trials))
        models = [trial for trial in accepted if not trial.hypothesis.fingerprint]
        sized = [trial.misfit for trial in accepted if trial.hypothesis.least_use is not None]
        floor = min((trial.misfit for trial in models), default=0.0)
        if self.sample.variety > _FEW:
            floor = max((trial.score for trial in models), default=0.0) + 2 * _TIE

        def score(trial: Trial) -> float:
            if not trial.hypothesis.fingerprint:
                return trial.score
            is_sized = trial.hypothesis.least_use is not None
            return floor + trial.prior + (trial.misfit - min(sized) if is_sized else 0)

        self._scores = {trial: score(trial) for trial in accepted}
        return sorted(accepted, key=self._scores.__getitem__)

    def _explanations(self) -> tuple[Explanation, ...]:
        found: dict[str, Explanation] = {}
        limit = math.inf
        for trial in self._ranked():
            if self._scores[trial] > limit or len(found) == _MOST_LISTED:
                break
            if trial.fault.cause not in found and (explanation := self._confirm(trial)):
                found[trial.fault.cause] = explanation
                # A favoured cause wins a tie, but does not hide it.
                favour = _TIE if trial.fault.cause in self.favoured else 0
                limit = min(limit, self._scores[trial] + favour + _TIE)
        return tuple(found.values())

    @property
    def near_misses(self) -> tuple[Trial, ...]:
        """For each cause, its best model among those that leave too much unexplained."""
        by_cause: defaultdict[str, list[Trial]] = defaultdict(list)
        for trial in sorted(self._trials, key=lambda trial: trial.corrections):
            is_sound = trial.evidence >= trial.hypothesis.fitted + _LUCK
            if is_sound and not (trial.fits and self._confirmed.get(trial, True)):
                by_cause[trial.fault.cause].append(trial)

        def plainest(trials: list[Trial]) -> Trial:
            """What the other fault leaves is noise, in which a few bits say nothing."""
            most = trials[0].corrections + 2 * math.sqrt(trials[0].corrections)
            return min((t for t in trials if t.corrections <= most), key=lambda t: t.prior)

        return tuple(
            sorted(map(plainest, by_cause.values()), key=lambda t: t.corrections + t.prior)
        )

    def _confirm(self, trial: Trial) -> Explanation | None:
        if trial not in self._confirmed and self._wasted < _MOST_WASTED_PASSES:
            self._confirmed[trial] = None
            with _proposing():
                self._confirmed[trial] = self._on_the_whole(trial)
            is_large = self.sample.summary.size > 1 << 20 or self.sample.rows is None
            self._wasted += is_large and self._confirmed[trial] is None
        return self._confirmed.get(trial)

    def _on_the_whole(self, trial: Trial) -> Explanation | None:
        sample, model, hypothesis = self.sample, trial.model, trial.hypothesis
        if hypothesis.fingerprint:
            holds = not summarise_problem(model, sample.region).outside
            return Explanation(trial, None) if holds else None
        is_plain = hypothesis.store is None and hypothesis.actual is None
        if trial.replay < 1 and is_plain and not self.trusting:
            with suppress(OutOfTime):
                model = model.but(root=variants.closest(sample, *variants.rewritten(model.root)))
                if nearer := self.scales.weigh(trial.fault, hypothesis, model):
                    trial = replace(trial, telling_replay=nearer.telling_replay)
        replay = Replay(model, sample.problem, hypothesis.reads_unknown_memory)
        summary, box = sample.summary, sample.region
        if any(node.numerics.order and variants.is_matrix_product(node) for node in model.nodes):
            box = box or portion(model, _LARGEST_LOOPED)
        allowed = LEFT_OVER * summary.outside
        if sample.rows is None and not self._holds_elsewhere(replay, allowed):
            return None
        deadline = max(self._deadline, time.monotonic() + _GRACE_SECONDS)
        # A few mismatches could not sink the hypothesis, and are not worth a budget.
        negligible = allowed / summary.size / 5 if model.is_bounded else 0.0
        tally = replay.tally(box, negligible, allowed, deadline)
        self.timed_out |= time.monotonic() > deadline
        if tally.counterexamples and trial.replay >= REPLAYED > tally.replay:
            self.refuted.setdefault(trial.fault.cause, tally.counterexamples)
        covered = summary.size if box is None else boxes.volume(box)
        is_cut_short = tally.size < covered and tally.unexplained <= allowed
        holds = (
            tally.unexplained <= allowed * (tally.size if is_cut_short else covered) / summary.size
        )
        return Explanation(replace(trial, model=model), tally) if holds else None

    def _holds_elsewhere(self, replay: Replay, allowed: float) -> bool:
        """A run shows only one place, so a few more can save a pass over the whole."""
        sample = self.sample
        places = min(sample.suspects), max(sample.suspects), 0, sample.root.size - 1
        others = dict.fromkeys(sample_box(sample.problem, [place]) for place in places)
        is_worth_it = sample.root.size > 4 * len(others) * sample.actual.size
        runs = (box for box in others if is_worth_it and box != sample.box)
        return all(replay.tally(box).unexplained <= allowed for box in runs)


@contextmanager
def _proposing() -> Iterator[None]:
    """An edit may take an index out of its tensor, and then it is simply not the cause."""
    with suppress(InputError, *FORGIVEN):
        yield
