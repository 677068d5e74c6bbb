"""From a case to a finding: the order of an investigation."""

import time
from dataclasses import replace

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._case.owning import keep, on_copies
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation

_PASSES_ALLOWED = 8  # a huge case gets the time of this many checks, if that is more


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
    from numtoolkit._search.mistracing import without_false_blame
    from numtoolkit._tolerance.audit import Auditor
    from numtoolkit._tolerance.expected import review_expected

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
