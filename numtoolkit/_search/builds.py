"""Say what changed between two builds' outputs for the same inputs."""

import numpy as np

from numtoolkit._floats.arrays import EXTENDED, Array, same_value
from numtoolkit._graph.program import SINGLE
from numtoolkit._results.builds import BuildComparison
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.units import as_two_gpus
from numtoolkit._wording import listing, sentence

_CHUNK = 1 << 20


def _count_changes(before: Array, after: Array) -> int:
    old, new = np.asarray(before), np.asarray(after)
    changed = 0
    for start in range(0, old.size, _CHUNK):
        with np.errstate(invalid="ignore"):
            parts = (output.flat[start : start + _CHUNK].astype(EXTENDED) for output in (old, new))
            changed += int(np.count_nonzero(~same_value(*parts)))
    return changed


def _comparisons(finding: Investigation) -> dict[str, Comparison]:
    """By output."""
    return {name: one.comparison for name, one in finding._check._outputs.items()}


def describe_change(before: Investigation, after: Investigation) -> BuildComparison:
    first, second = before.case._values, after.case._values
    counts = {name: _count_changes(first[name], second[name]) for name in first}
    changed, old, new = sum(counts.values()), _comparisons(before), _comparisons(after)
    retyped = [name for name in old if old[name].dtype != new[name].dtype]
    if not changed and not retyped:
        return BuildComparison(
            before, after, 0, ("The two outputs are the same: nothing changed here.",)
        )
    was, now = (max(one.max_absolute_error for one in side.values()) for side in (old, new))
    size = sum(one.size for one in new.values())
    moved = listing([f"`{name}`" for name, count in counts.items() if count], 12)
    where = f", in {moved}" if len(counts) > 1 and changed else ""
    extent = (
        f"{changed:,} of {size:,} elements changed{where}, and the largest absolute error went "
        f"from {was:.3g} to {now:.3g}."
    )
    for name in retyped:
        output = "output" if name == SINGLE else f"output `{name}`"
        extent += (
            f" The {output} went from {old[name].dtype} to {new[name].dtype}, so their ULPs differ "
            "in size."
        )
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
