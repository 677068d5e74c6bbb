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
from numtoolkit._search.findings import asides, gravest

_PASSES_ALLOWED = 8  # a huge case gets the time of this many checks, if that is more


def investigate_case(
    case: Case, kernel: Kernel | None, seconds: float | None, explains: bool = True
) -> Investigation:
    """Unless it `explains` a healthy output too, it spends nothing on naming the hardware."""
    # Importing every fault takes longer than a passing test does.
    from numtoolkit._search.causes import DEFAULT_SECONDS, findings_of
    from numtoolkit._tolerance.audit import Auditor, review_expected

    with on_copies(case):
        started = time.monotonic()
        check = check_case(case)
        if seconds is None:
            seconds = max(DEFAULT_SECONDS, _PASSES_ALLOWED * (time.monotonic() - started))
        finding = gravest(check, findings_of(check, kernel, seconds, explains))
        if finding._check._output == INDICES:  # its figures, and the test's, are about the values
            finding = replace(finding, _check=finding._check._about(SINGLE))
        output, tolerance = finding._check._output, case.tolerance
        if not (finding.verdict == "inconclusive" and check.outside):  # or the truth is in doubt
            audit = None if tolerance is None else Auditor(case, output).audit(tolerance)
            finding = replace(finding, expected=review_expected(check._about(output)), audit=audit)
        notes = (*finding.observations, *asides(finding, seconds))
        if finding.verdict != "rounding":
            keep(finding.case)
    return replace(finding, observations=notes, _kernel=kernel)


def check_allowing(case: Case) -> Check:
    """Return the check. Only a search can tell whether `allow` covers the whole error."""
    check = check_case(case)
    return investigate_case(case, None, None, False)._check if case.allow and not check else check
