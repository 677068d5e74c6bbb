"""What became of many cases: failures grouped by cause, and how often a test fails."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from numtoolkit._case.case import Case
from numtoolkit._results import Shown
from numtoolkit._results.investigation import Investigation, Verdict
from numtoolkit._wording import aligned, amount, counted, listing, share

_ROWS_SHOWN = 16  # up to so many cases, the table lists each
_Z = 1.959964  # standard deviations that hold 95% of a normal distribution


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

    finding: Investigation
    rows: tuple[Row, ...]

    @property
    def cause(self) -> str:
        return str(self.finding.cause)

    @property
    def case(self) -> Case:
        return self.finding.case

    def __repr__(self) -> str:
        return f"{self.cause} in {counted(len(self.rows), 'case')}, such as {name_of(self.case)}"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Shown):
    """One of `rows` for each case, and the `findings` grouped by cause."""

    rows: tuple[Row, ...]
    findings: tuple[Group, ...]  # the most frequent cause first
    stopped_by: Literal["seconds", "interrupt"] | None
    # For a function's hunt, by the name of a row: the axis that it varies, and its length.
    _varied: Mapping[str, tuple[str, int]] = field(default_factory=dict, kw_only=True)

    @property
    def failing_lengths(self) -> dict[str, tuple[int, ...]]:
        """For each axis that a function's hunt varied, the lengths at which it found a fault."""
        return self._lengths(lambda row: row.cause is not None)

    def _lengths(self, counts: Callable[[Row], bool]) -> dict[str, tuple[int, ...]]:
        found: dict[str, set[int]] = {}
        for row in self.rows:
            if row.name in self._varied:
                axis, length = self._varied[row.name]
                found.setdefault(axis, set()).update([length] if counts(row) else [])
        return {axis: tuple(sorted(lengths)) for axis, lengths in sorted(found.items())}

    def _by_length(self) -> Iterator[tuple[str, str]]:
        passing = self._lengths(lambda row: row.verdict == "rounding")
        refused = self._lengths(lambda row: row.verdict == "error")
        for axis, failing in self.failing_lengths.items():
            passes = [length for length in passing[axis] if length not in failing]
            parts = [f"fails at {_listed(failing)}"] if failing else []
            if passes and (failing or refused[axis]):
                parts += [f"passes at {_listed(passes)}"]
            elif passes:
                parts += [f"passes at {counted(len(passes), 'length')}, up to {passes[-1]}"]
            if refused[axis]:
                parts += [f"gives no output at {counted(len(refused[axis]), 'length')}"]
            yield axis, f"{'; '.join(parts) or 'inconclusive'}."

    @property
    def passed(self) -> bool:
        """Whether every case was run, and gave nothing worse than rounding."""
        return self.stopped_by is None and all(row.verdict == "rounding" for row in self.rows)

    def __bool__(self) -> bool:
        return self.passed

    def _title(self) -> str:
        failing = sum(len(group.rows) for group in self.findings)
        cases = counted(sum(row.verdict != "error" for row in self.rows), "case")
        unsure = len(self._with_verdict("inconclusive"))
        rest = f"; {unsure:,} inconclusive" if unsure else ""
        if not failing:
            return f"no fault{' found' if unsure else ''} in {cases}{rest}"
        return f"{failing:,} of {cases} fail, for {counted(len(self.findings), 'cause')}{rest}"

    def _with_verdict(self, verdict: str) -> list[Row]:
        return [row for row in self.rows if row.verdict == verdict]

    def _table(self) -> list[tuple[str, str, str, str]]:
        if len(self.rows) <= _ROWS_SHOWN:
            return [("case", "verdict", "cause", "max ULP")] + [row._cells() for row in self.rows]
        lines = [
            (g.cause, g.finding.verdict, f"{len(g.rows):,}", name_of(g.case)) for g in self.findings
        ]
        return [("cause", "verdict", "cases", "example"), *lines] if lines else []

    def _sections(self) -> list[tuple[str, str]]:
        sections = [(group.cause, f"{group.finding.detail}.") for group in self.findings]
        sections += self._by_length()
        if unsure := self._with_verdict("inconclusive"):
            sections += [("inconclusive", f"such as {unsure[0].name}: {unsure[0].detail}.")]
        if errors := self._with_verdict("error"):
            lost = f"The kernel gave no usable output on {counted(len(errors), 'case')}."
            sections += [("Errors", f"{lost} The first time: {errors[0].detail}")]
        if self.stopped_by:
            why = "the time ran out" if self.stopped_by == "seconds" else "it was interrupted"
            sections += [("Note", f"Not every case was run: {why}.")]
        return sections

    def __repr__(self) -> str:
        notes = "\n".join(f"{label}: {text}" for label, text in self._sections())
        return "\n\n".join(filter(None, [self._title(), aligned(self._table()), notes]))


def _listed(lengths: Sequence[int]) -> str:
    return listing([str(length) for length in lengths], len(lengths))


def name_of(case: Case) -> str:
    return case.note or repr(case)


@dataclass(frozen=True, eq=False, repr=False)
class Flakiness(Shown):
    """How often a test fails: `rate` with this kernel, and `correct_rate` with a correct one."""

    trials: int
    failures: int  # trials in which the kernel failed the test's tolerance
    correct_failures: int  # the same for a correct kernel, on the same inputs
    outside_budget: int  # trials in which the kernel did what no correct kernel does
    case: Case | None  # the first that failed the test, preferring one outside the budget

    @property
    def rate(self) -> float:
        return self.failures / self.trials

    @property
    def correct_rate(self) -> float:
        return self.correct_failures / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for `rate`."""
        count, trials = self.failures, self.trials
        centre = (count + _Z**2 / 2) / (trials + _Z**2)
        half = _Z / (trials + _Z**2) * math.sqrt(count * (trials - count) / trials + _Z**2 / 4)
        return (centre - half if count else 0.0), (centre + half if count < trials else 1.0)

    def _title(self) -> str:
        return f"the test fails {self.failures:,} of {counted(self.trials, 'trial')}"

    def _sections(self) -> list[tuple[str, str]]:
        low, high = map(share, self.interval)
        outside = f"{self.outside_budget:,}" if self.outside_budget else "none"
        return [
            ("Kernel", f"Fails {share(self.rate)} of runs ({low} to {high}, at 95% confidence)."),
            ("Correct", f"A correct kernel fails {share(self.correct_rate)} of the same runs."),
            ("Budget", f"The kernel is outside the error budget in {outside} of them."),
            ("Conclusion", self._conclusion()),
        ]

    def _conclusion(self) -> str:
        if self.outside_budget:
            also = " The tolerance is also too tight." if self.correct_failures else ""
            return f"The kernel does more than round. Investigate the result's `case`.{also}"
        if self.failures or self.correct_failures:
            return "The kernel only rounds, and the tolerance is too tight for that."
        return "No sign of flakiness. A rarer failure needs more trials."

    def __repr__(self) -> str:
        lines = [f"{label:<12}{text}" for label, text in self._sections()]
        return "\n".join([self._title(), "", *lines])
