"""Account for every element: take a cause as given, and search again in what it leaves."""

import time
from dataclasses import replace

import numpy as np

from numtoolkit._case.plan import Plan
from numtoolkit._engine.host.passes import collect, reference_of, replay, summarise_on_host
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import read
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.verdicts import Judged
from numtoolkit._faults import FAULTS
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.rewrites import at_working_precision
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.sampled_rows import spread
from numtoolkit._measure.damage import gross_errors
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._search import weighing
from numtoolkit._search.diagnosis import Diagnosis, Request, diagnose
from numtoolkit._search.search import CLOSE, FITTED, REPLAYED, Explanation

_MOST_CAUSES = 3
_PARTS_TRIED = 2  # models that explain a part of the error, each of which costs a search
_REPLAYED_ELEMENTS = 1 << 23  # of the rows that are outside a cause's own budget


def diagnose_everything(plan: Plan, summary: Summary, request: Request) -> list[Diagnosis]:
    """One diagnosis for each cause. Each after the first is of what the earlier ones leave."""
    with np.errstate(all="ignore"):
        first = diagnose(plan, summary, request)
        found = _as_two_causes(plan, first, request) or [first]
        while len(found) < _MOST_CAUSES and found[-1].explanations and not found[-1].region:
            problem = _left_by(found[-1])
            if problem is None:
                break
            found.append(_diagnose(plan, problem, request))
    return found


def _diagnose(plan: Plan, problem: Problem, request: Request) -> Diagnosis:
    shape = (
        plan.shape if problem.output_shape == plan.problem.output_shape else problem.output_shape
    )
    plan = replace(plan, problem=problem, shape=shape, forms={}, strict=problem.formula)
    return diagnose(plan, summarise_on_host(problem), request)


def _given(sampled: SampledProblem, hypothesis: Hypothesis) -> Problem:
    """The problem in which the hypothesis is what the kernel ought to do."""
    problem = hypothesis.applied_to(sampled.problem).on_host()
    inputs = {name: read(source, problem.everything) for name, source in problem.inputs.items()}
    return problem.but(inputs=inputs)


def _as_two_causes(plan: Plan, first: Diagnosis, request: Request) -> list[Diagnosis]:
    """Where no model replays the output, one that explains a part may do so with a second."""
    best = next(iter(first.explanations), None)
    is_settled = best is not None and (best.replay >= REPLAYED or _is_grave(best.hypothesis))
    if is_settled or first.region or not first.sampled.summary.outside:
        return []
    parts = [t for t in first.near_misses if not t.hypothesis.reads_unknown_memory]
    for part in [t for t in parts if best is None or _is_grave(t.hypothesis)][:_PARTS_TRIED]:
        if time.monotonic() > request.deadline:
            break
        others = request.only(lambda fault, part=part: fault.cause != part.hypothesis.cause)  # type: ignore[misc]
        if not _is_grave(part.hypothesis):  # the verdict cannot hang on a rare order of adding
            others = others.without_long_shots(lambda fault: fault.verdict == "imprecise")
        second = _diagnose(plan, _given(first.sampled, part.hypothesis), others)
        rest = next(iter(second.explanations), None)
        if rest is None or second.region or not _completes(part, rest, best):
            continue
        tally = weighing.replay_share(first.sampled.problem, part.hypothesis)
        together = None if rest.confirmation is None else rest.replay
        return [replace(first, explanations=(Explanation(part, tally),), together=together), second]
    return []


def _is_grave(hypothesis: Hypothesis) -> bool:
    return FAULTS[str(hypothesis.cause)].verdict != "imprecise"


def _completes(part: weighing.Trial, rest: Explanation, rival: Explanation | None) -> bool:
    """Two causes need more proof than one, or else the second would cover the first's misfit."""
    if rest.confirmation is None:  # a fingerprint, which must concern only a minority
        return rival is None and part.left_over < 0.9 and _is_grave(rest.hypothesis)
    is_fitted = max(part.hypothesis.guessed, rest.hypothesis.guessed) > FITTED
    return rest.replay >= REPLAYED or (rest.trial.gain >= CLOSE and not is_fitted)


def _left_by(diagnosis: Diagnosis) -> Problem | None:
    """The problem given the best cause, with every element mended that the cause explains."""
    best, size = diagnosis.explanations[0], diagnosis.sampled.summary.size
    tally = best.confirmation
    if best.hypothesis.reads_output or (tally and tally.size == size and not tally.unexplained):
        return None
    problem = _given(diagnosis.sampled, best.hypothesis).but(outlook="typical")
    # A fingerprint gives only the size of the errors, so only a far larger one stands out.
    left = collect(problem, lambda j: j.outside if tally else gross_errors(problem, j), bool)
    if tally:
        _drop_replayed(problem, left, best.hypothesis.reads_unknown_memory)
    if not left.any():
        return None
    store, actual = problem.store, np.asarray(problem.actual)
    if (actual[left] == 0).all():  # the cause's wider budget hides zeros whose truth is small
        left |= actual == 0
    right = encode(store.round(reference_of(problem, False)), store.format)
    return problem.but(actual=np.where(left, actual, right))


def _drop_replayed(problem: Problem, left: np.ndarray, has_unknowns: bool) -> None:
    """A stalled sum, or an overflow, leaves even its own budget. Its model still gives it."""
    places = np.flatnonzero(left)
    rows, row_of = np.unique(problem.rows_of(places), return_inverse=True)
    chosen = spread(len(rows), max(_REPLAYED_ELEMENTS // max(problem.row_length, 1), 1))
    if not len(chosen):
        return
    some = problem.rows(rows[chosen])
    actual, model = (np.asarray(t).astype(some.carrier) for t in (some.actual, replay(some)))
    bound = collect(some.but(formula=at_working_precision(some.formula)), _bound, float)
    explained = weighing.within_reach(some, actual, model, bound) | (np.isnan(model) & has_unknowns)
    explained |= ~problem.gather_rows(left, rows[chosen])
    # A row that was not replayed goes as most of the others did.
    is_explained = np.full(len(rows), explained.all(1).mean() > 0.5)
    is_explained[chosen] = explained.all(1)
    left.flat[places[is_explained[row_of]]] = False


def _bound(judged: Judged) -> np.ndarray:
    return np.zeros(()) if judged.bound is None else np.asarray(judged.bound)
