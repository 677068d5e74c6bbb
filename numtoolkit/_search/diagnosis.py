"""Decide which faults to search for, where, and against which healthy model.

Then account for every element: take a cause as given, and search again in what it leaves.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from numtoolkit._engine import boxes, passes
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.replaying import Replay
from numtoolkit._floats.rounding import encode
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, given, walk
from numtoolkit._graph.numerics import SERIAL
from numtoolkit._hypotheses import variants
from numtoolkit._hypotheses.choosing import portion, spread
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._measure.plausibility import gross_errors
from numtoolkit._measure.screen import surely_passes
from numtoolkit._search.regions import regions_around
from numtoolkit._search.score import REPLAYED, Scales, Trial
from numtoolkit._search.search import CLOSE, FITTED, OVERRULING, Explanation, Search

_MOST_ROUNDS = 4
_ROWS_FOR_A_BIAS = 6
_CHANCE_MARGIN = 4  # bits beyond the number of models tried
_FEWEST_TELLING = 3  # elements; one or two have too many explanations, however exactly they match
_MOST_CAUSES = 3
_PARTS_TRIED = 2  # models that explain a part of the error, each of which costs a search
_SURE = 30  # the factor by which a lone first cause must shrink the errors, and their number
_REPLAYED_ELEMENTS = 1 << 23  # of the rows that are outside a cause's own budget
_UNCHANGED = Fault("", "wrong", "", leaves_blanks=True), Hypothesis("a healthy kernel", {}, 0)


@dataclass(frozen=True)
class Diagnosis:
    sample: Sample
    healthy: Node  # the healthy model that comes nearest
    explanations: tuple[Explanation, ...] = ()  # the best, and then one for each cause that ties
    near_misses: tuple[Trial, ...] = ()  # models that explain a part, the nearest first
    causes_tried: Counter[str] = field(default_factory=Counter)
    timed_out: bool = False
    region: str = ""  # if all the above is about a part of the output, where that lies
    is_partial: bool = False  # whether its cause needs a second one, which the next diagnosis seeks
    together: float | None = None  # the share that the two replay

    @property
    def tried(self) -> int:
        return self.causes_tried.total() + self.sample.models_tried

    @property
    def telling(self) -> int:
        """How many elements tell a cause from a healthy kernel."""
        return max(self.sample.summary.outside, self.sample.failures)

    def could_be_chance(self, explanation: Explanation) -> bool:
        """Whether, of so many models, one might match this little data by luck."""
        trial = explanation.trial
        needed = math.log2(max(self.tried, 2)) + _CHANCE_MARGIN + trial.hypothesis.fitted
        is_little = self.telling < _FEWEST_TELLING or trial.gain * self.telling < needed
        return explanation.tally is not None and is_little


@dataclass(frozen=True)
class Request:
    """What to look for, and for how long."""

    faults: list[Fault]
    deadline: float
    favoured: Collection[str] = ()  # causes that win a tie
    trusting: bool = False  # whether the faults are known to be there, so the first fit will do

    def search(
        self, sample: Sample, baseline: np.ndarray, healthy: Node
    ) -> tuple[Diagnosis, Search]:
        search = Search(sample, baseline, self.trusting, self.favoured)
        found = search.run(self.faults, self.deadline)
        progress = search.near_misses, search.tried, search.timed_out
        return Diagnosis(sample, healthy, found, *progress), search

    def only(self, wanted: Callable[[Fault], bool]) -> "Request":
        return replace(self, faults=list(filter(wanted, self.faults)))


def diagnose(sample: Sample, request: Request) -> Diagnosis:
    """Return the best single cause: of the whole output, or else of rows around its failures."""
    if not sample.summary.outside:
        return _inside_budget(sample, request)
    whole = _outside_budget(sample, request)
    if whole.explanations or whole.timed_out:
        return whole
    for words, part in regions_around(whole.sample):
        found = _outside_budget(part, request.only(lambda fault: not fault.is_about_places))
        tried = whole.causes_tried + found.causes_tried
        found = replace(found, causes_tried=tried, region=words)
        # The region was drawn around the failures, so only a model that beats chance will do.
        sound = [e for e in found.explanations if e.tally and not found.could_be_chance(e)]
        if sound:
            return replace(found, explanations=tuple(sound))
        whole = replace(whole, causes_tried=tried, timed_out=found.timed_out)
    return whole


def _outside_budget(sample: Sample, request: Request) -> Diagnosis:
    # If the unchanged graph already fails this way, so does any harmless change to it.
    if sample.rows is not None:
        plain = Scales(sample, sample.truth).weigh(*_UNCHANGED, sample.problem)
        if plain is not None and plain.fits:
            request = request.only(lambda fault: fault.is_in_the_formula)
    healthy = sample.root if request.trusting else _nearest_healthy(sample)
    best, search = request.search(sample, sample.truth, healthy)
    # A model can match the sampled rows by luck. Add the rows that refute it, and look again.
    for _ in range(_MOST_ROUNDS if sample.has_whole_rows else 0):
        if not search.refuted or best.timed_out or _merit(best)[0] >= REPLAYED:
            break
        refuted = search.refuted
        request = request.only(lambda fault, refuted=refuted: fault.cause in refuted)  # type: ignore[misc]
        sample = sample.including(itertools.chain(*refuted.values()))
        again, search = request.search(sample, sample.truth, healthy)
        found, tried = max(best, again, key=_merit).explanations, best.causes_tried + search.tried
        best = replace(best, explanations=found, causes_tried=tried, timed_out=again.timed_out)
    return best


def _merit(diagnosis: Diagnosis) -> tuple[float, float]:
    return next(((e.replay, -e.trial.prior) for e in diagnosis.explanations), (-1.0, 0.0))


def _nearest_healthy(sample: Sample) -> Node:
    if sample.rows is None or not sample.has_whole_rows:
        return sample.root
    return variants.closest(sample, *variants.healthy_forms(sample))


def _inside_budget(sample: Sample, request: Request) -> Diagnosis:
    """A bound is a worst case, so a fault can hide in it. It then shows as unusual errors."""
    healthy = _nearest_healthy(sample)
    if sample.cost(healthy) == 0 or not _suspicious(sample).any():
        return Diagnosis(sample, healthy)
    if surely_passes([sample.problem]):  # which is all that a passing assertion asks
        return Diagnosis(sample, healthy)
    sample = sample.including(spread(sample.summary.size, _ROWS_FOR_A_BIAS).tolist())
    others = [rewrites.accumulated(root, SERIAL) for root in variants.fusions(sample.root)]
    if sample.rows is not None and sample.has_whole_rows:
        orders = variants.rarer_orders(sample.rows.length, variants.adds_in_blocks(sample))
        others += [rewrites.accumulated(sample.root, order) for order in orders]
    affordable = (other for other in others if variants.is_affordable(sample, other))
    healthy = min([healthy, *affordable], key=sample.cost)
    sample.failing = _suspicious(sample)
    if sample.cost(healthy) == 0 or not sample.failures:
        return Diagnosis(sample, healthy)
    hiding = request.only(lambda fault: fault.can_hide)
    return hiding.search(sample, sample.predict(healthy), healthy)[0]


def _suspicious(sample: Sample) -> np.ndarray:
    """Return the elements inside the budget that are odd enough to search for a hidden fault."""
    if sample.problem.printed or sample.unusual.any():
        return sample.unusual & (not sample.problem.printed)
    # Rounding errors have either sign; a bias over many rows has a cause. Tensor cores have one.
    inexact = ~sample.judged.correctly_rounded & np.isfinite(sample.judged.ulps)
    leans = np.where(inexact, np.sign(abs(sample.actual) - abs(sample.truth)), 0).sum(1)
    is_biased = abs(np.sign(leans).sum()) > 4 * math.sqrt(np.count_nonzero(leans))
    whole, rows = sample.summary, sample.rows
    if rows is not None and rows.count >= 16 and whole.absolute_ulp_sum > 2 * whole.size:
        is_biased |= abs(whole.signed_ulp_sum) > 0.9 * whole.absolute_ulp_sum
    truncates = any(node.numerics.truncates for node in sample.nodes)
    return np.asarray(inexact & (is_biased and not truncates))


def diagnose_everything(sample: Sample, request: Request) -> list[Diagnosis]:
    """Return one diagnosis for each cause. Each after the first is of what the others leave."""
    first = diagnose(sample, request)
    found = _as_two_causes(first, request) or [first]
    while len(found) < _MOST_CAUSES and found[-1].explanations and not found[-1].region:
        if (problem := _left_by(found[-1])) is None:
            break
        found.append(_diagnose_anew(sample, problem, request))
    return found


def _diagnose_anew(earlier: Sample, problem: Problem, request: Request) -> Diagnosis:
    summary = passes.summarise_problem(problem)
    sample = Sample(problem, summary, earlier.shape, before=earlier.before)
    if not (summary.outside or problem.is_bounded):
        return Diagnosis(sample, sample.root)
    return diagnose(sample, request)


def _as_two_causes(first: Diagnosis, request: Request) -> list[Diagnosis]:
    """Where no model replays the output, one that explains a part may do so with a second."""
    best = next(iter(first.explanations), None)
    is_settled = best is not None and (best.replay >= REPLAYED or _is_grave(best.trial))
    is_settled |= best is not None and best.trial.gain >= 2 * CLOSE  # too little is left
    if is_settled or first.region or not first.sample.summary.outside:
        return []
    parts = [t for t in first.near_misses if not t.hypothesis.reads_unknown_memory]
    sure: list[Diagnosis] = []
    for part in [t for t in parts if best is None or _could_overrule(t)][:_PARTS_TRIED]:
        if time.monotonic() > request.deadline:
            break
        others = request.only(lambda fault, part=part: fault is not part.fault)  # type: ignore[misc]
        second = _diagnose_anew(first.sample, part.model, others)
        rest = next(iter(second.explanations), None)
        is_whole = rest is not None and not second.region and _completes(part, rest, best)
        if is_whole or (best is None and not (sure or rest) and _is_sure(part, second)):
            tally = Replay(part.model, first.sample.problem).tally(
                portion(part.model, 1 << 20), 1.0
            )
            together = rest.replay if rest and rest.tally else None
            leading = replace(first, explanations=(Explanation(part, tally),), is_partial=True)
            sure = [replace(leading, together=together), second]
            if is_whole:
                break
    return sure


def _is_grave(trial: Trial) -> bool:
    return trial.fault.verdict != "imprecise"


def _could_overrule(part: Trial) -> bool:
    return _is_grave(part) and part.evidence >= part.hypothesis.fitted + OVERRULING


def _completes(part: Trial, rest: Explanation, rival: Explanation | None) -> bool:
    """Two causes need more proof than one, or else the second would cover the first's misfit."""
    if rest.tally is None:  # a fingerprint, which must concern only a minority
        is_lesser = part.gain >= CLOSE and rest.trial.hypothesis.least_use is not None
        return rival is None and (is_lesser or (part.left_over < 0.9 and _is_grave(rest.trial)))
    is_fitted = max(part.hypothesis.fitted, rest.trial.hypothesis.fitted) > FITTED
    is_close = rest.trial.gain >= CLOSE or rest.trial.is_tight or not part.model.is_bounded
    return rest.replay >= REPLAYED or (is_close and not is_fitted)


