"""The card and the page of what `locate` found."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.atomic import replacing
from numtoolkit._files.paths import checked_path
from numtoolkit._models.result import Culprit, Located, Row, shown
from numtoolkit._private_paths import without_folders
from numtoolkit._report import svg
from numtoolkit._report.display import VERDICT_COLOURS, card
from numtoolkit._report.notebook import finding_card
from numtoolkit._report.redaction import as_range, finding_to_save, without_numbers
from numtoolkit._report.saving import finding_facts
from numtoolkit._report.tables import title_of
from numtoolkit._report.templating import render
from numtoolkit.plots._chart import Axis, Chart, Series
from numtoolkit.plots._colours import BLUE, ORANGE

if TYPE_CHECKING:
    from ipywidgets import Widget

_MOST_SHARES = 12


def located_card(located: Located) -> str:
    return card(
        located._headline(),
        verdict=located._verdict,
        sections=[*located._about_culprits(), *located._about_the_rest()],
        charts=_charts(located),
    )


def culprit_card(culprit: Culprit) -> str:
    return card(culprit._label, subtitle=culprit._kind) + finding_card(culprit.finding)


def explorer(located: Located) -> "Widget":
    from numtoolkit._explorer.culprits import CulpritsExplorer, Part

    def part(culprit: Culprit) -> Part:
        places = [place for place, row in enumerate(located._rows) if row.name == culprit.name]
        return Part(culprit._label, places, lambda: culprit.finding)

    sections, parts = list(located._about_the_rest()), list(map(part, located.culprits))
    return CulpritsExplorer(
        located._headline(), located._verdict, sections, _charts(located), parts
    )


def checked_name(path: str | os.PathLike[str]) -> str:
    suffix = Path(checked_path(path, "A report")).suffix.lower()
    if suffix not in (".html", ".htm", ".json"):
        raise InputError(
            f"Cannot tell a report's format from the name {os.fspath(path)!r}. End it in .html or "
            ".json. To save a culprit's tensors, use its case's own save."
        )
    return suffix


def save(located: Located, path: str | os.PathLike[str], values: bool) -> None:
    is_data = checked_name(path) == ".json"
    with replacing(path) as file:
        located = _to_save(located, values)
        text = _json(located, values) if is_data else _page(located, values)
        file.write(text.encode(errors="backslashreplace"))


def _to_save(located: Located, values: bool) -> Located:
    culprits = tuple(replace(one) for one in located.culprits)
    for copy, one in zip(culprits, located.culprits, strict=True):
        vars(copy)["finding"] = finding_to_save(one.finding, values)
    names = [f"`{row.name}`" for row in located._rows]
    change = without_folders if values else lambda text: without_numbers(text, names)
    located = replace(
        located,
        culprits=culprits,
        unjudged={name: change(reason) for name, reason in located.unjudged.items()},
        notes=tuple(map(change, located.notes)),
    )
    if values:
        return located
    # A relative error gives away the factor by which a part is off.
    return replace(
        located,
        shares={name: round(share, 1) for name, share in located.shares.items()},
        error=located.error and as_range(located.error),
        remaining={name: as_range(error) for name, error in located.remaining.items()},
        _rows=tuple(Row(r.name, as_range(r.own), as_range(r.carried)) for r in located._rows),
    )


def _json(located: Located, values: bool) -> str:
    facts = located.to_dict()
    for entry, culprit in zip(facts["culprits"], located.culprits, strict=True):
        entry["finding"] = finding_facts(culprit.finding, values)
        entry["finding"].pop("source", None)
    return f"{json.dumps(facts, indent=2)}\n"


def _page(located: Located, values: bool) -> str:
    largest = sorted(located.shares.items(), key=lambda item: -abs(item[1]))[:_MOST_SHARES]
    own = {row.name: row.own for row in sorted(located._rows, key=lambda row: row.own)}
    return str(
        render(
            "model.html",
            located=located,
            colours=VERDICT_COLOURS,
            title_of=title_of,
            sections=list(located._about_the_rest(None)),
            charts=[(svg.as_svg(c), svg.as_svg(c, svg.NARROW)) for c in _charts(located)],
            shares=[(shown(name), share, own.get(name, 0)) for name, share in largest if share],
            cards=[finding_card(culprit.finding, values) for culprit in located.culprits],
        )
    )


def _charts(located: Located) -> list[Chart]:
    """Each call's own error beside the error carried so far; nothing if all are exact."""
    errors = np.array([(row.own, row.carried) for row in located._rows]).reshape(-1, 2)
    is_drawn = np.isfinite(errors) & (errors > 0)
    if len(errors) < 2 or not is_drawn.any():
        return []
    y = Axis.logarithmic("relative error", errors[is_drawn].min(), 2 * errors[is_drawn].max())
    places, top = np.arange(len(errors), dtype=float), y.end * (y.start / y.end) ** 0.04
    own, carried = np.where(is_drawn, errors, np.nan).T
    blamed = {culprit.name for culprit in located.culprits}
    is_blamed = np.array([row.name in blamed for row in located._rows])
    is_broken = ~np.isfinite(errors[:, 0])
    marked = np.where(is_broken, top, np.nan_to_num(own, nan=y.start))
    series = (
        Series("line", "carried so far", BLUE, places, carried),
        Series("dots", "the part’s own", ORANGE, places, own),
        Series("cross", "makes NaN or infinity", None, places[is_broken], marked[is_broken]),
        Series("ring", "culprit", None, places[is_blamed], marked[is_blamed]),
    )
    x = Axis.indices("parts, in the order in which they finished", slice(0, len(errors)))
    return [Chart("Where the error arises", x, y, series, note="Exact parts are not drawn.")]
