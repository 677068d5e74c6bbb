"""From the check of a function to findings: one for each cause, in the user's terms."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.programs.choices import following_orders
from numtoolkit._faults import FAULTS
from numtoolkit._graph.program import SINGLE
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.sampled_output import FEWEST_TELLING, SampledOutput
from numtoolkit._interpreters.variance import Level
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Alternative, Investigation
from numtoolkit._search import findings
from numtoolkit._search.programs import unit_findings
from numtoolkit._search.programs.confirming import on_the_whole
from numtoolkit._search.programs.description import described
from numtoolkit._search.programs.search import Search
from numtoolkit._search.programs.weighing import Candidate
from numtoolkit._search.search import REPLAYED
from numtoolkit._wording import amount, counted, listing, share

_SURE = 30  # the factor by which a lone first cause must shrink the errors, and their number


def find(
    check: Check,
    seconds: float,
    causes: Collection[str] = FAULTS,
    explains: bool = False,
) -> Iterator[Investigation]:
    """The output that the check is about comes first. Each is searched unless a cause covers it."""
    case, outputs, deadline = check.case, check._outputs, time.monotonic() + seconds
    failing = sorted((n for n in outputs if outputs[n].outside), key=lambda n: n != check._output)
    for name in outputs:
        about = check._about(name)
        finding, is_all = unit_findings.find(case, about, explains)
        yield from filter(None, [finding])
        failing = [other for other in failing if not (is_all and other == name)]
    if not check.outside:
        yield _healthy(case, check)
    if not failing:
        return
    problem = case._problem.on_host
    if not any(problem.format_of(name).is_integer for name in failing):
        problem = following_orders(problem)
    notes = [*about_outputs(case, check), *_about_opaque_steps(case)]
    favoured = (*case.allow, *filter(None, [case._bisected_for]))
    faults = [FAULTS[cause] for cause in causes]
    while failing:
        name, own = failing[0], outputs[failing[0]]
        about = check._about(name)
        with np.errstate(all="ignore"):
            sampled = SampledOutput(problem, name, own.level, own.comparison, case._problem)
            search = Search(sampled, deadline, favoured)
            found = search.run(faults)
            rest = {other: outputs[other].comparison for other in failing[1:]}
            if found and not found[0].change.fingerprint:
                rest = {n: on_the_whole(sampled, n, errors, found[0]) for n, errors in rest.items()}
            failing = [other for other, errors in rest.items() if errors._summary.outside]
            results = (
                [_named(case, about, found)] if found else _in_two(case, about, search, faults)
            )
        for result in results:
            yield replace(
                result,
                observations=(*notes, *result.observations),
                timed_out=search.timed_out,
                output=name or None,
                _by_changes=True,
            )


def _in_two(case: Case, check: Check, search: Search, faults: list[Fault]) -> list[Investigation]:
    """Take the change that comes nearest as given, and search again in what it leaves."""
    sampled, first = search.sampled, search.leading
    if first is None or search.timed_out:
        return [_unexplained(case, check, search)]
    errors = on_the_whole(sampled, sampled.output, sampled.errors, first)
    if not errors._summary.outside:  # it was refused for errors that are too large for rounding
        return [_unexplained(case, check, search)]
    again = Search(sampled.changed_to(first.root, errors), search.deadline, search.favoured)
    second, left = again.run(faults), replace(check, comparison=errors)
    search.timed_out = again.timed_out
    # Alone, it must have done far more than an imitation of the real fault could.
    is_sure = first.shrinks >= _SURE and first.left <= 1 / _SURE
    if not (second or is_sure):
        return [_unexplained(case, check, search)]
    evidence = (
        f"This change makes the typical failing element's error {amount(first.shrinks)} times "
        f"smaller. It leaves {counted(errors._summary.outside, 'element')} outside the budget, "
        f"which {'the other cause accounts for' if second else 'nothing explains'}."
    )
    leading = replace(_named(case, check, [replace(first, errors=errors)]), support="fits")
    rest = _named(case, left, second) if second else _unexplained(case, left, again)
    return [replace(leading, evidence=evidence), replace(rest, _check=check)]


def label(case: Case, output: str) -> str:
    if case._is_backward:
        return f"the gradient of `{output}`"
    return "the output" if output == SINGLE else f"output `{output}`"


def in_which(check: Check) -> str:
    return f"in {label(check.case, check._output)}, " * (len(check._outputs) > 1)


def about_outputs(case: Case, check: Check) -> list[str]:
    right, wrong = (
        [label(case, name) for name, one in check._outputs.items() if bool(one.outside) == fails]
        for fails in (False, True)
    )
    if len(check._outputs) == 1:
        return []
    return [f"Wrong: {listing(wrong)}." + f" Right: {listing(right)}." * bool(right)]


def _about_opaque_steps(case: Case) -> Iterator[str]:
    if names := sorted({node.name for node in case._program.nodes if node.kind == "opaque"}):
        yield (
            f"There is no rule for {listing(names)}: the library computed it in float64, its "
            "budget comes from perturbing its inputs, and no cause is sought in or before it."
        )


def _healthy(case: Case, check: Check) -> Investigation:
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
        observations=tuple(_about_opaque_steps(case)),
        evidence=f"This is consistent with a kernel that {kernel}.",
        replay=matched,
        healthy_replay=matched,
        output=check._output or None,
    )


def _detail(check: Check, found: Candidate) -> str:
    origin = found.change.origin
    return f"{in_which(check)}{found.change.detail}{f' ({origin})' if origin else ''}"


def _named(case: Case, check: Check, found: list[Candidate]) -> Investigation:
    best, *ties = found
    change, errors, before = best.change, best.errors, check.comparison
    assert errors is not None
    outside, judged = before._summary.outside, errors.size - errors.unjudged
    is_model = change.least_use is None and not change.fingerprint
    is_replayed = is_model and errors.correctly_rounded >= REPLAYED and outside >= FEWEST_TELLING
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
    if outside < FEWEST_TELLING:
        evidence += " So few elements are weak evidence."
    return Investigation(
        best.fault.verdict,
        best.fault.cause,
        _detail(check, best),
        support="tied" if ties else "replayed" if is_replayed else "fits",
        replay=errors.correctly_rounded if is_model else before.correctly_rounded,
        healthy_replay=before.correctly_rounded,
        evidence=evidence,
        fix=change.fix or best.fault.advice(case._problem.working, case._is_traced),
        alternatives=tuple(Alternative(t.fault.cause, _detail(check, t)) for t in ties),
        step=change.origin,
        _is_fingerprint=not is_model,
        _check=check,
    )


def _unexplained(case: Case, check: Check, search: Search) -> Investigation:
    matched = check.comparison.correctly_rounded
    detail = f"{check.comparison._summary.outside:,} of {counted(check.comparison.size, 'element')}"
    where = f" of {label(case, check._output)}" * (len(check._outputs) > 1)
    finding = replace(
        findings.plain(check),
        detail=f"{detail}{where} outside the error budget",
        evidence="",
        replay=matched,
        healthy_replay=matched,
    )
    tried = sum(search.tried.values())
    return findings.unexplained(finding, check.comparison._problem, tried, described(search))
