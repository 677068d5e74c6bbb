"""Search the faults for what explains an output, and rank what does."""

import contextlib
import itertools
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._analysis import weighing
from numtoolkit._analysis.check import Judgement, judge_case
from numtoolkit._analysis.weighing import Confirmation, Trial
from numtoolkit._arithmetic.order import SERIAL
from numtoolkit._arithmetic.rewrites import accumulated, at_working_precision
from numtoolkit._case.case import Case
from numtoolkit._case.plan import Plan
from numtoolkit._engine.sources import Source
from numtoolkit._engine.summary import Summary
from numtoolkit._faults import styles
from numtoolkit._faults.catalogue import FAULTS
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.sample import spread
from numtoolkit._faults.scene import OutOfTime, Scene

REPLAYED = 0.99
DEFAULT_SECONDS = 20.0
_FEW = 2  # different failing values, up to which a replay proves no more than a fingerprint
_MOST_CONFIRMED = 4
_MOST_ROUNDS = 4
_NEAR_MISS = 10  # bits in all that an inexact model must gain: of 1,000, one gains this by luck
_FITTED = 8  # guessed bits past which a hypothesis has a free number, and could mimic another
_ROWS_FOR_A_BIAS = 6
_GROSS = 0.05  # a relative error at which lost precision is the last thing to look for
_TIE = 5  # bits of surprise beyond the best, past which a cause that also fits is not listed
_HIDDEN_EVIDENCE = 24  # bits beyond what was guessed, to overrule the budget without a replay


@dataclass(frozen=True)
class Explanation:
    trial: Trial
    confirmation: Confirmation | None  # None for a fingerprint

    @property
    def hypothesis(self) -> Hypothesis:
        return self.trial.hypothesis


@dataclass(frozen=True)
class Diagnosis:
    scene: Scene
    healthy: Hypothesis  # the healthy model that comes nearest
    explanations: tuple[Explanation, ...]  # the best, and then one for each cause that ties
    nearest_miss: Trial | None
    tried: int
    timed_out: bool


def _prior(trial: Trial) -> float:
    """How surprising a hypothesis is before the data are seen, in bits."""
    hypothesis = trial.hypothesis
    return hypothesis.rarity + min(hypothesis.guessed, 30) + 2 * bool(hypothesis.fingerprint)


