"""What an investigation found, of one output or of two builds', as plain data and as text."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from numtoolkit._case.case import Case
from numtoolkit._case.file import params_record
from numtoolkit._case.live import Kernel
from numtoolkit._engine.problem import Problem
from numtoolkit._graph.nodes import Origin
from numtoolkit._results import Explorable, Shown
from numtoolkit._results.check import Check, UnitMatch
from numtoolkit._results.comparison import Comparison
from numtoolkit._wording import amount, as_json, labelled_lines, sentence, share

# From the least grave to the gravest.
Verdict = Literal["rounding", "inconclusive", "imprecise", "convention", "wrong"]


@dataclass(frozen=True)
class Alternative:
    """Another cause, with its particulars."""

    cause: str
    detail: str


@dataclass(frozen=True)
class ExpectedReview:
    """The test's own expected values, held to the same standard as the kernel."""

    closer: Literal["actual", "expected", "neither"]  # to the reference, by mean error in ULPs
    at_fault: bool  # whether they are outside the error budget
    max_ulp: float
    summary: str


@dataclass(frozen=True)
class Audit:
    """A test's tolerance, against what correct and faulty kernels do on these inputs."""

    rule: str | None  # in words; None, like the next two, when the case has no tolerance
    passes: bool | None  # also None where printed digits cannot tell
    too_tight: bool | None  # whether a correct kernel can fail it
    lets_through: tuple[str, ...]  # planted faults that pass it, in words
    suggested: tuple[float, float] | None  # (rtol, atol) from the budget; None if none is finite
    suggested_line: str | None  # to paste into the test
    suggested_lets_through: tuple[str, ...]  # if any, no (rtol, atol) tells correct from faulty
    summary: tuple[str, ...]  # all of the above, in sentences


@dataclass(frozen=True, eq=False, repr=False)
class Investigation(Explorable):
    """A verdict, its cause, the evidence and the fix."""

    verdict: Verdict
    cause: str | None
    detail: str  # the cause with its particulars, or what is known; a clause with no full stop
    support: Literal["replayed", "fits", "tied"] | None = None  # None where no cause is named
    replay: float = 1.0  # the share that the cause's model, or else a healthy one, reproduces
    healthy_replay: float = 1.0
    evidence: str = "There is nothing to replay."
    fix: str | None = None
    max_ulp_after_fix: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    observations: tuple[str, ...] = ()
    timed_out: bool = False
    expected: ExpectedReview | None = None
    audit: Audit | None = None  # given a tolerance
    _: KW_ONLY
    allowed: tuple[str, ...] = ()  # the causes in the case's `allow` that the output shows
    output: str | None = None  # of a function with several, the one that this is about
    step: Origin | None = None  # the step of a function that is at fault
    _check: Check
    _further: tuple[Alternative, ...] = ()  # the less grave causes of what this one leaves
    _model: Problem | None = None  # whose emulation `replay` is the share of
    _unit: UnitMatch | None = None  # if a matrix unit is that model
    _is_fingerprint: bool = False  # whether the cause rests on the errors' look, with no model
    _kernel: Kernel | None = None

    @property
    def causes(self) -> tuple[str, ...]:
        """Every cause found, the gravest first."""
        found = (self.cause, *(other.cause for other in self._further))
        return tuple(dict.fromkeys(cause for cause in found if cause is not None))

    @property
    def case(self) -> Case:
        return self._check.case

    @property
    def comparison(self) -> Comparison:
        return self._check.comparison

    def _title(self) -> str:
        return self.verdict if self.cause is None else f"{self.verdict}: {self.cause}"

    def _sections(self) -> list[tuple[str, str]]:
        """Return (label, sentences) in reading order. A label may repeat."""
        sections = [("Finding" if self.cause is None else "Cause", sentence(self.detail))]
        sections += [("Evidence", self.evidence)]
        sections += [("Or", f"{a.cause}: {a.detail}.") for a in self.alternatives]
        sections += [("Also", f"{a.cause}: {a.detail}.") for a in self._further]
        sections += [("Fix", self.fix)] if self.fix else []
        sections += [("Note", text) for text in self.observations]
        sections += [("Expected", self.expected.summary)] if self.expected else []
        sections += [("Tolerance", text) for text in self.audit.summary] if self.audit else []
        return sections

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, with "nan", "inf" and "-inf" for what is not finite."""
        case, check = self.case, self._check
        about = {"op": case.op, "params": params_record(case.params)}
        counts = {n: getattr(check, n) for n in ("outside", "wrong_indices", "stray_writes")}
        more = {"comparison": self.comparison.to_dict(), "note": case.note}
        return as_json(about, self, {"causes": self.causes}, counts, more)

    def __repr__(self) -> str:
        sections = self._sections()
        if figures := self.comparison._figures():
            error = "; ".join(f"{k} {figures[k]}" for k in ("max error", "correctly rounded"))
            sections.append(("Error", sentence(error)))
        lines = [self._title(), repr(self.case), "", *labelled_lines(sections)]
        if self.audit and self.audit.suggested_line:
            lines += ["", self.audit.suggested_line]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class BuildComparison(Shown):
    """Two builds' outputs for the same inputs: what `changed`, and each one's investigation."""

    before: Investigation
    after: Investigation
    changed: int  # elements whose value differs
    summary: tuple[str, ...]

    def _table(self) -> list[tuple[str, str, str]]:
        def facts(finding: Investigation) -> dict[str, str]:
            errors = finding.comparison
            return {
                "verdict": finding.verdict,
                "cause": finding.cause or "none",
                "type": errors.dtype,
                "outside the budget": f"{finding._check.outside:,}",
                "max error": f"{amount(errors.max_ulp)} ULP",
                "mean error": f"{amount(errors.mean_ulp)} ULP",
                "bias": f"{errors.bias:+.3g} ULP",
                "correctly rounded": share(errors.correctly_rounded),
            }

        before, after = facts(self.before), facts(self.after)
        return [("", "before", "after"), *((name, before[name], after[name]) for name in before)]

    def __repr__(self) -> str:
        return "\n".join([*self.summary, "", *(f"{a:<20}{b:<24}{c}" for a, b, c in self._table())])
