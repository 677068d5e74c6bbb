"""Hold a case's outputs to their error budgets, and to the types that its function returns."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.integers import sizes_of
from numtoolkit._engine.passes import reference_of
from numtoolkit._engine.plans import work_of
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.rounding import is_exact_in
from numtoolkit._floats.store import Store
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.choices import following_orders, with_our_choices
from numtoolkit._measure.outputs import check_with_units, sample_of
from numtoolkit._measure.screen import surely_passes
from numtoolkit._results.check import Check, OutputCheck


def check_case(case: Case) -> Check:
    """Return the check of a case that has an `actual`."""
    problems = following_orders(case._problems, case._program)
    found: dict[str, OutputCheck] = {}

    def work(name: str) -> int:
        problem = problems[name]
        has_levels = len(problem.levels) > 1 and problem.root.size
        return work_of(problem.root, sample_of(problem)) if has_levels else 0

    for name in sorted(problems, key=work) if len(problems) > 1 else problems:
        # A kernel has one precision throughout, so what one output needed is not tried again.
        least = max((one.level for one in found.values() if not one.outside), default=Level.WORKING)
        found[name] = check_with_units(problems[name], tuple(case._outputs[name].shape), least)
    return assembled(case, {name: found[name] for name in problems})


def check_instead(case: Case, outputs: Mapping[str, np.ndarray]) -> Check:
    """Return the check of other outputs for the same inputs."""
    actual = case._structured(outputs)
    return check_case(case._replace(actual=actual, expected=None, destination=None))


def assembled(case: Case, outputs: Mapping[str, OutputCheck]) -> Check:
    """Return the check of a case, which is about the worst of its outputs."""
    values = {name: one for name, one in outputs.items() if name != INDICES}
    mistyped = wrong_types(case)

    def gravity(name: str) -> tuple[bool, float, bool, int]:
        one = values[name]
        share = one.outside / max(one.comparison.size, 1)
        return name in mistyped, share, one.inconclusive, one.level

    worst, outside = max(values, key=gravity), sum(one.outside for one in values.values())
    return Check(
        case,
        outputs[worst].comparison,
        outside,
        sum(one.outside for one in outputs.values()) - outside,
        len(stray_addresses(case)),
        inconclusive=not (outside or mistyped) and outputs[worst].inconclusive,
        _outputs=outputs,
        _output=worst,
        _wrong_types=mistyped,
    )


def stray_addresses(case: Case) -> np.ndarray:
    """Return the flat indices of the destination's buffer whose bits changed outside the view."""
    if (destination := case.destination) is None:
        return np.zeros(0, np.intp)
    bits = f"u{destination.after.itemsize}"
    changed = (destination.before.view(bits) != destination.after.view(bits)).reshape(-1)
    destination._view(changed)[...] = False
    return np.flatnonzero(changed)


def is_plainly_accurate(case: Case) -> bool:
    """Return whether an investigation is sure to say `rounding`. If not, it still may."""
    if len(stray_addresses(case)) or wrong_types(case):
        return False
    return surely_passes(list(with_our_choices(case._problems, case._program).values()))


def wrong_types(case: Case) -> dict[str, str]:
    """Return what is wrong with each output's type, by name. Our own ops take any type."""
    if case._function._library == "own":
        return {}
    return {name: why for name in case._outputs if (why := _objection(case, name))}


def _objection(case: Case, output: str) -> str | None:
    """Return what is wrong with an output's type. A coarse one would choose its own tolerance."""
    given, returned = format_of(case._outputs[output].dtype), case._program.formats.get(output)
    if returned is None or given.holds(returned):
        return None
    start = f"{f'output `{output}`' if output else 'the output'} is {given}"
    problem = case._problems[output]
    truth = cache(lambda: reference_of(problem.but(store=Store(FLOAT64))))
    if returned.is_integer:
        top, node = min(given.largest, 2**given.precision), case._program.outputs[output]
        if sizes_of([node], problem.inputs)[node] <= min(top, -given.lowest):
            return None
    elif given.is_integer:
        return f"{start}, where the function returns {returned}"
    else:
        top, floats = given.largest, _float_inputs(case)
        if any(map(given.holds, floats)):
            return None
        # Codes that are unpacked with no loss, as MXFP4's are into 16 bits, have no float input.
        if not floats and truth().any() and is_exact_in(truth(), given):
            return None
        if all(given.precision < fmt.precision for fmt in (returned, *floats)):
            return f"{start}, narrower than the function's {returned} and than any float input"
    values = truth()
    least, most = (end(values, initial=0, where=np.isfinite(values)) for end in (np.min, np.max))
    is_lost = not returned.is_integer and 0 < max(most, -least) < given.smallest_normal
    if max(given.lowest, -top - 1) <= least and most <= top and not is_lost:
        return None
    return f"{start}, which cannot hold the values that the function returns in {returned}"


def _float_inputs(case: Case) -> list[Format]:
    """Return their types, with those of a module's weights. A scale in E8M0 has no digits."""
    weights = (n.value for n in case._program.nodes if n.kind == "constant" and n.name)
    formats = (format_of(tensor.dtype) for tensor in (*case.inputs.values(), *weights))
    return [fmt for fmt in formats if not fmt.is_integer and fmt.has_zero]
