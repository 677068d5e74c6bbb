"""Write a report in the format that its name asks for. A page runs and fetches nothing."""

import base64
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._errors import InputError
from numtoolkit._files.buffers import checked_path, replacing
from numtoolkit._measure.elements import ULPS, Elements, Verdicts, telling
from numtoolkit._measure.pooling import ByMagnitude, Histogram, View, WorstGrid, to_keys
from numtoolkit._private_paths import file_names, without_folders
from numtoolkit._report import cards, charts, svg
from numtoolkit._report.contents import JUDGED, TOO_LONG, Contents
from numtoolkit._report.redaction import coarsened, located_to_save, params_of
from numtoolkit._report.source import as_text
from numtoolkit._report.templating import render
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Located, shown

_FORMATS = {".html": "html", ".htm": "html", ".md": "md", ".markdown": "md", ".json": "json"}
# With its base64, the pictures and the longest reproducer, a page stays under 2 MB.
_LARGEST_CASE = 1_050_000
_MOST_SHARES = 12
_MOST_OTHERS = 3  # of a function's outputs, drawn beside the finding's
_WORST_SHOWN, _LONGEST_SCRIPT = 5, 20_000  # in Markdown; GitHub takes 65,536 characters in all


def refuse_report_name(path: str | os.PathLike[str]) -> None:
    """Refuse a name under which a case would look like a report, and open as neither."""
    if (suffix := Path(path).suffix).lower() in _FORMATS:
        raise InputError(
            f"A name that ends in {suffix} is a report's. End a case's name in .safetensors."
        )


def report_format(path: str | os.PathLike[str], is_model: bool = False) -> str:
    """Return the format that a report's name asks for: "html", "md" or "json"."""
    found = _FORMATS.get(Path(checked_path(path, "A report")).suffix.lower())
    if found is None or (is_model and found == "md"):
        raise InputError(
            f"Cannot tell a report's format from the name {os.fspath(path)!r}. End it in .html"
            f"{'' if is_model else ', .md'} or .json. To save the tensors, use the case's own save."
        )
    return found


def save_report(contents: Contents, path: str | os.PathLike[str]) -> None:
    kind = report_format(path)
    write = _json if kind == "json" else _markdown
    with replacing(path) as file:  # first, so that a bad path is refused before the work is done
        text = _page(contents, Path(path)) if kind == "html" else write(contents)
        file.write(text.encode(errors="backslashreplace"))


def save_model(located: Located, path: str | os.PathLike[str], values: bool) -> None:
    write = _model_json if report_format(path, is_model=True) == "json" else _model_page
    with replacing(path) as file:
        text = write(located_to_save(located, values), values)
        file.write(text.encode(errors="backslashreplace"))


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
    facts["environment"] = contents.environments[JUDGED]
    return f"{json.dumps(facts, indent=2, allow_nan=False)}\n"


def _model_json(located: Located, values: bool) -> str:
    facts = located.to_dict()
    for entry, culprit in zip(facts["culprits"], located.culprits, strict=True):
        entry["finding"] = _finding_facts(culprit.finding, values)
        entry["finding"].pop("source", None)
    return f"{json.dumps(facts, indent=2)}\n"


def _page(contents: Contents, path: Path) -> str:
    finding, shrunk, values = contents.finding, contents.shrunk, contents.values
    case = shrunk.case if shrunk else finding.case if finding and values else None
    checks = cards.by_gravity(finding._check) if finding else []
    others = [
        (cards.which_output(one), cards.outcome_of(one), _pictures(one.comparison, one, values))
        for one in [one for one in checks[1:] if one.comparison.size > 1][:_MOST_OTHERS]
    ]
    return render(
        "report.html",
        report=contents,
        pictures=_pictures(contents.errors, checks[0] if checks else None, values),
        shows_budget=values and telling(contents.errors) is not ULPS,
        others=others,
        progress=shrunk and shrunk.steps[2:] and _half_width(charts.bisection_chart(shrunk)),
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
        title_of=cards.title_of,
        charts=[(svg.as_svg(c), svg.as_svg(c, svg.NARROW)) for c in charts.model_charts(located)],
        shares=[(shown(name), share, own.get(name, 0)) for name, share in largest if share],
        cards=[cards.finding_card(culprit.finding, values) for culprit in located.culprits],
    )


