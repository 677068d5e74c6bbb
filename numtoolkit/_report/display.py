"""The card in which a result shows itself in a notebook."""

from collections.abc import Iterable, Sequence

from numtoolkit._report.source import Excerpt
from numtoolkit._report.svg import as_image
from numtoolkit._report.templating import render
from numtoolkit.plots._chart import Chart

# Each is dark enough for white text, and light enough to stand out on a dark page.
VERDICT_COLOURS = {
    "rounding": "#15805f",
    "passed": "#15805f",
    "imprecise": "#b45f06",
    "convention": "#2b6cc4",
    "inconclusive": "#7451b8",
    "wrong": "#c62839",
    "failed": "#c62839",
}
NEUTRAL = "#6b7280"


def card(
    title: str,
    *,
    verdict: str | None = None,
    subtitle: str | None = None,
    sections: Iterable[tuple[str, str]] = (),
    table: Iterable[Sequence[object]] | None = None,
    code: str | None = None,
    source: Sequence[Excerpt] = (),
    charts: Sequence[Chart] = (),
    footer: str | None = None,
) -> str:
    """HTML in which all text is escaped. `table` is a header row and then the other rows.

    Styles are inline and colours translucent, so it suits any theme and an untrusted notebook.
    """
    return str(
        render(
            "card.html",
            title=title,
            verdict=verdict,
            colours=VERDICT_COLOURS,
            accent=VERDICT_COLOURS.get(verdict or "", NEUTRAL),
            subtitle=subtitle,
            sections=list(sections),
            table=list(table or ()),
            code=code,
            source=source,
            pictures=[
                (chart.title, *as_image(chart, is_paired=len(charts) > 1)) for chart in charts
            ],
            footer=footer,
        )
    )
