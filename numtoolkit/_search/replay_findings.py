"""Put what the replay search found into words."""

import math
from collections.abc import Iterator
from dataclasses import replace

from numtoolkit._case.live import Kernel
from numtoolkit._case.plan import Plan
from numtoolkit._engine.host.passes import replay
from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.summary import Summary
from numtoolkit._faults import FAULTS
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph.order import Order
from numtoolkit._graph.rewrites import accumulated
from numtoolkit._hypotheses.sampled_rows import LONGEST_WHOLE_ROW
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Alternative, Investigation
from numtoolkit._search import evidence, findings, ties, weighing
from numtoolkit._search.diagnosis import Diagnosis, Request, subjects_of
from numtoolkit._search.remainder import diagnose_everything
from numtoolkit._wording import amount, counted, share

_PLAINLY_SMALL = 4  # ULPs
_FIXED_ELEMENTS = 1 << 20
_LARGEST_FIXED_OUTPUT = 1 << 24


def find(check: Check, kernel: Kernel | None, seconds: float) -> Iterator[Investigation]:
    """A finding for each cause, or one that says how well a healthy kernel fits."""
    for plan, summary in subjects_of(check):
        found = list(_find_in(check, plan, summary, kernel, seconds))
        yield from found
        # A fault in one output is likely behind the others' errors; an allowed one excuses none.
        if not all(map(findings.is_allowed, found)):
            return


def _find_in(
    check: Check, plan: Plan, summary: Summary, kernel: Kernel | None, seconds: float
) -> Iterator[Investigation]:
    if summary.size == summary.unjudged:
        return
    request = Request.of(check.case, plan, seconds)
    for rank, diagnosis in enumerate(diagnose_everything(plan, summary, request)):
        notes: list[str] = []
        if kernel is not None and not (rank or diagnosis.region):
            settled, notes = ties.settle(check.case, diagnosis.explanations, kernel)
            diagnosis = replace(diagnosis, explanations=settled)
        finding = _worded(check, plan, diagnosis, is_first=not rank)
        yield replace(finding, observations=(*notes, *finding.observations))


def _worded(check: Check, plan: Plan, diagnosis: Diagnosis, is_first: bool) -> Investigation:
    case, sampled, summary = check.case, diagnosis.sampled, diagnosis.sampled.summary
    is_of_values = plan is case._plan
    models_the_output = is_of_values and is_first and not diagnosis.region
    notes: list[str] = []
    causes = [explanation.hypothesis.cause for explanation in diagnosis.explanations]
    if len(causes) > 1 and causes[0] == case._bisected_for:
        notes.append(f"The larger case that this was cut from showed {causes[0]}.")
    if (
        is_first
        and summary.outside
        and all(FAULTS[str(c)].verdict == "imprecise" for c in causes[:1])
    ):
        is_replayed = bool(causes) and evidence.support_for(diagnosis) == "replayed"
        notes += evidence.how_unlikely(sampled, is_replayed)
    healthy = weighing.replay_share(sampled.problem, diagnosis.healthy)
    finding = replace(
        findings.plain(check),
        replay=healthy.replay,
        healthy_replay=healthy.replay,
        evidence=evidence.healthy_evidence(healthy, summary.size),
        observations=tuple(notes),
        timed_out=diagnosis.timed_out,
        _model=diagnosis.healthy if models_the_output else None,
    )
    if not diagnosis.explanations:
        if not summary.outside:
            return finding
        if not is_first:
            detail = (
                f"no cause explains {counted(summary.outside, 'element')} that the others leave"
            )
            finding = replace(finding, detail=detail, evidence="")
        known = evidence.what_is_known(diagnosis)
        return findings.unexplained(finding, sampled.problem, diagnosis.tried, known)

    best, *others = diagnosis.explanations
    model, tally = best.hypothesis, best.confirmation
    if tally is None and not model.reads_output:
        tally = weighing.replay_share(sampled.problem, model)
    detail = model.detail + f", but only at {diagnosis.region}" * bool(diagnosis.region)
    if not is_of_values:
        detail = f"{'for the indices,' if check.outside else 'the values are right, but'} {detail}"
    after_fix, outlook = _after_fix(plan)
    fault = FAULTS[str(model.cause)]
    fix = model.fix or fault.advice(sampled.working, case._is_traced)
    return replace(
        finding,
        verdict=fault.verdict,
        cause=model.cause,
        detail=detail,
        support=evidence.support_for(diagnosis),
        # A formula that reads the output would reproduce it trivially.
        replay=healthy.replay if tally is None else tally.replay,
        evidence=evidence.evidence_for(diagnosis, healthy),
        fix=f"{fix} {outlook}".strip(),
        max_ulp_after_fix=after_fix,
        alternatives=tuple(
            Alternative(str(e.hypothesis.cause), e.hypothesis.detail) for e in others
        ),
        _is_fingerprint=bool(model.fingerprint),
        _model=finding._model if tally is None or not models_the_output else model,
    )


def _after_fix(plan: Plan) -> tuple[float | None, str]:
    """The largest error of a healthy kernel on these inputs, and the sentence that says so."""
    whole = plan.problem.but(formula=plan.strict)
    problem = weighing.portion(whole, _FIXED_ELEMENTS)
    if math.prod(problem.output_shape) > _LARGEST_FIXED_OUTPUT:
        return None, ""
    is_ordered = problem.is_quick_in_order and problem.row_length <= LONGEST_WHOLE_ROW
    order = Order(256) if is_ordered else None
    model = problem.but(formula=accumulated(problem.formula, order))
    fixed = summarise_problem(problem.but(actual=replay(model)))
    if fixed.outside:  # the working precision lacks the range, so a fix must add some
        fixed = summarise_problem(problem.but(actual=replay(model.but(working=FLOAT64))))
    if fixed.outside:
        return None, ""
    worst = abs(fixed.worst[0].ulps) if fixed.worst else 0.0
    if not worst:
        return worst, "The output would then be exact."
    scope = "" if problem is whole else " on a sample of rows"
    if worst > _PLAINLY_SMALL:  # only where terms cancel, and then for every correct kernel
        return worst, f"A model of the mended kernel is within the budget{scope}."
    right = share(fixed.correctly_rounded / (fixed.size - fixed.unjudged))
    return worst, (
        f"A model of the mended kernel is{scope} at most {amount(worst)} ULP off, "
        f"and {right} correctly rounded."
    )
