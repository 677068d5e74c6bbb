"""The HTML report: one file, with no script to run and nothing to fetch."""

import base64
from dataclasses import replace
from pathlib import Path

from numtoolkit._case.case import Case
from numtoolkit._errors import InputError
from numtoolkit._measure.distributions import ByMagnitude, Histogram, Profile
from numtoolkit._measure.elements import Elements, Tile
from numtoolkit._measure.measures import ULPS, telling
from numtoolkit._measure.pooling import Pool, View, to_keys
from numtoolkit._report import svg
from numtoolkit._report.contents import Contents
from numtoolkit._report.display import NEUTRAL, VERDICT_COLOURS
from numtoolkit._report.outputs import by_gravity, name_of, outcome_of
from numtoolkit._report.redaction import coarsened
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit.plots import _spreads
from numtoolkit.plots._chart import Chart
from numtoolkit.plots._heatmap import heatmap_chart, worst_ring

# With its base64, the pictures and the longest reproducer, a page stays under 2 MB.
_LARGEST_CASE = 1_050_000
_MOST_OTHERS = 3  # of a function's outputs, drawn beside the finding's


def page(contents: Contents, path: Path) -> str:
    finding, shrunk = contents.finding, contents.shrunk
    case = shrunk.case if shrunk else finding.case if finding and contents.values else None
    packed = b"" if case is None else _packed(case)
    checks = by_gravity(finding._check) if finding else []
    others = [one for one in checks[1:] if one.comparison.size > 1][:_MOST_OTHERS]
    pictures = _pictures(contents.errors, checks[0] if checks else None, contents.values)
    script = contents.reproducer and contents.reproducer.script
    progress = _spreads.bisection_chart(shrunk) if shrunk and shrunk.steps[2:] else None
    return str(
        render(
            "report.html",
            report=contents,
            finding=finding,
            shrunk=shrunk,
            accent=VERDICT_COLOURS[finding.verdict] if finding else NEUTRAL,
            colours=VERDICT_COLOURS,
            pictures=pictures,
            others=[
                (name_of(one), outcome_of(one), _pictures(one.comparison, one, contents.values))
                for one in others
            ],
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
    try:
        packed = case._to_bytes()
    except InputError:  # its program is past a case file's limits
        return b""
    return packed if len(packed) <= _LARGEST_CASE else b""


def _pictures(errors: Comparison, check: Check | None, values: bool) -> list[str]:
    """The heatmap for a wide and for a narrow screen, and the other charts: all from one pass."""
    if errors.size <= 1:
        return []
    expected = None if check is None else check._expected
    measure = telling(errors) if values else ULPS  # a budget follows the values
    elements = Elements(errors, expected)
    view = View.of(elements.shape)
    pools = [Pool(view, measure, svg.most_cells(width)) for width in (svg.WIDE, svg.NARROW)]
    histogram = Histogram()
    axes = elements.long_axes if check is not None and check.case._is_traced else view.shown
    profiles = [Profile(elements.shape, axis, 160, measure) for axis in axes]
    # Magnitudes are the tensor's values, however coarse.
    spreads = [ByMagnitude()] if values else []
    rivals = [Histogram(of_expected=True)] if expected is not None else []

    def draw(tile: Tile) -> None:
        if not values:
            tile = replace(tile, known_ulps=coarsened(tile.ulps, tile.store.format))
        keys = to_keys(measure.of(tile))
        for pool in pools:
            pool.add(tile.box, keys)
        for profile in profiles:
            profile(tile)

    elements.survey(draw, histogram, *spreads, *rivals)
    ring = worst_ring(errors) if measure is ULPS else None
    wide, narrow = (heatmap_chart(pool, ring) for pool in pools)
    charts = [
        _spreads.histogram_chart(histogram, elements.has_budget),
        *(_spreads.magnitude_chart(spread, elements.has_budget) for spread in spreads),
        *(_spreads.profile_chart(profile, errors.size) for profile in profiles),
        *(_spreads.expected_chart(histogram, rival) for rival in rivals),
    ]
    return [svg.as_svg(wide), svg.as_svg(narrow, svg.NARROW), *map(_half_width, charts)]
