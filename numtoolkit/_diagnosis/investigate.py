"""From a case to a finding: the order of an investigation."""

import time
from dataclasses import replace
from functools import partial

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._diagnosis import causes, findings
from numtoolkit._diagnosis.diagnosis import DEFAULT_SECONDS
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._tolerance.expected import review_expected

_PASSES_ALLOWED = 8  # a huge case gets the time of this many checks, if that is more


def investigate_case(
    case: Case, kernel: Kernel | None, seconds: float | None, explains: bool = True
) -> Investigation:
    """Unless it `explains` a healthy output too, it spends nothing on naming the hardware."""
    started = time.monotonic()
    check = check_case(case)
    if seconds is None:
        seconds = max(DEFAULT_SECONDS, _PASSES_ALLOWED * (time.monotonic() - started))

    found = [*findings.stray_writes(check), *causes.find(case, check, kernel, seconds, explains)]
    finding = findings.gravest(check, found)

    about = check._about(finding._check._output)
    auditor = partial(Auditor, check.case, about._output)
    finding = replace(
        finding,
        expected=review_expected(about),
        audit=None if case.tolerance is None else auditor().audit(case.tolerance),
        _kernel=kernel,
    )
    return findings.finished(finding, seconds)


def check_allowing(case: Case) -> Check:
    """The check. Only a search can tell whether the causes in `allow` are the whole error."""
    check = check_case(case)
    return investigate_case(case, None, None, False)._check if case.allow and not check else check
