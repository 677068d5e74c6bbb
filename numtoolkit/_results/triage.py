"""What a triage found, as data and as text."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numtoolkit._results import Shown
from numtoolkit._wording import aligned, as_json, counted

_WORST_FIRST = ("wrong", "imprecise", "convention", "inconclusive", "rounding")
_MOST_TITLES = 3


@dataclass(frozen=True)
class TriagedCase:
    file: str  # relative to the folder
    test: str | None  # the id that the pytest plugin recorded
    case: str  # the op with its types, shapes and parameters
    op: str
    verdict: str
    cause: str | None
    detail: str
    fix: str | None
    max_ulp: float
    report: str  # relative to the index page
    causes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Skipped:
    file: str
    reason: str


@dataclass(frozen=True)
class CaseGroup:
    op: str
    verdict: str
    cause: str | None
    cases: tuple[TriagedCase, ...]


def grouped(entries: list[TriagedCase], functions: dict[str, str]) -> tuple[CaseGroup, ...]:
    """Return the groups, worst and largest first. `functions` tells apart namesakes, by file."""
    members: dict[tuple[str, str, str, str | None], list[TriagedCase]] = {}
    for entry in sorted(entries, key=lambda entry: entry.file):
        key = functions[entry.file], entry.op, entry.verdict, entry.cause
        members.setdefault(key, []).append(entry)
    groups = [CaseGroup(*key[1:], tuple(cases)) for key, cases in members.items()]
    groups.sort(key=lambda g: (_WORST_FIRST.index(g.verdict), -len(g.cases), g.op, g.cause or ""))
    return tuple(groups)


@dataclass(frozen=True, repr=False)
class Triage(Shown):
    """`groups` of cases with one op and cause, the files `skipped`, and the `index` page."""

    __module__ = "numtoolkit"

    groups: tuple[CaseGroup, ...]
    skipped: tuple[Skipped, ...]
    reused: int  # findings that an earlier run had saved
    index: Path
    # By file: the finding's title, sections and reproducer, which the index page shows.
    _digests: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)

    @property
    def _counts(self) -> dict[str, int]:
        counts = Counter(case.verdict for group in self.groups for case in group.cases)
        return dict(counts + Counter(skipped=len(self.skipped)))

    def _headline(self) -> str:
        parts = ", ".join(f"{count:,} {word}" for word, count in self._counts.items())
        return f"{counted(sum(self._counts.values()), 'case')}: {parts}"

    def _caption(self, group: CaseGroup) -> str:
        """Return its cases' titles, since its cause may be one of a tie, or one of several."""
        known = (self._digests.get(case.file, {}) for case in group.cases)
        titles = Counter(digest.get("title", group.cause or "") for digest in known)
        if len(titles) == 1:
            return str(*titles)
        shown = [f"{title} ({count:,})" for title, count in titles.most_common(_MOST_TITLES)]
        return "; ".join([*shown, "…"] if len(titles) > _MOST_TITLES else shown)

    def _table(self) -> list[tuple[str, ...]]:
        rows = [(g.verdict, g.op, self._caption(g), f"{len(g.cases):,}") for g in self.groups]
        return [("verdict", "op", "cause", "cases"), *rows] if rows else []

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, as in index.json. An infinite error is the string "inf"."""
        return as_json({"counts": self._counts}, self, {"index": str(self.index)})

    def __repr__(self) -> str:
        skipped = "\n".join(f"Skipped {entry.file}: {entry.reason}" for entry in self.skipped)
        parts = (self._headline(), aligned(self._table()), skipped, f"Index: {self.index}")
        return "\n\n".join(filter(None, parts))