def _is_sure(part: Trial, second: Diagnosis) -> bool:
    """Alone, a first cause must have done far more than an imitation of the real fault could."""
    is_far_better = part.gain >= math.log2(_SURE) and part.left_over <= 1 / _SURE
    return is_far_better and second.sample.summary.outside > 0


def _left_by(diagnosis: Diagnosis) -> Problem | None:
    """Return the problem given the best cause, with every element mended that it explains."""
    best, sample = diagnosis.explanations[0], diagnosis.sample
    model, tally = best.trial.model.but(outlook="typical"), best.tally
    is_covered = tally.size == sample.summary.size and not tally.unexplained if tally else False
    reads_output = any(node.name == ACTUAL for node in walk([model.root]))
    if is_covered or (tally is None and (reads_output or not model.is_bounded)):
        return None
    # A fingerprint gives only the size of the errors, so only a far larger one stands out.
    left = passes.collect(model, lambda j: j.outside if tally else gross_errors(model, j), bool)
    # Where a model gives the very bits, they tell the next cause's models apart too.
    as_given = ~left & (best.replay >= REPLAYED)
    if tally and left.any():
        _drop_replayed(
            Replay(model, sample.problem, best.trial.hypothesis.reads_unknown_memory), left
        )
    if not left.any():
        return None
    store = model.store
    actual = replace(sample, problem=model).all_actual
    if (actual[left] == 0).all():  # the cause's wider budget hides zeros whose truth is small
        left |= actual == 0
    right = encode(store.round(passes.reference_of(model)), store.format)
    name = f"{ACTUAL} left by {best.trial.fault.cause}"
    inputs = {**model.inputs, name: np.where(left | as_given, actual, right)}
    return model.but(inputs=inputs, actual=given(name, model.shape, store.format))


def _drop_replayed(replay: Replay, left: np.ndarray) -> None:
    """A stalled sum, or an overflow, leaves even its own budget. Its model still gives it."""
    places = np.flatnonzero(left)
    box = portion(replay.model, _REPLAYED_ELEMENTS, places[spread(len(places), 1024)].tolist())
    seen, stays = np.zeros_like(left), np.zeros_like(left)
    for part, flags in replay.over(lambda tile: (tile.parts[0], replay.sorted(tile)), box):
        index = boxes.coordinates(part)
        seen[index], stays[index] = True, flags.unexplained
    # An element that was not replayed goes as most of the others did.
    is_usual = np.count_nonzero(stays & left) >= np.count_nonzero(seen & left) / 2
    left &= np.where(seen, stays, is_usual)
