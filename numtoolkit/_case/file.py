"""The case file: safetensors, with one JSON record in its metadata. See docs/cases.md."""

import base64
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._case.outputs import Destination
from numtoolkit._case.parameters import CASE_PARAMETERS, Text, as_text, is_plain, plain
from numtoolkit._case.stored_op import (
    formula_record,
    program_record,
    read_definition,
    read_function,
    with_text_keys,
)
from numtoolkit._errors import InputError
from numtoolkit._files.safetensors import read_safetensors
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._floats.printed import Uncertainty, with_uncertainty
from numtoolkit._graph.nodes import given
from numtoolkit._graph.validation import check_size, require
from numtoolkit._importers.formula import Formula
from numtoolkit._importers.function import Function, as_function
from numtoolkit._importers.tracing import Tracing, with_leaves
from numtoolkit._ops.definition import PROGRAM_OPS, REGISTRY, Op
from numtoolkit._private_paths import without_folders

VERSION = 2
_RECORD = "numtoolkit"
_OUTPUTS = ("actual", "expected", "indices")
_BUFFERS = ("destination.before", "destination.after")
_SIGNS_OF_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
_MATHEMATICS = ("formula", "program")  # where a changed digit could pass for another op

# An HTML report carries its case in this element, or says in it why it carries none.
_EMBEDDED = re.compile(rb'<script type="application/x-numtoolkit-case"[^>]*>([^<]*)</script>')


@dataclass(frozen=True)
class Undefined:
    """A user's op of which a file holds only the name, and which is not defined here."""

    name: str


class _Tensors(dict[str, Array]):
    def keep(self, name: str, tensor: Array) -> str:
        while name in self or name == "__metadata__":
            name += "_"
        self[name] = tensor
        return name

    def elements(self) -> int:
        return sum(tensor.size for tensor in self.values())


def to_record(arguments: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors and metadata for what `Case._arguments` gives."""
    op, params, tensors = arguments["op"], arguments["params"], _Tensors()
    record: dict[str, Any] = {"version": VERSION, "op": op.name}
    outputs = {role: arguments[role] for role in _OUTPUTS}
    if (view := arguments["destination"]) is not None:
        tensors |= zip(_BUFFERS, (view.before, view.after), strict=True)
        record["destination"] = {key: getattr(view, key) for key in ("shape", "strides", "offset")}
        outputs["actual"] = None  # it is the view
    kept = {role: with_leaves(tree, tensors.keep, role) for role, tree in outputs.items()}
    record["inputs"] = with_leaves(arguments["inputs"], tensors.keep)
    record["params"] = params_record(params)
    record |= {key: without_folders(arguments[key]) for key in ("tolerance", "note", "origin")}
    printed = {name: getattr(tensor, "uncertainty", None) for name, tensor in tensors.items()}
    record["uncertainty"] = {name: [u.absolute, u.relative] for name, u in printed.items() if u}

    definition = None if isinstance(op, Undefined) else op._definition
    if definition is not None and not definition.is_built_in:
        record["formula"] = formula_record(definition, _given(arguments["inputs"]), params)
        record["formula"]["parameters"] = without_folders(record["formula"]["parameters"])
    if isinstance(op, Function):
        record["program"] = program_record(op, tensors.keep, tensors.elements)
        record["program"]["built_in"] = op._is_built_in
    as_texts = [name for name, value in params.items() if not is_plain(value)]
    record |= {"outputs": with_text_keys(kept), "params_as_text": as_texts}
    record["checksum"] = _checksum(record)
    return {name: np.asarray(t) for name, t in tensors.items()}, {_RECORD: json.dumps(record)}


def params_record(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters as JSON can hold them."""
    return {n: without_folders(plain(v) if is_plain(v) else as_text(v)) for n, v in params.items()}


def _checksum(record: Mapping[str, Any]) -> int:
    text = json.dumps([record.get(key) for key in _MATHEMATICS], sort_keys=True)
    return zlib.crc32(text.encode())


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
                f"It has case format version {record['version']}, and this numtoolkit reads "
                f"up to version {VERSION}. Upgrade numtoolkit."
            )
        return _from_record(record, dict(tensors))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (*_SIGNS_OF_DAMAGE, RecursionError) as error:
        raise InputError(
            f"{path} has a damaged case record ({type(error).__name__}: {error}). Save the case "
            "again; nt.load can still read its tensors."
        ) from None


def _from_record(record: dict[str, Any], tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    if record["version"] == 1:
        record = _as_version_2(record, tensors)
    else:
        require(record["checksum"] == _checksum(record), "the program does not match its checksum")
    for name, widths in record["uncertainty"].items():
        tensors[name] = with_uncertainty(tensors[name], Uncertainty(*map(float, widths)))
    destination = None
    if "destination" in record:
        before, after = (tensors[name] for name in _BUFFERS)
        destination = Destination(before, after, **record["destination"])
    inputs = {name: None if k is None else tensors[k] for name, k in record["inputs"].items()}
    params = {name: plain(value) for name, value in dict(record["params"]).items()}
    params |= {name: Text(params[name]) for name in record["params_as_text"]}
    outputs = with_leaves(record["outputs"], lambda _, key: tensors[key])
    op = _op_in(record, tensors, inputs, params)
    shapes = [destination.shape if destination else (), *(one.shape for one in tensors.values())]
    nodes = [given("", shape, FLOAT64) for shape in shapes]  # an empty one may have any shape
    stored = sum(tensor.size for tensor in tensors.values())
    check_size(nodes, nodes, stored)
    if isinstance(op, Op) and (op._definition.is_stored or outputs.get("actual") is None):
        _check_formula(op, _given(inputs), params, stored)
    return {
        "op": op,
        "inputs": inputs,
        **{role: outputs.get(role) for role in _OUTPUTS},
        "destination": destination,
        **{key: record[key] for key in ("tolerance", "note")},
        "params": params,
        "origin": dict(record["origin"]),
    }


def _check_formula(
    op: Op, inputs: Mapping[str, Array], params: Mapping[str, Any], stored: int
) -> None:
    """Refuse a formula whose small inputs broadcast to far more than a program may hold."""
    function = as_function(op)
    try:
        program = function._trace(Tracing(function._code, inputs, params)).program
    except InputError:  # the case will say what is wrong
        return
    check_size(program.nodes, program.outputs.values(), stored)


def _as_version_2(record: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in _MATHEMATICS} | {
        "inputs": {name: name for name in record["inputs"]},
        "outputs": {role: role for role in _OUTPUTS if role in tensors},
        "params_as_text": [],
    }


def _op_in(
    record: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray],
    inputs: Mapping[str, Array],
    params: Mapping[str, Any],
) -> Op | Function | Undefined:
    """A bare name never means one of `PROGRAM_OPS`: in an older file it was a user's op."""
    name = str(record["op"])
    definition = read_definition(record["formula"], params) if "formula" in record else None
    if (program := record.get("program")) is None:
        definition = definition or REGISTRY.get(name)
        return Undefined(name) if definition is None else Op(definition)
    code: Callable[..., Any] | None = None if definition is None else Formula(definition)
    if program["built_in"] and (known := REGISTRY.get(program["function"])) and known.is_built_in:
        code = Formula(known)
    elif program["built_in"]:
        code = PROGRAM_OPS.get(program["function"])
    own = {name: value for name, value in params.items() if name not in CASE_PARAMETERS}
    absent = {name: None for name, tensor in inputs.items() if tensor is None}
    return read_function(program, code, tensors, _given(inputs), absent | own)


def _given(inputs: Mapping[str, Array | None]) -> dict[str, Array]:
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}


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
