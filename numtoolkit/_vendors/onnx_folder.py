"""The case in an ONNX test folder: `model.onnx`, beside `test_data_set_N/` of tensors."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import onnx_tensor
from numtoolkit._files.buffers import contents, damaged, naming, parsing
from numtoolkit._files.layout import holds_bits_of, retyped
from numtoolkit._floats.formats import BFLOAT16, format_of
from numtoolkit._importers.function import Function
from numtoolkit._importers.onnx.graph import Graph

_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_DEFAULT_TOLERANCE = {"rtol": 1e-3, "atol": 1e-7}
_LEAST_BFLOAT16_RTOL = 2.0**-6  # ONNX's runner raises any smaller one to this


def case_arguments(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the arguments of `Case`, for the first data set or for the one that `folder` is."""
    root, data_set = _locate(Path(folder))
    with naming(root / "model.onnx"):
        model = onnx_tensor.parsed("ModelProto", contents(root / "model.onnx"))
        if not model.graph.output:
            raise damaged("The graph has no output")
        nodes = [node for node in model.graph.node if node.op_type != "Constant"]
        lone = str(nodes[0].op_type) if len(nodes) == 1 else ""
        settings = _as_a_norm(model.graph, nodes[0]) if lone in _NORMS else {}
    graph = Graph(model, lone or root.resolve().name)
    fed = [value for value in model.graph.input if value.name in graph.inputs]
    inputs = {v.name: _tensor(data_set / f"input_{k}.pb", v) for k, v in enumerate(fed)}
    outputs = enumerate(model.graph.output)
    stored = {v.name: _tensor(data_set / f"output_{k}.pb", v) for k, v in outputs}
    first, *others = stored.values()
    return settings | {
        "op": Function(graph, "onnx"),
        "inputs": inputs,
        "expected": stored if others else first,
        "tolerance": _tolerance(root, first),
        "note": f"ONNX test {root.resolve().name}/{data_set.name}",
    }


def _as_a_norm(graph: Any, node: Any) -> dict[str, str]:
    """Drop the statistics, which few kernels return. Return the precision, if the node says."""
    if graph.output[0].name in node.output[:1]:
        del graph.output[1:]
    stash = onnx_tensor.dtype_of({one.name: one.i for one in node.attribute}.get("stash_type", 1))
    return {} if stash == np.float32 else {"accumulate": stash.name}


def _locate(given: Path) -> tuple[Path, Path]:
    """Return the folder with the model, and the one with the tensors."""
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


def _tensor(path: Path, declared: Any) -> np.ndarray:
    """Return it in the type that the graph declares: ONNX 1.17 tags bfloat16 as uint16."""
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
    least = _LEAST_BFLOAT16_RTOL if format_of(expected.dtype) is BFLOAT16 else 0.0
    with naming(path), parsing("A JSON object with numbers for rtol and atol"):
        given = _DEFAULT_TOLERANCE | json.loads(bytes(contents(path)))
        return max(float(given["rtol"]), least), float(given["atol"])
