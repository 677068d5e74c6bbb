"""Two builds' outputs for the same inputs, side by side."""

from dataclasses import dataclass

import numpy as np

from numtoolkit._analysis.finding import Finding, sentence
from numtoolkit._analysis.wording import amount, share
from numtoolkit._floats.arrays import EXTENDED, same_value

_CHUNK = 1 << 20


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
                "type": errors.dtype,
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


def _count_changes(before: Finding, after: Finding) -> int:
    old, new = (np.asarray(finding.case.actual) for finding in (before, after))
    changed = 0
    for start in range(0, old.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            parts = (output.flat[start : start + _CHUNK].astype(EXTENDED) for output in (old, new))
            changed += int(np.count_nonzero(~same_value(*parts)))
    return changed


def describe_change(before: Finding, after: Finding) -> Change:
    changed, (old, new) = _count_changes(before, after), (before.comparison, after.comparison)
    if not changed and old.dtype == new.dtype:
        return Change(before, after, 0, ("The two outputs are the same: nothing changed here.",))
    extent = (
        f"{changed:,} of {new.size:,} elements changed, and the largest absolute error went from "
        f"{old.max_absolute_error:.3g} to {new.max_absolute_error:.3g}."
    )
    if old.dtype != new.dtype:
        extent += f" The output went from {old.dtype} to {new.dtype}, so their ULPs differ in size."
    if after.cause is None and before.cause is None:
        story = ["Both builds are within rounding."]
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
