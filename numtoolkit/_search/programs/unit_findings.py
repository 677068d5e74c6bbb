"""Findings that rest on replaying a function's product on GPUs' matrix units."""

from dataclasses import replace

from numtoolkit._case.case import Case
from numtoolkit._interpreters.schedules import HEALTHY_RUN
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.outputs import compare_at
from numtoolkit._measure.program_products import replayed_product, the_product
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.unit_match import UnitMatch
from numtoolkit._search import findings
from numtoolkit._search.search import REPLAYED


def find(case: Case, check: Check, explains: bool) -> tuple[Investigation | None, bool]:
    """What a replay shows of the check's output, and whether that leaves no element to explain.

    Unless it `explains` a healthy output too, only float8 is replayed, which the check has done.
    """
    match = check._own.unit
    names_healthy = explains and len(check._outputs) == 1 and not check.outside
    if match is None and names_healthy:
        match = replayed_product(case._problem, check._output, any_type=True)
    if match is None:
        return None, False
    finding = replace(
        findings.plain(check),
        detail=f"{check._headline()}: {match.sentence}",
        replay=match.share,
        healthy_replay=match.healthy_share,
        evidence=match.evidence(check.comparison.size),
        output=check._output or None,
    )
    if match.cause is None:
        is_named = names_healthy and match.is_healthy and match.is_telling and match.is_exact
        return finding if is_named else None, False
    product = the_product(case._problem.node_of(check._output))
    return replace(
        finding,
        verdict="imprecise",
        cause=match.cause,
        detail=match.sentence,
        support="replayed" if match.share >= REPLAYED else "fits",
        fix=match.fix,
        _by_changes=True,
        step=None if product is None else product.origin,
    ), _accounts_for_all(case, check._output, match)


def _accounts_for_all(case: Case, output: str, match: UnitMatch) -> bool:
    """The replay saw only a sample. The rest must be no worse than such a sum can be."""
    problem = case._problem.but(float8_loss=max(match.run / HEALTHY_RUN, 1))
    errors = compare_at(problem, output, problem.node_of(output), Level.DECLARED)
    return not errors._summary.outside
