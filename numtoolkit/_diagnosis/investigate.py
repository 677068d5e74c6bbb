"""From a case to a finding."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.live import Kernel
from numtoolkit._case.plan import Plan
from numtoolkit._diagnosis import evidence, ties, weighing
from numtoolkit._diagnosis.diagnosis import (
    DEFAULT_SECONDS,
    Diagnosis,
    diagnose,
    earlier_contents,
    subject_of,
)
from numtoolkit._engine.host.passes import replay
from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.summary import Summary
from numtoolkit._faults import FAULTS, stray_write
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._hypotheses.fault import WORKING
from numtoolkit._hypotheses.sampled_rows import LONGEST_WHOLE_ROW
from numtoolkit._measure.check import check_case, stray_addresses
from numtoolkit._program.order import Order
from numtoolkit._program.rewrites import accumulated
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Alternative, Investigation, Verdict
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._tolerance.expected import review_expected
from numtoolkit._wording import amount, counted, share

_PASSES_ALLOWED = 8  # a huge case gets the time of this many checks, if that is more
_FIXED_ELEMENTS = 1 << 20
_LARGEST_FIXED_OUTPUT = 1 << 24


def investigate_case(case: Case, kernel: Kernel | None, seconds: float | None) -> Investigation:
    started = time.monotonic()
    check = check_case(case)
    if seconds is None:
        seconds = max(DEFAULT_SECONDS, _PASSES_ALLOWED * (time.monotonic() - started))
    finding = _plain(check)
    plan, summary = subject_of(check)
    if summary.size > summary.unjudged:
        before, favoured = earlier_contents(case, plan), case.origin.get("bisected_for")
        diagnosis = diagnose(plan, summary, seconds, before, favoured=favoured)
        finding = _diagnosed(finding, plan, diagnosis, kernel, seconds)
    if check.stray_writes:
        assert case.destination is not None
        finding = _with_stray_writes(finding, case.destination)
    return replace(
        finding,
        observations=(*finding.observations, *_asides(check)),
        expected=None if case.expected is None else review_expected(check, case.expected),
        _kernel=kernel,
        audit=None if case.tolerance is None else Auditor(case).audit(case.tolerance),
    )


def _plain(check: Check) -> Investigation:
    """The finding for an output with nothing wrong and nothing to replay."""
    return Investigation(
        verdict="rounding",
        cause=None,
        detail=check._headline(),
        support=None,
        replay=1.0,
        healthy_replay=1.0,
        evidence="There is nothing to replay.",
        fix=None,
        max_ulp_after_fix=None,
        alternatives=(),
        observations=(),
        timed_out=False,
        expected=None,
        audit=None,
        _check=check,
        _model=None,
    )


def _diagnosed(
    finding: Investigation, plan: Plan, diagnosis: Diagnosis, kernel: Kernel | None, seconds: float
) -> Investigation:
    case, sampled, summary = finding.case, diagnosis.sampled, diagnosis.sampled.summary
    is_of_values = plan is case._plan
    models_the_output = is_of_values and not diagnosis.region
    notes: list[str] = []
    if kernel is not None and not diagnosis.region:
        settled, notes = ties.settle(case, diagnosis.explanations, kernel)
        diagnosis = replace(diagnosis, explanations=settled)
    causes = [explanation.hypothesis.cause for explanation in diagnosis.explanations]
    if len(causes) > 1 and causes[0] == case.origin.get("bisected_for"):
        notes.append(f"The larger case that this was cut from showed {causes[0]}.")
    if diagnosis.timed_out:
        notes.append(
            f"The search ran out of its {seconds:.3g} s, so some causes were not tried. "
            "Pass a larger `seconds`, or bisect the case first."
        )
    if summary.outside and all(FAULTS[str(c)].verdict == "imprecise" for c in causes[:1]):
        notes += evidence.how_unlikely(
            sampled, bool(causes) and evidence.support_for(diagnosis) == "replayed"
        )
    healthy = weighing.replay_share(sampled.problem, diagnosis.healthy)
    finding = replace(
        finding,
        replay=healthy.replay,
        healthy_replay=healthy.replay,
        evidence=evidence.healthy_evidence(healthy, summary.size),
        observations=tuple(notes),
        timed_out=diagnosis.timed_out,
        _model=diagnosis.healthy if models_the_output else None,
    )
    if not diagnosis.explanations:
        errors = finding.comparison if is_of_values else finding._check._indices
        assert errors is not None
        return _unexplained(finding, diagnosis, errors) if summary.outside else finding

    best, *others = diagnosis.explanations
    model, tally = best.hypothesis, best.confirmation
    if tally is None and not model.reads_output:
        tally = weighing.replay_share(sampled.problem, model)
    detail = model.detail + f", but only at {diagnosis.region}" * bool(diagnosis.region)
    after_fix, outlook = _after_fix(plan)
    return replace(
        finding,
        verdict=FAULTS[str(model.cause)].verdict,
        cause=model.cause,
        detail=detail if is_of_values else f"the values are right, but {detail}",
        support=evidence.support_for(diagnosis),
        # A formula that reads the output would reproduce it trivially.
        replay=healthy.replay if tally is None else tally.replay,
        evidence=evidence.evidence_for(diagnosis, healthy),
        fix=f"{model.fix.replace(WORKING, sampled.working.name)} {outlook}".strip(),
        max_ulp_after_fix=after_fix,
        alternatives=tuple(
            Alternative(str(e.hypothesis.cause), e.hypothesis.detail) for e in others
        ),
        _model=finding._model if tally is None or not models_the_output else model,
    )


def _unexplained(finding: Investigation, diagnosis: Diagnosis, errors: Comparison) -> Investigation:
    return replace(
        finding,
        verdict=_by_size(diagnosis.sampled.summary, diagnosis.sampled.output.epsilon, errors),
        cause="unexplained",
        evidence=f"None of {counted(diagnosis.tried, 'model')} fits. {finding.evidence}",
        fix="Bisect the case with the live kernel: the smallest failing input often shows why.",
        observations=(*evidence.what_is_known(diagnosis, errors), *finding.observations),
    )


def _by_size(summary: Summary, epsilon: float, errors: Comparison) -> Verdict:
    """Imprecise while half the digits are right. A wrong index has no digits to be right in."""
    is_small = summary.error_norm < math.sqrt(epsilon) * summary.reference_norm
    is_finite = not summary.histogram[-1]
    return (
        "imprecise" if is_small and is_finite and not errors._problem.returns_indices else "wrong"
    )


def _after_fix(plan: Plan) -> tuple[float | None, str]:
    """The largest error of a healthy kernel on these inputs, and the sentence that says so."""
    whole = plan.problem.but(formula=plan.strict)
    problem = weighing.portion(whole, _FIXED_ELEMENTS)
    if math.prod(problem.output_shape) > _LARGEST_FIXED_OUTPUT:
        return None, ""
    is_ordered = not plan.problem.is_matrix_product and problem.row_length <= LONGEST_WHOLE_ROW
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
    right = share(fixed.correctly_rounded / (fixed.size - fixed.unjudged))
    return worst, (
        f"A model of the mended kernel is{scope} at most {amount(worst)} ULP off, "
        f"and {right} correctly rounded."
    )


def _with_stray_writes(finding: Investigation, destination: Destination) -> Investigation:
    written = np.zeros(destination.after.size, bool)
    destination._view(written)[...] = True
    inside = "The values inside the view are right."
    if finding.cause is not None:
        inside = f"Inside the view there is also {finding.cause}: {finding.detail}."
    return replace(
        finding,
        verdict=stray_write.FAULT.verdict,
        cause=stray_write.FAULT.cause,
        detail=stray_write.describe(stray_addresses(destination), written),
        support="fits",
        evidence=f"Seen directly, by comparing the buffer's bits before and after. {inside}",
        fix=stray_write.FAULT.fix,
        alternatives=(),
    )


def _asides(check: Check) -> Iterator[str]:
    case, errors = check.case, check.comparison
    if check.outside and check.wrong_indices:
        yield f"The indices are wrong too, in {check.wrong_indices:,} of {errors.size:,}."
    if errors.unjudged:
        yield (
            f"Not judged: {counted(errors.unjudged, 'element')} whose true value {errors.dtype} "
            "cannot hold. To require saturation, pass clamp=True."
        )
    if printed := list(case._plan.problem.uncertainty):
        if case._plan.problem.working is FLOAT64:
            yield "Text with no dtype is read as float64. For another, give nt.load `dtype=`."
        yield (
            f"The printed digits of {' and '.join(printed)} do not pin down the bits, so the "
            "budget was widened, and a small fault could hide in it. A binary dump would tell."
        )
