"""From a check to findings: one for each cause in each output, in the user's terms."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._engine import boxes, passes
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.replaying import Replay, Tally
from numtoolkit._faults import FAULTS
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, Origin, constant
from numtoolkit._graph.numerics import Order
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._hypotheses import variants
from numtoolkit._hypotheses.choosing import portion
from numtoolkit._hypotheses.forms import Form
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._interpreters.variance import Level
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Alternative, Investigation
from numtoolkit._search import evidence, findings, ties, units
from numtoolkit._search.diagnosis import Diagnosis, Request, diagnose, diagnose_everything
from numtoolkit._search.score import Trial, model_of
from numtoolkit._wording import amount, counted, listing, share

DEFAULT_SECONDS = 20.0
_PLAINLY_SMALL = 4  # ULPs
_REPLAYED_ELEMENTS = 1 << 20  # for a figure that only describes


def find(
    check: Check, kernel: Kernel | None, seconds: float, explains: bool
) -> list[Investigation]:
    """Return a finding for each cause, or one that says how well a healthy kernel fits."""
    request = _request(check.case, time.monotonic() + seconds)
    found: list[Investigation] = []
    causes: list[Trial] = []

    def search(about: Check) -> list[Investigation]:
        with np.errstate(all="ignore"):
            return list(_findings_in(about, request, kernel, causes))

    for output in sorted(check._outputs, key=lambda name: name != check._output):
        about = check._about(output)
        is_suspect = about._own.outside or about._own.unit or not (found or check._has_errors)
        # A fault in the values is likely behind their indices' errors; an allowed one excuses none.
        is_excused = output == INDICES and any(
            f.cause and not findings.is_allowed(f) for f in found
        )
        if is_suspect and not (is_excused or any(_covers(trial, about) for trial in causes)):
            found += units.find(about, search, explains)
    return found


def shows_again(finding: Investigation, check: Check, output: str) -> bool:
    """Whether an output of another case has the finding's cause, or one that tied with it."""
    if finding.cause == "stray_write":
        return bool(check.stray_writes)
    if output in finding._check._wrong_types:
        return output in check._wrong_types
    if finding.cause == "unexplained":
        return bool(check._outputs[output].outside)
    causes = [str(finding.cause), *(other.cause for other in finding.alternatives)]
    return has_cause(check._about(output), causes)


def has_cause(check: Check, causes: Collection[str]) -> bool:
    """Whether one of `causes` explains the check's output. The others are not tried."""
    own = check._own
    if own.unit is not None and own.unit.cause in causes:
        return True
    if not own.comparison.size or not (own.outside or own.comparison._problem.is_bounded):
        return False
    request = replace(_request(check.case, time.monotonic() + DEFAULT_SECONDS), trusting=True)
    with np.errstate(all="ignore"):
        return bool(
            diagnose(_sample(check), request.only(lambda f: f.cause in causes)).explanations
        )


def _request(case: Case, deadline: float) -> Request:
    favoured = (*case.allow, *filter(None, [case._bisected_for]))
    return Request(list(FAULTS.values()), deadline, favoured)


def _sample(check: Check) -> Sample:
    case, errors = check.case, check.comparison
    forms, before = [], None
    if check._output != INDICES:
        forms = [Form(*form) for form in case._other_forms]
        before = _earlier_contents(case, errors._problem)
    return Sample(errors._problem, errors._summary, errors.shape, forms, before)


def _earlier_contents(case: Case, problem: Problem) -> Node | None:
    """Return what the output's buffer held before the kernel ran, if the case knows."""
    view = case.destination
    held = case.inputs.get("prior") if view is None else view._view(view.before)
    if held is None or held.size != problem.root.size:
        return None
    return build.reshape(constant(held), problem.shape)


def _covers(trial: Trial, check: Check) -> bool:
    """Whether a cause that was found in one output accounts for this one too."""
    problem, hypothesis = check.comparison._problem, trial.hypothesis
    if hypothesis.store or hypothesis.actual or hypothesis.edits.keys().isdisjoint(problem.nodes):
        return False
    model = model_of(problem, trial.fault, hypothesis)
    if hypothesis.fingerprint:
        return not passes.summarise_problem(model).outside
    return not Replay(model, problem, hypothesis.reads_unknown_memory).tally(most=0).unexplained


