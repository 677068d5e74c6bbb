"""Run many cases through a kernel, and group what fails by its cause."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, awaits_output, with_output_of, with_outputs
from numtoolkit._case.own_kernel import run_kernel
from numtoolkit._errors import InputError
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.sweep import Group, Row, Sweep, name_of
from numtoolkit._search.causes import shows_again
from numtoolkit._search.investigate import investigate_case

_ESTABLISHED = 3  # cases that must show a cause beyond doubt before it is tried first


def survey(
    cases: Iterable[Case | None],
    kernel: Kernel | None,
    *,
    seconds: float,
    on_case: Callable[[], object],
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
        for case in cases:
            if time.monotonic() >= deadline:
                stopped_by = "seconds"
                break
            if case is not None:
                so_far.rows.append(so_far.examine(case))
            on_case()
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
        elif awaits_output(case):
            case = with_outputs(case, run_kernel(case))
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
