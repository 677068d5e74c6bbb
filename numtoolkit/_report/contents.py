"""What goes into a report, whatever its format."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from numtoolkit._case.live import Kernel
from numtoolkit._environment import describe_environment
from numtoolkit._errors import InputError
from numtoolkit._graph.program import Listing
from numtoolkit._measure.levels import at_each_level
from numtoolkit._report.outputs import levels_summary, levels_table, name_of, outputs_table
from numtoolkit._report.redaction import (
    comparison_without_values,
    finding_to_save,
    remarks_of,
    subject_of,
)
from numtoolkit._report.source import Excerpt, excerpts, listing_of
from numtoolkit._report.tables import (
    FROM_A_MODEL,
    describe,
    sections_of,
    shortened,
    title_of,
    worst_table,
)
from numtoolkit._reproducer.scripts import python_reproducer
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Audit, Investigation
from numtoolkit._shrinking.search import shrink
from numtoolkit._tolerance.audit import Auditor
from numtoolkit._wording import Figure, amount, share

# A report is written in passing, so its search is shorter than that of `nt.bisect`.
_AGAINST_A_KERNEL = (300, 30.0)  # calls, seconds
_AGAINST_A_DUMP = (300, 5.0)
_LONGEST_NOTE, _LONGEST_FACT, _MOST_FACTS = 4000, 300, 40
_LONGEST_SCRIPT = 100_000
_MOST_ADVISED = 1 << 24  # elements; advice that nobody asked for is not worth a longer pass
_MOST_RETRIED = 1 << 27  # elements over a function's steps, for a pass at each other level
_REVEALING = ("max absolute error", "max relative error")  # their ratio can be a tensor's value
TOO_LONG = "The reproducer is too long to show here. `nt.bisect(case).reproducer()` gives it."


class Reproducer(NamedTuple):
    script: str | None
    why_not: str = ""


@dataclass(frozen=True)
class Contents:
    """Each part is computed when a format first asks for it."""

    errors: Comparison
    finding: Investigation | None = None  # None for two bare tensors
    kernel: Kernel | None = None
    values: bool = True
    bisected: Bisection | None = None
    file_name: str | None = None  # of the case, if not just that of the file it was loaded from

    def to_save(self) -> "Contents":
        """Return these contents with all that a file may not hold left out."""
        if self.finding is not None:
            finding = finding_to_save(self.finding, self.values)
            return replace(self, errors=finding.comparison, finding=finding)
        return self if self.values else replace(self, errors=comparison_without_values(self.errors))

    @property
    def subject(self) -> str:
        text = subject_of(self.finding.case, self.values) if self.finding else describe(self.errors)
        return shortened(text, 1000)

    @property
    def file(self) -> str | None:
        """The one that the case was loaded from."""
        return self.file_name or (self.finding.case._file_name if self.finding else None)

    @property
    def title(self) -> str:
        if self.finding is None:
            return f"max error {amount(self.errors.max_ulp)} ULP"
        return title_of(self.finding)

    @property
    def sections(self) -> list[tuple[str, str]]:
        """The finding in words. The tolerance has its own heading."""
        if self.finding is None:
            return []
        sections = [part for part in sections_of(self.finding) if part[0] != "Tolerance"]
        return sections + [("Origin", FROM_A_MODEL)] * self.finding.case._is_modelled

    @property
    def source(self) -> list[Excerpt]:
        return excerpts(self.listing, self.finding.step) if self.finding else []

    @property
    def listing(self) -> Listing | None:
        """Not without values, since a function may spell out a tensor."""
        return listing_of(self.finding.case) if self.finding and self.values else None

    @property
    def outputs(self) -> list[list[str]]:
        return outputs_table(self.finding._check) if self.finding else []

    @property
    def output(self) -> str:
        """Of several, the one that the figures and pictures are of."""
        return name_of(self.finding._check) if self.finding and self.outputs else ""

    @cached_property
    def levels(self) -> tuple[list[list[str]], str] | None:
        """A function's table of them and what it shows, if there is a choice and it is quick."""
        if self.finding is None or (check := self.finding._check).case._plans:
            return None
        nodes = check.case._problem.program.nodes
        if sum(node.size for node in nodes if node.kind == "map") > _MOST_RETRIED:
            return None
        if len(levels := at_each_level(check)) == 1:
            return None
        return levels_table(check, levels), levels_summary(check, levels)

    @property
    def note(self) -> str:
        return shortened(self.remarks[0] or "", _LONGEST_NOTE)

    @cached_property
    def remarks(self) -> tuple[str | None, dict[str, str]]:
        """The case's note and origin."""
        return remarks_of(self.finding.case, self.values) if self.finding else (None, {})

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
        return worst_table(self.errors, values=self.values)

    @property
    def environments(self) -> dict[str, dict[str, str]]:
        origin = list(self.remarks[1].items())[:_MOST_FACTS]
        facts = {shortened(k, _LONGEST_FACT): shortened(v, _LONGEST_FACT) for k, v in origin}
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
        if self.finding.audit or not 0 < math.prod(self.errors._problem.shape) <= _MOST_ADVISED:
            return self.finding.audit
        return Auditor(self.finding.case, self.finding._check._output).audit(None)

    @cached_property
    def shrunk(self) -> Bisection | None:
        finding = self.finding
        if finding is None or finding.cause is None or not self.values:
            return None
        if self.bisected is not None:
            return self.bisected
        if 0 in self.errors._problem.shape:  # a reduction over nothing is as small as can be
            return None
        if self.kernel is not None:
            calls, seconds = _AGAINST_A_KERNEL
            try:
                return shrink(
                    finding.case, self.kernel, finding=finding, calls=calls, seconds=seconds
                )
            except InputError:
                pass  # The kernel no longer fails, or no longer runs. The dump still shows it.
        calls, seconds = _AGAINST_A_DUMP
        return shrink(finding.case, finding=finding, calls=calls, seconds=seconds)

    @cached_property
    def reproducer(self) -> Reproducer | None:
        if self.shrunk is None:
            return None
        try:
            script = python_reproducer(self.shrunk.case, self.shrunk._kernel)
        except InputError as error:
            return Reproducer(None, f"There is no reproducer. {error}")
        if len(script) > _LONGEST_SCRIPT:
            return Reproducer(None, TOO_LONG)
        return Reproducer(script)
