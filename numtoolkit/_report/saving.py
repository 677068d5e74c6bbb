"""Write a report in the format that its name asks for. A page runs and fetches nothing."""

import base64
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._errors import InputError
from numtoolkit._files.paths import checked_path, replacing
from numtoolkit._measure.elements import ULPS, Elements, Verdicts, telling
from numtoolkit._measure.pooling import ByMagnitude, Histogram, Profile, View, WorstGrid, to_keys
from numtoolkit._private_paths import file_names, without_folders
from numtoolkit._report import svg
from numtoolkit._report.cards import finding_card
from numtoolkit._report.contents import Contents
from numtoolkit._report.markdown import markdown
from numtoolkit._report.redaction import coarsened, located_to_save, params_of
from numtoolkit._report.tables import by_gravity, name_of, outcome_of, title_of
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Located, shown
from numtoolkit.plots import _charts
from numtoolkit.plots._chart import Chart

_SUFFIXES = (".html", ".htm", ".md", ".markdown", ".json")
# With its base64, the pictures and the longest reproducer, a page stays under 2 MB.
_LARGEST_CASE = 1_050_000
_MOST_SHARES = 12
_MOST_OTHERS = 3  # of a function's outputs, drawn beside the finding's


def refuse_report_name(path: str | os.PathLike[str]) -> None:
    """Refuse a name under which a case would look like a report, and open as neither."""
    if (suffix := Path(path).suffix).lower() in _SUFFIXES:
        raise InputError(
            f"A name that ends in {suffix} is a report's. End a case's name in .safetensors."
        )


def _figures(errors: Comparison, values: bool) -> dict[str, Any]:
    facts = errors.to_dict()
    if not values:
        facts["worst"] = [{k: e[k] for k in ("index", "ulps")} for e in facts["worst"]]
        facts["large_errors"] = "rounded up to a power of two"
        del facts["max_absolute_error"], facts["max_relative_error"]
    return facts


def _finding_facts(finding: Investigation, values: bool) -> dict[str, Any]:
    """Return `to_dict()` of what `finding_to_save` gave, with its source, as a file may hold it."""
    case, facts = finding.case, finding.to_dict()
    facts |= {"params": params_of(case, values), "comparison": _figures(finding.comparison, values)}
    if case._is_function:
        facts["source"] = asdict(listing) if values and (listing := case._program.listing) else None
    sources = [facts[key] for key in ("source", "step") if facts.get(key)]
    names = file_names(source["file"] for source in sources)
    for source in sources:
        source["file"] = names[source["file"]]
    return dict(without_folders(facts))


def _json(contents: Contents) -> str:
    finding = contents.finding
    facts = _figures(contents.errors, contents.values)
    if finding is not None:
        facts = _finding_facts(finding, contents.values)
        facts["note"], facts["origin"] = contents.remarks
        facts["outputs"] = {
            name: {
                "outside": one.outside,
                "inconclusive": bool(one.inconclusive),
                "level": one.level.name.lower(),
                "comparison": _figures(one.comparison, contents.values),
            }
            for name, one in finding._check._outputs.items()
        }
    facts["environment"] = contents.environment
    return f"{json.dumps(facts, indent=2, allow_nan=False)}\n"


def checked_suffix(path: str | os.PathLike[str], is_model: bool = False) -> str:
    """Return the suffix of a report's name, if it is that of a format."""
    suffix = Path(checked_path(path, "A report")).suffix.lower()
    if suffix not in _SUFFIXES or (is_model and suffix.startswith(".m")):
        raise InputError(
            f"Cannot tell a report's format from the name {os.fspath(path)!r}. End it in .html"
            f"{'' if is_model else ', .md'} or .json. To save the tensors, use the case's own save."
        )
    return suffix


def save_report(contents: Contents, path: str | os.PathLike[str]) -> Contents:
    """Write the report, and return its contents as they were written."""
    suffix, contents = checked_suffix(path), contents.to_save()
    # Opened first, so that a bad path is refused before the work is done.
    with replacing(path) as file:
        if suffix.startswith(".htm"):
            text = _page(contents, Path(path))
        else:
            text = _json(contents) if suffix == ".json" else markdown(contents)
        file.write(text.encode(errors="backslashreplace"))
    return contents


def save_model(located: Located, path: str | os.PathLike[str], values: bool) -> None:
    is_data = checked_suffix(path, is_model=True) == ".json"
    with replacing(path) as file:
        located = located_to_save(located, values)
        text = _model_json(located, values) if is_data else _model_page(located, values)
        file.write(text.encode(errors="backslashreplace"))


