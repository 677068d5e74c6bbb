"""What `locate` found, as data and as text."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numtoolkit._case.case import Case
from numtoolkit._results import Explorable, Shown
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import as_json, counted, labelled_lines, listing, sentence

_MOST_LISTED = 8


class CallError(NamedTuple):
    """One call. Errors are relative to the norm of the true result."""

    name: str
    own: float
    carried: float  # against the reference's own run, and so with all that came before


def shown(name: str) -> str:
    return name or "(the model itself)"


@dataclass(frozen=True, eq=False, repr=False)
class Culprit(Shown):
    """A part at fault: its `name`, the `case` that shows it, and the `finding`.

    `about` is "output", "gradient", or the name of a weight that differs from the reference's.
    """

    __module__ = "numtoolkit"

    name: str
    case: Case
    about: str
    _kind: str
    _find: Callable[[], Investigation]

    @cached_property
    def finding(self) -> Investigation:
        return self._find()

    @property
    def _label(self) -> str:
        return shown(self.name) if self.about == "output" else f"{shown(self.name)}, {self.about}"

    def __repr__(self) -> str:
        return f"{self._label}\n{self.finding}"


@dataclass(frozen=True, eq=False, repr=False)
class Located(Explorable):
    """The `culprits` of a model, and each part's share of its final `error`."""

    __module__ = "numtoolkit"

    culprits: tuple[Culprit, ...]
    shares: dict[str, float]
    unjudged: dict[str, str]  # why, by name
    error: float | None  # of the output, relative to the norm of the reference's
    # For the largest shares in turn: the error left if this part and those before it were exact.
    remaining: dict[str, float]
    notes: tuple[str, ...]
    interrupted: bool
    _: KW_ONLY
    _title: str
    _rows: tuple[CallError, ...]
    _judged: int
    _sampled: int

    @property
    def _verdict(self) -> str:
        if self.culprits:
            return "failed"
        return "inconclusive" if self.unjudged or self.interrupted or not self._judged else "passed"

    def _headline(self) -> str:
        found = counted(len(self.culprits), "culprit") if self.culprits else "no culprit"
        skipped = f", {len(self.unjudged):,} not judged" if self.unjudged else ""
        stopped = ", and then interrupted" if self.interrupted else ""
        return f"{self._title}: {found} in {counted(self._judged, 'part')}{skipped}{stopped}"

    def _sections(self) -> Iterator[tuple[str, str]]:
        for culprit in self.culprits[:_MOST_LISTED]:
            found = culprit.finding
            yield "Culprit", f"`{culprit._label}`: {found._title()}. {sentence(found.detail)}"
        if rest := self.culprits[_MOST_LISTED:]:
            yield "Culprit", f"And {listing([f'`{one._label}`' for one in rest])}."
        yield from self._about_the_rest()

    def _about_the_rest(self, most: int | None = _MOST_LISTED) -> Iterator[tuple[str, str]]:
        if (off := self.error) == 0:
            yield "Error", "The output equals the reference's."
        elif off is not None and math.isfinite(off):
            said = f"The output is off by {off:.2g}, relative to the norm of the reference's."
            yield "Error", said
        elif off is not None:
            yield "Error", "The output has NaN or infinity where the reference's has none."
        for place, (name, error) in enumerate(self.remaining.items()):
            share = f"`{shown(name)}` gives {self.shares[name]:.0%}"
            which = "that too" if place else "it"
            yield "Shares", f"{share}. With {which} exact, about {error:.2g} would remain."
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.unjudged.items():
            by_reason.setdefault(reason, []).append(f"`{shown(name)}`")
        for reason, names in by_reason.items():
            yield "Unjudged", f"{listing(names, most or len(names))}: {reason}"
        for note in self.notes:
            yield "Note", note
        if self._sampled:
            sampled = counted(self._sampled, "large part")
            yield "Note", f"{sampled} passed on a sample, which held the elements furthest off."

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, with "nan", "inf" and "-inf" for what is not finite."""
        culprits = [
            {"name": one.name, "about": one.about, "finding": one.finding.to_dict()}
            for one in self.culprits
        ]
        return as_json(self, {"culprits": culprits})

    def __repr__(self) -> str:
        return "\n".join([self._headline(), "", *labelled_lines(self._sections())]).rstrip()
