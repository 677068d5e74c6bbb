"""Run many cases through a kernel, and group what fails by its cause."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from numtoolkit._analysis.check import judge_case
from numtoolkit._analysis.diagnosis import has_cause
from numtoolkit._analysis.finding import Finding, Verdict
from numtoolkit._analysis.investigate import investigate_case
from numtoolkit._analysis.kernel_choices import run_kernel
from numtoolkit._analysis.wording import amount, counted
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, awaits_output, with_output_of, with_outputs
from numtoolkit._errors import InputError

_ESTABLISHED = 3  # cases that must show a cause beyond doubt before it is tried first
_ROWS_SHOWN = 16  # up to so many cases, the table lists each


@dataclass(frozen=True)
class Row:
    """What became of one case. `error` means that the kernel gave no usable output."""

    name: str  # the case's note, or else its op and shapes
    verdict: Verdict | Literal["error"]
    cause: str | None
    alternatives: tuple[str, ...]  # causes that explain this case as well
    max_ulp: float | None
    detail: str

    def _cells(self) -> tuple[str, str, str, str]:
        causes = " or ".join((self.cause or "", *self.alternatives))
        return self.name, self.verdict, causes, "" if self.max_ulp is None else amount(self.max_ulp)


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """The cases that fail for one cause, and the finding for the clearest and smallest of them."""

    finding: Finding
    rows: tuple[Row, ...]

    @property
    def cause(self) -> str:
        return str(self.finding.cause)

    @property
    def case(self) -> Case:
        return self.finding.case

    def __repr__(self) -> str:
        return f"{self.cause} in {counted(len(self.rows), 'case')}, such as {_name_of(self.case)}"


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    rows: tuple[Row, ...]
    findings: tuple[Group, ...]  # the most frequent cause first
    stopped_by: Literal["seconds", "interrupt"] | None

    @property
    def passed(self) -> bool:
        """Whether every case was run, and gave nothing worse than rounding."""
        return self.stopped_by is None and all(row.verdict == "rounding" for row in self.rows)

    def __bool__(self) -> bool:
        return self.passed

    def _title(self) -> str:
        failing = sum(len(group.rows) for group in self.findings)
        cases = counted(sum(row.verdict != "error" for row in self.rows), "case")
        if not failing:
            return f"no fault in {cases}"
        return f"{failing:,} of {cases} fail, for {counted(len(self.findings), 'cause')}"

    def _table(self) -> list[tuple[str, str, str, str]]:
        if len(self.rows) <= _ROWS_SHOWN:
            return [("case", "verdict", "cause", "max ULP")] + [row._cells() for row in self.rows]
        lines = [
            (g.cause, g.finding.verdict, f"{len(g.rows):,}", _name_of(g.case))
            for g in self.findings
        ]
        return [("cause", "verdict", "cases", "example"), *lines] if lines else []

    def _sections(self) -> list[tuple[str, str]]:
        sections = [(group.cause, f"{group.finding.detail}.") for group in self.findings]
        if errors := [row for row in self.rows if row.verdict == "error"]:
            lost = f"The kernel gave no usable output on {counted(len(errors), 'case')}."
            sections += [("Errors", f"{lost} The first time: {errors[0].detail}")]
        if self.stopped_by:
            why = "the time ran out" if self.stopped_by == "seconds" else "it was interrupted"
            sections += [("Note", f"Not every case was run: {why}.")]
        return sections

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        notes = [f"{label}: {text}" for label, text in self._sections()]
        return "\n\n".join("\n".join(part) for part in ([self._title()], lines, notes) if part)


def survey(
    cases: Iterable[Case | None],
    kernel: Kernel | None,
    *,
    seconds: float,
    on_case: Callable[[], object],
    quick: bool = False,
) -> Survey:
    """Only one case of each cause is kept, so that a long list need not fit in memory.

    `quick` passes a case that is inside its budget, and tries the causes that keep recurring
    before it searches all the others.
    """
    tally = _Tally(kernel, quick)
    stopped_by: Literal["seconds", "interrupt"] | None = None
    deadline = time.monotonic() + seconds
    try:
        for case in cases:
            if time.monotonic() >= deadline:
                stopped_by = "seconds"
                break
            if case is not None:
                tally.rows.append(tally.examine(case))
            on_case()
    except KeyboardInterrupt:
        stopped_by = "interrupt"
    if tally.rows and all(row.verdict == "error" for row in tally.rows):
        raise InputError(f"The kernel gave no output on any case. {tally.rows[0].detail}")
    return Survey(tuple(tally.rows), tally.groups(), stopped_by)


@dataclass
class _Tally:
    kernel: Kernel | None
    quick: bool
    rows: list[Row] = field(default_factory=list)
    examples: dict[str, Finding] = field(default_factory=dict)
    sure: Counter[str] = field(default_factory=Counter)  # how often each cause had no rival

    def examine(self, case: Case) -> Row:
        name = _name_of(case)
        if self.kernel is not None:
            try:
                case = with_output_of(self.kernel, case)
            except InputError as error:
                return Row(name, "error", None, (), None, str(error))
        elif awaits_output(case):
            case = with_outputs(case, run_kernel(case))
        if self.quick and (row := self._at_a_glance(name, case)):
            return row
        found = investigate_case(case, None, None)
        if found.cause is not None:
            rivals = self.examples.get(found.cause, found), found
            self.examples[found.cause] = min(rivals, key=_obscurity)
            self.sure[found.cause] += found.support is not None and not found.alternatives
        others = tuple(other.cause for other in found.alternatives)
        return Row(name, found.verdict, found.cause, others, found.comparison.max_ulp, found.detail)

    def _at_a_glance(self, name: str, case: Case) -> Row | None:
        judgement = judge_case(case)
        facts = judgement.comparison.max_ulp, judgement._headline()
        if judgement.passed:
            return Row(name, "rounding", None, (), *facts)
        for cause, count in self.sure.most_common():
            if count >= _ESTABLISHED and has_cause(case, [cause]):
                return Row(name, self.examples[cause].verdict, cause, (), *facts)
        return None

    def groups(self) -> tuple[Group, ...]:
        """A case that two causes explain goes with the one that other cases leave in no doubt."""
        members: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.cause is not None:
                likeliest = max((row.cause, *row.alternatives), key=self.sure.__getitem__)
                members.setdefault(likeliest, []).append(row)
        groups = (Group(self.examples[cause], tuple(rows)) for cause, rows in members.items())
        return tuple(sorted(groups, key=lambda group: -len(group.rows)))


def _obscurity(finding: Finding) -> tuple[bool, bool, int]:
    size = sum(tensor.size for tensor in finding.case.inputs.values())
    return bool(finding.alternatives), finding.support != "replayed", size


def _name_of(case: Case) -> str:
    return case.note or repr(case)
