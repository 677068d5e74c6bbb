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
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from numtoolkit._engine.passes import summarise_problem
from numtoolkit._engine.replaying import Replay
from numtoolkit._errors import InputError
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node
from numtoolkit._hypotheses import variants
from numtoolkit._hypotheses.choosing import portion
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
_CHANCE_MARGIN = 4  # bits beyond the number of models tried
_FEWEST_TELLING = 3  # elements; one or two have too many explanations, however exactly they match
_MOST_LISTED = 4
_MOST_WASTED_PASSES = 6
_GRACE_SECONDS = 2  # for a search that ran out of time to confirm what it has
_LARGEST_LOOPED = 1 << 23  # products that a model adds one after another
# An edit that takes an index out of its tensor raises InputError, and is simply not the cause.
# These are what a fault may raise on a graph that its author did not foresee. Tests forgive none.
FORGIVEN: tuple[type[Exception], ...] = (ValueError, LookupError, StopIteration)


@dataclass(frozen=True)
class Request:
    """What to look for, and for how long."""

    faults: list[Fault]
    deadline: float
    favoured: Collection[str] = ()  # causes that win a tie
    trusting: bool = False  # whether the faults are known to be there, so the first fit will do

    def only(self, wanted: Callable[[Fault], bool]) -> "Request":
        return replace(self, faults=list(filter(wanted, self.faults)))

    def favour(self, fault: Fault) -> float:
        return _TIE if fault.cause in self.favoured else 0


@dataclass(frozen=True)
class Diagnosis:
    sample: Sample
    healthy: Node  # the healthy model that comes nearest
    explanations: tuple[Trial, ...] = ()  # the best, and then one for each cause that ties
    near_misses: tuple[Trial, ...] = ()  # models that explain a part, the nearest first
    causes_tried: Counter[str] = field(default_factory=Counter)
    timed_out: bool = False
    region: str = ""  # if all the above is about a part of the output, where that lies
    is_partial: bool = False  # whether its cause needs a second one, which the next diagnosis seeks
    together: float | None = None  # the share that the two replay

    @property
    def best(self) -> Trial | None:
        return next(iter(self.explanations), None)

    @property
    def tried(self) -> int:
        return self.causes_tried.total() + self.sample.models_tried

    @property
    def telling(self) -> int:
        """How many elements tell a cause from a healthy kernel."""
        return max(self.sample.summary.outside, self.sample.failures)

    def could_be_chance(self, trial: Trial) -> bool:
        """Whether, of so many models, one might match this little data by luck."""
        needed = math.log2(max(self.tried, 2)) + _CHANCE_MARGIN + trial.hypothesis.fitted
        is_little = self.telling < _FEWEST_TELLING or trial.gain * self.telling < needed
        return trial.tally is not None and is_little


def _is_close(trial: Trial) -> bool:
    """A fitted number can account for most of another fault's error, but not for all of it."""
    if trial.replay >= REPLAYED and trial.telling_replay >= REPLAYED:
        return True
    could_mimic = trial.hypothesis.fitted > FITTED and trial.gain < _LUCK
    return not could_mimic and (trial.is_tight or (trial.gain >= CLOSE and not trial.left_over))


