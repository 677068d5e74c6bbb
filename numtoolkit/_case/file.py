"""The case file: safetensors, with one JSON record in its metadata. See docs/cases.md.

It holds a user's formula or a function's program as data. Reading checks that, and runs nothing.
"""

import base64
import inspect
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._case.outputs import Destination
from numtoolkit._case.parameters import CASE_PARAMETERS, Text, as_text, is_plain, plain
from numtoolkit._errors import InputError
from numtoolkit._files.safetensors import read_safetensors
from numtoolkit._floats.arrays import Array, Uncertainty, with_uncertainty
from numtoolkit._floats.formats import FLOAT64, FORMATS, format_of
from numtoolkit._graph.nodes import Node, Origin, given
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY
from numtoolkit._graph.program import Listing, Program
from numtoolkit._graph.validation import check_count, check_node, check_size, require
from numtoolkit._importers.formula import Formula
from numtoolkit._importers.function import Absent, Function, Trace
from numtoolkit._importers.tracing import Tracing, with_leaves
from numtoolkit._ops.definition import PROGRAM_OPS, REGISTRY, RESERVED, Definition, OtherFormula
from numtoolkit._ops.template import COUNT, POSITION, Template, Term, node_of, scalar, step, tensor
from numtoolkit._private_paths import file_names, without_folders

Record = Mapping[str, Any]

VERSION = 2
_RECORD = "numtoolkit"
_OUTPUTS = ("actual", "expected", "indices")
_BUFFERS = ("destination.before", "destination.after")
_SIGNS_OF_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
_MATHEMATICS = ("formula", "program")  # where a changed digit could pass for another op
_OPERANDS = {
    **dict.fromkeys(("input", "constant", "count", "position"), 0),
    **dict.fromkeys((*IDENTITY, "transpose", "cast"), 1),
    **{name: one.arity for name, one in ELEMENTWISE.items() if name not in ("within", "flush")},
    "dot": 2,
}
# How the file spells some kinds of node.
_SPELLINGS = {"constant": "table", "cast": "declare", "permute": "arrange", "argsort": "rank"}
_KINDS: dict[str, Any] = {spelling: kind for kind, spelling in _SPELLINGS.items()}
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
    inputs = [name for name, key in record["inputs"].items() if key is not None]
    record["params"] = params_record(params)
    record |= {key: without_folders(arguments[key]) for key in ("tolerance", "note", "origin")}
    printed = {name: getattr(tensor, "uncertainty", None) for name, tensor in tensors.items()}
    record["uncertainty"] = {name: [u.absolute, u.relative] for name, u in printed.items() if u}

    definition = None if isinstance(op, Undefined) else op._definition
    if definition is not None and not definition.is_built_in:
        record["formula"] = _formula_record(definition, inputs, params)
    if isinstance(op, Function) and op._earlier:
        record["program"] = _program_record(op, op._earlier, tensors)
    as_texts = [name for name, value in params.items() if not is_plain(value)]
    record |= {"outputs": _with_text_keys(kept), "params_as_text": as_texts}
    record["checksum"] = _checksum(record)
    return {name: np.asarray(t) for name, t in tensors.items()}, {_RECORD: json.dumps(record)}


def params_record(params: Record) -> dict[str, Any]:
    """Return the parameters as JSON can hold them."""
    return {n: without_folders(plain(v) if is_plain(v) else as_text(v)) for n, v in params.items()}


def _checksum(record: Record) -> int:
    text = json.dumps([record.get(key) for key in _MATHEMATICS], sort_keys=True)
    return zlib.crc32(text.encode())


def _formula_record(
    definition: Definition, inputs: Collection[str], params: Record
) -> dict[str, Any]:
    given = [name for name in definition.inputs if name in inputs]
    parameters = {n: plain(params.get(n, value)) for n, value in definition.parameters.items()}
    return {
        "name": definition.name,
        "inputs": given,
        "parameters": without_folders(parameters),
        "axis": plain(definition.axis),
        "along_axis": list(definition.along_axis),
        "per_row": list(definition.per_row),
        "broadcast": bool(definition.broadcast),
        "steps": _rows(definition.trace(given, params)),
        "forms": [
            {
                "description": form.description,
                "fix": form.fix,
                "has_more_steps": form.has_more_steps,
                "steps": _rows(definition.trace(given, params, form)),
            }
            for form in definition.forms
        ],
    }