def _half_width(chart: charts.Chart) -> str:
    return svg.as_svg(chart, svg.HALF, 170)


def _packed(case: Case) -> bytes:
    """Return the case's file, if it fits."""
    with suppress(InputError):  # if its program is past a case file's limits
        may_fit = sum(tensor.nbytes for tensor in case._tensors()) <= 2 * _LARGEST_CASE
        if may_fit and len(packed := case._to_bytes()) <= _LARGEST_CASE:
            return packed
    return b""


def _pictures(errors: Comparison, check: Check | None, values: bool) -> list[str]:
    """Return the heatmap for a wide and a narrow screen, and the other charts, from one pass."""
    if errors.size <= 1:
        return []
    expected = None if check is None else check._expected
    measure = telling(errors) if values else ULPS  # a budget follows the values
    elements = Elements(errors, expected)
    view = View.of(elements.shape)
    pools = [WorstGrid(view, measure, svg.most_cells(width)) for width in (svg.WIDE, svg.NARROW)]
    histogram, profiles = Histogram(), charts.profiles_of(elements, measure)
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
    wide, narrow = (charts.heatmap_chart(p, charts.worst_ring(errors, measure)) for p in pools)
    rest = [
        charts.histogram_chart(histogram, elements.has_budget),
        *(charts.magnitude_chart(spread, elements.has_budget) for spread in spreads),
        *(charts.profile_chart(profile, errors.size) for profile in profiles),
        *(charts.expected_chart(histogram, rival) for rival in rivals),
    ]
    return [svg.as_svg(wide), svg.as_svg(narrow, svg.NARROW), *map(_half_width, rest)]


def _markdown(contents: Contents) -> str:
    """Return the report that fits in a pull request's comment."""
    finding, shrunk = contents.finding, contents.shrunk
    blocks = [f"### {finding.verdict}: {contents.title}" if finding else f"### {contents.title}"]
    blocks += [_fenced("\n".join(filter(None, [contents.file, contents.subject])))]
    blocks += _labelled(contents.sections)
    for excerpt in contents.source:
        blocks += [_prose(excerpt.caption), _fenced(as_text(excerpt), "python")]
    blocks += [_fenced(contents.note)] if contents.note else []
    blocks += _table(contents.outputs)
    figures = ((label, str(figure)) for label, figure in contents.figures.items())
    blocks += _table([("figure", contents.output or "value"), *figures])
    blocks += _folded("Worst elements", _table(contents.worst[: _WORST_SHOWN + 1]))
    if levels := contents.levels:
        blocks += _folded("Levels of rounding", [*_table(levels[0]), _prose(levels[1])])
    if audit := contents.audit:
        line = [_fenced(audit.suggested_line)] if audit.suggested_line else []
        blocks += _folded("Tolerance", [*map(_prose, audit.summary), *line])
    if shrunk:
        script, why_not = contents.reproducer
        fits = 0 < len(script) <= _LONGEST_SCRIPT
        code = _fenced(script, "python") if fits else _prose(why_not or TOO_LONG)
        blocks += _folded("Smallest failing case", [*_labelled(shrunk._sections()), code])
    for heading, facts in contents.environments.items():
        blocks += _folded(heading, [_fenced("\n".join(f"{k}: {v}" for k, v in facts.items()))])
    return "\n\n".join(blocks) + "\n"


def _prose(text: str) -> str:
    """Return one line in which only `code` is markup."""

    def escape(found: re.Match[str]) -> str:
        return found[0] if found[1] else f"\\{found[0]}"

    # Renderers differ on where code ends, so none may hold a tag or the end of a table's cell.
    return re.sub(
        r"(`(?:[^`|<]|<[ =])+`)|[\\`*<|~$&#@]|(?<=\])\(|\b_|_\b", escape, " ".join(text.split())
    )


def _fenced(text: str, language: str = "text") -> str:
    """Return a block in which nothing is markup, a link or a mention."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _labelled(sections: Iterable[tuple[str, str]]) -> list[str]:
    return [f"**{label}:** {_prose(text)}" for label, text in sections]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    if len(rows) < 2:
        return []
    header, *body = (f"| {' | '.join(map(_prose, row))} |" for row in rows)
    return ["\n".join([header, "|---" * len(rows[0]) + "|", *body])]


def _folded(summary: str, blocks: list[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", *blocks, "</details>"] if blocks else []
