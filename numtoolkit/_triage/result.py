"""What a triage found, as data, text and an index page."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from numtoolkit._results.comparison import RESULT_VERSION
from numtoolkit._wording import amount, counted, json_ready, sentence

_WORST_FIRST = ("wrong", "imprecise", "convention", "inconclusive", "rounding")
_MOST_TITLES = 3


@dataclass(frozen=True)
class Entry:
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
class Group:
    op: str
    verdict: str
    cause: str | None
    cases: tuple[Entry, ...]


def grouped(entries: list[Entry], functions: dict[str, str]) -> tuple[Group, ...]:
    """Return the groups. `functions` tells, by file, which ops of one name are the same."""
    members: dict[tuple[str, str, str, str | None], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.file):
        key = functions[entry.file], entry.op, entry.verdict, entry.cause
        members.setdefault(key, []).append(entry)
    groups = (Group(*key[1:], tuple(cases)) for key, cases in members.items())
    return tuple(sorted(groups, key=_rank))


def _rank(group: Group) -> tuple[int, int, str, str]:
    """The worst verdicts first, and among those the largest groups."""
    return _WORST_FIRST.index(group.verdict), -len(group.cases), group.op, group.cause or ""


@dataclass(frozen=True, repr=False)
class Triage:
    """`groups` of cases with one op and cause, the files `skipped`, and the `index` page."""

    __module__ = "numtoolkit"

    groups: tuple[Group, ...]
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

    def _caption(self, group: Group) -> str:
        """Its cases' titles, since the group's cause may be one of a tie, or one of several."""
        known = (self._digests.get(case.file, {}) for case in group.cases)
        titles = Counter(digest.get("title", group.cause or "") for digest in known)
        if len(titles) == 1:
            return str(*titles)
        shown = [f"{title} ({count:,})" for title, count in titles.most_common(_MOST_TITLES)]
        return "; ".join(shown + ["…"] * (len(titles) > _MOST_TITLES))

    def _table(self) -> list[tuple[str, ...]]:
        rows = [(g.verdict, g.op, self._caption(g), f"{len(g.cases):,}") for g in self.groups]
        return [("verdict", "op", "cause", "cases"), *rows] if rows else []

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, as in index.json. An infinite error is the string "inf"."""
        facts = {"version": RESULT_VERSION, "counts": self._counts} | asdict(self)
        del facts["_digests"]
        return dict(json_ready(facts | {"index": str(self.index)}))

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        skipped = (f"Skipped {entry.file}: {entry.reason}" for entry in self.skipped)
        parts = (self._headline(), "\n".join(rows), "\n".join(skipped), f"Index: {self.index}")
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        from numtoolkit._report.display import card

        return card(
            self._headline(),
            sections=[("Skipped", f"{entry.file}: {entry.reason}") for entry in self.skipped],
            table=self._table(),
            footer=f"Index: {self.index}",
        )

    def _page(self, folder: Path) -> str:
        from numtoolkit._report.display import NEUTRAL, VERDICT_COLOURS
        from numtoolkit._report.templating import render

        colours = VERDICT_COLOURS | {"skipped": NEUTRAL}
        return render(
            "triage.html",
            triage=self,
            title=self._headline(),
            counts=self._counts,
            folder=folder.name,
            colours=colours,
            amount=amount,
            sentence=sentence,
        )
