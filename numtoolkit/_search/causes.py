"""From a check to findings: one for each cause in each output, in the user's terms."""

import logging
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
from numtoolkit._faults import FAULTS, stray_write
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph import build
from numtoolkit._graph.nodes import constant, walk
from numtoolkit._graph.program import INDICES
from numtoolkit._hypotheses.forms import Form
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._importers.tracing import own_outputs
from numtoolkit._measure.check import check_case, check_instead, stray_addresses
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search import evidence, units
from numtoolkit._search.diagnosis import diagnose, diagnose_everything
from numtoolkit._search.findings import about, is_allowed
from numtoolkit._search.score import LEFT_OVER, Trial, model_of
from numtoolkit._search.search import Request
from numtoolkit._wording import counted

_LOG = logging.getLogger(__name__)
DEFAULT_SECONDS = 20.0
_LARGEST_PROBE = 1 << 24  # elements of an input, for running the kernel on others like it
_MOST_RUN = 1 << 28  # elements over all nodes, each of which the library may hold whole
_FEWEST_SECONDS = 3.0  # to tell the function's own rounding from a difference
_OWN_ROUNDING = ("intermediate_overflow", "flush_to_zero")  # beside all that is `imprecise`


def findings_of(
    check: Check, kernel: Kernel | None, seconds: float, explains: bool
) -> list[Investigation]:
    """Return a finding for each cause, or one that says how well a healthy kernel fits."""
    found = _without_false_blame(check, _searched(check, kernel, seconds, explains), seconds)
    return [*_seen_directly(check), *found]


def _seen_directly(check: Check) -> Iterator[Investigation]:
    if (destination := check.case.destination) is not None and check.stray_writes:
        written = np.zeros(destination.after.size, bool)
        destination._view(written)[...] = True
        inside = "" if check.outside else " The values inside the view are right."
        yield Investigation(
            stray_write.FAULT.verdict,
            stray_write.FAULT.cause,
            stray_write.describe(stray_addresses(check.case), written),
            support="fits",
            evidence=f"Seen directly, by comparing the buffer's bits before and after.{inside}",
            fix=stray_write.FAULT.fix,
            _check=check,
        )
    for name, detail in check._wrong_types.items():
        yield about(
            check._about(name),
            verdict="wrong",
            cause="wrong_format",
            detail=detail,
            support="fits",
            evidence="Seen directly, by comparing the types.",
            fix="Store the output in the function's type. If the kernel's type is meant, end the "
            "function with a cast to it.",
        )


def _searched(
    check: Check, kernel: Kernel | None, seconds: float, explains: bool
) -> list[Investigation]:
    request = _request(check.case, seconds)
    found: list[Investigation] = []
    causes: list[Trial] = []

    @np.errstate(all="ignore")
    def search(one: Check) -> list[Investigation]:
        return list(_findings_in(one, request, kernel, causes))

    for output in sorted(check._outputs, key=lambda name: name != check._output):
        one = check._about(output)
        is_suspect = one._own.outside or one._own.unit or not (found or check._has_errors)
        # A fault in the values is likely behind their indices' errors; an allowed one excuses none.
        is_excused = output == INDICES and any(f.cause and not is_allowed(f) for f in found)
        if is_suspect and not (is_excused or any(_covers(trial, one) for trial in causes)):
            found += units.find(one, search, explains)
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
    return _has_cause(check._about(output), causes)


@np.errstate(all="ignore")
def _has_cause(check: Check, causes: Collection[str]) -> bool:
    """Whether one of `causes` explains the check's output. The others are not tried."""
    own = check._own
    if own.unit is not None and own.unit.cause in causes:
        return True
    if not own.comparison.size or not (own.outside or own.comparison._problem.is_bounded):
        return False
    request = _request(check.case, DEFAULT_SECONDS).only(lambda fault: fault.cause in causes)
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
    if not summary.outside:
        _LOG.debug("No element fails, so a fault is tried only under a bound, if errors are odd.")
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


# Ties, which a live kernel may settle.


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
        return probe.passed or _has_cause(probe, [trial.fault.cause])
    model = trial.model.but(inputs=problem.inputs)
    tally = Replay(model, problem, trial.hypothesis.reads_unknown_memory).tally()
    return tally.unexplained <= LEFT_OVER * probe._own.outside


# A truth that was traced wrongly.


def _without_false_blame(
    check: Check, found: list[Investigation], seconds: float
) -> list[Investigation]:
    """Return the faults of outputs whose truth holds, or else a finding that says it does not."""
    faults = [one for one in found if one.cause is not None]
    blamed = [name for name in check._outputs if any(f._check._output == name for f in faults)]
    own = _own_outputs(check.case) if check.outside and blamed else {}
    far = {n: how for n in blamed if n in own and (how := _how_far(check.case, n, own[n], seconds))}
    if not far:
        return found
    name, how = next(iter(far.items()))
    detail = (
        f"the function's own {f'output `{name}`' if name else 'result'} is far from the truth "
        "that was traced from it, so the kernel cannot be judged by that truth"
    )
    if rest := [one for one in faults if one._check._output not in far]:
        return [replace(one, observations=(*one.observations, f"Also, {detail}.")) for one in rest]
    seen = f"The function was run on copies of the inputs, and {how}."
    fix = (
        "Look for a step that acts otherwise when traced, such as a test of an array's type, "
        "or for state that has changed since the case was made. If there is none, numtoolkit has "
        "misread the function: write it in plainer operations, and please report it."
    )
    doubted = check._about(name)
    return [about(doubted, verdict="inconclusive", detail=detail, evidence=seen, fix=fix)]


def _own_outputs(case: Case, widened: bool = False) -> dict[str, np.ndarray]:
    """Return none if there is no code, if it is too large to run, or if it fails."""
    if not (case._is_function and case._has_code):
        return {}
    if sum(node.size for node in case._program.nodes if node.kind != "permute") > _MOST_RUN:
        return {}
    try:
        inputs = {name: np.array(native(tensor)) for name, tensor in case.inputs.items()}
        if widened:
            narrow = (n for n, t in inputs.items() if format_of(t.dtype) in (FLOAT16, BFLOAT16))
            inputs |= {name: inputs[name].astype(np.float32) for name in narrow}
        return own_outputs(str(case._function._library), replace(case._trace.call, inputs=inputs))
    except (Exception, SystemExit):  # the finding stands without this second opinion
        return {}


def _how_far(case: Case, name: str, own: np.ndarray, seconds: float) -> str | None:
    """Return how the function's own output differs, unless its rounding accounts for that."""
    if own.shape != (traced := case._program.outputs[name].shape):
        return f"gave the shape {own.shape} for {traced}"
    if not (check := check_instead(case, {name: own})).outside:
        return None
    # A long sum in 16 bits can lose every digit, and in ways that the search cannot name.
    if any(n.op in ("sum", "dot") for n in walk([case._program.outputs[name]])):
        wide = _own_outputs(case, widened=True).get(name, own)
        with np.errstate(all="ignore"):
            wide = wide.astype(own.dtype)
        if wide.shape == traced and not check_instead(case, {name: wide}).outside:
            return None
    found = _searched(check, None, max(seconds, _FEWEST_SECONDS), explains=False)
    if all(f.verdict in ("rounding", "imprecise") or f.cause in _OWN_ROUNDING for f in found):
        return None
    elements = f"{check.outside:,} of {counted(own.size, 'element')}"
    return f"is itself outside the error budget at {elements}"
