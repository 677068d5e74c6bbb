"""Run many cases through a kernel, and group what fails by its cause."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from numtoolkit._analysis.check import judge_case
from numtoolkit._analysis.finding import Finding, Verdict
from numtoolkit._analysis.investigate import investigate_case
from numtoolkit._analysis.kernel_choices import with_output
from numtoolkit._analysis.wording import amount, counted
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._errors import InputError

_ROWS_SHOWN = 16  # up to so many cases, the table lists each


@dataclass(frozen=True)
class Row:
    """What became of one case. `error` means that the kernel gave no usable output."""

    name: str  # the case's note, or else its op and shapes
    verdict: Verdict | Literal["error"]
    cause: str | None
    max_ulp: float | None
    detail: str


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
            return [("case", "verdict", "cause", "max ULP")] + [
                (r.name, r.verdict, r.cause or "", "" if r.max_ulp is None else amount(r.max_ulp))
                for r in self.rows
            ]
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
    trusts_budget: bool = False,
) -> Survey:
    """Only one case of each cause is kept, so that a long list need not fit in memory.

    With `trusts_budget`, a case inside its error budget is not searched for a fault's exact bits.
    """
    rows: list[Row] = []
    examples: dict[str, Finding] = {}
    stopped_by: Literal["seconds", "interrupt"] | None = None
    deadline = time.monotonic() + seconds
    try:
        for case in cases:
            if time.monotonic() >= deadline:
                stopped_by = "seconds"
                break
            if case is not None:
                row, finding = _examine(case, kernel, trusts_budget)
                if finding is not None and finding.cause is not None:
                    rivals = examples.get(finding.cause, finding), finding
                    examples[finding.cause] = min(rivals, key=_obscurity)
                rows.append(row)
            on_case()
    except KeyboardInterrupt:
        stopped_by = "interrupt"
    if rows and all(row.verdict == "error" for row in rows):
        raise InputError(f"The kernel gave no output on any case. {rows[0].detail}")
    groups = [
        Group(finding, tuple(row for row in rows if row.cause == cause))
        for cause, finding in examples.items()
    ]
    return Survey(tuple(rows), tuple(sorted(groups, key=lambda g: -len(g.rows))), stopped_by)


def _examine(case: Case, kernel: Kernel | None, trusts_budget: bool) -> tuple[Row, Finding | None]:
    name = _name_of(case)
    if kernel is None:
        case = with_output(case)
    else:
        try:
            case = with_output_of(kernel, case)
        except InputError as error:
            return Row(name, "error", None, None, str(error)), None
    if trusts_budget and (judgement := judge_case(case)):
        return Row(
            name, "rounding", None, judgement.comparison.max_ulp, judgement._headline()
        ), None
    finding = investigate_case(case, None, None)
    row = Row(name, finding.verdict, finding.cause, finding.comparison.max_ulp, finding.detail)
    return row, finding


def _obscurity(finding: Finding) -> tuple[bool, bool, int]:
    size = sum(tensor.size for tensor in finding.case.inputs.values())
    return bool(finding.alternatives), finding.support != "replayed", size


def _name_of(case: Case) -> str:
    return case.note or repr(case)
