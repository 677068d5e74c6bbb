"""Hold a case's outputs to their error budgets."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.plans import work_of
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.choices import following_orders, with_our_choices
from numtoolkit._measure.output_type import wrong_types
from numtoolkit._measure.outputs import check_output, sample_of
from numtoolkit._measure.screen import surely_passes
from numtoolkit._measure.unit_budgets import check_with_units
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
        checker = partial(check_output, shape=tuple(case._outputs[name].shape), least=least)
        found[name] = check_with_units(problems[name], checker)
    return assembled(case, {name: found[name] for name in problems})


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
