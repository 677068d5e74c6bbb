"""What goes into a report, whatever its format."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from numtoolkit._environment import describe_environment
from numtoolkit._errors import InputError
from numtoolkit._measure.check import at_each_level
from numtoolkit._report import cards, redaction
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
JUDGED = "Where it was judged"
TOO_LONG = "The reproducer is too long to show here. `nt.bisect(case).reproducer()` gives it."


class Contents:
    """A result, less all that a file may not hold. Costly parts are computed on request."""

    # Two bare tensors have none of these.
    finding: Investigation | None = None
    sections: Sequence[tuple[str, str]] = ()  # but for the tolerance, which has its own heading
    source: Sequence[Excerpt] = ()
    outputs: Sequence[list[str]] = ()
    output = ""  # of several, the one that the figures and pictures are of
    file: str | None = None  # that the case was loaded from

    def __init__(
        self,
        result: Comparison | Investigation,
        values: bool = True,
        bisected: Bisection | None = None,
        file_name: str | None = None,
    ) -> None:
        self.values, self._bisected = values, bisected
        self.remarks: tuple[str | None, dict[str, str]] = None, {}  # the case's note and origin
        if isinstance(result, Comparison):
            self.errors = errors = result if values else redaction.coarse(result)
            self.title, self.subject = f"max error {amount(errors.max_ulp)} ULP", errors._title()
        else:
            result.case._require_unchanged()
            self.finding = finding = redaction.finding_to_save(result, values)
            case, check = finding.case, finding._check
            self.errors, self.title = finding.comparison, cards.title_of(finding)
            self.subject = _shortened(redaction.subject_of(case, values), 1000)
            self.sections = [part for part in cards.sections_of(finding) if part[0] != "Tolerance"]
            self.outputs, self.output = cards.outputs_table(check), cards.which_output(check)
            self.source, self.file = source_of(finding, values), file_name or case._file_name
            self.remarks = redaction.remarks_of(case, values)
        self.note = _shortened(self.remarks[0] or "", _LONGEST_NOTE)
        self.worst = [row if values else row[:2] for row in cards.worst_table(self.errors)]

    @cached_property
    def levels(self) -> tuple[list[list[str]], str] | None:
        """The table of levels and what it shows, if there is a choice and it is quick."""
        work = sum(node.size for node in self.errors._problem.nodes if node.kind == "map")
        if self.finding is None or work > _MOST_RETRIED:
            return None
        levels = at_each_level(check := self.finding._check)
        return cards.levels_of(check, levels) if len(levels) > 1 else None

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
    def environments(self) -> dict[str, dict[str, str]]:
        origin = list(self.remarks[1].items())[:_MOST_FACTS]
        facts = {_shortened(k, _LONGEST_FACT): _shortened(v, _LONGEST_FACT) for k, v in origin}
        here = describe_environment(self.finding.case.inputs.values() if self.finding else ())
        return ({"Where the case came from": facts} if facts else {}) | {JUDGED: here}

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
        rows = self.errors._problem.rows
        if self._bisected or (rows and 0 in rows.shape):  # an empty reduction cannot shrink
            return self._bisected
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