class _Search:
    def __init__(
        self, scene: Scene, baseline: np.ndarray, trusting: bool, favoured: str | None
    ) -> None:
        """`trusting` takes the causes as known, and so asks for no evidence beyond a fit.
        `favoured` is a cause that wins ties.
        """
        self.scene, self.baseline = scene, baseline
        self.trusting, self.favoured = trusting, favoured
        self.trials: list[Trial] = []
        self.tried = 0
        self.timed_out = False
        self.refuted: dict[str, tuple[int, ...]] = {}  # where a cause's best model went wrong
        self._confirmed: dict[Hypothesis, Explanation | None] = {}

    def _run(self, faults: list[Fault]) -> None:
        for place, fault in enumerate(faults):
            if self._try(fault, fault.propose(self.scene)):
                return
            if self._is_settled():
                for rival in faults[place + 1 :]:
                    if rival.cause in fault.resembles and self.scene.problem.row_count < 32:
                        self._try(rival, rival.propose(self.scene))
                return
        for fault in faults:
            if self._is_well_explained() or self._try(fault, fault.long_shots(self.scene)):
                return

    def _try(self, fault: Fault, proposals: Iterable[Hypothesis]) -> bool:
        """Whether a trusting search has its answer."""
        for proposal in proposals:
            self.tried += 1
            hypothesis = replace(proposal, cause=fault.cause, fix=proposal.fix or fault.fix)
            if trial := weighing.weigh(self.scene, hypothesis, self.baseline):
                self.trials.append(trial)
                if self.trusting and self._accepts(trial) and self.confirmed(trial):
                    return True
        return False

    def _is_well_explained(self) -> bool:
        """Whether a long shot could at best tie."""
        return any(
            trial.replay >= REPLAYED or trial.gain >= 5 or trial.hypothesis.rarity < 3
            for group in self.ranked()
            for trial in group
            if _prior(trial) < 9
        )

    def _accepts(self, trial: Trial) -> bool:
        if not trial.fits:
            return False
        if not self.scene.summary.outside:
            return self._overrules_budget(trial)
        hypothesis = trial.hypothesis
        if self.trusting or hypothesis.fingerprint:
            return True
        is_telling = trial.bits == 0 or trial.gain * self.scene.summary.outside >= _NEAR_MISS
        return is_telling and trial.evidence >= hypothesis.guessed

    def _overrules_budget(self, trial: Trial) -> bool:
        """Inside the budget, a fault needs proof that no healthy kernel gives this output."""
        scene, hypothesis = self.scene, trial.hypothesis
        if hypothesis.fingerprint or hypothesis.guessed > _FITTED:
            return False
        unnarrowed = at_working_precision(hypothesis.formula)
        if unnarrowed != hypothesis.formula and scene.cost(unnarrowed) <= 2 * trial.bits:
            return False
        if trial.evidence >= hypothesis.guessed + _HIDDEN_EVIDENCE:
            return trial.replay >= REPLAYED or trial.gain >= 3
        is_unusual = scene.judge("typical").outside.any()
        return bool(
            is_unusual and trial.replay >= REPLAYED and trial.evidence >= hypothesis.guessed
        )

    def ranked(self) -> list[list[Trial]]:
        """Groups that the data cannot tell apart, best first, each from the likeliest cause."""
        accepted = sorted(filter(self._accepts, self.trials), key=lambda trial: trial.bits)
        groups: list[list[Trial]] = []
        for trial in accepted:
            if groups and math.isinf(trial.bits) and 0 < self.scene.variety <= _FEW:
                groups[0].append(trial)
            elif groups and trial.bits <= 1.5 * groups[-1][0].bits + 1:
                groups[-1].append(trial)
            else:
                groups.append([trial])
        return [
            sorted(group, key=lambda t: (t.hypothesis.cause != self.favoured, _prior(t), t.bits))
            for group in groups
        ]

    def _is_settled(self) -> bool:
        """Whether a model explains so many different values that no other cause could."""
        for trial in next(iter(self.ranked()), [])[:1]:
            guessed = trial.hypothesis.guessed
            if not self.scene.sample.has_whole_rows:  # where each further model costs a pass
                is_strong = trial.evidence >= guessed + _NEAR_MISS and _prior(trial) < 6
            else:
                is_varied = self.scene.variety >= (6 if trial.evidence > 60 else 32)
                is_strong = is_varied and trial.evidence >= guessed + 16 and guessed <= _FITTED
            is_close = trial.replay >= REPLAYED or (trial.gain >= 5 and trial.left_over == 0)
            return is_close and is_strong and self.confirmed(trial) is not None
        return False

    def confirmed(self, trial: Trial) -> Explanation | None:
        if trial.hypothesis not in self._confirmed:
            self._confirmed[trial.hypothesis] = self._confirm(trial)
        return self._confirmed[trial.hypothesis]

    def _confirm(self, trial: Trial) -> Explanation | None:
        scene, hypothesis = self.scene, trial.hypothesis
        if hypothesis.fingerprint:
            holds = weighing.holds_throughout(scene.problem, hypothesis)
            return Explanation(trial, None) if holds else None
        if trial.replay < 1 and not (hypothesis.changes or self.trusting):
            with contextlib.suppress(OutOfTime):
                polished = styles.closest_style(scene, hypothesis.formula)
                trial = replace(trial, hypothesis=replace(hypothesis, formula=polished))
        failing_share = scene.summary.outside / scene.summary.size
        # Even a search that ran out of time gets a moment to check what it has.
        deadline = max(scene.deadline, time.monotonic() + 2)
        tally = weighing.confirm(scene.problem, trial.hypothesis, failing_share, deadline)
        self.timed_out |= time.monotonic() > deadline
        holds = tally.unexplained <= weighing.LEFT_OVER * failing_share * tally.size
        if tally.counterexamples and trial.replay >= REPLAYED > tally.replay:
            self.refuted.setdefault(str(hypothesis.cause), tally.counterexamples)
        return Explanation(trial, tally) if holds else None

    def conclude(self, faults: list[Fault], deadline: float) -> tuple[Explanation, ...]:
        self.scene.deadline = deadline
        try:
            self._run(faults)
        except OutOfTime:
            self.timed_out = True
        explanations = self.explanations()
        self.scene.deadline = math.inf
        return explanations

    def explanations(self) -> tuple[Explanation, ...]:
        failures = 0
        for group in self.ranked():
            found: dict[str | None, Explanation] = {}
            for trial in group:
                is_far_fetched = any(_prior(trial) > _prior(e.trial) + _TIE for e in found.values())
                if trial.hypothesis.cause in found or is_far_fetched or failures > _MOST_CONFIRMED:
                    continue
                if explanation := self.confirmed(trial):
                    found[trial.hypothesis.cause] = explanation
                else:
                    failures += self.scene.summary.size > 1 << 20
            if found:
                return tuple(found.values())[:_MOST_CONFIRMED]
        return ()


