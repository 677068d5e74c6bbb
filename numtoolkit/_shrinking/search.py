"""From a failing case to the smallest one found."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, require_kernel, with_output, with_output_of
from numtoolkit._engine.tensors import elements_at, native
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._importers.tracing import named_leaves
from numtoolkit._measure.check import check_case
from numtoolkit._results.bisection import Bisection, Cut, Neighbour, Survivor
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.causes import shows_again
from numtoolkit._search.investigate import investigate_case
from numtoolkit._shrinking import passes
from numtoolkit._shrinking.candidate import (
    LARGEST_COPIED,
    Candidate,
    bits_of,
    is_portable,
    live,
    modelled,
    recorded,
    standing_out,
)
from numtoolkit._shrinking.shrinker import Best, OutOfBudget, Shrinker
from numtoolkit._wording import subscript

_KEPT_BACK = 8  # calls, to find the nearest passing input when the search uses up its own
_SURVIVORS_KEPT = 64
_REPEATS = 3  # runs of the original, and of each candidate if those differ
_ROOM_FOR_TIES = 100  # calls; a smaller budget spends none on telling two causes apart


def shrink(
    case: Case,
    kernel: Kernel | None = None,
    *,
    finding: Investigation | None = None,
    calls: int = 1000,
    seconds: float = 300.0,
    on_step: Callable[[Cut], object] | None = None,
) -> Bisection:
    """Return the smallest case found. `finding` is the case's own, if known.

    `seconds` start once the cause is known. `on_step` is told the best so far after every call.
    A KeyboardInterrupt, from it or from the user, ends the search and keeps that.
    """
    spent, varies = 0, False
    if kernel is not None:
        finding, spent, varies = _start_live(case, kernel, finding, calls)
    finding = finding or investigate_case(with_output(case), None, None)
    if finding.cause is None:
        raise InputError(_nothing_to_bisect(case, finding, kernel))

    original, output = finding.case, finding._check._failing
    shrinker = Shrinker(
        Best(Candidate.of(original, output), finding._check),
        recorded,
        lambda check: output in check._outputs and shows_again(finding, check, output),
        calls - min(_KEPT_BACK, calls // 10),
        time.monotonic() + seconds,
        on_step,
        calls=spent,
        attempts=_REPEATS if varies else 1,
    )

    def search() -> None:
        if kernel is None:
            _shrink_dump(shrinker, finding)
        else:
            shrinker.run_with(partial(live, kernel))
            passes.run_all(shrinker)

    stopped_by: Any = None
    neighbour, uncut, shows_it = None, shrinker.best, partial(_shows_the_cause, finding)
    try:
        try:
            search()
            # Trying one cause is quick, and seldom ends on a case that another explains better.
            if shrinker.best.steps and not shows_it(shrinker.best.check):
                shrinker.start_again(uncut, shows_it)
                search()
        except OutOfBudget as budget:
            (stopped_by,) = budget.args
        shrinker.most_calls = calls
        can_run = not shrinker.smallest.is_recorded
        if can_run and (kernel is not None or shrinker.best.check.case._is_modelled):
            with suppress(OutOfBudget):
                neighbour = _nearest_passing(shrinker)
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
        survivors=tuple(_survivors(best.candidate)),
        nearest_passing=neighbour,
        stopped_by=stopped_by,
        kernel_errors=len(shrinker.errors),
        nondeterministic=varies,
        _check=best.check,
        _kernel=kernel,
        _first_error=next(iter(shrinker.errors), None),
        _replay=finding.replay,
    )


def _marked(case: Case, finding: Investigation) -> Case:
    """Return the case with the cause that the whole showed, since a few numbers fit several."""
    if finding.support not in ("replayed", "fits"):
        return case
    return case._replace(origin=case.origin | {"bisected_for": finding.cause})


def _shows_the_cause(finding: Investigation, check: Check) -> bool:
    """Return whether a search of every cause names the original's."""
    if finding.cause == "unexplained":
        return True
    found = investigate_case(_marked(check.case, finding), None, None, False)
    return found.cause in {*finding.causes, *(other.cause for other in finding.alternatives)}


