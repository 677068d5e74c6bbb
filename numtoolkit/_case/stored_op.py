"""A user's formula or a function's program in a case file. Reading checks it, and runs nothing."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from numtoolkit._case.parameters import is_plain, plain
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FORMATS, format_of
from numtoolkit._graph.nodes import Node, Origin
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY
from numtoolkit._graph.program import Listing, Program
from numtoolkit._graph.validation import check_count, check_node, check_size, require
from numtoolkit._importers.function import Absent, Function, Trace
from numtoolkit._importers.tracing import Tracing, with_leaves
from numtoolkit._ops.definition import REGISTRY, RESERVED, Definition, OtherFormula
from numtoolkit._ops.template import COUNT, POSITION, Template, Term, node_of, scalar, step, tensor
from numtoolkit._private_paths import file_names, without_folders

_OPERANDS = {
    **dict.fromkeys(("input", "constant", "count", "position"), 0),
    **dict.fromkeys((*IDENTITY, "transpose", "cast"), 1),
    **{name: one.arity for name, one in ELEMENTWISE.items() if name not in ("within", "flush")},
    "dot": 2,
}
Keep = Callable[[str, Array], str]  # puts a tensor in the file, and gives the name that it got
# How the file spells some kinds of node.
_SPELLINGS = {"constant": "table", "cast": "declare", "permute": "arrange", "argsort": "rank"}
_KINDS: dict[str, Any] = {spelling: kind for kind, spelling in _SPELLINGS.items()}


def formula_record(
    definition: Definition, inputs: Collection[str], params: Mapping[str, Any]
) -> dict[str, Any]:
    given = [name for name in definition.inputs if name in inputs]
    return {
        "name": definition.name,
        "inputs": given,
        "parameters": {
            n: plain(params.get(n, value)) for n, value in definition.parameters.items()
        },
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


def read_definition(record: Mapping[str, Any], params: Mapping[str, Any]) -> Definition:
    """The op of that name that is defined here, if it is the same one; or else the file's."""
    stored = _stored_definition(record)
    defined = REGISTRY.get(stored.name)
    return defined if defined is not None and _is_same(defined, stored, params) else stored


def _is_same(defined: Definition, stored: Definition, params: Mapping[str, Any]) -> bool:
    def layout(one: Definition) -> tuple[object, ...]:
        return plain(one.axis), one.along_axis, one.per_row, one.broadcast, [*one.parameters]

    required = {name for name, is_required in defined.inputs.items() if is_required}
    if layout(defined) != layout(stored) or not required <= {*stored.inputs} <= {*defined.inputs}:
        return False
    given = list(stored.inputs)
    return defined.trace(given, params) == stored.trace(given, params)


def _stored_definition(record: Mapping[str, Any]) -> Definition:
    inputs = dict.fromkeys(record["inputs"], True)
    parameters = dict(record["parameters"])
    names = [record["name"], *inputs, *parameters]
    require(all(name.isidentifier() for name in names), "the formula has a name that is none")
    require(not {*names[1:]} & {*RESERVED}, "the formula has an argument of a reserved name")
    are_plain = all(isinstance(value, int | float | str) for value in parameters.values())
    require(are_plain, "a parameter is no number or string")
    check_count(sum(len(one["steps"]) for one in (record, *record["forms"])))

    def replay(rows: list[Any]) -> Callable[..., Term]:
        return _replay(record["name"], _read_steps(rows, inputs, record["per_row"]), parameters)

    def form(one: Mapping[str, Any]) -> OtherFormula:
        fix = None if one["fix"] is None else str(one["fix"])
        return OtherFormula(
            replay(one["steps"]), str(one["description"]), fix, bool(one["has_more_steps"])
        )

    forms = list(map(form, record["forms"]))
    layout: dict[str, Any] = {
        role: tuple(map(str, record[role])) for role in ("along_axis", "per_row")
    }
    layout |= {"axis": plain(record["axis"]), "broadcast": bool(record["broadcast"])}
    function = replay(record["steps"])
    return Definition(names[0], function, inputs, parameters, **layout, is_stored=True, forms=forms)