def _rows(formula: Template) -> list[dict[str, Any]]:
    check_count(len(formula.nodes))
    places = {node.key: place for place, node in enumerate(formula.nodes)}
    rows = (
        {
            "step": node.op,
            "args": [places[arg.key] for arg in node.args],
            "name": node.op in ("input", "constant") and node.name,
            "value": node.op == "constant" and repr(node.value),
            "skips_nan": node.numerics.skips_nan,
            "format": node.format and node.format.name,
        }
        for node in formula.nodes
    )
    return [{key: field for key, field in row.items() if field} for row in rows]


def _program_record(function: Function, trace: Trace, tensors: _Tensors) -> dict[str, Any]:
    program = trace.program
    check_count(len(program.nodes))
    places = {node: place for place, node in enumerate(program.nodes)}
    origins = {one: n for n, one in enumerate({s.origin: 0 for s in program.nodes if s.origin})}
    constants = {id(node.value): node.value for node in places if node.kind == "constant"}
    keys = {one: tensors.keep(f"table.{n}", x) for n, (one, x) in enumerate(constants.items())}
    check_size(program.nodes, program.outputs.values(), tensors.elements())

    sources: list[Listing | Origin] = [*filter(None, [program.listing]), *origins]
    files = file_names(source.file for source in sources)

    def written(source: Listing | Origin) -> Any:
        return without_folders(astuple(replace(source, file=files[source.file])))

    def row(node: Node) -> dict[str, Any]:
        value = keys[id(node.value)] if node.kind == "constant" else plain(node.value)
        fields = {
            "args": [places[arg] for arg in node.args],
            "step": node.op,
            "axes": plain(node.axes),
            "name": node.name,
            "value": repr(float(value)) if node.kind == "number" else value,
            "format": node.format and node.format.name,
        }
        fields = {key: field for key, field in fields.items() if field}
        origin = {} if node.origin is None else {"origin": origins[node.origin]}
        kind = _SPELLINGS.get(node.kind, node.kind)
        return {"kind": kind, "shape": plain(node.shape), **fields, **origin}

    defaults = {name: plain(value) for name, value in function._defaults.items() if is_plain(value)}
    return {
        "function": replace(function, _is_backward=False).name,
        "library": function._library,
        "backward": function._is_backward,
        "arguments": list(function._signature),
        "defaults": without_folders(defaults),
        "structure": _with_text_keys(trace.call.structure),
        "listing": program.listing and written(program.listing),
        "follows_values": program.follows_values,
        "origins": [written(origin) for origin in origins],
        "stages": [row(node) for node in places],
        "outputs": {name: places[node] for name, node in program.outputs.items()},
        "formats": {name: fmt.name for name, fmt in program.formats.items()},
        "built_in": function._is_built_in,
    }


def _with_text_keys(tree: Any) -> Any:
    """Each leaf keeps its name, which JSON would change for a key such as True."""
    if isinstance(tree, Mapping):
        return {str(key): _with_text_keys(item) for key, item in tree.items()}
    return tuple(map(_with_text_keys, tree)) if isinstance(tree, tuple) else tree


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
        return _from_record(record, _Tensors(tensors))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (*_SIGNS_OF_DAMAGE, RecursionError) as error:
        raise InputError(
            f"{path} has a damaged case record ({type(error).__name__}: {error}). Save the case "
            "again; nt.load can still read its tensors."
        ) from None


