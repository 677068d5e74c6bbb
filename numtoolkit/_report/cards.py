"""The card in which each result shows itself in a notebook, and the words and tables in it.

Reports and the explorer say the same things in the same words.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._floats.formats import Format
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.elements import ULPS, Elements, telling
from numtoolkit._measure.pooling import View, WorstGrid
from numtoolkit._measure.screen import admits_zeros
from numtoolkit._report import svg
from numtoolkit._report.charts import Chart, Scale, heatmap_chart, model_charts, worst_ring
from numtoolkit._report.redaction import subject_of
from numtoolkit._report.source import Excerpt, at_fault
from numtoolkit._report.templating import render
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison, plain_number
from numtoolkit._results.investigation import BuildComparison, Investigation
from numtoolkit._results.located import Culprit, Located
from numtoolkit._results.sweep import Sweep
from numtoolkit._results.triage import Triage
from numtoolkit._wording import amount, counted, listing, sentence, share

_ROWS, _COLUMNS = 42, svg.most_cells(svg.WIDE)[1]
_MOST_DRAWN = 1 << 24  # elements; more would keep the user waiting for a picture not asked for
_TOO_SLOW = "A heatmap of so many elements takes a while: ask nt.plots.heatmap for it."
_ON_ANY_PAGE = "#7a808a"  # an image cannot see the page's colours
_FROM_A_MODEL = (
    "This output came from a model of the kernel, not from the kernel itself. "
    "Run the kernel on these inputs to confirm it."
)
_MOST_LISTED = 16


def card(
    title: str,
    *,
    verdict: str | None = None,
    subtitle: str | None = None,
    sections: Iterable[tuple[str, object]] = (),
    table: Sequence[Sequence[object]] = (),
    source: Sequence[Excerpt] = (),
    charts: Sequence[Chart] = (),
    footer: str | None = None,
) -> str:
    """Return HTML in which all text is escaped. `table` is a header row and then the others.

    Styles are inline and colours translucent, so it suits any theme and an untrusted notebook.
    """
    words = {"title": title, "verdict": verdict, "subtitle": subtitle, "sections": list(sections)}
    pictures = []
    for chart in charts:
        width = svg.HALF - 4 if len(charts) > 1 else svg.WIDE if chart.cells else svg.HALF + 100
        drawing = svg.as_svg(chart, width, 168, _ON_ANY_PAGE).encode()
        pictures += [(chart.title, svg.address("image/svg+xml", drawing), width)]
    parts = {"table": table, "source": source, "pictures": pictures, "footer": footer}
    return str(render("card.html", **words, **parts))


def card_of(result: Any) -> str:
    """Return a result's card: by default, its title and its labelled sentences."""
    match result:
        case Comparison():
            facts, table = result._figures().items(), worst_table(result, 5)
            return card(result._title(), sections=facts, table=table, **_heatmaps({"": result}))
        case Check():
            return _check_card(result)
        case Investigation():
            return finding_card(result)
        case BuildComparison():
            return _builds_card(result)
        case Bisection():
            return bisection_card(result)
        case Sweep():
            verdict = "passed" if result.passed else "failed" if result.findings else None
            sections, rows = result._sections(), result._table()
            return card(result._title(), verdict=verdict, sections=sections, table=rows)
        case Triage():
            skipped = [("Skipped", f"{entry.file}: {entry.reason}") for entry in result.skipped]
            footer = f"Index: {result.index}"
            return card(result._headline(), sections=skipped, table=result._table(), footer=footer)
        case Located():
            said, charts = result._sections(), model_charts(result)
            return card(result._headline(), verdict=result._verdict, sections=said, charts=charts)
        case Culprit():
            return card(result._label, subtitle=result._kind) + finding_card(result.finding)
    return card(result._title(), sections=result._sections())


def _check_card(check: Check) -> str:
    errors, which = check.comparison, which_output(check)
    facts = [("figures of", which)] if which else []
    return card(
        check._headline(),
        verdict="passed" if check.passed else "inconclusive" if check.inconclusive else "failed",
        subtitle=repr(check.case),
        sections=[*facts, *errors._figures().items(), *_origin_of(check.case)],
        table=outputs_table(check) or ([] if check.passed else worst_table(errors, 3)),
        **({} if check.passed else _heatmaps({which: errors})),
    )


