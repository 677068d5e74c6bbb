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
from numtoolkit._report.page import model_page, page
from numtoolkit._report.redaction import located_to_save, params_of
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import Located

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
            text = page(contents, Path(path))
        else:
            text = _json(contents) if suffix == ".json" else markdown(contents)
        file.write(text.encode(errors="backslashreplace"))
    return contents


def save_model(located: Located, path: str | os.PathLike[str], values: bool) -> None:
    is_data = checked_suffix(path, is_model=True) == ".json"
    with replacing(path) as file:
        located = located_to_save(located, values)
        text = _model_json(located, values) if is_data else model_page(located, values)
        file.write(text.encode(errors="backslashreplace"))


def _model_json(located: Located, values: bool) -> str:
    facts = located.to_dict()
    for entry, culprit in zip(facts["culprits"], located.culprits, strict=True):
        entry["finding"] = _finding_facts(culprit.finding, values)
        entry["finding"].pop("source", None)
    return f"{json.dumps(facts, indent=2)}\n"
