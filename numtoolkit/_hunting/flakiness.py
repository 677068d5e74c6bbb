"""How often a test on random inputs fails, and whether a correct kernel would too."""

from collections.abc import Callable, Iterable
from typing import cast

import numpy as np

from numtoolkit._arithmetic.variance import Level
from numtoolkit._case.case import Case
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._case.function_results import true_outputs
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._diagnosis.investigate import check_allowing
from numtoolkit._engine.host.passes import reference_of
from numtoolkit._hunting.correct import formula_output, function_output, stored
from numtoolkit._measure.check import check_case
from numtoolkit._results.flakiness import Flakiness
from numtoolkit._tolerance.rules import rule_for


def estimate(
    cases: Iterable[Case],
    kernel: Kernel | None,
    expected: Kernel | None,
    on_trial: Callable[[], object],
) -> Flakiness:
    """The cases have a tolerance and no output. Without a kernel, the correct one is tested."""
    trials = failures = correct_failures = outside_budget = 0
    example, example_rank = None, (False, False)
    for blank in cases:
        case = blank if kernel is None else with_output_of(kernel, blank)
        if isinstance(case, FunctionCase):
            case, fails, correct_fails = _function_trial(case, expected)
        else:
            case, fails, correct_fails = _formula_trial(case, expected)
        is_outside = not check_allowing(case)
        if (is_outside, fails) > example_rank:
            example, example_rank = case, (is_outside, fails)
        trials += 1
        failures += fails
        outside_budget += is_outside
        correct_failures += correct_fails
        on_trial()
    return Flakiness(trials, failures, correct_failures, outside_budget, example)


def _formula_trial(case: Case, expected: Kernel | None) -> tuple[Case, bool, bool]:
    """The case with both outputs, whether it fails its test, and whether a correct kernel does."""
    correct, wanted = formula_output(case), _expected_output(case, expected)
    actual = correct if case.actual is None else case.actual
    case = case._replace(actual=actual, expected=wanted)
    assert case.tolerance is not None
    rule = rule_for(case.tolerance, case)
    return case, not rule.passes(actual, wanted), not rule.passes(correct, wanted)


def _function_trial(case: FunctionCase, expected: Kernel | None) -> tuple[Case, bool, bool]:
    """The correct kernel rounds to 16 bits at the steps where the user's kernel seems to."""
    levels = dict.fromkeys(case._program.outputs, Level.DECLARED)
    if case._outputs:
        levels = {name: one.level for name, one in check_case(case)._outputs.items()}
    formats = {name: case._type_of(name)[1] for name in levels}
    correct = {n: function_output(case, n, fmt, levels[n]) for n, fmt in formats.items()}
    if expected is None:
        wanted = {n: stored(v, formats[n]) for n, v in true_outputs(case).items() if n in formats}
    else:
        wanted = cast(FunctionCase, with_output_of(expected, case))._outputs
    actual = case._outputs or correct
    done = case._replace(actual=case._structured(actual), expected=case._structured(wanted))
    assert case.tolerance is not None
    rules = {name: rule_for(case.tolerance, done, name) for name in wanted}
    fails, correct_fails = (
        not all(rule.passes(outputs[name], wanted[name]) for name, rule in rules.items())
        for outputs in (actual, correct)
    )
    return done, fails, correct_fails


def _expected_output(case: Case, expected: Kernel | None) -> np.ndarray:
    plan = case._plan
    if expected is None:
        return reference_of(plan.problem.but(formula=plan.strict), True).reshape(plan.shape)
    # The test's own reference may well be of a wider type than the kernel's output.
    params = {name: value for name, value in case.params.items() if name != "to"}
    output = with_output_of(expected, case._replace(params=params)).actual
    return np.asarray(output).reshape(plan.shape)
