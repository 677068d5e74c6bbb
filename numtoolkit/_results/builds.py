"""Two builds' outputs for the same inputs, side by side."""

from dataclasses import dataclass

from numtoolkit._results import Shown
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import amount, share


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
        return [
            ("", "before", "after"),
            *((label, before[label], after[label]) for label in before),
        ]

    def __repr__(self) -> str:
        return "\n".join([*self.summary, "", *(f"{a:<20}{b:<24}{c}" for a, b, c in self._table())])
