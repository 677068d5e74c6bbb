"""Each result's card."""

import math

from numtoolkit._analysis.check import Judgement
from numtoolkit._analysis.comparison import Errors
from numtoolkit._analysis.elements import Elements
from numtoolkit._analysis.finding import Finding, sentence
from numtoolkit._analysis.measures import ULPS
from numtoolkit._analysis.pooling import Pool, View
from numtoolkit._case.case import Case
from numtoolkit._report.display import card
from numtoolkit._report.svg import MOST_CELLS
from numtoolkit._report.tables import FROM_A_MODEL, describe, is_modelled, worst_table
from numtoolkit.plots._chart import Chart
from numtoolkit.plots._heatmap import heatmap_chart, worst_ring

_MOST_DRAWN = 1 << 24  # elements; more would keep the user waiting for a picture not asked for


def comparison_card(errors: Errors) -> str:
    charts, footer = _picture(errors)
    table = worst_table(errors, 5)
    return card(
        describe(errors),
        sections=errors._facts().items(),
        charts=charts,
        table=table,
        footer=footer,
    )


def check_card(judgement: Judgement) -> str:
    errors = judgement.comparison
    charts, footer = ([], None) if judgement.passed else _picture(errors)
    return card(
        judgement._headline(),
        verdict="passed" if judgement.passed else "failed",
        subtitle=repr(judgement.case),
        sections=[*errors._facts().items(), *_about(judgement.case)],
        charts=charts,
        table=None if judgement.passed else worst_table(errors, 3),
        footer=footer,
    )


def finding_card(finding: Finding) -> str:
    errors, facts = finding.comparison, finding.comparison._facts()
    charts, footer = ([], None) if finding.cause is None else _picture(errors)
    sections = [(label, text) for label, text in finding._sections() if text]
    if facts:
        size = f"max error {facts['max error']}; {facts['correctly rounded']} correctly rounded"
        sections += [("Error", sentence(size))]
    return card(
        finding.cause or "no fault found",
        verdict=finding.verdict,
        subtitle=repr(finding.case),
        sections=[*sections, *_about(finding.case)],
        charts=charts,
        code=finding.audit.suggested_line if finding.audit else None,
        footer=footer,
    )


def _about(case: Case) -> list[tuple[str, str]]:
    return [("Origin", FROM_A_MODEL)] * is_modelled(case)


def _picture(errors: Errors) -> tuple[list[Chart], str | None]:
    """The heatmap if there is something to see, or else how to get it."""
    if errors.size <= 1 or errors.max_ulp <= 0.5:
        return [], None
    problem = errors._problem
    if (errors.size if problem.is_matrix_product else math.prod(problem.shape)) > _MOST_DRAWN:
        return [], "A heatmap of so many elements takes a while: ask nt.plots.heatmap for it."
    elements = Elements(errors)
    elements.visit(pool := Pool(View.of(elements.shape), ULPS, (42, MOST_CELLS[1])))
    return [heatmap_chart(pool, worst_ring(errors), title="")], None