def _scene(
    plan: Plan, summary: Summary, before: Source | None, on_host: bool, extra: Iterable[int] = ()
) -> Scene:
    problem = plan.problem.on_host() if on_host else plan.problem
    return Scene(problem, plan.strict, plan.forms, plan.shape, summary, before, extra)


def _suspicious(scene: Scene) -> np.ndarray:
    """Inside the budget, the elements that are odd enough to search for a hidden fault."""
    unusual = scene.judge("typical").outside
    inexact = ~scene.judged.correctly_rounded & np.isfinite(scene.judged.ulps)
    if scene.problem.uncertainty or unusual.any():
        return np.asarray(unusual & (not scene.problem.uncertainty))
    # Rounding errors have either sign; a bias over many rows has a cause. Tensor cores have one.
    rounded = scene.problem.store.round(scene.judged.reference)
    leans = np.where(inexact, np.sign(abs(scene.actual) - abs(rounded)), 0).sum(1)
    is_biased = abs(np.sign(leans).sum()) > 4 * math.sqrt(np.count_nonzero(leans))
    whole = scene.summary
    if scene.problem.row_count >= 16 and whole.absolute_ulp_sum > 2 * whole.size:
        is_biased |= abs(whole.signed_ulp_sum) > 0.9 * whole.absolute_ulp_sum
    return np.asarray(inexact & (is_biased and not any(n.truncates for n in scene.formula.nodes)))


def _nearest_healthy(scene: Scene, thorough: bool) -> Hypothesis:
    formula = scene.formula
    if scene.sample.has_whole_rows:
        formula = styles.closest_style(scene, *scene.healthy_forms)
    if thorough:
        others = [accumulated(f, SERIAL) for f in styles.fusions(scene.formula)]
        if scene.sample.has_whole_rows:
            others += [accumulated(scene.formula, order) for order in styles.rarer_orders(scene)]
        affordable = (other for other in others if styles.is_affordable(scene, other))
        formula = min([formula, *affordable], key=scene.cost)
    return Hypothesis("a healthy kernel", formula)


