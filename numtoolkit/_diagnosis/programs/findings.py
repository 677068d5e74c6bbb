"""From the check of a function to findings: one for each cause, in the user's terms."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._arithmetic.variance import Level
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._diagnosis import findings
from numtoolkit._diagnosis.programs.description import described
from numtoolkit._diagnosis.programs.search import Candidate, Search, on_the_whole
from numtoolkit._engine.programs.choices import following_orders
from numtoolkit._faults.programs import PROGRAM_FAULTS
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._program.program import SINGLE
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Alternative, Investigation
from numtoolkit._wording import counted, listing, share

_REPLAYED = 0.99
_FEWEST_TELLING = 4  # failing elements; fewer have too many explanations, however well they match


def find(
    case: FunctionCase, check: Check, seconds: float, causes: Collection[str] = PROGRAM_FAULTS
) -> Iterator[Investigation]:
    """The output that the check is about comes first. Each is searched unless a cause covers it."""
    deadline, outputs = time.monotonic() + seconds, check._outputs
    failing = sorted((n for n in outputs if outputs[n].outside), key=lambda n: n != check._output)
    if not failing:
        yield _healthy(case, check)
        return
    problem = case._problem.on_host
    if not any(problem.format_of(name).is_integer for name in failing):
        problem = following_orders(problem)
    notes = _about_outputs(case, check)
    favoured = (*case.allow, *filter(None, [case._bisected_for]))
    while failing:
        name, own = failing[0], outputs[failing[0]]
        about = replace(check, comparison=own.comparison, _output=name)
        with np.errstate(all="ignore"):
            sampled = SampledOutput(problem, name, own.level, own.comparison)
            search = Search(sampled, deadline, favoured)
            found = search.run(PROGRAM_FAULTS[cause] for cause in causes)
            if found and own.outside < _FEWEST_TELLING and not _is_plain(found[0]):
                search.nearest, found = found[0], []
            failing = [
                other
                for other in failing[1:]
                if not found or on_the_whole(sampled, other, found[0])._summary.outside
            ]
            finding = _named(case, about, found) if found else _unexplained(about, search)
        yield replace(
            finding,
            observations=(*notes, *finding.observations),
            timed_out=search.timed_out,
            output=None if name == SINGLE else name,
        )


def _is_plain(found: Candidate) -> bool:
    """Whether it is common, and leaves nothing to chance."""
    assert found.errors is not None
    return found.change.rarity <= 3 and found.change.least_use is None


def label(case: FunctionCase, output: str) -> str:
    if case._function._is_backward:
        return f"the gradient of `{output}`"
    return "the output" if output == SINGLE else f"output `{output}`"


def _about_outputs(case: FunctionCase, check: Check) -> list[str]:
    right, wrong = (
        [label(case, name) for name, one in check._outputs.items() if bool(one.outside) == fails]
        for fails in (False, True)
    )
    if len(check._outputs) == 1:
        return []
    return [f"Wrong: {listing(wrong)}." + f" Right: {listing(right)}." * bool(right)]


def _healthy(case: FunctionCase, check: Check) -> Investigation:
    problem, outputs = case._problem, check._outputs.values()
    kernel = {
        Level.WORKING: f"works in {problem.working} throughout",
        Level.OPERANDS: f"rounds only the operands of its products to {problem.storage}",
        Level.SCALED_OPERANDS: f"rounds a product's operands to {problem.storage}, once scaled",
        Level.DECLARED: "rounds where the function, as written, holds a narrow type",
    }[max(one.level for one in outputs)]
    sizes = [one.comparison.size for one in outputs]
    exact = sum(one.comparison.correctly_rounded * one.comparison.size for one in outputs)
    matched = exact / sum(sizes) if sum(sizes) else 1.0
    return replace(
        findings.plain(check),
        evidence=f"This is consistent with a kernel that {kernel}.",
        replay=matched,
        healthy_replay=matched,
        output=None if check._output == SINGLE else check._output,
    )


def _detail(case: FunctionCase, check: Check, found: Candidate) -> str:
    where = f"in {label(case, check._output)}, " * (len(check._outputs) > 1)
    origin = found.change.origin
    return f"{where}{found.change.detail}{f' ({origin})' if origin else ''}"


def _named(case: FunctionCase, check: Check, found: list[Candidate]) -> Investigation:
    best, *ties = found
    change, errors, before = best.change, best.errors, check.comparison
    assert errors is not None
    outside, judged = before._summary.outside, errors.size - errors.unjudged
    is_model = change.least_use is None and not change.fingerprint
    is_replayed = is_model and errors.correctly_rounded >= _REPLAYED and outside >= _FEWEST_TELLING
    evidence = (
        f"With this change all {counted(judged, 'element')} are within the budget, where "
        f"{outside:,} were outside it."
    )
    if change.fingerprint:
        evidence = f"{change.fingerprint} All the others are within the budget."
    elif is_model:
        evidence += (
            f" It gives {share(errors.correctly_rounded)} of them bit for bit, against "
            f"{share(before.correctly_rounded)} without it."
        )
    else:
        evidence += " Only the errors' size and spread agree; their bits could not be replayed."
    if outside < _FEWEST_TELLING:
        evidence += " So few elements are weak evidence."
    return Investigation(
        best.fault.verdict,
        best.fault.cause,
        _detail(case, check, best),
        support="tied" if ties else "replayed" if is_replayed else "fits",
        replay=errors.correctly_rounded if is_model else before.correctly_rounded,
        healthy_replay=before.correctly_rounded,
        evidence=evidence,
        fix=change.fix or best.fault.fix,
        alternatives=tuple(Alternative(t.fault.cause, _detail(case, check, t)) for t in ties),
        step=change.origin,
        _check=check,
    )


def _unexplained(check: Check, search: Search) -> Investigation:
    matched = check.comparison.correctly_rounded
    finding = replace(findings.plain(check), evidence="", replay=matched, healthy_replay=matched)
    tried = sum(search.tried.values())
    return findings.unexplained(finding, check.comparison._problem, tried, described(search))
