"""From a failing case to the smallest one found."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._case.live import Kernel
from numtoolkit._case.own_kernel import with_output
from numtoolkit._engine.sources import part_of
from numtoolkit._errors import InputError
from numtoolkit._results.bisection import Bisection, Cut, Survivor
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.causes import shows_again
from numtoolkit._search.investigate import investigate_case
from numtoolkit._shrinking import cuts, outputs, values
from numtoolkit._shrinking.candidate import LARGEST_COPIED, Candidate, standing_out
from numtoolkit._shrinking.neighbour import nearest_passing
from numtoolkit._shrinking.programs.candidate import FunctionCandidate
from numtoolkit._shrinking.shrinker import Best, OutOfBudget, Shrinker
from numtoolkit._shrinking.start import REPEATS, Start, nothing_to_bisect, start_live

_KEPT_BACK = 8  # calls, to find the nearest passing input when the search uses up its own
_SURVIVORS_KEPT = 64


def shrink(
    case: Case,
    kernel: Kernel | None = None,
    *,
    finding: Investigation | None = None,
    calls: int = 1000,
    seconds: float = 300.0,
    on_step: Callable[[Cut], object] | None = None,
) -> Bisection:
    """`finding` is the case's own, if known. `seconds` start once the cause is known.

    `on_step` is told the best so far after every call. A KeyboardInterrupt, from it or from the
    user, ends the search and keeps that.
    """
    if kernel is None:
        first = Start(finding or investigate_case(with_output(case), None, None))
    else:
        first = start_live(case, kernel, finding, calls)
    finding = first.finding
    if finding.cause is None:
        raise InputError(nothing_to_bisect(case, finding, kernel))

    original, output = finding.case, finding._check._failing
    whole = (
        FunctionCandidate.failing(original, output, is_dump=kernel is None)
        if isinstance(original, FunctionCase)
        else Candidate.of(original)
    )
    shrinker = Shrinker(
        Best(whole, finding._check),
        lambda candidate: candidate.as_recorded(),
        lambda check: output in check._outputs and shows_again(finding, check, output),
        calls - min(_KEPT_BACK, calls // 10),
        time.monotonic() + seconds,
        on_step,
        calls=first.calls,
        attempts=REPEATS if first.varies else 1,
    )

    def search() -> None:
        if kernel is None:
            _shrink_dump(shrinker, finding)
        else:
            _shrink_against(shrinker, partial(outputs.live, kernel))

    stopped_by: Any = None
    neighbour, uncut, shows_it = None, shrinker.best, partial(_shows_the_cause, finding)
    try:
        try:
            search()
            # Trying one cause is quick, and seldom ends on a case that another explains better.
            if finding._by_changes and shrinker.best.steps and not shows_it(shrinker.best.check):
                shrinker.start_again(uncut, shows_it)
                search()
        except OutOfBudget as spent:
            (stopped_by,) = spent.args
        shrinker.most_calls = calls
        can_run = not shrinker.smallest.outputs
        if can_run and (kernel is not None or shrinker.best.check.case._is_modelled):
            with suppress(OutOfBudget):
                neighbour = nearest_passing(shrinker)
    except KeyboardInterrupt:
        stopped_by = "interrupt"

    best = shrinker.best
    smallest = _marked(best.check.case, finding) if best.steps else best.check.case
    return Bisection(
        case=smallest,
        original=original,
        cause=finding.cause,
        method="kernel" if kernel is not None else "model" if smallest._is_modelled else "rows",
        calls=shrinker.calls,
        steps=best.steps,
        survivors=tuple(_survivors(best.candidate, original)),
        nearest_passing=neighbour,
        stopped_by=stopped_by,
        kernel_errors=len(shrinker.errors),
        nondeterministic=first.varies,
        _check=best.check,
        _kernel=kernel,
        _first_error=next(iter(shrinker.errors), None),
        _replay=finding.replay,
    )


def _marked(case: Case, finding: Investigation) -> Case:
    """A few numbers fit several causes, so keep what the whole case showed."""
    if finding.support not in ("replayed", "fits"):
        return case
    return case._replace(origin=case.origin | {"bisected_for": finding.cause})


def _shows_the_cause(finding: Investigation, check: Check) -> bool:
    """Whether a search of every cause names the original's."""
    if finding.cause == "unexplained":
        return True
    found = investigate_case(_marked(check.case, finding), None, None, False)
    return found.cause in {*finding.causes, *(other.cause for other in finding.alternatives)}


def _shrink_dump(shrinker: Shrinker, finding: Investigation) -> None:
    cuts.isolate_row(shrinker)
    if shrinker.smallest.elements > LARGEST_COPIED:
        return
    # One row may be too little to show the cause.
    for axis in shrinker.smallest.independent:
        cuts.thin(shrinker, axis)
    for axis in shrinker.smallest.perhaps_independent:
        cuts.shorten(shrinker, axis)
        cuts.thin(shrinker, axis)
    model = finding._model
    if model is not None and model.cause and model.is_portable and finding._check.outside:
        _shrink_against(shrinker, partial(outputs.modelled, model))


def _shrink_against(shrinker: Shrinker, run: Callable[[Candidate], Case | None]) -> None:
    """Cheap cuts first, and round again until nothing helps."""
    shrinker.run = run
    shrinker.best = replace(shrinker.best, candidate=shrinker.smallest.for_running())
    axes = (*shrinker.smallest.independent, *shrinker.smallest.reduced)
    names = shrinker.smallest.simplifiable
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


def _survivors(candidate: Candidate, original: Case) -> Iterator[Survivor]:
    if candidate.elements > LARGEST_COPIED:
        return
    for name, tensor in candidate.inputs.items():
        source = original.inputs[name]
        for position in np.flatnonzero(standing_out(tensor))[:_SURVIVORS_KEPT]:
            index = tuple(int(i) for i in np.unravel_index(position, tensor.shape))
            uncut = zip(candidate.source_of(name, index), source.shape, strict=True)
            was = tuple(min(at, length - 1) for at, length in uncut)
            before = part_of(source, tuple(slice(at, at + 1) for at in was)).item()
            yield Survivor(name, index, tensor[index].item(), was, before)