def finding_card(finding: Investigation, values: bool = True) -> str:
    finding.case._require_unchanged()
    sections, which = sections_of(finding), which_output(finding._check)
    if facts := finding.comparison._figures():
        size = f"max error {facts['max error']}; {facts['correctly rounded']} correctly rounded"
        sections.insert(1, ("Error", sentence(f"{which}: {size}" if which else size)))
    return card(
        title_of(finding),
        verdict=finding.verdict,
        subtitle=subject_of(finding.case, values),
        sections=sections,
        source=at_fault(finding, values),
        table=outputs_table(finding._check),
        **(_heatmaps({which: finding.comparison}) if finding.cause and values else {}),
    )


def _builds_card(change: BuildComparison) -> str:
    drawn = _heatmaps({"before": change.before.comparison, "after": change.after.comparison})
    title = " → ".join(side.cause or side.verdict for side in (change.before, change.after))
    subtitle, sections = repr(change.after.case), [("Change", text) for text in change.summary]
    return card(title, subtitle=subtitle, sections=sections, table=change._table(), **drawn)


def bisection_card(found: Bisection, note: str = "", charts: Sequence[Chart] = ()) -> str:
    table = [("calls", "step", "elements", "not zero")] if found.steps else []
    for step in found.steps:
        table += [(f"{step.calls:,}", step.description, f"{step.elements:,}", f"{step.nonzero:,}")]
    sections = found._sections() + ([("Note", note)] if note else [])
    return card(found._title(), sections=sections, table=table, charts=charts)


