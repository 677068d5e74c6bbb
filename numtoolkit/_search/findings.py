"""The parts of a finding that do not depend on the search, and how findings join and differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from numtoolkit._faults import stray_write
from numtoolkit._floats.arrays import EXTENDED, Array, same_value
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._measure.alternatives import choices_in
from numtoolkit._measure.check import stray_addresses
from numtoolkit._measure.screen import has_unbounded
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Alternative, BuildComparison, Investigation, Verdict
from numtoolkit._wording import counted, listing, sentence

_GRAVITY = get_args(Verdict)
_ALLOWABLE = (
    "narrow_intermediate",
    "narrow_accumulator",
    "approximate_function",
    "double_rounding",
)
_CHUNK = 1 << 20


def about(check: Check, **fields: Any) -> Investigation:
    """Return a finding on the check's output. Unless the fields say otherwise, it is healthy."""
    output = None if check._output in (SINGLE, INDICES) else check._output
    healthy = Investigation("rounding", None, check._headline(), output=output, _check=check)
    return replace(healthy, **fields)


def stray_writes(check: Check) -> Iterator[Investigation]:
    if (destination := check.case.destination) is None or not check.stray_writes:
        return
    written = np.zeros(destination.after.size, bool)
    destination._view(written)[...] = True
    inside = "" if check.outside else " The values inside the view are right."
    yield Investigation(
        stray_write.FAULT.verdict,
        stray_write.FAULT.cause,
        stray_write.describe(stray_addresses(check.case), written),
        support="fits",
        evidence=f"Seen directly, by comparing the buffer's bits before and after.{inside}",
        fix=stray_write.FAULT.fix,
        _check=check,
    )


def wrong_types(check: Check) -> Iterator[Investigation]:
    for name, detail in check._wrong_types.items():
        yield Investigation(
            "wrong",
            "wrong_format",
            detail,
            "fits",
            evidence="Seen directly, by comparing the types.",
            fix="Store the output in the function's type. If the kernel's type is meant, end the "
            "function with a cast to it.",
            output=name or None,
            _check=check._about(name),
        )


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
    shared: dict[str, Any] = {
        "allowed": tuple(dict.fromkeys(str(f.cause) for f in allowed)),
        "timed_out": any(f.timed_out for f in found),
    }
    if not faults:
        healthy = _as_allowed(allowed) if allowed else found[0] if found else about(check)
        return replace(_inconclusive(healthy) if healthy._check.inconclusive else healthy, **shared)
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
        **shared,
        fix=" ".join([str(fix), *further]),
        observations=tuple(dict.fromkeys(notes)),
        _further=tuple(Alternative(str(f.cause), f.detail) for f in rest),
    )


def _as_allowed(allowed: Sequence[Investigation]) -> Investigation:
    last, causes = allowed[-1], tuple(dict.fromkeys(str(f.cause) for f in allowed))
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


def _inconclusive(finding: Investigation) -> Investigation:
    fix = (
        "Leave `accumulate` out, so that the search can name the narrow type, and accept that "
        "with allow=['narrow_accumulator']. Or test with shorter sums."
        if "accumulate" in finding.case.params
        else "Test on inputs that leave more digits: smaller offsets and masks, or shorter sums."
    )
    if finding.comparison.unjudged and _has_choices(finding._check):
        fix = (
            "Return the chosen indices from both the kernel and the function, or test on inputs "
            "with fewer ties."
        )
    return replace(finding, verdict="inconclusive", fix=fix)


def _has_choices(check: Check) -> bool:
    roots = [*check.case._program.outputs.values()]
    return not check.comparison._problem.is_bounded and bool(choices_in(roots))


def finished(finding: Investigation, seconds: float) -> Investigation:
    """Return it with the notes that any finding may need."""
    notes = [*finding.observations, *_asides(finding._check)]
    if finding.timed_out:
        notes.append(
            f"The search ran out of its {seconds:.3g} s, so some causes were not tried. "
            "Pass a larger `seconds`, or bisect the case first."
        )
    return replace(finding, observations=tuple(notes))


def _asides(check: Check) -> Iterator[str]:
    errors = check.comparison
    if check.outside and check.wrong_indices:
        yield f"The indices are wrong too, in {check.wrong_indices:,} of {errors.size:,}."
    if errors.unjudged:
        why = (
            "that rounding alone could move anywhere, as when a mask swamps a whole row."
            if errors._problem.store.format.has_nan and errors._problem.store.format.has_zero
            else f"whose true value {errors.dtype} cannot hold. To require saturation, pass "
            "clamp=True."
        )
        if _has_choices(check):
            why = "behind ties or near ties. No way of breaking them that was tried gives these."
        yield f"Not judged: {counted(errors.unjudged, 'element')} {why}"
    problem = errors._problem
    if printed := [name.lstrip("@") for name in problem.printed]:
        if problem.working is FLOAT64:
            yield "Text with no dtype is read as float64. For another, give nt.load `dtype=`."
        yield (
            f"The printed digits of {' and '.join(printed)} do not pin down the bits, so the "
            "budget was widened, and a small fault could hide in it. A binary dump would tell."
        )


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
