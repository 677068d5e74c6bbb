"""Bisect a failing case."""

from numtoolkit._analysis.shrinking import Shrunk, Step, shrink
from numtoolkit._api.judging import require_case
from numtoolkit._api.limits import checked_count, checked_seconds, progress_bar
from numtoolkit._api.results import promote
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._errors import unknown


class Bisection(Shrunk):
    """The smallest failing `case` found, and how it was reached."""

    def reproducer(self, *, language: str = "python") -> str:
        """A pytest file that needs only NumPy, or with "cpp" its values as C++ initialisers."""
        from numtoolkit._analysis.reproducer import cpp_reproducer, python_reproducer

        if language not in ("python", "cpp"):
            raise unknown("language", language, ("python", "cpp"))
        if language == "cpp":
            return cpp_reproducer(self.case)
        return python_reproducer(self.case, self._kernel)

    def _repr_html_(self) -> str:
        from numtoolkit._report.display import card

        steps = [
            (f"{step.calls:,}", step.description, f"{step.elements:,}", f"{step.nonzero:,}")
            for step in self.steps
        ]
        table = [("calls", "step", "elements", "non-zero"), *steps] if steps else None
        return card(self._title(), sections=self._sections(), table=table)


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

        def show(step: Step) -> None:
            left = f"{step.elements:,} elements, {step.nonzero:,} non-zero"
            bar.set_postfix_str(left, refresh=False)
            bar.update(step.calls - bar.n)

        shrunk = shrink(require_case(case), kernel, calls=calls, seconds=seconds, on_step=show)
    return promote(shrunk, Bisection)
