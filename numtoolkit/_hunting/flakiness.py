"""How often a test on random inputs fails, and whether a correct kernel would too."""

from collections.abc import Callable, Iterable

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._case.own_kernel import rounded_outputs
from numtoolkit._engine.passes import replay
from numtoolkit._graph.numerics import TREE
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_case
from numtoolkit._results.flakiness import Flakiness
from numtoolkit._search.investigate import check_allowing
from numtoolkit._tolerance.models import correct_kernel
from numtoolkit._tolerance.rules import rule_for


def estimate(
    cases: Iterable[Case],
    kernel: Kernel | None,
    expected: Kernel | None,
    on_trial: Callable[[], object],
) -> Flakiness:
    """Return the rates for cases with no output. Without a kernel, the correct one is tested."""
    trials = failures = correct_failures = outside_budget = 0
    example, example_rank = None, (False, False)
    for blank in cases:
        case = blank if kernel is None else with_output_of(kernel, blank)
        case, fails, correct_fails = _trial(case, expected)
        is_outside = not check_allowing(case)
        if (is_outside, fails) > example_rank:
            example, example_rank = case, (is_outside, fails)
        trials += 1
        failures += fails
        outside_budget += is_outside
        correct_failures += correct_fails
        on_trial()
    return Flakiness(trials, failures, correct_failures, outside_budget, example)


def _trial(case: Case, expected: Kernel | None) -> tuple[Case, bool, bool]:
    """Return the case with both outputs, whether it fails, and whether a correct kernel does.

    That one rounds to 16 bits at the steps where the user's kernel seems to.
    """
    problems = {name: case._bound(name) for name in case._problems if name != INDICES}
    levels = dict.fromkeys(problems, Level.DECLARED)
    if case._outputs and any(len(problem.levels) > 1 for problem in problems.values()):
        levels = {name: one.level for name, one in check_case(case)._outputs.items()}
    correct = {
        name: replay(correct_kernel(problem, levels[name], TREE)).reshape(case._type_of(name)[0])
        for name, problem in problems.items()
    }
    if expected is None:
        wanted = rounded_outputs(case, {name: case._type_of(name)[1] for name in problems})
    else:
        # The test's own reference may well be of a wider type than the kernel's output.
        params = {n: value for n, value in case.params.items() if n != "to" or case._is_function}
        given = with_output_of(expected, case._replace(params=params))._values
        wanted = {name: given[name].reshape(correct[name].shape) for name in given}
    actual = case._values or correct
    done = case._replace(actual=case._structured(actual), expected=case._structured(wanted))
    assert case.tolerance is not None
    rules = {name: rule_for(case.tolerance, done, name) for name in wanted}
    fails, correct_fails = (
        not all(rule.passes(outputs[name], wanted[name]) for name, rule in rules.items())
        for outputs in (actual, correct)
    )
    return done, fails, correct_fails
