"""Bisect a failing case."""

from numtoolkit._api.judging import require_case
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._engine.progress import progress_bar
from numtoolkit._limits import checked_count, checked_seconds
from numtoolkit._process import interruptible
from numtoolkit._results.bisection import Bisection, Cut
from numtoolkit._shrinking.search import shrink


@interruptible
def bisect(
    case: Case,
    kernel: Kernel | None = None,
    *,
    calls: int = 1000,
    seconds: float = 300.0,
    progress: bool = True,
) -> Bisection:
    """Shrink a failing case to the smallest input found that fails for the same cause.

    Without a `kernel`, the failing row is cut from the dump, and then shrunk against the model
    that replays it. When `calls` or `seconds` run out, or on an interrupt, the best so far is kept.
    """
    calls, seconds = checked_count("calls", calls), checked_seconds(seconds)
    with progress_bar(progress, calls, "call") as bar:

        def show(step: Cut) -> None:
            left = f"{step.elements:,} elements, {step.nonzero:,} non-zero"
            bar.set_postfix_str(left, refresh=False)
            bar.update(step.calls - bar.n)

        return shrink(require_case(case), kernel, calls=calls, seconds=seconds, on_step=show)
