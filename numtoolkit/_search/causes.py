"""From a check to findings: one for each cause in each output, in the user's terms."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._engine import passes
from numtoolkit._engine.replaying import Replay
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._faults import FAULTS
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph import build
from numtoolkit._graph.nodes import constant
from numtoolkit._graph.program import INDICES
from numtoolkit._hypotheses.forms import Form
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search import evidence, findings, units
from numtoolkit._search.diagnosis import diagnose, diagnose_everything
from numtoolkit._search.score import LEFT_OVER, Trial, model_of
from numtoolkit._search.search import Request
from numtoolkit._wording import counted

DEFAULT_SECONDS = 20.0
_LARGEST_PROBE = 1 << 24  # elements of an input, for running the kernel on others like it


def find(
    check: Check, kernel: Kernel | None, seconds: float, explains: bool
) -> list[Investigation]:
    """Return a finding for each cause, or one that says how well a healthy kernel fits."""
    request = _request(check.case, seconds)
    found: list[Investigation] = []
    causes: list[Trial] = []

    def search(about: Check) -> list[Investigation]:
        with np.errstate(all="ignore"):
            return list(_findings_in(about, request, kernel, causes))

    for output in sorted(check._outputs, key=lambda name: name != check._output):
        about = check._about(output)
        is_suspect = about._own.outside or about._own.unit or not (found or check._has_errors)
        # A fault in the values is likely behind their indices' errors; an allowed one excuses none.
        faults = [f for f in found if f.cause and not findings.is_allowed(f)]
        is_excused = output == INDICES and faults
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
    request = _request(check.case, DEFAULT_SECONDS).only(lambda fault: fault.cause in causes)
    with np.errstate(all="ignore"):
        return diagnose(_sample(check), replace(request, trusting=True)).best is not None


def _request(case: Case, seconds: float) -> Request:
    favoured = (*case.allow, *filter(None, [case._bisected_for]))
    return Request(list(FAULTS.values()), time.monotonic() + seconds, favoured)


def _sample(check: Check) -> Sample:
    case, errors, problem = check.case, check.comparison, check.comparison._problem
    if check._output == INDICES:
        return Sample(problem, errors._summary, errors.shape)
    view, before = case.destination, None
    held = case.inputs.get("prior") if view is None else view._view(view.before)
    if held is not None and held.size == problem.root.size:
        before = build.reshape(constant(held), problem.shape)
    forms = [Form(*form) for form in case._other_forms]
    return Sample(problem, errors._summary, errors.shape, forms, before)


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
        yield evidence.within_a_level(check)
    elif summary.size > summary.unjudged:
        for place, diagnosis in enumerate(diagnose_everything(_sample(check), request)):
            notes = [*evidence.context(check)] if summary.outside else []
            is_small = all(tensor.size <= _LARGEST_PROBE for tensor in check.case.inputs.values())
            is_tied = diagnosis.explanations[1:] and not (place or diagnosis.region)
            if kernel is not None and is_tied and is_small:
                left, outcome = _settled(check, diagnosis.explanations, kernel)
                diagnosis, notes = replace(diagnosis, explanations=tuple(left)), [outcome, *notes]
            causes += diagnosis.explanations[:1]
            finding = evidence.finding_of(check, diagnosis, is_first=not place)
            yield replace(finding, observations=(*notes, *finding.observations))


def _settled(check: Check, tied: Sequence[Trial], kernel: Kernel) -> tuple[list[Trial], str]:
    """Return the tied causes that also predict the kernel on other inputs, and what to say."""
    left, calls = list(tied), 0
    for probe in _probes(check.case):
        try:
            checked = check_case(with_output_of(kernel, probe))._about(check._output)
        except InputError as error:
            return left, f"The kernel could not be used to settle the tie. {error}"
        left, calls = [t for t in left if _predicts(t, checked)] or left, calls + 1
        if len(left) == 1:
            break
    beaten = ", ".join(trial.fault.cause for trial in tied if trial not in left)
    outcome = f"ruled out {beaten}" if beaten else "did not settle the tie"
    return left, f"Running the kernel on {counted(calls, 'other input')} {outcome}."


def _probes(case: Case) -> Iterator[Case]:
    """The same shapes and types, since kernels choose their path by those, with other values."""
    rng = np.random.default_rng(0)

    def like(tensor: np.ndarray, values: np.ndarray) -> np.ndarray:
        fmt = format_of(tensor.dtype)
        return tensor if fmt.is_integer else encode(round_to(values, fmt, saturate=True), fmt)

    changes = (
        lambda x: rng.permutation(x.ravel()).reshape(x.shape),
        lambda x: like(x, -x.astype(float)),
        lambda x: like(x, np.asarray(rng.normal(size=x.shape))),
        lambda x: like(x, np.asarray(rng.uniform(0.5, 2, x.shape))),
        lambda x: like(x, np.asarray(rng.normal(size=x.shape) * 100)),
    )
    for change in changes * 2:
        inputs = {name: np.asarray(change(native(t))) for name, t in case.inputs.items()}
        yield case._replace(inputs=inputs, expected=None, tolerance=None)


def _predicts(trial: Trial, probe: Check) -> bool:
    """A model that holds no tensor of its own applies as it is to other inputs of these shapes."""
    problem = probe.comparison._problem
    is_own = all(leaf.kind == "input" or leaf.name for leaf in trial.model.leaves)
    if trial.tally is None or not is_own or probe.case._program.follows_values:
        return probe.passed or has_cause(probe, [trial.fault.cause])
    model = trial.model.but(inputs=problem.inputs)
    tally = Replay(model, problem, trial.hypothesis.reads_unknown_memory).tally()
    return tally.unexplained <= LEFT_OVER * probe._own.outside
