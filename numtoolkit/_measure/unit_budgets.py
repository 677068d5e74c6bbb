"""The budget of a float8 product, which depends on the matrix unit that gave the output."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from numtoolkit._engine.problem import Problem
from numtoolkit._graph import rewrites
from numtoolkit._interpreters.bound import Outlook
from numtoolkit._interpreters.schedules import HEALTHY_RUN
from numtoolkit._measure.products import Products
from numtoolkit._results.check import OutputCheck
from numtoolkit._results.unit_match import UnitMatch

Checker: TypeAlias = Callable[[Problem], OutputCheck]  # holds an output to a problem's own budget
_MARGIN = 2  # over the largest error in a sample


def check_with_units(problem: Problem, check: Checker) -> OutputCheck:
    """Return the check of any output. A float8 product's is chosen by a replay, which it keeps."""
    products = Products.of(problem)
    if products is None or not products.may_be_narrow:
        return check(problem)
    match = products.replay()
    if not problem.is_bounded:
        # No variance tells a sum that is promoted in time from one that never is.
        found = check(problem.but(float8_loss=0.0) if match and match.cause else problem)
        return replace(found, unit=match)
    found = _under_a_bound(problem, products, match, check)
    is_replayed = match is not None and match.is_healthy and match.is_exact
    if found.outside and match and is_replayed and _gives_the_worst(products, match, found):
        found = check_as_replayed(problem, products, match, check)
    return replace(found, unit=match)


def _gives_the_worst(products: Products, match: UnitMatch, found: OutputCheck) -> bool:
    return products.gives_the_worst(match.schedule, found.comparison._summary)


def _under_a_bound(
    problem: Problem, products: Products, match: UnitMatch | None, check: Checker
) -> OutputCheck:
    """Return the check, against a narrow unit's far wider bound only if the output shows one."""
    narrow = on_units(problem, HEALTHY_RUN)
    if match is not None:
        is_replayed = match.fits and match.is_telling and match.schedule.unit.is_narrow
        if is_replayed or match.errors == "alike":
            return check(narrow)
    strict = check(problem)
    if not strict.outside or (match is not None and match.errors == "smaller"):
        return strict
    lenient = check(narrow)
    if lenient.outside or match is None:
        return lenient
    # The output fails. Its fault is best sought with just enough room for a narrow unit's errors.
    snug = check(on_units(problem, HEALTHY_RUN, share=min(_MARGIN * products.narrow_share(), 1)))
    return snug if snug.outside else strict


def check_as_replayed(
    problem: Problem, products: Products, match: UnitMatch, check: Checker
) -> OutputCheck:
    """Return the check against the budget of the unit that gives the output.

    If that unit also gives the elements outside it, the budget is the worst that it could do.
    """
    run = match.run if match.schedule.unit.is_narrow else 0
    found = check(on_units(problem, run))
    if found.outside and problem.is_bounded and _gives_the_worst(products, match, found):
        return check(on_units(problem, run, "worst"))
    return found


def on_units(
    problem: Problem, run: int, outlook: Outlook = "likely", share: float = 1.0
) -> Problem:
    """Return the problem with a budget for `run` products in a narrow unit's own total."""
    if not problem.is_bounded:
        return problem.but(float8_loss=max(run / HEALTHY_RUN, 1))
    root = rewrites.each(
        problem.root,
        lambda node: node.kind == "contract",
        lambda node: node.using(narrow_run=run, narrow_share=share),
    )
    return problem.but(root=root, outlook=outlook)
