"""Findings that rest on replaying a matrix product on GPUs' matrix units."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from numtoolkit._floats.formats import TF32
from numtoolkit._measure.check import assembled, check_as_replayed, check_output, on_units
from numtoolkit._measure.products import Products
from numtoolkit._results.check import Check, OutputCheck, UnitMatch
from numtoolkit._results.investigation import Alternative, Investigation
from numtoolkit._search.findings import about

Finder: TypeAlias = Callable[[Check], list[Investigation]]

_SMALL = 1 << 20  # products, up to which an ordinary model is replayed on the whole output
_KEPT_FROM_THE_SEARCH = ("fix", "max_ulp_after_fix", "healthy_replay", "observations", "_model")


def find(check: Check, search: Finder, explains: bool) -> list[Investigation]:
    """Return what `search` finds in the check's output, set right by the units.

    Unless it `explains` a healthy output too, only float8 and failures are replayed.
    """
    if (products := Products.of(check.comparison._problem)) is None:
        return search(check)
    if (match := check._own.unit) is not None:
        return _of_float8(check, match, products, search)
    found = search(check)
    is_worth_it = found and _is_worth_a_replay(found[0], products, explains)
    return _corrected(found, check, products.replay(), products) if is_worth_it else found


def _with(check: Check, own: OutputCheck) -> Check:
    return assembled(check.case, {**check._outputs, check._output: own})._about(check._output)


def _as_replayed(check: Check, products: Products, match: UnitMatch) -> Check:
    if not check._own.outside:
        return check
    return _with(check, check_as_replayed(check.comparison, products, match))


def _of_float8(
    check: Check, match: UnitMatch, products: Products, search: Finder
) -> list[Investigation]:
    """The check has already replayed it, to choose the budget."""
    problem, outside = check.comparison._problem, check._own.outside
    if match.cause and match.schedule.unit.is_narrow:
        given = _as_replayed(check, products, match)
        return [_finding(check, match), *(search(given) if given._own.outside else ())]
    names_a_unit = match.is_telling and (match.is_exact or match.schedule.unit.is_narrow)
    is_lenient = any(node.numerics.narrow_run for node in problem.nodes)
    if match.is_healthy and (names_a_unit or is_lenient) and not outside:
        return [_finding(check, match)]
    if outside or not is_lenient:
        return _corrected(search(check), check, match, products)
    if match.is_exact:
        doubt = (
            "A sum that is held in too few bits would give these bits, but on so little data that "
            "could be chance. A larger output, or one in float32, would tell."
        )
        return [replace(_finding(check, match), observations=(doubt,))]
    # Only the errors' size speaks for a tensor core, and a fault's exact bits outweigh that.
    strict = check_output(on_units(problem, 0), shape=check.comparison.shape)
    named = [f for f in search(_with(check, strict)) if f.support == "replayed"]
    evidence = (
        "No model of a matrix unit gives these bits. The errors are about as large as those of a "
        "Hopper tensor core whose sum is promoted in time."
    )
    unnamed = about(check, replay=match.share, healthy_replay=match.share, evidence=evidence)
    return named or [unnamed]


def _is_worth_a_replay(first: Investigation, products: Products, explains: bool) -> bool:
    if first.timed_out:
        return False
    if TF32 in products.formats:
        return first.cause in ("narrow_intermediate", "unexplained")
    if first.cause is not None:
        return first.support != "replayed"
    is_large = first.comparison.size * products.nodes[0].length > _SMALL
    return explains and (first.replay < 1 or is_large)


def _corrected(
    found: list[Investigation], check: Check, match: UnitMatch | None, products: Products
) -> list[Investigation]:
    """A unit that gives every bit of a sample outweighs the search, if nothing was missed."""
    if not (found and match and match.is_exact):
        return found
    first, *rest = found
    is_whole = match.compared == check.comparison.size
    if not (is_whole or products.gives_the_worst(match, check.comparison)):
        return found
    if match.is_healthy and match.is_telling:
        held = _as_replayed(check, products, match)
        model = None if first.cause else first._model
        return found if held._own.outside else [replace(_finding(held, match), _model=model)]
    if match.is_healthy and first.cause is None and first.replay < 1:
        return [replace(_finding(check, match), _model=first._model)]
    may_replace = is_whole or not check.case.allow  # `allow` must answer for every element
    if match.cause is None:
        is_stalled = first.cause and not match.is_healthy and match.schedule.unit.is_narrow
        return [_on_little_data(first, check, match)] if is_stalled and may_replace else found
    finding = _finding(check, match)
    if match.cause == first.cause:
        kept = replace(finding, **{name: getattr(first, name) for name in _KEPT_FROM_THE_SEARCH})
        return [kept] if is_whole else [kept, *rest]
    return [finding] if may_replace else found


def _on_little_data(rival: Investigation, check: Check, match: UnitMatch) -> Investigation:
    """On constant inputs any fitted number gives the output. The unit gives it with none."""
    finding = _finding(check, replace(match, is_telling=True))
    is_tied = rival.replay == 1 and rival.cause != finding.cause
    return replace(
        finding,
        support="tied" if is_tied else "fits",
        evidence=match.evidence(check.comparison.size),
        alternatives=(Alternative(str(rival.cause), rival.detail),) if is_tied else (),
    )


def _finding(check: Check, match: UnitMatch) -> Investigation:
    evidence = match.evidence(check.comparison.size)
    finding = about(check, replay=match.share, evidence=evidence, _unit=match)
    if match.cause is None:
        detail = f"{finding.detail}: {match.sentence}" if match.is_telling else finding.detail
        return replace(finding, detail=detail, healthy_replay=match.share)
    return replace(
        finding,
        verdict="imprecise",
        cause=match.cause,
        detail=match.sentence,
        support="replayed" if match.is_exact else "fits",
        healthy_replay=match.healthy_share,
        fix=match.fix,
        step=next(n.origin for n in check.comparison._problem.nodes if n.kind == "contract"),
    )
