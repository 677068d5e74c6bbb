"""Each result's card."""

from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.measures import ULPS, Measure, telling
from numtoolkit._measure.pooling import Pool, View
from numtoolkit._report.display import card
from numtoolkit._report.outputs import name_of, outputs_table
from numtoolkit._report.redaction import subject_of
from numtoolkit._report.source import at_fault
from numtoolkit._report.svg import WIDE, most_cells
from numtoolkit._report.tables import FROM_A_MODEL, describe, sections_of, title_of, worst_table
from numtoolkit._results.builds import BuildComparison
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import sentence
from numtoolkit.plots._chart import Chart
from numtoolkit.plots._colours import Scale
from numtoolkit.plots._heatmap import heatmap_chart, worst_ring

_ROWS, _COLUMNS = 42, most_cells(WIDE)[1]
_MOST_DRAWN = 1 << 24  # elements; more would keep the user waiting for a picture not asked for


def comparison_card(errors: Comparison) -> str:
    charts, footer = _picture(errors)
    table = worst_table(errors, 5)
    return card(
        describe(errors),
        sections=errors._facts().items(),
        charts=charts,
        table=table,
        footer=footer,
    )


def check_card(check: Check) -> str:
    errors = check.comparison
    charts, footer = ([], None) if check.passed else _picture(errors, _which(check))
    return card(
        check._headline(),
        verdict="passed" if check.passed else "inconclusive" if check.inconclusive else "failed",
        subtitle=repr(check.case),
        sections=[
            *[("figures of", _which(check))] * bool(_which(check)),
            *errors._facts().items(),
            *_about(check.case),
        ],
        charts=charts,
        table=outputs_table(check) or (None if check.passed else worst_table(errors, 3)),
        footer=footer,
    )


def finding_card(finding: Investigation, values: bool = True) -> str:
    errors, facts = finding.comparison, finding.comparison._facts()
    which = _which(finding._check)
    charts, footer = ([], None) if finding.cause is None or not values else _picture(errors, which)
    sections = sections_of(finding)
    if facts:
        size = f"max error {facts['max error']}; {facts['correctly rounded']} correctly rounded"
        sections.insert(1, ("Error", sentence(f"{which}: {size}" if which else size)))
    if finding.audit and finding.audit.suggested_line:
        sections += [("Tolerance", f"`{finding.audit.suggested_line}`")]
    return card(
        title_of(finding),
        verdict=finding.verdict,
        subtitle=subject_of(finding.case, values),
        sections=[*sections, *_about(finding.case)],
        source=at_fault(finding, values),
        table=outputs_table(finding._check),
        charts=charts,
        footer=footer,
    )


def change_card(change: BuildComparison) -> str:
    sides = {"before": change.before.comparison, "after": change.after.comparison}
    charts = []
    if all(map(_is_quick, sides.values())) and any(map(_is_worth_drawing, sides.values())):
        pools = [_pooled(errors, _COLUMNS // 3) for errors in sides.values()]
        scale = Scale.of(ULPS, np.concatenate([pool.worst.ravel() for pool in pools]))
        charts = [
            replace(heatmap_chart(pool, worst_ring(errors), scale, title), note="")
            for pool, (title, errors) in zip(pools, sides.items(), strict=True)
        ]
    return card(
        " → ".join(side.cause or side.verdict for side in (change.before, change.after)),
        subtitle=repr(change.after.case),
        sections=[("Change", text) for text in change.summary],
        charts=charts,
        table=[("", *sides), *change._rows()],
    )


def _about(case: Case) -> list[tuple[str, str]]:
    return [("Origin", FROM_A_MODEL)] * case._is_modelled


def _which(check: Check) -> str:
    """The output that is shown, if there are several."""
    return name_of(check) * (len(check._outputs) > 1)


def _picture(errors: Comparison, title: str = "") -> tuple[list[Chart], str | None]:
    """The heatmap if there is something to see, or else how to get it."""
    if not _is_worth_drawing(errors):
        return [], None
    if not _is_quick(errors):
        return [], "A heatmap of so many elements takes a while: ask nt.plots.heatmap for it."
    pool = _pooled(errors, _COLUMNS, measure := telling(errors))
    return [heatmap_chart(pool, worst_ring(errors) if measure is ULPS else None, title=title)], None


def _is_worth_drawing(errors: Comparison) -> bool:
    return errors.size > 1 and errors.max_ulp > 0.5


def _is_quick(errors: Comparison) -> bool:
    return errors._problem.elements_held <= _MOST_DRAWN


def _pooled(errors: Comparison, columns: int, measure: Measure = ULPS) -> Pool:
    elements = Elements(errors)
    elements.survey(pool := Pool(View.of(elements.shape), measure, (_ROWS, columns)))
    return pool
