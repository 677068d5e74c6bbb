"""Decide which faults to search for, where, and against which healthy model.

Then account for every element: take a cause as given, and search again in what it leaves.
"""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._engine import boxes, passes
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.replaying import Replay
from numtoolkit._floats.rounding import encode
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, given
from numtoolkit._graph.numerics import SERIAL
from numtoolkit._graph.rows import Rows, resized
from numtoolkit._hypotheses import variants
from numtoolkit._hypotheses.choosing import portion, spread
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._measure.elements import find_pattern, same_axes
from numtoolkit._measure.screen import gross_errors, surely_passes
from numtoolkit._search.score import REPLAYED, Scales, Trial
from numtoolkit._search.search import CLOSE, FITTED, OVERRULING, Diagnosis, Request, Search

_MOST_ROUNDS = 4
_ROWS_FOR_A_BIAS = 6
_LARGEST_REGION = 0.75  # as a share of the output
_MOST_CAUSES = 3
_PARTS_TRIED = 2  # models that explain a part of the error, each of which costs a search
DESCRIBED = 1 << 20  # elements that are replayed for a figure that decides nothing
_REPLAYED_ELEMENTS = 1 << 23  # of the rows that are outside a cause's own budget
_UNCHANGED = Fault("", "wrong", "", leaves_blanks=True), Hypothesis("a healthy kernel", {}, 0)


def diagnose(sample: Sample, request: Request) -> Diagnosis:
    """Return the best single cause: of the whole output, or else of rows around its failures."""
    if not sample.summary.outside:
        is_bounded = sample.problem.is_bounded
        return _inside_budget(sample, request) if is_bounded else Diagnosis(sample, sample.root)
    whole = _outside_budget(sample, request)
    if whole.explanations or whole.timed_out:
        return whole
    for words, part in _regions(whole.sample):
        found = _outside_budget(part, request.only(lambda fault: not fault.is_about_places))
        tried = whole.causes_tried + found.causes_tried
        found = replace(found, causes_tried=tried, region=words)
        # The region was drawn around the failures, so only a model that beats chance will do.
        if sound := [e for e in found.explanations if e.tally and not found.could_be_chance(e)]:
            return replace(found, explanations=tuple(sound))
        whole = replace(whole, causes_tried=tried, timed_out=found.timed_out)
    return whole


def _regions(sample: Sample) -> Iterator[tuple[str, Sample]]:
    """Yield the parts around the failures that may have a code path of their own, with their words.

    They are whole rows, evenly spaced: a tail, an edge or a lane.
    """
    problem, rows, size = sample.problem, sample.rows, sample.root.size
    if rows is None:
        return

    def region(whole: Problem, spans: list[range]) -> Sample:
        box = tuple(span if span.step == 1 else tuple(span) for span in spans)
        summary = passes.summarise_problem(whole, box)
        forms = sample.own_forms if whole is problem else ()
        return Sample(whole, summary, sample.shape, forms, region=box)

    users = same_axes(problem.shape, sample.shape)  # which name the region, if they can
    pattern = sample.pattern if users else find_pattern(problem, problem.shape)
    spans, places = list(map(range, problem.shape)), []
    for axis, shown in (users or same_axes(problem.shape, problem.shape)).items():
        if axis not in rows.axes and (hit := pattern.hit.get(shown)) is not None:
            period = int(np.gcd.reduce(np.diff(hit))) if len(hit) > 2 else 1
            spans[axis] = range(hit[0], hit[-1] + 1, period)
            if len(spans[axis]) < problem.shape[axis]:
                places.append(f"{_indices(spans[axis])} on axis {shown}")
    if (volume := math.prod(map(len, spans))) <= _LARGEST_REGION * size:
        yield " and ".join(places), region(problem, spans)
    # An elementwise kernel sees one axis.
    is_flat = not rows.axes and all(leaf.size == size for leaf in problem.leaves)
    is_flat &= size not in problem.shape and all(n.kind != "positions" for n in problem.nodes)
    run = range(pattern.first, pattern.last + 1, pattern.period if pattern.count > 2 else 1)
    if is_flat and len(run) < volume and len(run) <= _LARGEST_REGION * size:
        line = Rows((size,), ())
        root = resized(problem.root, line, lambda tensor: build.reshape(tensor, line.shape))
        flat = problem.reshaped(line.shape).but(root=root, rows=line)
        yield f"flat {_indices(run)}", region(flat, [run])


def _indices(span: range) -> str:
    steps = f" in steps of {span.step:,}" if span.step > 1 else ""
    return f"indices {span[0]:,} to {span[-1]:,}{steps}" if span[1:] else f"index {span[0]:,}"


def _outside_budget(sample: Sample, request: Request) -> Diagnosis:
    # If the unchanged graph already fails this way, so does any harmless change to it.
    if sample.rows is not None:
        plain = Scales(sample, sample.truth).weigh(*_UNCHANGED, sample.problem)
        if plain is not None and plain.fits:
            request = request.only(lambda fault: fault.is_in_the_formula)
    healthy = sample.root if request.trusting else _nearest_healthy(sample)
    search = Search(sample, healthy, request)
    best = search.run()
    # A model can match the sampled rows by luck. Add the rows that refute it, and look again.
    for _ in range(_MOST_ROUNDS if sample.has_whole_rows else 0):
        if not search.refuted or best.timed_out or _merit(best)[0] >= REPLAYED:
            break
        suspected = [fault for fault in request.faults if fault.cause in search.refuted]
        sample = sample.including(itertools.chain(*search.refuted.values()))
        search = Search(sample, healthy, replace(request, faults=suspected))
        again = search.run()
        found, tried = max(best, again, key=_merit).explanations, best.causes_tried + search.tried
        best = replace(best, explanations=found, causes_tried=tried, timed_out=again.timed_out)
    return best


