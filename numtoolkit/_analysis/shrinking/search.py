"""From a failing case to the smallest one found."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._analysis.check import judge_case
from numtoolkit._analysis.finding import Finding
from numtoolkit._analysis.investigate import investigate_case
from numtoolkit._analysis.kernel_choices import with_output
from numtoolkit._analysis.shrinking import cuts, outputs, values
from numtoolkit._analysis.shrinking.neighbour import nearest_passing
from numtoolkit._analysis.shrinking.result import Shrunk, Step, Survivor
from numtoolkit._analysis.shrinking.sample import Sample, bits_of, standing_out
from numtoolkit._analysis.shrinking.shrinker import Best, OutOfBudget, Shrinker
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._errors import InputError

_REPEATS = 3  # runs of the original, and of each candidate if those differ
_KEPT_BACK = 8  # calls, to find the nearest passing input when the search uses up its own
_SURVIVORS_KEPT = 64


def shrink(
    case: Case,
    kernel: Kernel | None = None,
    *,
    finding: Finding | None = None,
    calls: int = 1000,
    seconds: float = 300.0,
    on_step: Callable[[Step], object] | None = None,
) -> Shrunk:
    """`finding` is the case's own, if known. `seconds` start once the cause is known.

    `on_step` is told the best so far after every call. A KeyboardInterrupt, from it or from the
    user, ends the search and keeps that.
    """
    if kernel is None:
        runs = []
        finding = finding or investigate_case(with_output(case), None, None)
    else:
        runs = [with_output_of(kernel, case) for _ in range(min(_REPEATS, calls))]
        finding = _finding_for(runs, finding)
    if finding.cause is None:
        raise InputError(_nothing_to_bisect(case, finding, kernel))

    original = finding.case
    varies = len({_output_bits(run) for run in runs}) > 1
    shrinker = Shrinker(
        Best(Sample.of(original), finding._judgement),
        partial(outputs.recorded, original),
        {finding.cause, *(other.cause for other in finding.alternatives)},
        calls - min(_KEPT_BACK, calls // 10),
        time.monotonic() + seconds,
        on_step,
        calls=len(runs),
        attempts=_REPEATS if varies else 1,
    )
    stopped_by: Any = None
    neighbour = None
    try:
        try:
            if kernel is None:
                _shrink_dump(shrinker, finding)
            else:
                _shrink_against(shrinker, partial(outputs.live, original, kernel))
        except OutOfBudget as spent:
            (stopped_by,) = spent.args
        shrinker.most_calls = calls
        if kernel is not None or _is_modelled(shrinker.best.judgement.case):
            with suppress(OutOfBudget):
                neighbour = nearest_passing(shrinker)
    except KeyboardInterrupt:
        stopped_by = "interrupt"

    best = shrinker.best
    smallest = best.judgement.case
    return Shrunk(
        case=smallest,
        original=original,
        cause=finding.cause,
        method="kernel" if kernel is not None else "model" if _is_modelled(smallest) else "rows",
        calls=shrinker.calls,
        steps=best.steps,
        survivors=tuple(_survivors(best.sample, original)),
        nearest_passing=neighbour,
        stopped_by=stopped_by,
        kernel_errors=len(shrinker.errors),
        nondeterministic=varies,
        _judgement=best.judgement,
        _kernel=kernel,
        _first_error=next(iter(shrinker.errors), None),
        _replay=finding.replay,
    )


def _shrink_dump(shrinker: Shrinker, finding: Finding) -> None:
    cuts.isolate_row(shrinker)
    if shrinker.sample.elements > outputs.LARGEST_COPIED:
        return
    # One row may be too little to show the cause.
    for axis in shrinker.sample.independent:
        cuts.thin(shrinker, axis)
    model = finding._model
    if model is not None and model.cause and model.is_portable and finding._judgement.outside:
        _shrink_against(shrinker, partial(outputs.modelled, finding.case, model))


def _shrink_against(shrinker: Shrinker, run: Callable[[Sample], Case]) -> None:
    """Cheap cuts first, and round again until nothing helps."""
    shrinker.run = run
    shrinker.best = replace(shrinker.best, sample=shrinker.sample.for_running())
    axes = (*shrinker.sample.independent, *shrinker.sample.reduced)
    names = list(shrinker.sample.inputs)
    cuts.isolate_row(shrinker)
    before = None
    while shrinker.best is not before:
        before = shrinker.best
        for axis in axes:
            cuts.shorten(shrinker, axis)
            cuts.thin(shrinker, axis)
        for fill in (values.zero, values.level):
            for name in names:
                fill(shrinker, name)
        cuts.flatten(shrinker)
        for axis in axes:
            cuts.squeeze(shrinker, axis)
            cuts.drop_odd_tiles(shrinker, axis)
        for name in names:
            values.simplify(shrinker, name)


def _finding_for(runs: list[Case], known: Finding | None) -> Finding:
    """Of the first run that fails, if any does."""
    distinct = {_output_bits(run): run for run in runs}
    if known is not None and known.cause is not None and _output_bits(known.case) in distinct:
        return known
    failing = (run for run in distinct.values() if len(distinct) == 1 or not judge_case(run))
    return investigate_case(next(failing, runs[0]), None, None)


def _output_bits(case: Case) -> tuple[bytes, ...]:
    written = case.actual if case.destination is None else case.destination.after
    return tuple(bits_of(t).tobytes() for t in (written, case.indices) if t is not None)


def _is_modelled(case: Case) -> bool:
    return case.origin.get("actual") == "model"


def _nothing_to_bisect(case: Case, finding: Finding, kernel: Kernel | None) -> str:
    refusal = f"{finding.case} does not fail, so there is nothing to bisect: its error is rounding."
    if kernel is None and case.actual is None:
        return f"{refusal} It has no `actual`, so the package's own kernel ran. Pass yours."
    if kernel is not None and case.actual is not None and not judge_case(case):
        return (
            f"The kernel does not fail on {case}, although the case's own `actual` does. Check "
            "that it is the same build and device, or leave the kernel out to bisect the dump."
        )
    return f"{refusal} If a test rejects it, nt.investigate audits that test's tolerance."


def _survivors(sample: Sample, original: Case) -> Iterator[Survivor]:
    if sample.elements > outputs.LARGEST_COPIED:
        return
    for name, tensor in sample.inputs.items():
        source, axes = original.inputs[name], sample.places[name]
        for position in np.flatnonzero(standing_out(tensor))[:_SURVIVORS_KEPT]:
            index = tuple(int(i) for i in np.unravel_index(position, tensor.shape))
            along = dict(zip(axes, index, strict=True))
            place = sample.origin.of([along.get(axis, 0) for axis in range(len(sample.shape))])
            was = tuple(min(place[a], n - 1) for a, n in zip(axes, source.shape, strict=True))
            yield Survivor(name, index, tensor[index].item(), was, np.asarray(source)[was].item())