def _findings_in(
    check: Check, request: Request, kernel: Kernel | None, causes: list[Trial]
) -> Iterator[Investigation]:
    summary, problem = check.comparison._summary, check.comparison._problem
    if not (summary.outside or problem.is_bounded):
        yield _within_a_level(check)
        return
    if summary.size == summary.unjudged:
        return
    for place, diagnosis in enumerate(diagnose_everything(_sample(check), request)):
        notes = (
            [*_about_outputs(check), *_about_opaque_steps(check.case)] if summary.outside else []
        )
        if kernel is not None and not (place or diagnosis.region):
            settled, said = ties.settle(check, diagnosis.explanations, kernel, has_cause)
            diagnosis, notes = replace(diagnosis, explanations=settled), [*said, *notes]
        causes += [one.trial for one in diagnosis.explanations[:1]]
        finding = _worded(check, diagnosis, is_first=not place)
        yield replace(finding, observations=(*notes, *finding.observations))


def _within_a_level(check: Check) -> Investigation:
    problem, outputs = check.comparison._problem, check._outputs.values()
    kernel = {
        Level.WORKING: f"works in {problem.working} throughout",
        Level.OPERANDS: f"rounds only the operands of its products to {problem.storage}",
        Level.SCALED_OPERANDS: f"rounds a product's operands to {problem.storage}, once scaled",
        Level.DECLARED: "rounds to a narrow type wherever your reference does",
    }[max(one.level for one in outputs)]
    size = sum(one.comparison.size for one in outputs)
    exact = sum(one.comparison.correctly_rounded * one.comparison.size for one in outputs)
    return replace(
        findings.plain(check),
        observations=tuple(_about_opaque_steps(check.case)),
        evidence=f"This is consistent with a kernel that {kernel}.",
        replay=exact / size if size else 1.0,
        healthy_replay=exact / size if size else 1.0,
        output=_output_name(check),
    )


def _output_name(check: Check) -> str | None:
    return None if check._output in (SINGLE, INDICES) else check._output


def _replayed(sample: Sample, model: Problem) -> Tally:
    """Return the bits that a model reproduces, of a portion of a large output."""
    if sample.rows is None and model.root is sample.root:
        return Tally(sample.summary.size, sample.summary.correctly_rounded, sample.summary.unjudged)
    box = sample.region or portion(model, _REPLAYED_ELEMENTS)
    return Replay(model, sample.problem).tally(box, negligible=1.0)


def _worded(check: Check, diagnosis: Diagnosis, is_first: bool) -> Investigation:
    sample, summary = diagnosis.sample, diagnosis.sample.summary
    models_the_output = check._output != INDICES and is_first and not diagnosis.region
    healthy_model = sample.problem.but(root=diagnosis.healthy)
    healthy = _replayed(sample, healthy_model)
    finding = replace(
        findings.plain(check),
        replay=healthy.replay,
        healthy_replay=healthy.replay,
        evidence=evidence.healthy_evidence(healthy, summary.size),
        observations=tuple(_caveats(check.case, diagnosis, is_first)),
        timed_out=diagnosis.timed_out,
        output=_output_name(check),
        _model=healthy_model if models_the_output and sample.rows else None,
    )
    if diagnosis.explanations:
        return _named(finding, diagnosis, healthy, models_the_output)
    if not summary.outside:
        return finding
    if not is_first:
        detail = f"no cause explains {counted(summary.outside, 'element')} that the others leave"
        finding = replace(finding, detail=detail, evidence="")
    elif len(check.case._values) > 1:
        elements = f"{summary.outside:,} of {counted(summary.size, 'element')}"
        where = _label(check.case, check._output)
        finding = replace(finding, detail=f"{elements} of {where} outside the error budget")
    known = evidence.what_is_known(diagnosis)
    return findings.unexplained(finding, sample.problem, diagnosis.tried, known)


def _caveats(case: Case, diagnosis: Diagnosis, is_first: bool) -> Iterator[str]:
    faults = [explanation.trial.fault for explanation in diagnosis.explanations]
    if len(faults) > 1 and faults[0].cause == case._bisected_for:
        yield f"The larger case that this was cut from showed {faults[0].cause}."
    is_slight = all(fault.verdict == "imprecise" for fault in faults[:1])
    if is_first and diagnosis.sample.summary.outside and is_slight:
        is_replayed = bool(faults) and evidence.support_for(diagnosis) == "replayed"
        yield from evidence.how_unlikely(diagnosis.sample, is_replayed)


