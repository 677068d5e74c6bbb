"""Run many cases through a kernel: to group what fails by cause, or to count a test's failures."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, rounded_outputs, with_output, with_output_of
from numtoolkit._engine.passes import replay
from numtoolkit._engine.threads import progress_bar
from numtoolkit._errors import InputError
from numtoolkit._graph.numerics import TREE
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.sweep import Flakiness, Group, Row, Sweep, name_of
from numtoolkit._search.causes import shows_again
from numtoolkit._search.investigate import check_allowing, investigate_case
from numtoolkit._tolerance.audit import correct_kernel
from numtoolkit._tolerance.rules import rule_for

_ESTABLISHED = 3  # cases that must show a cause beyond doubt before it is tried first


def survey(
    cases: Iterable[Case | None],
    total: int | None,
    kernel: Kernel | None,
    seconds: float,
    progress: bool,
    quick: bool = False,
) -> Sweep:
    """Return the sweep. It keeps one case of each cause, so a long list need not fit in memory.

    `quick` passes a case that is inside its budget, and tries the causes that keep recurring
    before it searches all the others.
    """
    so_far = _Survey(kernel, quick)
    stopped_by: Literal["seconds", "interrupt"] | None = None
    deadline = time.monotonic() + seconds
    try:
        with progress_bar(progress, total, "case") as bar:
            for case in cases:
                if time.monotonic() >= deadline:
                    stopped_by = "seconds"
                    break
                if case is not None:
                    so_far.rows.append(so_far.examine(case))
                bar.update()
    except KeyboardInterrupt:
        stopped_by = "interrupt"
    if so_far.rows and all(row.verdict == "error" for row in so_far.rows):
        raise InputError(f"The kernel gave no output on any case. {so_far.rows[0].detail}")
    return Sweep(tuple(so_far.rows), so_far.groups(), stopped_by)


@dataclass
class _Survey:
    kernel: Kernel | None
    quick: bool
    rows: list[Row] = field(default_factory=list)
    examples: dict[str, Investigation] = field(default_factory=dict)
    sure: Counter[str] = field(default_factory=Counter)  # how often each cause had no rival

    def examine(self, case: Case) -> Row:
        name = name_of(case)
        if self.kernel is not None:
            try:
                case = with_output_of(self.kernel, case)
            except InputError as error:
                return Row(name, "error", None, (), None, str(error))
        case = with_output(case)
        if self.quick and (row := self._at_a_glance(name, case)):
            return row
        found = investigate_case(case, None, None)
        if found.cause is not None:
            rivals = self.examples.get(found.cause, found), found
            self.examples[found.cause] = min(rivals, key=_obscurity)
            self.sure[found.cause] += found.support is not None and not found.alternatives
        others = tuple(other.cause for other in found.alternatives)
        return Row(name, found.verdict, found.cause, others, found.comparison.max_ulp, found.detail)

    def _at_a_glance(self, name: str, case: Case) -> Row | None:
        check = check_case(case)
        facts = check.comparison.max_ulp, check._headline()
        if check.passed:
            return Row(name, "rounding", None, (), *facts)
        for cause, count in self.sure.most_common():
            if count >= _ESTABLISHED and _shows(check, self.examples[cause]):
                return Row(name, self.examples[cause].verdict, cause, (), *facts)
        return None

    def groups(self) -> tuple[Group, ...]:
        """Return them. A case that two causes explain goes with the one that others confirm."""
        members: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.cause is not None:
                likeliest = max((row.cause, *row.alternatives), key=self.sure.__getitem__)
                members.setdefault(likeliest, []).append(row)
        groups = (Group(self.examples[cause], tuple(rows)) for cause, rows in members.items())
        return tuple(sorted(groups, key=lambda group: -len(group.rows)))


def _shows(check: Check, example: Investigation) -> bool:
    failing = [name for name, output in check._outputs.items() if output.outside]
    return all(shows_again(example, check, name) for name in failing or [check._output])


def _obscurity(finding: Investigation) -> tuple[bool, bool, int]:
    size = sum(tensor.size for tensor in finding.case.inputs.values())
    return bool(finding.alternatives), finding.support != "replayed", size


def estimate(
    cases: Iterable[Case],
    kernel: Kernel | None,
    expected: Kernel | None,
    on_trial: Callable[[], object],
) -> Flakiness:
    """Return the rates for cases with no output. Without a kernel, the correct one is tested."""
    outcomes, example, example_rank = [], None, (False, False)
    for blank in cases:
        case = blank if kernel is None else with_output_of(kernel, blank)
        case, fails, correct_fails = _trial(case, expected)
        is_outside = not check_allowing(case)
        if (is_outside, fails) > example_rank:
            example, example_rank = case, (is_outside, fails)
        outcomes.append((fails, correct_fails, is_outside))
        on_trial()
    failures, correct_failures, outside_budget = map(sum, zip(*outcomes, strict=True))
    return Flakiness(len(outcomes), failures, correct_failures, outside_budget, example)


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
