"""The case in an ONNX test folder: `model.onnx`, beside `test_data_set_N/` of tensors."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import onnx_tensor
from numtoolkit._files.buffers import contents, damaged, listing, naming
from numtoolkit._files.layout import holds_bits_of, retyped
from numtoolkit._floats.formats import BFLOAT16, format_of
from numtoolkit._importers.function import Function
from numtoolkit._importers.onnx.graph import Graph
from numtoolkit._vendors.onnx_ops import OPERATORS, OnnxNode, op_arguments

_DEFAULT_TOLERANCE = {"rtol": 1e-3, "atol": 1e-7}
_LEAST_BFLOAT16_RTOL = 2.0**-6  # ONNX's runner raises any smaller one to this


def case_arguments(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The keyword arguments of `Case`, for the first data set or for the one that `folder` is."""
    root, data_set = _locate(Path(folder))
    with naming(root / "model.onnx"):
        model = onnx_tensor.parsed("ModelProto", contents(root / "model.onnx"))
        graph, tensors = model.graph, _constants(model.graph)
    fed = [value for value in graph.input if value.name not in tensors]
    given = {value.name: _tensor(data_set / f"input_{k}.pb", value) for k, value in enumerate(fed)}
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    tensors |= given
    if len(nodes) != 1 or not _is_built_in(nodes[0], tensors):
        return _whole_graph(Graph(model, root.resolve().name), given, root, data_set)
    node, outputs = nodes[0], [value.name for value in graph.output]
    with naming(root / "model.onnx"):
        if absent := {*node.input} - {"", *tensors} or {node.output[0]} - {*outputs}:
            raise damaged(f"The node uses {listing(absent)}, which the graph does not have")
        versions = [o.version for o in model.opset_import if o.domain in ("", "ai.onnx")]
        inputs = [tensors.get(name) for name in node.input]
        arguments = op_arguments(
            OnnxNode(node.op_type, max(versions, default=1), inputs, _attributes(node))
        )
    position = outputs.index(node.output[0])
    expected = _tensor(data_set / f"output_{position}.pb", graph.output[position])
    if expected.dtype != next(iter(arguments["inputs"].values())).dtype and "ties" not in arguments:
        arguments.setdefault("to", expected.dtype.name)
    note = f"ONNX {node.op_type} test {root.resolve().name}/{data_set.name}"
    tolerance = _tolerance(root, expected)
    return {**arguments, "expected": expected, "tolerance": tolerance, "note": note}


def _is_built_in(node: Any, tensors: dict[str, np.ndarray]) -> bool:
    """Return whether one of our ops means what the node does. Ours never truncate a quotient."""
    operands = (tensors[name] for name in node.input[:1] if name in tensors)
    is_integer = any(format_of(tensor.dtype).is_integer for tensor in operands)
    truncates = is_integer and node.op_type in ("Div", "ReduceMean", "ReduceL2")
    return bool(node.output) and node.op_type in OPERATORS and not truncates


def _locate(given: Path) -> tuple[Path, Path]:
    """The folder with the model, and the one with the tensors."""
    folder = given.parent if given.name == "model.onnx" else given
    if not folder.is_dir():
        raise InputError(f"{given} is not a folder. Give the one that holds model.onnx.")
    root = folder if (folder / "model.onnx").exists() else folder.resolve().parent
    if not (root / "model.onnx").exists():
        raise InputError(f"There is no model.onnx in {given}. Give the folder of one test.")
    data_sets = sorted(folder.glob("test_data_set*"), key=lambda path: (len(path.name), path.name))
    if not data_sets and not (folder / "output_0.pb").exists():
        raise InputError(
            f"{given} has no test data. Put input_0.pb and output_0.pb in {root}/test_data_set_0."
        )
    return root, data_sets[0] if data_sets else folder


def _whole_graph(
    graph: Graph, inputs: dict[str, np.ndarray], root: Path, data_set: Path
) -> dict[str, Any]:
    """For a graph that is not one of our ops, and so is a function."""
    stored = {
        value.name: _tensor(data_set / f"output_{k}.pb", value)
        for k, value in enumerate(graph.model.graph.output)
    }
    if not stored:
        raise InputError(f"The graph in {root / 'model.onnx'} has no output. Give it one.")
    first, *others = stored.values()
    return {
        "op": Function(graph, "onnx"),
        "inputs": inputs,
        "expected": stored if others else first,
        "tolerance": _tolerance(root, first),
        "note": f"ONNX test {root.resolve().name}/{data_set.name}",
    }


def _constants(graph: Any) -> dict[str, np.ndarray]:
    tensors = {tensor.name: onnx_tensor.array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            for name, value in zip(node.output, _attributes(node).values(), strict=False):
                is_proto = hasattr(value, "data_type")
                tensors[name] = onnx_tensor.array(value) if is_proto else np.asarray(value)
    return tensors


def _attributes(node: Any) -> dict[str, Any]:
    value_of = onnx_tensor.import_onnx().helper.get_attribute_value
    try:
        return {attribute.name: value_of(attribute) for attribute in node.attribute}
    except ValueError as error:
        raise damaged(f"An attribute of {node.op_type} cannot be read") from error


def _tensor(path: Path, declared: Any) -> np.ndarray:
    """In the type that the graph declares: ONNX 1.17 tags its bfloat16 tensors as uint16."""
    with naming(path):
        array = onnx_tensor.array(onnx_tensor.parsed("TensorProto", contents(path)))
        if not (code := declared.type.tensor_type.elem_type):
            return array
        fmt = format_of(onnx_tensor.dtype_of(code))
        if array.dtype != fmt.dtype and not holds_bits_of(array, fmt):
            raise InputError(
                f"The tensor is {array.dtype.name}, but the model declares {declared.name!r} as "
                f"{fmt}. Check that the data set belongs to this model."
            )
        return retyped(array, fmt)


def _tolerance(root: Path, expected: np.ndarray) -> str | tuple[float, float]:
    if not (path := root / "data.json").exists():
        return "onnx"
    with naming(path):
        try:
            given = _DEFAULT_TOLERANCE | json.loads(bytes(contents(path)))
            least = _LEAST_BFLOAT16_RTOL if format_of(expected.dtype) is BFLOAT16 else 0.0
            return max(float(given["rtol"]), least), float(given["atol"])
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged("It is not a JSON object with numbers for rtol and atol") from error