def _from_record(record: dict[str, Any], tensors: _Tensors) -> dict[str, Any]:
    if record["version"] == 1:
        record = {key: value for key, value in record.items() if key not in _MATHEMATICS}
        record["inputs"], record["params_as_text"] = {name: name for name in record["inputs"]}, []
        record["outputs"] = {role: role for role in _OUTPUTS if role in tensors}
    else:
        require(record["checksum"] == _checksum(record), "the program does not match its checksum")
    for name, widths in record["uncertainty"].items():
        tensors[name] = with_uncertainty(tensors[name], Uncertainty(*map(float, widths)))
    destination = None
    if "destination" in record:
        before, after = (tensors[name] for name in _BUFFERS)
        destination = Destination(before, after, **record["destination"])
    inputs = {name: tensors[key] for name, key in record["inputs"].items() if key is not None}
    absent = {name: None for name in record["inputs"] if name not in inputs}
    params = {name: plain(value) for name, value in dict(record["params"]).items()}
    params |= {name: Text(params[name]) for name in record["params_as_text"]}
    outputs = with_leaves(record["outputs"], lambda _, key: tensors[key])
    definition = _read_definition(record["formula"], params) if "formula" in record else None
    op: Function | Undefined = Undefined(name := str(record["op"]))
    if record.get("program") is not None:
        own = {name: value for name, value in params.items() if name not in CASE_PARAMETERS}
        op = _read_function(record["program"], definition, tensors, inputs, absent | own)
    # A bare name never means one of `PROGRAM_OPS`: in an older file it was a user's op.
    elif definition := definition or REGISTRY.get(name):
        op = Function(Formula(definition), "own")
        if definition.is_stored or outputs.get("actual") is None:
            _check_formula(op, inputs, params, tensors.elements())
    shapes = [destination.shape if destination else (), *(one.shape for one in tensors.values())]
    nodes = [given("", shape, FLOAT64) for shape in shapes]  # an empty one may have any shape
    check_size(nodes, nodes, tensors.elements())
    return {
        "op": op,
        "inputs": {name: inputs.get(name) for name in record["inputs"]},
        **{role: outputs.get(role) for role in _OUTPUTS},
        "destination": destination,
        **{key: record[key] for key in ("tolerance", "note")},
        "params": params,
        "origin": dict(record["origin"]),
    }


def _check_formula(function: Function, inputs: Record, params: Record, stored: int) -> None:
    """Refuse a formula whose small inputs broadcast to far more than a program may hold."""
    try:
        program = function._trace(Tracing(function._code, inputs, params)).program
    except InputError:  # the case will say what is wrong
        return
    check_size(program.nodes, program.outputs.values(), stored)


def _read_definition(record: Record, params: Record) -> Definition:
    """Return the op of that name that is defined here, if it is the same; or else the file's."""

    def layout(one: Definition) -> tuple[object, ...]:
        return plain(one.axis), one.along_axis, one.per_row, one.broadcast, [*one.parameters]

    stored = _stored_definition(record)
    defined, given = REGISTRY.get(stored.name), list(stored.inputs)
    if defined is None or layout(defined) != layout(stored):
        return stored
    required = {name for name, is_required in defined.inputs.items() if is_required}
    if not required <= {*given} <= {*defined.inputs}:
        return stored
    ours, theirs = (one.trace(given, params).root.key for one in (defined, stored))
    return defined if ours == theirs else stored


def _stored_definition(record: Record) -> Definition:
    inputs = dict.fromkeys(record["inputs"], True)
    parameters = dict(record["parameters"])
    names = [record["name"], *inputs, *parameters]
    require(all(name.isidentifier() for name in names), "the formula has a name that is none")
    require(not {*names[1:]} & {*RESERVED}, "the formula has an argument of a reserved name")
    are_plain = all(isinstance(value, int | float | str) for value in parameters.values())
    require(are_plain, "a parameter is no number or string")
    check_count(sum(len(one["steps"]) for one in (record, *record["forms"])))

    def replay(formula: Node, _: object, /, **arguments: Any) -> Term:
        for name, saved in parameters.items():
            value = arguments[name]
            if (node_of(value).value if isinstance(value, Term) else value) != saved:
                raise InputError(
                    f"{names[0]} comes from a case file, which holds its formula for "
                    f"{name}={saved!r} alone. Define the op with @nt.op and load the case again."
                )
        return Term(formula)

    def code(one: Record) -> Callable[..., Term]:
        return partial(replay, _read_steps(one["steps"], inputs, record["per_row"]))

    def form(one: Record) -> OtherFormula:
        fix = None if one["fix"] is None else str(one["fix"])
        return OtherFormula(code(one), str(one["description"]), fix, bool(one["has_more_steps"]))

    rest: dict[str, Any] = {key: tuple(map(str, record[key])) for key in ("along_axis", "per_row")}
    rest |= {"axis": plain(record["axis"]), "broadcast": bool(record["broadcast"])}
    rest |= {"forms": list(map(form, record["forms"])), "is_stored": True}
    return Definition(names[0], code(record), inputs, parameters, **rest)


