"""Read an ONNX graph as nodes."""

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.program import SINGLE
from numtoolkit._importers.onnx.graph import Graph, Reader
from numtoolkit._importers.onnx.node import Tensor
from numtoolkit._importers.tracing import Tracing
from numtoolkit._wording import listing


def trace(tracing: Tracing) -> dict[str, Node]:
    graph = tracing.function
    assert isinstance(graph, Graph)
    if tracing.gradients is not None or {*graph.inputs} - {*tracing.arguments}:
        raise InputError(f"An ONNX graph has no gradient here, and needs {listing(graph.inputs)}.")
    given = {n: Tensor(tracing.nodes[n], format_of(t.dtype)) for n, t in tracing.inputs.items()}
    results = Reader(graph, tracing).run(graph.model.graph, given)
    names = graph.outputs if graph.outputs[1:] else [SINGLE]
    tracing.structure = dict.fromkeys(names, True) if graph.outputs[1:] else True
    tracing.formats = {name: x.format for name, x in zip(names, results, strict=True)}
    return {name: x.node for name, x in zip(names, results, strict=True)}
