"""What goes into a report, whatever its format."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numtoolkit._environment import describe_environment
from numtoolkit._errors import InputError
from numtoolkit._measure.outputs import at_each_level
from numtoolkit._report import redaction, tables
from numtoolkit._report.source import Excerpt, source_of
from numtoolkit._reproducer.scripts import python_reproducer
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Audit, Investigation
from numtoolkit._shrinking.search import shrink
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._wording import Figure, amount, share

# A report is written in passing, so its search is shorter than that of `nt.bisect`.
_AGAINST_A_KERNEL: dict[str, Any] = {"calls": 300, "seconds": 30.0}
_AGAINST_A_DUMP: dict[str, Any] = {"calls": 300, "seconds": 5.0}
_LONGEST_NOTE, _LONGEST_FACT, _MOST_FACTS = 4000, 300, 40
_LONGEST_SCRIPT = 100_000
_MOST_ADVISED = 1 << 24  # elements; advice that nobody asked for is not worth a longer pass
_MOST_RETRIED = 1 << 27  # elements over all nodes, for a pass at each other level
_REVEALING = ("max absolute error", "max relative error")  # their ratio can be a tensor's value
TOO_LONG = "The reproducer is too long to show here. `nt.bisect(case).reproducer()` gives it."


@dataclass(frozen=True)
class Contents:
    """Each part is computed when a format first asks for it."""

    result: Comparison | Investigation
    values: bool = True
    bisected: Bisection | None = None
    file_name: str | None = None  # of the case, if not just that of the file it was loaded from

    def __post_init__(self) -> None:
        if self.finding:
            self.finding.case._require_unchanged()

    @property
    def finding(self) -> Investigation | None:
        """None for two bare tensors."""
        return self.result if isinstance(self.result, Investigation) else None

    @property
    def errors(self) -> Comparison:
        return self.result if isinstance(self.result, Comparison) else self.result.comparison

    def to_save(self) -> "Contents":
        """Return these contents with all that a file may not hold left out."""
        if self.finding:
            return replace(self, result=redaction.finding_to_save(self.finding, self.values))
        return self if self.values else replace(self, result=redaction.coarse(self.errors))

    @property
    def subject(self) -> str:
        if self.finding is None:
            return self.errors._title()
        return _shortened(redaction.subject_of(self.finding.case, self.values), 1000)

    @property
    def file(self) -> str | None:
        """The one that the case was loaded from."""
        return self.file_name or (self.finding.case._file_name if self.finding else None)

    @property
    def title(self) -> str:
        if self.finding is None:
            return f"max error {amount(self.errors.max_ulp)} ULP"
        return tables.title_of(self.finding)

    @property
    def sections(self) -> list[tuple[str, str]]:
        """The finding in words. The tolerance has its own heading."""
        if self.finding is None:
            return []
        sections = [part for part in tables.sections_of(self.finding) if part[0] != "Tolerance"]
        return sections + tables.origin_of(self.finding.case)

    @property
    def source(self) -> list[Excerpt]:
        return source_of(self.finding, self.values) if self.finding else []

    @property
    def outputs(self) -> list[list[str]]:
        return tables.outputs_table(self.finding._check) if self.finding else []

    @property
    def output(self) -> str:
        """Of several, the one that the figures and pictures are of."""
        return tables.name_of(self.finding._check) if self.finding and self.outputs else ""

    @cached_property
    def levels(self) -> tuple[list[list[str]], str] | None:
        """The table of levels and what it shows, if there is a choice and it is quick."""
        if self.finding is None:
            return None
        check = self.finding._check
        work = sum(node.size for node in self.errors._problem.nodes if node.kind == "map")
        if work > _MOST_RETRIED or len(levels := at_each_level(check)) == 1:
            return None
        return tables.levels_table(check, levels), tables.levels_summary(check, levels)

    @property
    def note(self) -> str:
        return _shortened(self.remarks[0] or "", _LONGEST_NOTE)

    @cached_property
    def remarks(self) -> tuple[str | None, dict[str, str]]:
        """The case's note and origin."""
        return redaction.remarks_of(self.finding.case, self.values) if self.finding else (None, {})

    @property
    def figures(self) -> dict[str, Figure]:
        facts = self.errors._figures()
        if self.finding and facts:
            check = self.finding._check
            faults = {"wrong indices": check.wrong_indices, "stray writes": check.stray_writes}
            counts = {name: Figure(f"{count:,}") for name, count in faults.items() if count}
            outside = Figure(f"{self.errors._summary.outside:,}", f"of {self.errors.size:,}")
            facts = {"outside the budget": outside} | counts | facts
            if self.finding.support in ("replayed", "tied") and self.finding.replay:
                facts["replayed bit for bit"] = Figure(share(self.finding.replay))
        return {k: text for k, text in facts.items() if self.values or k not in _REVEALING}

    @property
    def worst(self) -> list[list[str]]:
        return tables.worst_table(self.errors, values=self.values)

    @property
    def environments(self) -> dict[str, dict[str, str]]:
        origin = list(self.remarks[1].items())[:_MOST_FACTS]
        facts = {_shortened(k, _LONGEST_FACT): _shortened(v, _LONGEST_FACT) for k, v in origin}
        both = {"Where the case came from": facts, "Where it was judged": self.environment}
        return {heading: found for heading, found in both.items() if found}

    @property
    def environment(self) -> dict[str, str]:
        return describe_environment(self.finding.case.inputs.values() if self.finding else ())

    @cached_property
    def audit(self) -> Audit | None:
        """Of the test's tolerance; without one, only what the budget suggests."""
        if self.finding is None or not self.values:  # a suggested atol follows the values
            return None
        sizes = [leaf.size for leaf in self.errors._problem.leaves]
        if self.finding.audit or 0 in sizes or max(sizes) > _MOST_ADVISED:
            return self.finding.audit
        return Auditor(self.finding.case, self.finding._check._output).audit(None)

    @cached_property
    def shrunk(self) -> Bisection | None:
        finding = self.finding
        if finding is None or finding.cause is None or not self.values:
            return None
        if self.bisected is not None:
            return self.bisected
        rows = self.errors._problem.rows
        if rows and 0 in rows.shape:  # a reduction over nothing is as small as can be
            return None
        if finding._kernel is not None:
            with suppress(InputError):  # if it no longer fails or runs, the dump still shows it
                return shrink(finding.case, finding._kernel, finding=finding, **_AGAINST_A_KERNEL)
        return shrink(finding.case, finding=finding, **_AGAINST_A_DUMP)

    @cached_property
    def reproducer(self) -> tuple[str, str]:
        """The script for the smallest case, and if there is none, why not."""
        shrunk = self.shrunk
        try:
            script = python_reproducer(shrunk.case, shrunk._kernel) if shrunk else ""
        except InputError as error:
            return "", f"There is no reproducer. {error}"
        return (script, "") if len(script) <= _LONGEST_SCRIPT else ("", TOO_LONG)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