def diagnose(
    plan: Plan,
    summary: Summary,
    seconds: float,
    before: Source | None = None,
    known_causes: Collection[str] | None = None,
    favoured: str | None = None,
) -> Diagnosis:
    """The plan's output must not be empty. With `known_causes`, only those are tried."""
    with np.errstate(all="ignore"):
        deadline = time.monotonic() + seconds
        # A healthy output on a GPU is judged from a few rows, and never downloaded.
        scene = _scene(plan, summary, before, on_host=bool(summary.outside))
        healthy = Hypothesis("a healthy kernel", scene.formula)
        faults = [f for f in FAULTS.values() if known_causes is None or f.cause in known_causes]
        if scene.sample.has_whole_rows and summary.error_norm > _GROSS * summary.reference_norm:
            faults.sort(key=lambda fault: fault.verdict == "imprecise")
        baseline = _rounded_reference(scene)
        # If the unchanged formula already fails this way, so does any harmless change to it.
        if summary.outside and (plain := weighing.weigh(scene, healthy, baseline)) and plain.fits:
            faults = [fault for fault in faults if fault.is_in_the_formula]
        if known_causes is None or not summary.outside:
            healthy = _nearest_healthy(scene, thorough=False)
        if not summary.outside:
            if scene.cost(healthy.formula) == 0 or not _suspicious(scene).any():
                return Diagnosis(scene, healthy, (), None, 0, False)
            scene = _scene(plan, summary, before, True, spread(summary.size, _ROWS_FOR_A_BIAS))
            healthy = _nearest_healthy(scene, thorough=True)
            scene.failing, baseline = _suspicious(scene), scene.predict(healthy.formula)
            faults = [fault for fault in faults if fault.can_hide and scene.cost(healthy.formula)]

        search = _Search(scene, baseline, known_causes is not None, favoured)
        explanations = search.conclude(faults, deadline)
        misses = [t for t in search.trials if t.left_over < 0.5 and t.hypothesis.guessed <= _FITTED]
        nearest = min(misses, key=lambda trial: trial.left_over, default=None)
        tried, timed_out = search.tried + scene.models_tried, search.timed_out
        # A model can match the sampled rows by luck. Add the rows that refute it, and look again.
        for _ in range(_MOST_ROUNDS if summary.outside and scene.sample.has_whole_rows else 0):
            if not search.refuted or timed_out or any(map(_is_replayed, explanations[:1])):
                break
            extra = [*search.scene.extra, *itertools.chain(*search.refuted.values())]
            wider = _scene(plan, summary, before, True, extra)
            again = [FAULTS[cause] for cause in search.refuted]
            search = _Search(wider, _rounded_reference(wider), search.trusting, favoured)
            found = search.conclude(again, deadline)
            explanations = found if _merit(found) > _merit(explanations) else explanations
            tried, timed_out = tried + search.tried + wider.models_tried, search.timed_out
        return Diagnosis(scene, healthy, explanations, nearest, tried, timed_out)


def _rounded_reference(scene: Scene) -> np.ndarray:
    return np.asarray(scene.problem.store.round(scene.judged.reference))


def _is_replayed(explanation: Explanation) -> bool:
    return explanation.confirmation is not None and explanation.confirmation.replay >= REPLAYED


def _merit(explanations: tuple[Explanation, ...]) -> tuple[float, float]:
    if not explanations:
        return -1, 0
    best = explanations[0]
    return 0 if best.confirmation is None else best.confirmation.replay, -_prior(best.trial)


def subject_of(judgement: Judgement) -> tuple[Plan, Summary]:
    """What to diagnose: the values, or the indices if only they are wrong."""
    case, indices = judgement.case, judgement._indices
    if judgement.wrong_indices and not judgement.outside:
        assert case._index_plan is not None
        assert indices is not None
        return case._index_plan, indices._summary
    return case._plan, judgement.comparison._summary


def earlier_contents(case: Case, plan: Plan) -> Source | None:
    """What the output's buffer held before the kernel ran, if the case knows."""
    if plan is not case._plan:
        return None
    if case.destination is not None:
        view = case.destination._view(case.destination.before)
        return plan.geometry.place_output("destination", view)
    return plan.problem.inputs.get("prior")


def has_cause(case: Case, causes: Collection[str]) -> bool:
    """Whether the case fails and one of `causes` explains it; for "unexplained", that it fails."""
    judgement = judge_case(case)
    if "unexplained" in causes:
        return not judgement.passed
    if "stray_write" in causes and judgement.stray_writes:
        return True
    plan, summary = subject_of(judgement)
    if not summary.size:
        return False
    before = earlier_contents(case, plan)
    return bool(diagnose(plan, summary, DEFAULT_SECONDS, before, causes).explanations)