def _named(
    finding: Investigation, diagnosis: Diagnosis, healthy: Tally, models_the_output: bool
) -> Investigation:
    check, sample = finding._check, diagnosis.sample
    best, *others = diagnosis.explanations
    trial, tally = best.trial, best.tally
    # A model that reads the output would reproduce it trivially.
    if tally is None and sample.rows and all(node.name != ACTUAL for node in trial.model.nodes):
        tally = _replayed(sample, trial.model)
    after_fix, outlook = _after_fix(sample)
    fix = trial.hypothesis.fix or trial.fault.advice(sample.working, check.case._is_function)
    return replace(
        finding,
        verdict=trial.fault.verdict,
        cause=trial.fault.cause,
        detail=_detail(check, trial, diagnosis.region),
        support=evidence.support_for(diagnosis),
        replay=healthy.replay if tally is None else tally.replay,
        evidence=evidence.evidence_for(diagnosis, healthy),
        fix=f"{fix} {outlook}".strip(),
        max_ulp_after_fix=after_fix,
        alternatives=tuple(
            Alternative(e.trial.fault.cause, _detail(check, e.trial)) for e in others
        ),
        step=trial.hypothesis.origin or _only_step(sample),
        _is_fingerprint=bool(trial.hypothesis.fingerprint),
        _model=trial.model if tally is not None and models_the_output else finding._model,
    )


def _detail(check: Check, trial: Trial, region: str = "") -> str:
    detail, origin = trial.hypothesis.detail, trial.hypothesis.origin
    detail += f", but only at {region}" if region else ""
    if origin and (origin.line or check.case._is_function):  # a formula's step is in the detail
        detail += f" ({origin})"
    if check._output == INDICES:
        return f"{'for the indices,' if check.outside else 'the values are right, but'} {detail}"
    is_one_of_several = len(check.case._values) > 1
    return f"in {_label(check.case, check._output)}, {detail}" if is_one_of_several else detail


def _only_step(sample: Sample) -> Origin | None:
    """A model of the whole graph can blame a step only if there is no other."""
    first, *others = {node.origin for node in sample.nodes if not node.is_stored} or {None}
    return None if others else first


def _label(case: Case, output: str) -> str:
    if case._is_backward:
        return f"the gradient of `{output}`"
    return "the output" if output == SINGLE else f"output `{output}`"


def _about_outputs(check: Check) -> Iterator[str]:
    outputs = {
        _label(check.case, name): check._outputs[name].outside for name in check.case._values
    }
    if len(outputs) > 1:
        wrong, right = ([n for n, count in outputs.items() if bool(count) == f] for f in (1, 0))
        yield f"Wrong: {listing(wrong)}." + (f" Right: {listing(right)}." if right else "")


def _about_opaque_steps(case: Case) -> Iterator[str]:
    if names := sorted({node.name for node in case._program.nodes if node.kind == "opaque"}):
        yield (
            f"There is no rule for {listing(names)}: the library computed it in float64, its "
            "budget comes from perturbing its inputs, and no cause is sought in or before it."
        )


def _after_fix(sample: Sample) -> tuple[float | None, str]:
    """Return the largest error of a healthy kernel on these inputs, and the sentence for it."""
    problem = sample.problem
    if not problem.is_bounded or not sample.has_whole_rows:
        return None, ""
    box = portion(problem, _REPLAYED_ELEMENTS)
    order = None if variants.adds_in_blocks(sample) else Order(256)
    model = problem.but(root=rewrites.accumulated(problem.root, order))
    fixed = passes.summarise_model(problem, model, box)
    if fixed.outside:  # the working precision lacks the range, so a fix must add some
        fixed = passes.summarise_model(problem, model.but(working=FLOAT64), box)
    if fixed.outside:
        return None, ""
    worst = abs(fixed.worst[0].ulps) if fixed.worst else 0.0
    if not worst:
        return worst, "The output would then be exact."
    scope = "" if boxes.lengths(box) == problem.shape else " on a sample of rows"
    if worst > _PLAINLY_SMALL:  # only where terms cancel, and then for every correct kernel
        return worst, f"A model of the mended kernel is within the budget{scope}."
    right = share(fixed.correctly_rounded / (fixed.size - fixed.unjudged))
    return worst, (
        f"A model of the mended kernel is{scope} at most {amount(worst)} ULP off, "
        f"and {right} correctly rounded."
    )
