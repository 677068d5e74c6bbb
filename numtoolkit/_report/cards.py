"""The card in which each result shows itself in a notebook."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from numtoolkit._measure.elements import ULPS, Elements, Measure, telling
from numtoolkit._measure.pooling import View, WorstGrid
from numtoolkit._report import tables
from numtoolkit._report.redaction import subject_of
from numtoolkit._report.source import Excerpt, at_fault
from numtoolkit._report.svg import WIDE, as_image, most_cells
from numtoolkit._report.templating import render
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.builds import BuildComparison
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Culprit, Located
from numtoolkit._results.sweep import Sweep
from numtoolkit._results.triage import Triage
from numtoolkit._wording import sentence
from numtoolkit.plots._chart import Chart, Scale
from numtoolkit.plots._charts import heatmap_chart, model_charts, worst_ring

_ROWS, _COLUMNS = 42, most_cells(WIDE)[1]
_MOST_DRAWN = 1 << 24  # elements; more would keep the user waiting for a picture not asked for


def card(
    title: str,
    *,
    verdict: str | None = None,
    subtitle: str | None = None,
    sections: Iterable[tuple[str, str]] = (),
    table: Sequence[Sequence[object]] = (),
    source: Sequence[Excerpt] = (),
    charts: Sequence[Chart] = (),
    footer: str | None = None,
) -> str:
    """Return HTML in which all text is escaped. `table` is a header row and then the others.

    Styles are inline and colours translucent, so it suits any theme and an untrusted notebook.
    """
    words = {"title": title, "verdict": verdict, "subtitle": subtitle, "sections": list(sections)}
    pictures = [(chart.title, *as_image(chart, is_paired=len(charts) > 1)) for chart in charts]
    parts = {"table": table, "source": source, "pictures": pictures, "footer": footer}
    return str(render("card.html", **words, **parts))


@singledispatch
def card_of(result: Any) -> str:
    """Return a result's card: by default, its title and its labelled sentences."""
    return card(result._title(), sections=result._sections())


@card_of.register
def _comparison(errors: Comparison) -> str:
    facts, table = errors._facts().items(), tables.worst_table(errors, 5)
    return card(errors._title(), sections=facts, table=table, **_picture(errors))


@card_of.register
def _check(check: Check) -> str:
    errors, which = check.comparison, _which(check)
    facts = ({"figures of": which} if which else {}) | errors._facts()
    worst = [] if check.passed else tables.worst_table(errors, 3)
    return card(
        check._headline(),
        verdict="passed" if check.passed else "inconclusive" if check.inconclusive else "failed",
        subtitle=repr(check.case),
        sections=[*facts.items(), *tables.origin_of(check.case)],
        table=tables.outputs_table(check) or worst,
        **({} if check.passed else _picture(errors, which)),
    )


@card_of.register
def finding_card(finding: Investigation, values: bool = True) -> str:
    finding.case._require_unchanged()
    sections, which = tables.sections_of(finding), _which(finding._check)
    if facts := finding.comparison._facts():
        size = f"max error {facts['max error']}; {facts['correctly rounded']} correctly rounded"
        sections.insert(1, ("Error", sentence(f"{which}: {size}" if which else size)))
    if finding.audit and finding.audit.suggested_line:
        sections += [("Tolerance", f"`{finding.audit.suggested_line}`")]
    return card(
        tables.title_of(finding),
        verdict=finding.verdict,
        subtitle=subject_of(finding.case, values),
        sections=[*sections, *tables.origin_of(finding.case)],
        source=at_fault(finding, values),
        table=tables.outputs_table(finding._check),
        **(_picture(finding.comparison, which) if finding.cause and values else {}),
    )


@card_of.register
def _builds(change: BuildComparison) -> str:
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


@card_of.register
def bisection_card(found: Bisection, *notes: str, charts: Sequence[Chart] = ()) -> str:
    rows = [
        (f"{s.calls:,}", s.description, f"{s.elements:,}", f"{s.nonzero:,}") for s in found.steps
    ]
    table = [("calls", "step", "elements", "not zero"), *rows] if rows else []
    sections = [*found._sections(), *(("Note", note) for note in notes if note)]
    return card(found._title(), sections=sections, table=table, charts=charts)


@card_of.register
def _sweep(sweep: Sweep) -> str:
    verdict = "passed" if sweep.passed else "failed" if sweep.findings else None
    return card(sweep._title(), verdict=verdict, sections=sweep._sections(), table=sweep._table())


@card_of.register
def _triage(triage: Triage) -> str:
    skipped = [("Skipped", f"{entry.file}: {entry.reason}") for entry in triage.skipped]
    footer = f"Index: {triage.index}"
    return card(triage._headline(), sections=skipped, table=triage._table(), footer=footer)


@card_of.register
def _located(located: Located) -> str:
    sections, charts = located._sections(), model_charts(located)
    return card(located._headline(), verdict=located._verdict, sections=sections, charts=charts)


@card_of.register
def _culprit(culprit: Culprit) -> str:
    return card(culprit._label, subtitle=culprit._kind) + finding_card(culprit.finding)


def _which(check: Check) -> str:
    """Return the name of the output that is shown, if there are several."""
    return tables.name_of(check) if len(check._outputs) > 1 else ""


def _picture(errors: Comparison, title: str = "") -> dict[str, Any]:
    """Return a card's heatmap if there is something to see, or else how to get it."""
    if not _is_worth_drawing(errors):
        return {}
    if not _is_quick(errors):
        return {
            "footer": "A heatmap of so many elements takes a while: ask nt.plots.heatmap for it."
        }
    pool = _pooled(errors, _COLUMNS, measure := telling(errors))
    ring = worst_ring(errors) if measure is ULPS else None
    return {"charts": [heatmap_chart(pool, ring, title=title)]}


def _is_worth_drawing(errors: Comparison) -> bool:
    return errors.size > 1 and errors.max_ulp > 0.5


def _is_quick(errors: Comparison) -> bool:
    return max(node.size for node in errors._problem.nodes if node.kind != "permute") <= _MOST_DRAWN


def _pooled(errors: Comparison, columns: int, measure: Measure = ULPS) -> WorstGrid:
    elements = Elements(errors)
    elements.survey(pool := WorstGrid(View.of(elements.shape), measure, (_ROWS, columns)))
    return pool
