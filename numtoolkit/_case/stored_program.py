"""A function's program in a case file. Reading one checks it, and runs nothing."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from numtoolkit._case.parameters import is_plain, plain
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FORMATS, format_of
from numtoolkit._importers.function import Absent, Function
from numtoolkit._importers.trace import Trace
from numtoolkit._importers.tracing import Tracing, with_leaves
from numtoolkit._private_paths import file_names, without_folders
from numtoolkit._program.program import Listing, Program
from numtoolkit._program.stages import Origin, Stage
from numtoolkit._program.validation import check_count, check_size, check_stage, require

Keep = Callable[[str, Array], str]  # puts a tensor in the file, and gives the name that it got


def program_record(function: Function, keep: Keep, stored: Callable[[], int]) -> dict[str, Any]:
    """`stored` counts the elements in the file so far."""
    assert function._earlier is not None
    program, call = function._earlier.program, function._earlier.call
    check_count(len(program.stages))
    places = {stage: place for place, stage in enumerate(program.stages)}
    origins = {one: n for n, one in enumerate({s.origin: 0 for s in program.stages if s.origin})}
    tables = {id(stage.value): stage.value for stage in places if stage.kind == "table"}
    keys = {one: keep(f"table.{n}", values) for n, (one, values) in enumerate(tables.items())}
    check_size(program.stages, program.outputs.values(), stored())

    sources: list[Listing | Origin] = [*filter(None, [program.listing]), *origins]
    files = file_names(source.file for source in sources)

    def written(source: Listing | Origin) -> Any:
        return without_folders(astuple(replace(source, file=files[source.file])))

    def row(stage: Stage) -> dict[str, Any]:
        value = keys[id(stage.value)] if stage.kind == "table" else plain(stage.value)
        fields = {
            "args": [places[arg] for arg in stage.args],
            "step": stage.step,
            "axes": plain(stage.axes),
            "name": stage.name,
            "value": repr(float(value)) if stage.kind == "number" else value,
            "format": stage.format and stage.format.name,
        }
        fields = {key: field for key, field in fields.items() if field}
        origin = {} if stage.origin is None else {"origin": origins[stage.origin]}
        return {"kind": stage.kind, "shape": plain(stage.shape), **fields, **origin}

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
        "stages": [row(stage) for stage in places],
        "outputs": {name: places[stage] for name, stage in program.outputs.items()},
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
    stages: dict[int, Stage] = {}
    for place, row in enumerate(record["stages"]):
        try:
            stages[place] = _read_stage(row, stages, origins, tensors, inputs)
        except KeyError as missing:
            raise ValueError(f"stage {place} lacks {missing}") from None
        except ValueError as error:
            raise ValueError(f"in stage {place}, {error}") from None
    outputs = {name: stages[place] for name, place in record["outputs"].items()}
    require(outputs, "the program has no output")
    check_size(stages.values(), outputs.values(), sum(tensor.size for tensor in tensors.values()))
    listing = None
    if record["listing"] is not None:
        file, first_line, text = record["listing"]
        listing = Listing(str(file), int(first_line), str(text))
    formats = {name: FORMATS[fmt] for name, fmt in record["formats"].items()}
    return Program(outputs, listing, bool(record["follows_values"]), formats)


def _read_stage(
    row: Mapping[str, Any],
    earlier: Mapping[int, Stage],
    origins: Mapping[int, Origin],
    tensors: Mapping[str, np.ndarray],
    inputs: Mapping[str, Array],
) -> Stage:
    kind, value = row["kind"], row.get("value", 0)
    stage = Stage(
        kind,
        tuple(earlier[place] for place in row.get("args", ())),
        tuple(row["shape"]),
        row.get("step", ""),
        tuple(row.get("axes", ())),
        str(row.get("name", "")),
        tensors[value] if kind == "table" else float(value) if kind == "number" else value,
        FORMATS[row["format"]] if "format" in row else None,
        origins[row["origin"]] if "origin" in row else None,
    )
    check_stage(stage)
    if kind in ("input", "table"):
        tensor = inputs[stage.name] if kind == "input" else stage.value
        is_typed = stage.format and format_of(tensor.dtype).holds(stage.format)
        require(is_typed and tensor.shape == stage.shape, "its tensor has another shape or type")
    return stage
