"""From a case to a finding: the order of an investigation."""

import time
from collections.abc import Iterator
from dataclasses import replace

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._case.owning import keep, on_copies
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

    started = time.monotonic()
    check = check_case(case)
    if seconds is None:
        seconds = max(causes.DEFAULT_SECONDS, _PASSES_ALLOWED * (time.monotonic() - started))

    found = without_false_blame(check, causes.find(check, kernel, seconds, explains), seconds)
    finding = findings.gravest(check, [*findings.stray_writes(check), *_wrong_types(check), *found])
    if finding.verdict == "inconclusive" and check.outside:  # the truth is in doubt
        return findings.finished(replace(finding, _kernel=kernel), seconds)

    finding = _with_the_test_reviewed(finding, check._about(finding._check._output))
    finding = replace(finding, _kernel=kernel)
    return findings.finished(finding, seconds)


def _with_the_test_reviewed(finding: Investigation, check: Check) -> Investigation:
    if check._expected is not None:
        from numtoolkit._tolerance.expected import review_expected

        finding = replace(finding, expected=review_expected(check))
    if (tolerance := check.case.tolerance) is not None:
        from numtoolkit._tolerance.audit import Auditor

        finding = replace(finding, audit=Auditor(check.case, check._output).audit(tolerance))
    return finding


def _wrong_types(check: Check) -> Iterator[Investigation]:
    for name, detail in check._wrong_types.items():
        yield Investigation(
            "wrong",
            "wrong_format",
            detail,
            "fits",
            evidence="Seen directly, by comparing the types.",
            fix="Store the output in the function's type. If the kernel's type is meant, end the "
            "function with a cast to it.",
            output=name or None,
            _check=check._about(name),
        )


def check_allowing(case: Case) -> Check:
    """The check. Only a search can tell whether the causes in `allow` are the whole error."""
    check = check_case(case)
    return investigate_case(case, None, None, False)._check if case.allow and not check else check