def _read_steps(rows: list[Any], inputs: Collection[str], per_row: Collection[str]) -> Node:
    nodes: dict[int, Node] = {}
    for place, row in enumerate(rows):
        op, name = row["step"], str(row.get("name", ""))
        args = tuple(nodes[earlier] for earlier in row.get("args", ()))
        require(_OPERANDS[op] == len(args), f"step {place} has the wrong number of operands")
        if op == "input":
            require(name in inputs, f"step {place} reads an input that the op lacks")
            nodes[place] = tensor(name, name in per_row)
        elif op == "constant":
            nodes[place] = scalar(float(row["value"]), name)
        elif not args:
            nodes[place] = COUNT if op == "count" else POSITION
        else:
            made = step(op, *args, format=FORMATS[row["format"]] if op == "cast" else None)
            nodes[place] = made.using(skips_nan=op in ("max", "min") and bool(row.get("skips_nan")))
    return nodes[len(rows) - 1]


def _read_function(
    record: Record, definition: Definition | None, tensors: _Tensors, inputs: Record, params: Record
) -> Function:
    """Return it with the op's code, if that is at hand."""
    program, name = _read_program(record, tensors, inputs), str(record["function"])
    code: Callable[..., Any] | None = None if definition is None else Formula(definition)
    if record["built_in"]:
        known = REGISTRY.get(name)
        code = Formula(known) if known and known.is_built_in else PROGRAM_OPS.get(name)
    library = "own" if code else str(record["library"])
    if code is None:
        kind, none = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
        defaults = {n: plain(record["defaults"].get(n, none)) for n in record["arguments"]}
        arguments = [inspect.Parameter(n, kind, default=value) for n, value in defaults.items()]
        code = Absent(name, inspect.Signature(arguments))
    structure = with_leaves(record["structure"], lambda *_: True)
    call = Tracing(code, inputs, params, structure=structure)
    return Function(code, library, bool(record["backward"]), Trace(program, call))


def _read_program(record: Record, tensors: _Tensors, inputs: Record) -> Program:
    check_count(len(record["stages"]))
    origins = {
        place: Origin(str(text), str(file), int(line), bool(is_gradient))
        for place, (text, file, line, is_gradient) in enumerate(record["origins"])
    }
    nodes: dict[int, Node] = {}
    for place, row in enumerate(record["stages"]):
        try:
            nodes[place] = _read_node(row, nodes, origins, tensors, inputs)
        except KeyError as missing:
            raise ValueError(f"node {place} lacks {missing}") from None
        except ValueError as error:
            raise ValueError(f"in node {place}, {error}") from None
    outputs = {name: nodes[place] for name, place in record["outputs"].items()}
    require(outputs, "the program has no output")
    check_size(nodes.values(), outputs.values(), tensors.elements())
    listing = None
    if record["listing"] is not None:
        file, first_line, text = record["listing"]
        listing = Listing(str(file), int(first_line), str(text))
    formats = {name: FORMATS[fmt] for name, fmt in record["formats"].items()}
    return Program(outputs, listing, bool(record["follows_values"]), formats)


def _read_node(
    row: Record,
    earlier: dict[int, Node],
    origins: dict[int, Origin],
    tensors: Record,
    inputs: Record,
) -> Node:
    kind: Any = _KINDS.get(row["kind"], row["kind"])
    value = row.get("value", 0)
    node = Node(
        kind,
        tuple(earlier[place] for place in row.get("args", ())),
        tuple(row["shape"]),
        row.get("step", ""),
        tuple(row.get("axes", ())),
        str(row.get("name", "")),
        tensors[value] if kind == "constant" else float(value) if kind == "number" else value,
        FORMATS[row["format"]] if "format" in row else None,
        origins[row["origin"]] if "origin" in row else None,
    )
    check_node(node)
    if kind in ("input", "constant"):
        tensor = inputs[node.name] if kind == "input" else node.value
        is_typed = node.format and format_of(tensor.dtype).holds(node.format)
        require(is_typed and tensor.shape == node.shape, "its tensor has another shape or type")
    return node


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