def _heatmaps(titled: dict[str, Comparison]) -> dict[str, Any]:
    """Return a card's heatmaps, on one scale, if there is something to see; or how to get them."""
    outputs, is_alone = list(titled.values()), len(titled) == 1
    if not any(errors.size > 1 and errors.max_ulp > 0.5 for errors in outputs):
        return {}
    nodes = (node for errors in outputs for node in errors._problem.nodes)
    if any(node.size > _MOST_DRAWN and node.kind != "permute" for node in nodes):
        return {"footer": _TOO_SLOW}
    measure, columns = (telling(*outputs), _COLUMNS) if is_alone else (ULPS, _COLUMNS // 3)
    pools, charts = [], []
    for elements in map(Elements, outputs):
        pools += [WorstGrid(View.of(elements.shape), measure, (_ROWS, columns))]
        elements.survey(pools[-1])
    scale = Scale.of(measure, np.concatenate([pool.worst.ravel() for pool in pools]))
    for pool, (title, errors) in zip(pools, titled.items(), strict=True):
        chart = heatmap_chart(pool, worst_ring(errors, measure), title, scale)
        charts += [chart if is_alone else replace(chart, note="")]
    return {"charts": charts}


def title_of(finding: Investigation) -> str:
    """Return what follows the verdict. It claims no more than the finding does."""
    if finding.cause is not None:
        tied = dict.fromkeys((finding.cause, *(other.cause for other in finding.alternatives)))
        further = finding.causes[1:]
        return " or ".join(tied) + (f", and also {listing(further)}" if further else "")
    if finding.verdict == "inconclusive":
        return "too little can be judged"
    title = f"only the allowed {listing(finding.allowed)}" if finding.allowed else "no fault found"
    unjudged = finding.comparison.unjudged
    return f"{title}, with {counted(unjudged, 'element')} not judged" if unjudged else title


def sections_of(finding: Investigation) -> list[tuple[str, str]]:
    """Return the labelled sentences, and the output's origin."""
    sections = [part for part in finding._sections() if part[1]]
    if finding.audit and finding.audit.suggested_line:
        sections += [("Tolerance", f"`{finding.audit.suggested_line}`")]
    return sections + _origin_of(finding.case)


def _origin_of(case: Case) -> list[tuple[str, str]]:
    return [("Origin", _FROM_A_MODEL)] if case._is_modelled else []


def value_text(value: Any, fmt: Format, spare_digits: int = 0) -> str:
    """Return the digits that tell any two numbers of `fmt` apart, and `spare_digits` more."""
    if isinstance(value := plain_number(value, fmt), int):
        return str(value)
    digits = math.ceil(fmt.precision * math.log10(2)) + 1 + spare_digits
    return repr(value) if digits >= 17 else f"{value:.{digits}g}"


def ulp_text(ulps: float) -> str:
    return f"{'+' if ulps > 0 else ''}{amount(ulps)}"


def worst_table(errors: Comparison, most: int | None = None) -> list[list[str]]:
    """Return a header and the worst elements; nothing if all are correctly rounded."""
    fmt, rows = errors._problem.store.format, []
    for one in errors.worst[:most]:
        if one.actual_bits != one.reference_bits:
            values = value_text(one.actual, fmt), value_text(one.reference, fmt, spare_digits=3)
            bits = one.actual_bits, one.reference_bits
            rows += [[str(list(one.index)), ulp_text(one.ulps), *values, *bits]]
    header = ["index", "error (ULP)", "actual", "reference", "actual bits", "correct bits"]
    return [header, *rows] if rows else []


def which_output(check: Check) -> str:
    """Return the name of the output that the check is about, if there are several."""
    noun = "gradient of" if check.case._is_backward else "output"
    name = "indices" if check._output == INDICES else f"{noun} {check._output}".strip()
    return name if len(check._outputs) > 1 else ""


def by_gravity(check: Check) -> list[Check]:
    """Return a check about each output: its own, then those that fail, then the rest."""
    checks = map(check._about, check._outputs)
    return sorted(checks, key=lambda c: (c._output != check._output, outcome_of(c) != "failed"))


def outcome_of(check: Check) -> str:
    own = check._own
    if own.outside or (own.unit and own.unit.cause) or check._output in check._wrong_types:
        return "failed"
    return "inconclusive" if own.inconclusive else "passed"


def outputs_table(check: Check) -> list[list[str]]:
    """Return a header and a row for each output; nothing where there is only one."""
    if len(check._outputs) < 2:
        return []
    rows = []
    for one in by_gravity(check):
        rounded = share(one.comparison.correctly_rounded) if one.comparison.size else ""
        rows += [[which_output(one), outcome_of(one), _outside(one.comparison), rounded]]
    if rest := rows[_MOST_LISTED:]:
        failed = sum(row[1] == "failed" for row in rest)
        rows[_MOST_LISTED:] = [[f"{len(rest):,} more", f"{failed:,} failed", "", ""]]
    return [["output", "check", "outside the budget", "correctly rounded"], *rows]


def _outside(errors: Comparison) -> str:
    return f"{errors._summary.outside:,} of {errors.size:,}"


def level_text(check: Check, level: Level) -> str:
    """Return what a kernel rounds at this level."""
    problem = check.comparison._problem
    return {
        Level.WORKING: f"nothing below {problem.working}",
        Level.OPERANDS: f"also the operands of products, to {problem.storage}",
        Level.SCALED_OPERANDS: f"also a scaled operand, to {problem.storage}",
        Level.DECLARED: "also what the function holds in a narrow type",
    }[level]


def levels_of(check: Check, levels: Mapping[Level, Comparison]) -> tuple[list[list[str]], str]:
    """Return a table of the output at each level, and what that shows."""
    rows = [["if a kernel may round", "outside the budget", ""]]
    for level, errors in levels.items():
        is_lax = level is not Level.WORKING and errors.size > 0 and admits_zeros(errors)
        remarks = compress(("judged here", "zeros would pass"), (level is check._own.level, is_lax))
        rows += [[level_text(check, level), _outside(errors), "; ".join(remarks)]]
    return rows, _levels_summary(check, levels)


def _levels_summary(check: Check, levels: Mapping[Level, Comparison]) -> str:
    if len(levels) == 1:
        return "This output has one level: nothing on the way to it may be rounded any further."
    if not check._own.outside:
        return "A correct kernel may work at any of these levels."
    if any(not errors._summary.outside for errors in levels.values()):
        return (
            "A wider level would pass it, but many of its rows meet a tighter one, and a kernel "
            "has one precision throughout."
        )
    return "No rounding that a correct kernel may do accounts for these errors."
