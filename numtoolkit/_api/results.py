"""The public result classes: the analysis's data, with ways to show it.

Drawing code is imported on first use, so that a test which only asserts never pays for it.
"""

import os
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

from numtoolkit._analysis.builds import Change
from numtoolkit._analysis.check import Judgement
from numtoolkit._analysis.comparison import Errors
from numtoolkit._analysis.finding import Finding
from numtoolkit._case.live import Kernel

if TYPE_CHECKING:
    from ipywidgets import Widget

Public = TypeVar("Public")


def promote(result: Any, public: type[Public], **more: Any) -> Public:
    """The same data, as its public subclass."""
    return public(**{field.name: getattr(result, field.name) for field in fields(result)} | more)


class Comparison(Errors):
    """How far a tensor is from its reference, in ULPs of its own type."""

    def explore(self) -> "Widget":
        """A notebook widget to zoom into the errors and read single elements."""
        from numtoolkit._explorer.explorer import Explorer

        return Explorer(self)

    def save(self, path: str | os.PathLike[str], *, values: bool = True) -> None:
        """Write a report: .html, .md or .json. `values=False` leaves tensor values out."""
        from numtoolkit._report.saving import Contents, save_report

        save_report(Contents(self, values=values), path)

    def _repr_html_(self) -> str:
        from numtoolkit._report.notebook import comparison_card

        return comparison_card(self)


@dataclass(frozen=True, eq=False, repr=False)
class Check(Judgement):
    """Whether every element is within its error budget: `passed`, and the `comparison`."""

    comparison: Comparison

    @classmethod
    def _of(cls, judgement: Judgement) -> "Check":
        return promote(
            replace(judgement, comparison=promote(judgement.comparison, Comparison)), cls
        )

    def _repr_html_(self) -> str:
        from numtoolkit._report.notebook import check_card

        return check_card(self)


@dataclass(frozen=True, eq=False, repr=False)
class Investigation(Finding):
    """A verdict, its cause, the evidence and the fix."""

    _kernel: Kernel | None = field(default=None, kw_only=True)

    @classmethod
    def _of(cls, finding: Finding, kernel: Kernel | None = None) -> "Investigation":
        public = replace(finding, _judgement=Check._of(finding._judgement))
        return promote(public, cls, _kernel=kernel)

    def explore(self) -> "Widget":
        """A notebook widget to zoom into the errors, try tolerances and kernels, and bisect."""
        from numtoolkit._explorer.explorer import Explorer

        return Explorer(self.comparison, self, self._kernel)

    def save(self, path: str | os.PathLike[str], *, values: bool = True) -> None:
        """Write a report: .html, .md or .json. `values=False` leaves tensor values out.

        HTML and Markdown include a short bisection, which calls the live kernel if there is one.
        """
        from numtoolkit._report.saving import Contents, save_report

        save_report(Contents(self.comparison, self, self._kernel, values), path)

    def _repr_html_(self) -> str:
        from numtoolkit._report.notebook import finding_card

        return finding_card(self)


@dataclass(frozen=True, eq=False, repr=False)
class BuildComparison(Change):
    """Two builds' outputs for the same inputs: what `changed`, and each one's investigation."""

    before: Investigation
    after: Investigation

    @classmethod
    def _of(cls, change: Change) -> "BuildComparison":
        before, after = map(Investigation._of, (change.before, change.after))
        return promote(change, cls, before=before, after=after)

    def _repr_html_(self) -> str:
        from numtoolkit._report.notebook import change_card

        return change_card(self)
