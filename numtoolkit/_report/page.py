"""The HTML report: one file, with no script to run and nothing to fetch."""

import base64
from dataclasses import replace
from pathlib import Path

from numtoolkit._case.case import Case
from numtoolkit._measure.distributions import ByMagnitude, Histogram, Profile
from numtoolkit._measure.elements import Elements, Tile
from numtoolkit._measure.measures import ULPS
from numtoolkit._measure.pooling import Pool, View, to_keys
from numtoolkit._report import svg
from numtoolkit._report.contents import Contents
from numtoolkit._report.display import NEUTRAL, VERDICT_COLOURS
from numtoolkit._report.redaction import coarsened
from numtoolkit._report.templating import render
from numtoolkit.plots import _spreads
from numtoolkit.plots._chart import Chart
from numtoolkit.plots._heatmap import heatmap_chart, worst_ring

# With its base64, the pictures and the longest reproducer, a page stays under 2 MB.
_LARGEST_CASE = 1_050_000


def page(contents: Contents, path: Path) -> str:
    finding, shrunk = contents.finding, contents.shrunk
    case = shrunk.case if shrunk else finding.case if finding and contents.values else None
    packed = b"" if case is None else _packed(case)
    heatmaps, spreads = _charts(contents)
    script = contents.reproducer and contents.reproducer.script
    progress = _spreads.bisection_chart(shrunk) if shrunk and shrunk.steps[2:] else None
    return str(
        render(
            "report.html",
            report=contents,
            finding=finding,
            shrunk=shrunk,
            accent=VERDICT_COLOURS[finding.verdict] if finding else NEUTRAL,
            heatmaps=heatmaps and [svg.as_svg(heatmaps[0]), svg.as_svg(heatmaps[1], svg.NARROW)],
            pictures=[_half_width(chart) for chart in spreads],
            progress=progress and _half_width(progress),
            embedded=base64.b64encode(packed).decode(),
            is_modelled=case is not None and case._is_modelled,
            name=path.name,
            download=script and svg.address("text/x-python", script.encode(errors="replace")),
            case_name=path.with_suffix(".safetensors").name,
        )
    )


def _half_width(chart: Chart) -> str:
    return svg.as_svg(chart, svg.HALF, 170)


def _packed(case: Case) -> bytes:
    """The case's file, if it fits."""
    if sum(tensor.nbytes for tensor in case._tensors()) > 2 * _LARGEST_CASE:
        return b""
    packed = case._to_bytes()
    return packed if len(packed) <= _LARGEST_CASE else b""


def _charts(contents: Contents) -> tuple[list[Chart], list[Chart]]:
    """The heatmap for a wide and for a narrow screen, and the other charts: all from one pass."""
    errors = contents.errors
    if errors.size <= 1:
        return [], []
    expected = contents.finding._check._expected if contents.finding else None
    elements = Elements(errors, expected)
    view = View.of(elements.shape)
    pools = [Pool(view, ULPS, svg.most_cells(width)) for width in (svg.WIDE, svg.NARROW)]
    histogram = Histogram()
    profiles = [Profile(elements.shape, axis, 160) for axis in view.shown]
    # Magnitudes are the tensor's values, however coarse.
    spreads = [ByMagnitude()] if contents.values else []
    rivals = [Histogram(of_expected=True)] if expected is not None else []

    def draw(tile: Tile) -> None:
        if not contents.values:
            tile = replace(tile, known_ulps=coarsened(tile.ulps, tile.store.format))
        keys = to_keys(ULPS.of(tile))
        for pool in pools:
            pool.add(tile.box, keys)
        for profile in profiles:
            profile(tile)

    elements.survey(draw, histogram, *spreads, *rivals)
    return [heatmap_chart(pool, worst_ring(errors)) for pool in pools], [
        _spreads.histogram_chart(histogram, elements.has_budget),
        *(_spreads.magnitude_chart(spread, elements.has_budget) for spread in spreads),
        *(_spreads.profile_chart(profile, errors.size) for profile in profiles),
        *(_spreads.expected_chart(histogram, rival) for rival in rivals),
    ]
