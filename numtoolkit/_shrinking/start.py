"""Before shrinking: whether the case fails, why, and whether it does so every time."""

import functools
from dataclasses import dataclass
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, require_kernel, with_output_of
from numtoolkit._importers.tracing import named_leaves
from numtoolkit._measure.check import check_case
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.investigate import investigate_case
from numtoolkit._shrinking.candidate import bits_of

REPEATS = 3  # runs of the original, and of each candidate if those differ
_ROOM_FOR_TIES = 100  # calls; a smaller budget spends none on telling two causes apart


@dataclass(frozen=True)
class Start:
    finding: Investigation
    calls: int = 0
    varies: bool = False  # whether the kernel gave different bits for the same input


def start_live(case: Case, kernel: Kernel, known: Investigation | None, most_calls: int) -> Start:
    """`known` is used if it is about one of the kernel's outputs. Otherwise one that fails is."""
    calls = 0

    @functools.wraps(require_kernel(kernel), updated=())
    def counted(**arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        return kernel(**arguments)

    runs = (with_output_of(counted, case) for _ in range(min(REPEATS, most_calls)))
    distinct = {_output_bits(run): run for run in runs}
    varies = len(distinct) > 1
    if known is None or known.cause is None or _output_bits(known.case) not in distinct:
        worst = min(distinct.values(), key=lambda run: varies and check_case(run).passed)
        settles_ties = most_calls >= _ROOM_FOR_TIES and not varies
        known = investigate_case(worst, counted if settles_ties else None, None)
    return Start(known, calls, varies)


def _output_bits(case: Case) -> tuple[bytes, ...]:
    written = case.actual if case.destination is None else case.destination.after
    return tuple(bits_of(tensor).tobytes() for _, tensor in named_leaves((written, case.indices)))


def nothing_to_bisect(case: Case, finding: Investigation, kernel: Kernel | None) -> str:
    if finding.verdict == "inconclusive":
        return f"{finding.case} shows no cause to bisect for: {finding.detail}. {finding.fix}"
    refusal = f"{finding.case} does not fail, so there is nothing to bisect: its error is rounding."
    if kernel is None and case.actual is None:
        return f"{refusal} It has no `actual`, so the package's own kernel ran. Pass yours."
    if kernel is not None and case.actual is not None and not check_case(case):
        return (
            f"The kernel does not fail on {case}, although the case's own `actual` does. Check "
            "that it is the same build and device, or leave the kernel out to bisect the dump."
        )
    return f"{refusal} If a test rejects it, nt.investigate audits that test's tolerance."
