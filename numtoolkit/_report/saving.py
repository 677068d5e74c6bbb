"""Write a report in the format that its file name asks for."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from numtoolkit._errors import InputError
from numtoolkit._files.atomic import replacing
from numtoolkit._files.paths import checked_path
from numtoolkit._private_paths import file_names, without_folders
from numtoolkit._report.contents import Contents
from numtoolkit._report.markdown import markdown
from numtoolkit._report.page import page
from numtoolkit._report.redaction import params_of
from numtoolkit._report.source import listing_of
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

_SUFFIXES = (".html", ".htm", ".md", ".markdown", ".json")


def refuse_report_name(path: str | os.PathLike[str]) -> None:
    """A case under such a name would look like a report, and open as neither."""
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


def finding_facts(finding: Investigation, values: bool) -> dict[str, Any]:
    """Return `to_dict()` of what `finding_to_save` gave, with its source, as a file may hold it."""
    case, facts = finding.case, finding.to_dict()
    facts |= {"params": params_of(case, values), "comparison": _figures(finding.comparison, values)}
    if case._is_traced:
        facts["source"] = asdict(listing) if values and (listing := listing_of(case)) else None
    sources = [facts[key] for key in ("source", "step") if facts.get(key)]
    names = file_names(source["file"] for source in sources)
    for source in sources:
        source["file"] = names[source["file"]]
    return dict(without_folders(facts))


def _json(contents: Contents) -> str:
    finding = contents.finding
    facts = _figures(contents.errors, contents.values)
    if finding is not None:
        facts = finding_facts(finding, contents.values)
        facts["note"], facts["origin"] = contents.remarks
    if finding is not None and finding.case._is_traced:
        facts["outputs"] = {
            name: {
                "outside": one.outside,
                "inconclusive": bool(one.inconclusive),
                "level": one.level.name.lower(),
                "comparison": _figures(one.comparison, contents.values),
            }
            for name, one in finding._check._outputs.items()
        }
    return json.dumps(facts | {"environment": contents.environment}, indent=2, allow_nan=False)


def save_report(contents: Contents, path: str | os.PathLike[str]) -> Contents:
    """Write the report, and return its contents as they were written."""
    suffix = Path(checked_path(path, "A report")).suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(
            f"Cannot tell a report's format from the name {os.fspath(path)!r}. End it in .html, "
            ".md or .json. To save the tensors, use the case's own save."
        )
    contents = contents.to_save()
    # Opened first, so that a bad path is refused before the work is done.
    with replacing(path) as file:
        if suffix.startswith(".htm"):
            text = page(contents, Path(path))
        else:
            text = f"{_json(contents)}\n" if suffix == ".json" else markdown(contents)
        file.write(text.encode(errors="backslashreplace"))
    return contents