class Search:
    """Inside the budget a model must beat the `healthy` one, and outside it the truth."""

    def __init__(self, sample: Sample, healthy: Node, request: Request) -> None:
        self.sample, self.healthy, self.request = sample, healthy, request
        baseline = sample.truth if sample.summary.outside else sample.predict(healthy)
        self.scales, self.trusting = Scales(sample, baseline), request.trusting
        self.timed_out = False
        self.tried: Counter[str] = Counter()  # hypotheses, by cause
        self.refuted: dict[str, tuple[int, ...]] = {}  # outputs that a cause's best model missed
        self._trials: list[Trial] = []
        self._confirmed: dict[Trial, Trial | None] = {}
        self._queue: list[tuple[bool, float, int, Fault, Proposal]] = []
        self._order = itertools.count()
        self._horizon = math.inf  # the prior beyond which nothing could tie with the best
        self._rules_out_rounding = False  # whether a graver cause is conclusive
        self._wasted = 0

    def run(self) -> Diagnosis:
        self.sample.deadline = self.request.deadline
        try:
            for fault in self.request.faults:
                with suppress(InputError, *FORGIVEN):
                    self._push(fault, in_every_iteration(fault.propose(self.sample)))
            self._work_through_queue()
        except OutOfTime:
            self.timed_out = True
        self.sample.deadline = math.inf
        found, misses = self._explanations(), self._near_misses()
        return Diagnosis(self.sample, self.healthy, found, misses, self.tried, self.timed_out)

    def _push(self, fault: Fault, proposals: Iterable[Proposal], is_slow: bool = False) -> None:
        for one in proposals:
            self.sample.keep_time()
            slow = is_slow or (isinstance(one, Family) and one.is_long_shot)
            bits = one.bits - self.request.favour(fault)
            heapq.heappush(self._queue, (slow, bits, next(self._order), fault, one))

    def _work_through_queue(self) -> None:
        while self._queue:
            is_slow, bits, _, fault, proposal = heapq.heappop(self._queue)
            if is_slow and self._is_well_explained():
                return
            if bits > self._horizon or (self._rules_out_rounding and fault.verdict == "imprecise"):
                continue
            self.sample.keep_time()
            with suppress(InputError, *FORGIVEN):
                if isinstance(proposal, Family):
                    self._push(fault, proposal.proposals)
                    continue
                model = model_of(self.sample.problem, fault, proposal)
                if not is_slow and self.sample.is_costly(model):
                    self._push(fault, [proposal], is_slow=True)
                    continue
                self.tried[fault.cause] += 1
                trial = self.scales.weigh(fault, proposal, model)
                outcome = trial or "not much nearer than a healthy kernel"
                _LOG.debug("%s, %s: %s", fault.cause, proposal.detail, outcome)
                if trial is not None:
                    self._note(replace(trial, prior=trial.prior - self.request.favour(fault)))

    def _note(self, trial: Trial) -> None:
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
        sample, spare = self.sample, trial.surplus
        if not sample.has_whole_rows:  # each further model costs a pass, so a common fault will do
            return spare >= _LUCK and trial.prior <= _TIE
        if trial.hypothesis.store and trial.replay >= REPLAYED:
            spare = max(spare, trial.gain * sample.variety)  # it acts on each element anew
        return sample.variety >= (6 if spare >= 4 * _CONCLUSIVE else 32) and spare >= _CONCLUSIVE

    def _is_well_explained(self) -> bool:
        """Whether a long shot could at best tie."""
        likely = (t for t in self._scores() if t.hypothesis.bits < _TIE or _is_close(t))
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
        return is_telling and trial.surplus >= 0

    def _overrules_budget(self, trial: Trial) -> bool:
        """Inside the budget, a fault needs proof that no healthy kernel gives this output."""
        sample, hypothesis, root = self.sample, trial.hypothesis, trial.model.root
        if hypothesis.fingerprint or hypothesis.fitted > min(FITTED, trial.evidence):
            return False
        if trial.surplus >= OVERRULING:
            is_proved = trial.replay >= REPLAYED or trial.gain >= 3
        else:
            is_proved = trial.replay >= REPLAYED and bool(sample.unusual.any())
        wide = rewrites.at_working_precision(root)
        return is_proved and (wide is root or sample.cost(wide) > 2 * trial.corrections)

    def _scores(self) -> dict[Trial, float]:
        """Return the score of each trial that is accepted.

        A fingerprint predicts no value, so any model that fits beats it, unless the failing
        elements have so few values that there is nothing to predict.
        """
        accepted = list(filter(self._accepts, self._trials))
        models = {t: t.prior + t.misfit for t in accepted if not t.hypothesis.fingerprint}
        sized = {t: t.misfit for t in accepted if t.hypothesis.least_use is not None}
        floor = min((trial.misfit for trial in models), default=0.0)
        if self.sample.variety > _FEW:
            floor = max(models.values(), default=0.0) + 2 * _TIE
        least = min(sized.values(), default=0.0)
        return {t: models.get(t, floor + t.prior + (sized.get(t, least) - least)) for t in accepted}

    def _explanations(self) -> tuple[Trial, ...]:
        found: dict[str, Trial] = {}
        limit = math.inf
        for trial, score in sorted(self._scores().items(), key=lambda pair: pair[1]):
            if score > limit or len(found) == _MOST_LISTED:
                break
            if trial.fault.cause not in found and (confirmed := self._confirm(trial)):
                found[trial.fault.cause] = confirmed
                # A favoured cause wins a tie, but does not hide it.
                limit = min(limit, score + self.request.favour(trial.fault) + _TIE)
        return tuple(found.values())

    def _near_misses(self) -> tuple[Trial, ...]:
        """Return each cause's best model among those that leave too much unexplained."""
        by_cause: defaultdict[str, list[Trial]] = defaultdict(list)
        for trial in sorted(self._trials, key=lambda trial: trial.corrections):
            if trial.surplus >= _LUCK and not (trial.fits and self._confirmed.get(trial, True)):
                by_cause[trial.fault.cause].append(trial)
        plainest = []
        for trials in by_cause.values():
            # What the other fault leaves is noise, in which a few bits say nothing.
            most = trials[0].corrections + 2 * math.sqrt(trials[0].corrections)
            plainest += [min((t for t in trials if t.corrections <= most), key=lambda t: t.prior)]
        return tuple(sorted(plainest, key=lambda trial: trial.corrections + trial.prior))

    def _confirm(self, trial: Trial) -> Trial | None:
        if trial not in self._confirmed and self._wasted < _MOST_WASTED_PASSES:
            self._confirmed[trial] = None
            with suppress(InputError, *FORGIVEN):
                self._confirmed[trial] = self._on_the_whole(trial)
            is_large = self.sample.summary.size > 1 << 20 or self.sample.rows is None
            self._wasted += is_large and self._confirmed[trial] is None
        return self._confirmed.get(trial)

    def _on_the_whole(self, trial: Trial) -> Trial | None:
        sample, model, hypothesis = self.sample, trial.model, trial.hypothesis
        if hypothesis.fingerprint:
            return None if summarise_problem(model, sample.region).outside else trial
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
        deadline = max(self.request.deadline, time.monotonic() + _GRACE_SECONDS)
        # A few mismatches could not sink the hypothesis, and are not worth a budget.
        negligible = allowed / summary.size / 5 if model.is_bounded else 0.0
        tally = replay.tally(box, negligible, allowed, deadline)
        self.timed_out |= time.monotonic() > deadline
        if tally.counterexamples and trial.replay >= REPLAYED > tally.replay:
            self.refuted.setdefault(trial.fault.cause, tally.counterexamples)
        holds = tally.unexplained <= allowed * tally.size / summary.size
        return replace(trial, model=model, tally=tally) if holds else None