def _replay(op: str, formula: Node, parameters: Mapping[str, Any]) -> Callable[..., Term]:
    def function(_: object, /, **arguments: Any) -> Term:
        for name, saved in parameters.items():
            value = arguments[name]
            if (node_of(value).value if isinstance(value, Term) else value) != saved:
                raise InputError(
                    f"{op} comes from a case file, which holds its formula for {name}={saved!r} "
                    "alone. Define the op with @nt.op and load the case again."
                )
        return Term(formula)

    return function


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


def program_record(function: Function, keep: Keep, stored: Callable[[], int]) -> dict[str, Any]:
    """`stored` counts the elements in the file so far."""
    assert function._earlier is not None
    program, call = function._earlier.program, function._earlier.call
    check_count(len(program.nodes))
    places = {node: place for place, node in enumerate(program.nodes)}
    origins = {one: n for n, one in enumerate({s.origin: 0 for s in program.nodes if s.origin})}
    constants = {id(node.value): node.value for node in places if node.kind == "constant"}
    keys = {one: keep(f"table.{n}", values) for n, (one, values) in enumerate(constants.items())}
    check_size(program.nodes, program.outputs.values(), stored())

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
        "structure": with_text_keys(call.structure),
        "listing": program.listing and written(program.listing),
        "follows_values": program.follows_values,
        "origins": [written(origin) for origin in origins],
        "stages": [row(node) for node in places],
        "outputs": {name: places[node] for name, node in program.outputs.items()},
        "formats": {name: fmt.name for name, fmt in program.formats.items()},
    }


def with_text_keys(tree: Any) -> Any:
    """Each leaf keeps its name, which JSON would change for a key such as True."""
    if isinstance(tree, Mapping):
        return {str(key): with_text_keys(item) for key, item in tree.items()}
    return tuple(map(with_text_keys, tree)) if isinstance(tree, tuple) else tree


def read_function(
    record: Mapping[str, Any],
    code: Callable[..., Any] | None,
    tensors: Mapping[str, np.ndarray],
    inputs: Mapping[str, Array],
    params: Mapping[str, Any],
) -> Function:
    """`code` is the op's, if it is at hand."""
    program = _read_program(record, tensors, inputs)
    code = code or _absent(record)
    call = Tracing(code, inputs, params)
    call.structure = with_leaves(record["structure"], lambda *_: True)
    library = str(record["library"]) if isinstance(code, Absent) else "own"
    return Function(code, library, bool(record["backward"]), Trace(program, call))


def _absent(record: Mapping[str, Any]) -> Absent:
    kind, none = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    arguments = [
        inspect.Parameter(name, kind, default=plain(record["defaults"].get(name, none)))
        for name in record["arguments"]
    ]
    return Absent(str(record["function"]), inspect.Signature(arguments))


def _read_program(
    record: Mapping[str, Any], tensors: Mapping[str, np.ndarray], inputs: Mapping[str, Array]
) -> Program:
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
    check_size(nodes.values(), outputs.values(), sum(tensor.size for tensor in tensors.values()))
    listing = None
    if record["listing"] is not None:
        file, first_line, text = record["listing"]
        listing = Listing(str(file), int(first_line), str(text))
    formats = {name: FORMATS[fmt] for name, fmt in record["formats"].items()}
    return Program(outputs, listing, bool(record["follows_values"]), formats)


def _read_node(
    row: Mapping[str, Any],
    earlier: Mapping[int, Node],
    origins: Mapping[int, Origin],
    tensors: Mapping[str, np.ndarray],
    inputs: Mapping[str, Array],
) -> Node:
    kind, value = _KINDS.get(row["kind"], row["kind"]), row.get("value", 0)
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
