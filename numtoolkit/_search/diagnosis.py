"""Decide which faults to search for, on which rows, and against which healthy model."""

import itertools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.plan import Plan
from numtoolkit._engine.host.passes import summarise_on_host
from numtoolkit._engine.main_pass import where_diagnosed
from numtoolkit._engine.sources import Source
from numtoolkit._engine.summary import Summary
from numtoolkit._faults import FAULTS
from numtoolkit._graph.order import SERIAL
from numtoolkit._graph.rewrites import accumulated
from numtoolkit._hypotheses import healthy_variants
from numtoolkit._hypotheses.fault import Fault, nothing
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.sampled_rows import spread
from numtoolkit._results.check import Check
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._search import regions, weighing
from numtoolkit._search.screen import looks_healthy
from numtoolkit._search.search import REPLAYED, Explanation, Search, surprise

DEFAULT_SECONDS = 20.0
_MOST_ROUNDS = 4
_ROWS_FOR_A_BIAS = 6
_CHANCE_MARGIN = 4  # bits beyond the number of models tried
_FEWEST_TELLING = 3  # elements; one or two have too many explanations, however exactly they match
_GROSS = 0.05  # a relative error at which lost precision is the last thing to look for


@dataclass(frozen=True)
class Diagnosis:
    sampled: SampledProblem
    healthy: Hypothesis  # the healthy model that comes nearest
    explanations: tuple[Explanation, ...] = ()  # the best, and then one for each cause that ties
    near_misses: tuple[weighing.Trial, ...] = ()  # models that explain a part, the nearest first
    tried: int = 0
    timed_out: bool = False
    region: str = ""  # if all the above is about a part of the output, where that lies
    together: float | None = None  # the share replayed with a second cause, if it needs one

    def could_be_chance(self, explanation: Explanation) -> bool:
        """Whether, of so many models, one might match this little data by luck."""
        needed = math.log2(max(self.tried, 2)) + _CHANCE_MARGIN + explanation.hypothesis.guessed
        is_little = self.telling < _FEWEST_TELLING or explanation.trial.gain * self.telling < needed
        return explanation.confirmation is not None and is_little

    @property
    def telling(self) -> int:
        """How many elements tell a cause from a healthy kernel."""
        return max(self.sampled.summary.outside, self.sampled.failures)


@dataclass(frozen=True)
class Request:
    """What to look for, and for how long."""

    faults: list[Fault]
    deadline: float
    favoured: Collection[str] = ()  # causes that win a tie
    before: Source | None = None  # what the output's buffer held before the kernel ran
    trusting: bool = False  # whether the faults are known to be there, so the first fit will do

    @classmethod
    def of(cls, case: Case, plan: Plan, seconds: float) -> "Request":
        favoured = (*case.allow, *filter(None, [case._bisected_for]))
        deadline = time.monotonic() + seconds
        faults = [fault for fault in FAULTS.values() if fault.applies_to(plan.problem)]
        if case._is_traced and any(_may_round(case, output) for output in case._plans):
            # Its formula does not show which roundings the function asks for.
            faults = [fault for fault in faults if fault.cause != "narrow_intermediate"]
        return cls(faults, deadline, favoured, _earlier_contents(case, plan))

    def search(
        self, sampled: SampledProblem, baseline: np.ndarray, healthy: Hypothesis
    ) -> tuple[Diagnosis, Search]:
        search = Search(sampled, baseline, self.trusting, self.favoured)
        found = search.run(self.faults, self.deadline)
        progress = search.near_misses, search.tried, search.timed_out
        return Diagnosis(sampled, healthy, found, *progress), search

    def only(self, wanted: Callable[[Fault], bool]) -> "Request":
        return replace(self, faults=list(filter(wanted, self.faults)))

    def without_long_shots(self, of: Callable[[Fault], bool]) -> "Request":
        faults = [replace(f, long_shots=nothing) if of(f) else f for f in self.faults]
        return replace(self, faults=faults)


def _may_round(case: Case, output: str) -> bool:
    return len(case._problem.levels(case._problem.node_of(output))) > 1


def diagnose(plan: Plan, summary: Summary, request: Request) -> Diagnosis:
    """The plan's output must not be empty."""
    rest = plan.strict, plan.forms, plan.shape, summary, request.before
    with np.errstate(all="ignore"):
        if summary.outside:
            return _anywhere(SampledProblem(where_diagnosed(plan.problem), *rest), request)
        # A healthy output on a GPU is judged from a few rows, and never downloaded.
        return _inside_budget(SampledProblem(plan.problem, *rest), request)


def _outside_budget(sampled: SampledProblem, request: Request) -> Diagnosis:
    summary, healthy = sampled.summary, Hypothesis("a healthy kernel", sampled.formula)
    if sampled.rows.has_whole_rows and summary.error_norm > _GROSS * summary.reference_norm:
        faults = sorted(request.faults, key=lambda fault: fault.verdict == "imprecise")
        request = replace(request, faults=faults)
    # If the unchanged formula already fails this way, so does any harmless change to it.
    if (plain := weighing.weigh(sampled, healthy, sampled.truth)) and plain.fits:
        request = request.only(lambda fault: fault.is_in_the_formula)
    healthy = healthy if request.trusting else _nearest_healthy(sampled)
    best, search = request.search(sampled, sampled.truth, healthy)
    # A model can match the sampled rows by luck. Add the rows that refute it, and look again.
    for _ in range(_MOST_ROUNDS if sampled.rows.has_whole_rows else 0):
        if not search.refuted or best.timed_out or _merit(best)[0] >= REPLAYED:
            break
        request = replace(request, faults=[FAULTS[cause] for cause in search.refuted])
        sampled = sampled.including(itertools.chain(*search.refuted.values()))
        again, search = request.search(sampled, sampled.truth, healthy)
        found = max(best, again, key=_merit).explanations
        tried = best.tried + again.tried
        best = replace(best, explanations=found, tried=tried, timed_out=again.timed_out)
    return best


