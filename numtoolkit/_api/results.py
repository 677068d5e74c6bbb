"""The public result classes: the analysis's data, with ways to show it."""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from numtoolkit._analysis.check import Judgement
from numtoolkit._analysis.comparison import Errors
from numtoolkit._analysis.finding import Finding

Public = TypeVar("Public")


def promote(result: Any, public: type[Public]) -> Public:
    """The same data, as its public subclass."""
    return public(**{field.name: getattr(result, field.name) for field in fields(result)})


class Comparison(Errors):
    """How far a tensor is from its reference, in ULPs of its own type."""


@dataclass(frozen=True, eq=False, repr=False)
class Check(Judgement):
    """Whether every element is within its error budget: `passed`, and the `comparison`."""

    comparison: Comparison

    @classmethod
    def _of(cls, judgement: Judgement) -> "Check":
        return promote(
            replace(judgement, comparison=promote(judgement.comparison, Comparison)), cls
        )


class Investigation(Finding):
    """A verdict, its cause, the evidence and the fix."""

    @classmethod
    def _of(cls, finding: Finding) -> "Investigation":
        return promote(replace(finding, _judgement=Check._of(finding._judgement)), cls)
