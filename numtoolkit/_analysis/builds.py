"""Two builds' outputs for the same inputs, side by side."""

from dataclasses import dataclass

from numtoolkit._analysis.comparison import compare_tensors
from numtoolkit._analysis.finding import Finding, sentence
from numtoolkit._analysis.wording import amount, share


@dataclass(frozen=True, eq=False, repr=False)
class Change:
    before: Finding
    after: Finding
    changed: int  # elements whose value differs
    summary: tuple[str, ...]

    def _rows(self) -> list[tuple[str, str, str]]:
        def facts(finding: Finding) -> dict[str, str]:
            errors = finding.comparison
            return {
                "verdict": finding.verdict,
                "cause": finding.cause or "none",
                "outside the budget": f"{finding._judgement.outside:,}",
                "max error": f"{amount(errors.max_ulp)} ULP",
                "mean error": f"{amount(errors.mean_ulp)} ULP",
                "bias": f"{errors.bias:+.3g} ULP",
                "correctly rounded": share(errors.correctly_rounded),
            }

        before, after = facts(self.before), facts(self.after)
        return [(label, before[label], after[label]) for label in before]

    def __repr__(self) -> str:
        rows = [("", "before", "after"), *self._rows()]
        return "\n".join([*self.summary, "", *(f"{a:<20}{b:<24}{c}" for a, b, c in rows)])


def describe_change(before: Finding, after: Finding) -> Change:
    between = compare_tensors(after.case.actual, before.case.actual)
    changed = between.size - between._summary.correctly_rounded
    if not changed:
        return Change(before, after, 0, ("The two outputs are the same: nothing changed here.",))
    means = [amount(finding.comparison.mean_ulp) for finding in (before, after)]
    extent = (
        f"{changed:,} of {between.size:,} elements changed, by up to "
        f"{between.max_absolute_error:.3g}; the mean error went from {means[0]} to {means[1]} ULP."
    )
    if after.cause is None and before.cause is None:
        story = ["Both builds are within rounding: the change is harmless, as a new order is."]
    elif after.cause is None:
        story = [f"The new build mends {before.cause}: before, {before.detail}."]
    elif before.cause is None:
        story = [f"The new build brings in {after.cause}.", sentence(after.detail)]
    else:
        both = f"Both builds have {after.cause}."
        other = f"The cause went from {before.cause} to {after.cause}."
        story = [both if before.cause == after.cause else other]
        if before.detail != after.detail:
            story += [f"Before, {before.detail}.", f"Now, {after.detail}."]
    return Change(before, after, changed, (*story, extent))