def _model_json(located: Located, values: bool) -> str:
    facts = located.to_dict()
    for entry, culprit in zip(facts["culprits"], located.culprits, strict=True):
        entry["finding"] = _finding_facts(culprit.finding, values)
        entry["finding"].pop("source", None)
    return f"{json.dumps(facts, indent=2)}\n"


def _page(contents: Contents, path: Path) -> str:
    finding, shrunk, values = contents.finding, contents.shrunk, contents.values
    case = shrunk.case if shrunk else finding.case if finding and values else None
    checks = by_gravity(finding._check) if finding else []
    others = [one for one in checks[1:] if one.comparison.size > 1][:_MOST_OTHERS]
    return render(
        "report.html",
        report=contents,
        pictures=_pictures(contents.errors, checks[0] if checks else None, values),
        shows_budget=values and telling(contents.errors) is not ULPS,
        others=[(name_of(c), outcome_of(c), _pictures(c.comparison, c, values)) for c in others],
        progress=shrunk and shrunk.steps[2:] and _half_width(_charts.bisection_chart(shrunk)),
        embedded=base64.b64encode(_packed(case)).decode() if case else "",
        is_modelled=case is not None and case._is_modelled,
        name=path.name,
        download=svg.address("text/x-python", contents.reproducer[0].encode(errors="replace")),
        case_name=path.with_suffix(".safetensors").name,
    )


def _model_page(located: Located, values: bool) -> str:
    largest = sorted(located.shares.items(), key=lambda item: -abs(item[1]))[:_MOST_SHARES]
    own = {row.name: row.own for row in sorted(located._rows, key=lambda row: row.own)}
    return render(
        "model.html",
        located=located,
        title_of=title_of,
        charts=[(svg.as_svg(c), svg.as_svg(c, svg.NARROW)) for c in _charts.model_charts(located)],
        shares=[(shown(name), share, own.get(name, 0)) for name, share in largest if share],
        cards=[finding_card(culprit.finding, values) for culprit in located.culprits],
    )


def _half_width(chart: Chart) -> str:
    return svg.as_svg(chart, svg.HALF, 170)


def _packed(case: Case) -> bytes:
    """Return the case's file, if it fits."""
    if sum(tensor.nbytes for tensor in case._tensors()) > 2 * _LARGEST_CASE:
        return b""
    try:
        packed = case._to_bytes()
    except InputError:  # its program is past a case file's limits
        return b""
    return packed if len(packed) <= _LARGEST_CASE else b""


def _pictures(errors: Comparison, check: Check | None, values: bool) -> list[str]:
    """Return the heatmap for a wide and a narrow screen, and the other charts, from one pass."""
    if errors.size <= 1:
        return []
    expected = None if check is None else check._expected
    measure = telling(errors) if values else ULPS  # a budget follows the values
    elements = Elements(errors, expected)
    view = View.of(elements.shape)
    pools = [WorstGrid(view, measure, svg.most_cells(width)) for width in (svg.WIDE, svg.NARROW)]
    histogram = Histogram()
    profiles = [Profile(elements.shape, axis, 160, measure) for axis in elements.long_axes]
    # Magnitudes are the tensor's values, however coarse.
    spreads = [ByMagnitude()] if values else []
    rivals = [Histogram(of_expected=True)] if expected is not None else []

    def draw(tile: Verdicts) -> None:
        if not values:
            tile = replace(tile, known_ulps=coarsened(tile.ulps, tile.store.format))
        keys = to_keys(measure.of(tile))
        for pool in pools:
            pool.add(tile.box, keys)
        for profile in profiles:
            profile(tile)

    elements.survey(draw, histogram, *spreads, *rivals)
    ring = _charts.worst_ring(errors) if measure is ULPS else None
    wide, narrow = (_charts.heatmap_chart(pool, ring) for pool in pools)
    charts = [
        _charts.histogram_chart(histogram, elements.has_budget),
        *(_charts.magnitude_chart(spread, elements.has_budget) for spread in spreads),
        *(_charts.profile_chart(profile, errors.size) for profile in profiles),
        *(_charts.expected_chart(histogram, rival) for rival in rivals),
    ]
    return [svg.as_svg(wide), svg.as_svg(narrow, svg.NARROW), *map(_half_width, charts)]
