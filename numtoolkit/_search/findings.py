"""How findings join into one, and how those of two builds differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from numtoolkit._floats.arrays import EXTENDED, Array, same_value
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._measure.alternatives import choices_in
from numtoolkit._measure.screen import has_unbounded
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Alternative, BuildComparison, Investigation, Verdict
from numtoolkit._wording import counted, listing, sentence

_GRAVITY = get_args(Verdict)
_ALLOWABLE = "narrow_intermediate", "narrow_accumulator", "approximate_function", "double_rounding"


def about(check: Check, **fields: Any) -> Investigation:
    """Return a finding on the check's output. Unless the fields say otherwise, it is healthy."""
    output = None if check._output in (SINGLE, INDICES) else check._output
    healthy = Investigation("rounding", None, check._headline(), output=output, _check=check)
    return replace(healthy, **fields)


def is_allowed(finding: Investigation) -> bool:
    """Errors that merely look like an allowed cause's could be anything of that size."""
    return finding.cause in finding.case.allow and not finding._is_fingerprint


def gravest(check: Check, found: Sequence[Investigation]) -> Investigation:
    """Return one finding for all. Of equally grave causes, a named one leads, then the first."""
    allowed = list(filter(is_allowed, found))
    faults = sorted(
        (f for f in found if f.cause is not None and f not in allowed),
        key=lambda f: (-_GRAVITY.index(f.verdict), f.cause == "unexplained"),
    )
    causes = tuple(dict.fromkeys(str(f.cause) for f in allowed))
    timed_out = any(f.timed_out for f in found)
    if not faults:
        healthy = _as_allowed(allowed, causes) if allowed else found[0] if found else about(check)
        if healthy._check.inconclusive:
            healthy = replace(healthy, verdict="inconclusive", fix=_to_conclude(healthy._check))
        return replace(healthy, allowed=causes, timed_out=timed_out)
    first, *rest = faults
    notes = [note for f in faults for note in f.observations]
    notes += [f"Allowed, and also there: {f.cause} ({f.detail})." for f in allowed]
    notes += [
        f"`allow` names {f.cause}, but covers only errors that a model reproduces."
        for f in faults
        if f.cause in check.case.allow
    ]
    is_allowable = first.cause in _ALLOWABLE and not (rest or first._is_fingerprint)
    fix = first.fix
    if is_allowable and "allow" not in check.case._own_parameters:
        fix = f"{fix} If it is meant, pass allow={[*check.case.allow, first.cause]}."
    further = dict.fromkeys(f"For {f.cause}: {f.fix}" for f in rest if f.cause != first.cause)
    return replace(
        first,
        allowed=causes,
        timed_out=timed_out,
        fix=" ".join([str(fix), *further]),
        observations=tuple(dict.fromkeys(notes)),
        _further=tuple(Alternative(str(f.cause), f.detail) for f in rest),
    )


def _as_allowed(allowed: Sequence[Investigation], causes: tuple[str, ...]) -> Investigation:
    last = allowed[-1]
    check = replace(last._check, inconclusive=False, _allowed=causes)
    for output, one in check._outputs.items():
        if has_unbounded(one.comparison):
            check = replace(check._about(output), inconclusive=True)
    return about(
        check,
        detail=f"{check._headline()}: {'; '.join(f.detail for f in allowed)}",
        replay=last.replay,
        healthy_replay=last.healthy_replay,
        evidence=last.evidence,
        _model=last._model,
    )


def _to_conclude(check: Check) -> str:
    if check.comparison.unjudged and _has_choices(check):
        return (
            "Return the chosen indices from both the kernel and the function, or test on inputs "
            "with fewer ties."
        )
    if "accumulate" in check.case.params:
        return (
            "Leave `accumulate` out, so that the search can name the narrow type, and accept that "
            "with allow=['narrow_accumulator']. Or test with shorter sums."
        )
    return "Test on inputs that leave more digits: smaller offsets and masks, or shorter sums."


def _has_choices(check: Check) -> bool:
    roots = [*check.case._program.outputs.values()]
    return not check.comparison._problem.is_bounded and bool(choices_in(roots))


def asides(finding: Investigation, seconds: float) -> Iterator[str]:
    """Yield the notes that any finding may need."""
    check, errors, problem = finding._check, finding.comparison, finding.comparison._problem
    if check.outside and check.wrong_indices:
        yield f"The indices are wrong too, in {check.wrong_indices:,} of {errors.size:,}."
    if errors.unjudged:
        why = (
            "that rounding alone could move anywhere, as when a mask swamps a whole row."
            if problem.store.format.has_nan and problem.store.format.has_zero
            else f"whose true value {errors.dtype} cannot hold. To require saturation, pass "
            "clamp=True."
        )
        if _has_choices(check):
            why = "behind ties or near ties. No way of breaking them that was tried gives these."
        yield f"Not judged: {counted(errors.unjudged, 'element')} {why}"
    if printed := [name.lstrip("@") for name in problem.printed]:
        if problem.working is FLOAT64:
            yield "Text with no dtype is read as float64. For another, give nt.load `dtype=`."
        yield (
            f"The printed digits of {' and '.join(printed)} do not pin down the bits, so the "
            "budget was widened, and a small fault could hide in it. A binary dump would tell."
        )
    if finding.timed_out:
        yield (
            f"The search ran out of its {seconds:.3g} s, so some causes were not tried. "
            "Pass a larger `seconds`, or bisect the case first."
        )


@np.errstate(invalid="ignore")
def _count_changes(before: Array, after: Array) -> int:
    pair = np.asarray(before), np.asarray(after).reshape(before.shape)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    chunks = np.nditer(pair, flags, op_dtypes=[EXTENDED, EXTENDED], casting="unsafe")
    return sum(int(np.count_nonzero(~same_value(old, new))) for old, new in chunks)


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
