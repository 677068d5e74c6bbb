"""Say what changed between two builds' outputs for the same inputs."""

import numpy as np

from numtoolkit._diagnosis.unit_findings import as_two_gpus
from numtoolkit._floats.arrays import EXTENDED, same_value
from numtoolkit._results.builds import BuildComparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import sentence

_CHUNK = 1 << 20


def _count_changes(before: Investigation, after: Investigation) -> int:
    old, new = (np.asarray(finding.case.actual) for finding in (before, after))
    changed = 0
    for start in range(0, old.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            parts = (output.flat[start : start + _CHUNK].astype(EXTENDED) for output in (old, new))
            changed += int(np.count_nonzero(~same_value(*parts)))
    return changed


def describe_change(before: Investigation, after: Investigation) -> BuildComparison:
    changed, (old, new) = _count_changes(before, after), (before.comparison, after.comparison)
    if not changed and old.dtype == new.dtype:
        return BuildComparison(
            before, after, 0, ("The two outputs are the same: nothing changed here.",)
        )
    extent = (
        f"{changed:,} of {new.size:,} elements changed, and the largest absolute error went from "
        f"{old.max_absolute_error:.3g} to {new.max_absolute_error:.3g}."
    )
    if old.dtype != new.dtype:
        extent += f" The output went from {old.dtype} to {new.dtype}, so their ULPs differ in size."
    units = as_two_gpus(before, after)
    if "inconclusive" in (before.verdict, after.verdict):
        story = [f"Before, {before.detail}.", f"Now, {after.detail}."]
    elif after.cause is None and before.cause is None:
        story = ["Both builds are within rounding.", *units]
    elif after.cause is None:
        story = [f"The new build mends {before.cause}: before, {before.detail}."]
    elif before.cause is None:
        story = [f"The new build brings in {after.cause}.", sentence(after.detail)]
    else:
        both = f"Both builds have {after.cause}."
        other = f"The cause went from {before.cause} to {after.cause}."
        story = [both if before.cause == after.cause else other]
        if units:
            story += units
        elif before.detail != after.detail:
            story += [f"Before, {before.detail}.", f"Now, {after.detail}."]
    return BuildComparison(before, after, changed, (*story, extent))