def _anywhere(sampled: SampledProblem, request: Request) -> Diagnosis:
    """The whole output first, and then only the rows around its failures."""
    whole = _outside_budget(sampled, request)
    if whole.explanations or whole.timed_out:
        return whole
    for region in regions.around_failures(whole.sampled.problem.on_host(), whole.sampled.pattern):
        found = _in_region(request, whole, region)
        if found.explanations:
            return found
        whole = replace(whole, tried=found.tried, timed_out=found.timed_out)
    return whole


def _in_region(request: Request, whole: Diagnosis, region: regions.Region) -> Diagnosis:
    part, sampled = region.problem, whole.sampled
    rest = sampled.formula, sampled.forms, part.output_shape, summarise_on_host(part), None
    request = request.only(lambda fault: not fault.is_about_places)
    found = _outside_budget(SampledProblem(part, *rest), request)
    found = replace(found, tried=whole.tried + found.tried, region=region.words)
    # The region was drawn around the failures, so only a model that beats chance will do.
    models = (e for e in found.explanations if e.hypothesis.is_portable)
    return replace(found, explanations=tuple(e for e in models if not found.could_be_chance(e)))


def _merit(diagnosis: Diagnosis) -> tuple[float, float]:
    return next(((e.replay, -surprise(e.trial)) for e in diagnosis.explanations), (-1.0, 0.0))


def _inside_budget(sampled: SampledProblem, request: Request) -> Diagnosis:
    healthy = _nearest_healthy(sampled)
    if sampled.cost(healthy.formula) == 0 or not _suspicious(sampled).any():
        return Diagnosis(sampled, healthy)
    if looks_healthy(sampled.problem):  # which is all that a passing assertion asks
        return Diagnosis(sampled, healthy)
    sampled = sampled.including(spread(sampled.summary.size, _ROWS_FOR_A_BIAS))
    others = [accumulated(formula, SERIAL) for formula in healthy_variants.fusions(sampled.formula)]
    if sampled.rows.has_whole_rows:
        others += [
            accumulated(sampled.formula, order) for order in healthy_variants.rarer_orders(sampled)
        ]
    affordable = (other for other in others if healthy_variants.is_affordable(sampled, other))
    healthy = replace(healthy, formula=min([healthy.formula, *affordable], key=sampled.cost))
    sampled.failing = _suspicious(sampled)
    if sampled.cost(healthy.formula) == 0 or not sampled.failures:
        return Diagnosis(sampled, healthy)
    request = request.only(lambda fault: fault.can_hide)
    return request.search(sampled, sampled.predict(healthy.formula), healthy)[0]


def _suspicious(sampled: SampledProblem) -> np.ndarray:
    """Inside the budget, the elements that are odd enough to search for a hidden fault."""
    if sampled.problem.uncertainty or sampled.unusual.any():
        return sampled.unusual & (not sampled.problem.uncertainty)
    # Rounding errors have either sign; a bias over many rows has a cause. Tensor cores have one.
    inexact = ~sampled.judged.correctly_rounded & np.isfinite(sampled.judged.ulps)
    leans = np.where(inexact, np.sign(abs(sampled.actual) - abs(sampled.truth)), 0).sum(1)
    is_biased = abs(np.sign(leans).sum()) > 4 * math.sqrt(np.count_nonzero(leans))
    whole = sampled.summary
    if sampled.problem.row_count >= 16 and whole.absolute_ulp_sum > 2 * whole.size:
        is_biased |= abs(whole.signed_ulp_sum) > 0.9 * whole.absolute_ulp_sum
    return np.asarray(inexact & (is_biased and not any(n.truncates for n in sampled.formula.nodes)))


def _nearest_healthy(sampled: SampledProblem) -> Hypothesis:
    if not sampled.rows.has_whole_rows:
        return Hypothesis("a healthy kernel", sampled.formula)
    return Hypothesis("a healthy kernel", healthy_variants.closest(sampled, *sampled.healthy_forms))


def subjects_of(check: Check) -> list[tuple[Plan, Summary]]:
    """What to diagnose: each output that fails, or else the first."""
    plans = check.case._plans
    outputs = [(plans[name], one.comparison._summary) for name, one in check._outputs.items()]
    return [(plan, summary) for plan, summary in outputs if summary.outside] or outputs[:1]


def _earlier_contents(case: Case, plan: Plan) -> Source | None:
    """What the output's buffer held before the kernel ran, if the case knows."""
    if plan is not case._plan:
        return None
    if case.destination is not None:
        view = case.destination._view(case.destination.before)
        return plan.geometry.place_output("destination", view.reshape(plan.geometry.output_shape))
    return plan.problem.inputs.get("prior")


def has_cause(check: Check, causes: Collection[str]) -> bool:
    """Whether a replay of one of `causes` explains the output. The others are not tried."""
    if check._own.unit is not None and check._own.unit.cause in causes:
        return True
    plan, summary = subjects_of(check)[0]
    if not summary.size:
        return False
    request = replace(Request.of(check.case, plan, DEFAULT_SECONDS), trusting=True)
    request = request.only(lambda fault: fault.cause in causes)
    return bool(diagnose(plan, summary, request).explanations)
