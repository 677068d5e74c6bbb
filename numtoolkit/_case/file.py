"""The case file: safetensors, with one JSON record in its metadata. See docs/cases.md."""

import base64
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._case.destination import Destination
from numtoolkit._errors import InputError
from numtoolkit._files.safetensors import read_safetensors
from numtoolkit._floats.printed import Uncertainty, with_uncertainty

VERSION = 1
_RECORD = "numtoolkit"
_OUTPUTS = ("actual", "expected", "indices")

# An HTML report carries its case in this element, or says in it why it carries none.
_EMBEDDED = re.compile(rb'<script type="application/x-numtoolkit-case"[^>]*>([^<]*)</script>')


def to_record(arguments: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and metadata for what `Case._arguments` gives."""
    named = {**arguments["inputs"], **{name: arguments[name] for name in _OUTPUTS}}
    tensors = {name: tensor for name, tensor in named.items() if tensor is not None}
    printed = {name: getattr(tensor, "uncertainty", None) for name, tensor in tensors.items()}
    record = {"version": VERSION, "inputs": list(arguments["inputs"])}
    record |= {key: arguments[key] for key in ("op", "params", "tolerance", "note", "origin")}
    record["uncertainty"] = {name: [u.absolute, u.relative] for name, u in printed.items() if u}
    if (view := arguments["destination"]) is not None:
        tensors |= {"destination.before": view.before, "destination.after": view.after}
        record["destination"] = {
            "shape": view.shape,
            "strides": view.strides,
            "offset": view.offset,
        }
        del tensors["actual"]  # it is the view
    return {name: np.asarray(t) for name, t in tensors.items()}, {_RECORD: json.dumps(record)}


def read_case(source: str | os.PathLike[str] | bytes) -> dict[str, Any]:
    """What `to_record` was given, from a case file or from the HTML report that embeds one."""
    path = Path("The case" if isinstance(source, bytes) else source)
    if path.suffix.lower() in (".html", ".htm"):
        source = _embedded_in(path)
    tensors, metadata = read_safetensors(source if isinstance(source, bytes) else path)
    if _RECORD not in metadata:
        raise InputError(
            f"{path} holds tensors ({', '.join(tensors)}) but no case: it names no op. Read them "
            "with nt.load and build an nt.Case, or give --op and --input on the command line."
        )
    try:
        record = json.loads(metadata[_RECORD])
        if record["version"] > VERSION:
            raise InputError(
                f"{path} has case format version {record['version']}, and this numtoolkit reads "
                f"up to version {VERSION}. Upgrade numtoolkit."
            )
        return _from_record(record, dict(tensors))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} has a damaged case record ({type(error).__name__}: {error}). Save the case "
            "again; nt.load can still read its tensors."
        ) from None


def _from_record(record: dict[str, Any], tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    for name, widths in record["uncertainty"].items():
        tensors[name] = with_uncertainty(tensors[name], Uncertainty(*map(float, widths)))
    destination = None
    if "destination" in record:
        buffers = tensors["destination.before"], tensors["destination.after"]
        destination = Destination(*buffers, **record["destination"])
    return {
        "op": str(record["op"]),
        "inputs": {name: tensors[name] for name in record["inputs"]},
        **{name: tensors.get(name) for name in _OUTPUTS},
        "destination": destination,
        **{key: record[key] for key in ("tolerance", "note")},
        **{key: dict(record[key]) for key in ("params", "origin")},
    }


def _embedded_in(path: Path) -> bytes:
    try:
        found = _EMBEDDED.search(path.read_bytes())
        embedded = base64.b64decode(found[1]) if found else b""
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read a case from {path}: {error}. Check the file.") from None
    if not embedded:
        raise InputError(
            f"{path} embeds no case: it is not a numtoolkit report, was saved without values, or "
            "its case was too large. Ask its sender for the .safetensors case file."
        )
    return embedded
