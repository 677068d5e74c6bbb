"""From a case to a finding: the order of an investigation."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._case.owning import keep, on_copies
from numtoolkit._engine.tensors import native
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, format_of
from numtoolkit._graph.nodes import walk
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._importers.tracing import own_outputs
from numtoolkit._measure.check import check_case, check_instead
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search import causes
from numtoolkit._search.findings import about
from numtoolkit._wording import counted

_MOST_RUN = 1 << 28  # elements over all nodes, each of which the library may hold whole
_FEWEST_SECONDS = 3.0  # to tell the function's own rounding from a difference
_OWN_ROUNDING = ("intermediate_overflow", "flush_to_zero")  # beside all that is `imprecise`
_PASSES_ALLOWED = 8  # a huge case gets the time of this many checks, if that is more


def without_false_blame(
    check: Check, found: Sequence[Investigation], seconds: float
) -> list[Investigation]:
    """Return the faults of outputs whose truth holds, or else a finding that says it does not."""
    faults = [one for one in found if one.cause is not None]
    blamed = [name for name in check._outputs if any(f._check._output == name for f in faults)]
    own = _own_outputs(check.case) if check.outside and blamed else {}
    far = {n: how for n in blamed if n in own and (how := _how_far(check.case, n, own[n], seconds))}
    if not far:
        return list(found)
    name, how = next(iter(far.items()))
    detail = (
        f"the function's own {f'output `{name}`' if name else 'result'} is far from the truth "
        "that was traced from it, so the kernel cannot be judged by that truth"
    )
    if rest := [one for one in faults if one._check._output not in far]:
        return [replace(one, observations=(*one.observations, f"Also, {detail}.")) for one in rest]
    evidence = f"The function was run on copies of the inputs, and {how}."
    fix = (
        "Look for a step that acts otherwise when traced, such as a test of an array's type, "
        "or for state that has changed since the case was made. If there is none, numtoolkit has "
        "misread the function: write it in plainer operations, and please report it."
    )
    doubt = about(check._about(name), detail=detail, evidence=evidence, fix=fix)
    return [replace(doubt, verdict="inconclusive")]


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
    found = causes.find(check, None, max(seconds, _FEWEST_SECONDS), explains=False)
    if all(f.verdict in ("rounding", "imprecise") or f.cause in _OWN_ROUNDING for f in found):
        return None
    elements = f"{check.outside:,} of {counted(own.size, 'element')}"
    return f"is itself outside the error budget at {elements}"


def investigate_case(
    case: Case, kernel: Kernel | None, seconds: float | None, explains: bool = True
) -> Investigation:
    """Unless it `explains` a healthy output too, it spends nothing on naming the hardware."""
    with on_copies(case):
        finding = _investigated(case, kernel, seconds, explains)
        if finding.verdict != "rounding":
            keep(finding.case)
    return finding


def _investigated(
    case: Case, kernel: Kernel | None, seconds: float | None, explains: bool
) -> Investigation:
    # Importing every fault takes longer than a passing test does.
    from numtoolkit._search import causes, findings
    from numtoolkit._search.investigate import without_false_blame
    from numtoolkit._tolerance.audit import Auditor, review_expected

    started = time.monotonic()
    check = check_case(case)
    if seconds is None:
        seconds = max(causes.DEFAULT_SECONDS, _PASSES_ALLOWED * (time.monotonic() - started))

    found = without_false_blame(check, causes.find(check, kernel, seconds, explains), seconds)
    seen = [*findings.stray_writes(check), *findings.wrong_types(check)]
    finding = replace(findings.gravest(check, [*seen, *found]), _kernel=kernel)
    if finding._check._output == INDICES:  # its figures, and the test's, are about the values
        finding = replace(finding, _check=finding._check._about(SINGLE))
    about = check._about(finding._check._output)
    if not (finding.verdict == "inconclusive" and check.outside):  # or the truth is in doubt
        tolerance = case.tolerance
        audit = None if tolerance is None else Auditor(case, about._output).audit(tolerance)
        finding = replace(finding, expected=review_expected(about), audit=audit)
    return findings.finished(finding, seconds)


def check_allowing(case: Case) -> Check:
    """Return the check. Only a search can tell whether `allow` covers the whole error."""
    check = check_case(case)
    return investigate_case(case, None, None, False)._check if case.allow and not check else check