def _merit(diagnosis: Diagnosis) -> tuple[float, float]:
    return (best.whole_replay, -best.prior) if (best := diagnosis.best) else (-1.0, 0.0)


def _nearest_healthy(sample: Sample) -> Node:
    if sample.rows is None or not sample.has_whole_rows:
        return sample.root
    return variants.closest(sample, *variants.healthy_forms(sample))


def _inside_budget(sample: Sample, request: Request) -> Diagnosis:
    """A bound is a worst case, so a fault can hide in it. It then shows as unusual errors."""
    healthy = _nearest_healthy(sample)
    # The screen is all that a passing assertion asks, so the search must not overrule it.
    if not (sample.cost(healthy) and _suspicious(sample).any()) or surely_passes([sample.problem]):
        return Diagnosis(sample, healthy)
    sample = sample.including(spread(sample.summary.size, _ROWS_FOR_A_BIAS).tolist())
    others = [rewrites.accumulated(root, SERIAL) for root in variants.fusions(sample.root)]
    if sample.rows is not None and sample.has_whole_rows:
        orders = variants.rarer_orders(sample.rows.length, variants.adds_in_blocks(sample))
        others += [rewrites.accumulated(sample.root, order) for order in orders]
    for other in others:
        if sample.cost(healthy) and variants.is_affordable(sample, other):
            healthy = min(healthy, other, key=sample.cost)
    sample.failing = _suspicious(sample)
    if sample.cost(healthy) == 0 or not sample.failures:
        return Diagnosis(sample, healthy)
    return Search(sample, healthy, request.only(lambda fault: fault.can_hide)).run()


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
    while len(found) < _MOST_CAUSES and (best := found[-1].best) and not found[-1].region:
        if (problem := _left_by(best, found[-1].sample)) is None:
            break
        found.append(_diagnose_anew(sample, problem, request))
    return found


def _diagnose_anew(earlier: Sample, problem: Problem, request: Request) -> Diagnosis:
    summary = passes.summarise_problem(problem)
    return diagnose(Sample(problem, summary, earlier.shape, before=earlier.before), request)


def _as_two_causes(first: Diagnosis, request: Request) -> list[Diagnosis]:
    """Where no model replays the output, one that explains a part may do so with a second."""
    best, parts = first.best, first.near_misses
    if first.region or not first.sample.summary.outside:
        return []
    if best is not None:
        if best.whole_replay >= REPLAYED or _is_grave(best) or best.gain >= 2 * CLOSE:
            return []
        parts = tuple(part for part in parts if _is_grave(part) and part.surplus >= OVERRULING)
    for part in [t for t in parts if not t.hypothesis.reads_unknown_memory][:_PARTS_TRIED]:
        if time.monotonic() > request.deadline:
            break
        others = [fault for fault in request.faults if fault is not part.fault]
        second = _diagnose_anew(first.sample, part.model, replace(request, faults=others))
        if (rest := second.best) and not second.region and _completes(part, rest, best):
            box = portion(part.model, DESCRIBED)
            leading = replace(part, tally=Replay(part.model, first.sample.problem).tally(box, 1.0))
            both = rest.whole_replay if rest.tally else None
            return [replace(first, explanations=(leading,), is_partial=True, together=both), second]
    return []


def _is_grave(trial: Trial) -> bool:
    return trial.fault.verdict != "imprecise"


def _completes(part: Trial, rest: Trial, rival: Trial | None) -> bool:
    """Two causes need more proof than one, or else the second would cover the first's misfit."""
    if rest.tally is None:  # a fingerprint, which must concern only a minority
        is_lesser = part.gain >= CLOSE and rest.hypothesis.least_use is not None
        return rival is None and (is_lesser or (part.left_over < 0.9 and _is_grave(rest)))
    is_fitted = max(part.hypothesis.fitted, rest.hypothesis.fitted) > FITTED
    is_close = rest.gain >= CLOSE or rest.is_tight or not part.model.is_bounded
    return rest.whole_replay >= REPLAYED or (is_close and not is_fitted)


def _left_by(best: Trial, sample: Sample) -> Problem | None:
    """Return the problem given the best cause, with every element mended that it explains."""
    model, tally = best.model.but(outlook="typical"), best.tally
    is_covered = tally.size == sample.summary.size and not tally.unexplained if tally else False
    reads_output = any(node.name == ACTUAL for node in model.nodes)
    if is_covered or (tally is None and (reads_output or not model.is_bounded)):
        return None
    # A fingerprint gives only the size of the errors, so only a far larger one stands out.
    left = passes.collect(model, lambda j: j.outside if tally else gross_errors(model, j), bool)
    # Where a model gives the very bits, they tell the next cause's models apart too.
    as_given = ~left & (best.whole_replay >= REPLAYED)
    if tally and left.any():
        _drop_replayed(Replay(model, sample.problem, best.hypothesis.reads_unknown_memory), left)
    if not left.any():
        return None
    store = model.store
    actual = replace(sample, problem=model).all_actual
    if (actual[left] == 0).all():  # the cause's wider budget hides zeros whose truth is small
        left |= actual == 0
    right = encode(store.round(passes.reference_of(model)), store.format)
    name = f"{ACTUAL} left by {best.fault.cause}"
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
