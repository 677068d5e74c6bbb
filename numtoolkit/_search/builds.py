"""Say what changed between two builds' outputs for the same inputs."""

from dataclasses import replace

import numpy as np

from numtoolkit._floats.arrays import EXTENDED, Array, same_value
from numtoolkit._graph.program import SINGLE
from numtoolkit._results.builds import BuildComparison
from numtoolkit._results.investigation import Investigation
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


def describe_change(before: Investigation, after: Investigation) -> BuildComparison:
    first, second = before.case._values, after.case._values
    counts = {name: _count_changes(first[name], second[name]) for name in first}
    old, new = ({n: o.comparison for n, o in f._check._outputs.items()} for f in (before, after))
    changed, retyped = sum(counts.values()), [n for n in old if old[n].dtype != new[n].dtype]
    if not changed and not retyped:
        same = "The two outputs are the same: nothing changed here."
        return BuildComparison(before, after, 0, (same,))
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
    return BuildComparison(before, after, changed, (*_story(before, after), extent))


def _story(before: Investigation, after: Investigation) -> list[str]:
    details = [f"Before, {before.detail}.", f"Now, {after.detail}."]
    if "inconclusive" in (before.verdict, after.verdict):
        return details
    if after.cause is None and before.cause is None:
        return ["Both builds are within rounding.", *_as_two_gpus(before, after)]
    if after.cause is None:
        return [f"The new build mends {before.cause}: before, {before.detail}."]
    if before.cause is None:
        return [f"The new build brings in {after.cause}.", sentence(after.detail)]
    if before.cause != after.cause:
        return [f"The cause went from {before.cause} to {after.cause}.", *details]
    differences = _as_two_gpus(before, after) or (details if before.detail != after.detail else [])
    return [f"Both builds have {after.cause}.", *differences]


def _as_two_gpus(before: Investigation, after: Investigation) -> list[str]:
    """Where units give every bit of both outputs, the sentences that say how they differ."""
    old, new = before._unit, after._unit
    if not (old and new and all(match.is_exact and match.is_telling for match in (old, new))):
        return []
    if {new.cause, *before.causes, *after.causes} != {old.cause}:
        return []
    if old.likeness == new.likeness or before.comparison.dtype != after.comparison.dtype:
        return []
    if old.cause and replace(old.schedule, unit=new.schedule.unit) != new.schedule:
        return []  # the fault itself may have changed
    is_one_gpu = any(set(a.families) & set(b.families) for a in old.units for b in new.units)
    how = "in the order of their sums" if is_one_gpu else "as two GPUs do"
    return [
        f"The two outputs differ only {how}.",
        f"The first is {old.likeness}.",
        f"The second is {new.likeness}.",
    ]