def _shrink_dump(shrinker: Shrinker, finding: Investigation) -> None:
    shrinker.run = recorded
    passes.isolate_row(shrinker)
    if (row := shrinker.smallest).elements > LARGEST_COPIED:
        return
    # One row may be too little to show the cause.
    for factor in row.independent:
        passes.thin(shrinker, factor)
    # The graph does not show every independent part, such as a causal mask's first rows.
    for factor in () if row.has_rows else row.mixed:
        if factor in sum(row.axes.outputs[row.output], ()):
            passes.shorten(shrinker, factor)
            passes.thin(shrinker, factor)
    model, check = finding._model, finding._check
    is_exact = finding.cause != "unexplained" and not finding._is_fingerprint
    is_wanted = is_exact and check.outside and check._output == row.output
    if model and is_wanted and is_portable(model, check.comparison._problem):
        shrinker.run_with(partial(modelled, model))
        passes.run_all(shrinker)


def _start_live(
    case: Case, kernel: Kernel, known: Investigation | None, most_calls: int
) -> tuple[Investigation, int, bool]:
    """Return a finding about the kernel, the calls spent, and whether its bits vary among them."""
    calls = 0

    @wraps(require_kernel(kernel), updated=())
    def counted(**arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        return kernel(**arguments)

    runs = (with_output_of(counted, case) for _ in range(min(_REPEATS, most_calls)))
    distinct = {_output_bits(run): run for run in runs}
    varies = len(distinct) > 1
    if known is None or known.cause is None or _output_bits(known.case) not in distinct:
        worst = min(distinct.values(), key=lambda run: varies and check_case(run).passed)
        settles_ties = most_calls >= _ROOM_FOR_TIES and not varies
        known = investigate_case(worst, counted if settles_ties else None, None)
    return known, calls, varies


def _output_bits(case: Case) -> tuple[bytes, ...]:
    written = case.actual if case.destination is None else case.destination.after
    return tuple(bits_of(tensor).tobytes() for _, tensor in named_leaves((written, case.indices)))


def _nothing_to_bisect(case: Case, finding: Investigation, kernel: Kernel | None) -> str:
    if finding.verdict == "inconclusive":
        return f"{finding.case} shows no cause to bisect for: {finding.detail}. {finding.fix}"
    refusal = f"{finding.case} does not fail, so there is nothing to bisect: its error is rounding."
    if kernel is None and case.actual is None:
        return f"{refusal} It has no `actual`, so the package's own kernel ran. Pass yours."
    if kernel is not None and case.actual is not None and not check_case(case):
        return (
            f"The kernel does not fail on {case}, although the case's own `actual` does. Check "
            "that it is the same build and device, or leave the kernel out to bisect the dump."
        )
    return f"{refusal} If a test rejects it, nt.investigate audits that test's tolerance."


def _nearest_passing(shrinker: Shrinker) -> Neighbour | None:
    for candidate, description in _neighbours(shrinker.smallest):
        if (case := shrinker.passing(candidate)) is not None:
            return Neighbour(description, case)
    return None


def _neighbours(failing: Candidate) -> Iterator[tuple[Candidate, str]]:
    """Yield it one position shorter, and then with an input's last value one ULP off, or zero."""
    long = [f for f in sorted(failing.independent + failing.mixed) if failing.lengths[f] > 1]
    for factor in sorted(long, key=lambda factor: -failing.lengths[factor]):
        shorter = failing.take({factor: np.sort(passes.by_importance(failing, factor)[:-1])})
        (name, length), (_, less) = (c.axes.shown(factor, c.lengths) for c in (failing, shorter))
        which = f" of {name}" if len(long) > 1 else ""
        yield shorter, f"fails at length {length}{which}, passes at {less}"
    for name in failing.simplifiable:
        tensor = failing.inputs[name]
        for position in np.flatnonzero(tensor)[-1:]:
            pattern = int(bits_of(tensor).flat[position])
            patterns = 1 << format_of(tensor.dtype).bits
            element = name + subscript(np.unravel_index(position, tensor.shape))
            for other in ((pattern - 1) % patterns, (pattern + 1) % patterns, 0):
                altered = tensor.copy()
                bits_of(altered).flat[position] = other
                old, new = tensor.flat[position], altered.flat[position]
                description = f"fails with {element} = {old!s}, passes with {new!s}"
                yield failing.with_input(name, altered), description


def _survivors(candidate: Candidate) -> Iterator[Survivor]:
    for name, given in candidate.inputs.items() if candidate.elements <= LARGEST_COPIED else ():
        tensor, source = native(given), candidate.axes.case.inputs[name]
        for position in np.flatnonzero(standing_out(tensor))[:_SURVIVORS_KEPT]:
            index = tuple(map(int, np.unravel_index(position, tensor.shape)))
            was = candidate.source_of(candidate.axes.inputs[name], index)
            before = elements_at(source, tuple(map(np.atleast_1d, was))).item()
            yield Survivor(name, index, tensor[index].item(), was, before)
