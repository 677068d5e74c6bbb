"""A function's program in a case file. Reading one checks it, and runs nothing."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from numtoolkit._case.parameters import is_plain, plain
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FORMATS, format_of
from numtoolkit._graph.nodes import Node, Origin
from numtoolkit._graph.program import Listing, Program
from numtoolkit._graph.validation import check_count, check_node, check_size, require
from numtoolkit._importers.function import Absent, Function, Trace
from numtoolkit._importers.tracing import Tracing, with_leaves
from numtoolkit._private_paths import file_names, without_folders

Keep = Callable[[str, Array], str]  # puts a tensor in the file, and gives the name that it got
# How the file spells some kinds of node.
_SPELLINGS = {"constant": "table", "cast": "declare", "permute": "arrange", "argsort": "rank"}
_KINDS: dict[str, Any] = {spelling: kind for kind, spelling in _SPELLINGS.items()}


def program_record(function: Function, keep: Keep, stored: Callable[[], int]) -> dict[str, Any]:
    """`stored` counts the elements in the file so far."""
    assert function._earlier is not None
    program, call = function._earlier.program, function._earlier.call
    check_count(len(program.nodes))
    places = {node: place for place, node in enumerate(program.nodes)}
    origins = {one: n for n, one in enumerate({s.origin: 0 for s in program.nodes if s.origin})}
    tables = {id(node.value): node.value for node in places if node.kind == "constant"}
    keys = {one: keep(f"table.{n}", values) for n, (one, values) in enumerate(tables.items())}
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
        return {
            "kind": _SPELLINGS.get(node.kind, node.kind),
            "shape": plain(node.shape),
            **fields,
            **origin,
        }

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
