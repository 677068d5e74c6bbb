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
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.investigate import investigate_case
from numtoolkit._shrinking import passes
from numtoolkit._shrinking.candidate import (
    LARGEST_COPIED,
    Candidate,
    bits_of,
    is_portable,
    live,
    modelled,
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

    `seconds` start once the cause is known. `on_step` is told the best so far after each try.
    A KeyboardInterrupt, from it or from the user, ends the search and keeps that.
    """
    spent, varies = 0, False
    if kernel is not None:
        finding, spent, varies = _start_live(case, kernel, finding, calls)
    finding = finding or investigate_case(with_output(case), None, None)
    if finding.cause is None:
        raise InputError(_nothing_to_bisect(case, finding, kernel))

    uncut = Best(Candidate.of(finding.case, finding._check._failing), finding._check)
    limits = calls - min(_KEPT_BACK, calls // 10), time.monotonic() + seconds
    shrinker = Shrinker(finding, uncut, *limits, on_step, spent, _REPEATS if varies else 1)
    stopped_by: Any = None
    neighbour = None
    try:
        try:
            _search(shrinker, kernel)
            # Trying one cause is quick, and seldom ends on a case that another explains better.
            if shrinker.best.steps and not shrinker.shows_the_cause(shrinker.best.check):
                shrinker.start_again(uncut)
                _search(shrinker, kernel)
        except OutOfBudget as budget:
            (stopped_by,) = budget.args
        shrinker.most_calls = calls
        is_modelled = shrinker.best.check.case._is_modelled and not shrinker.smallest.is_recorded
        if kernel is not None or is_modelled:
            with suppress(OutOfBudget):
                tried = ((why, shrinker.passing(c)) for c, why in _neighbours(shrinker.smallest))
                neighbour = next((Neighbour(why, case) for why, case in tried if case), None)
    except KeyboardInterrupt:
        stopped_by = "interrupt"

    best = shrinker.best
    smallest = shrinker.marked(best.check.case) if best.steps else best.check.case
    return Bisection(
        case=smallest,
        original=finding.case,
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


def _search(shrinker: Shrinker, kernel: Kernel | None) -> None:
    if kernel is not None:
        shrinker.run_with(partial(live, kernel))
        passes.run_all(shrinker)
        return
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
    finding = shrinker.finding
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
