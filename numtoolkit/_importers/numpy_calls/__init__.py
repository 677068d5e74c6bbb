"""Trace a NumPy function, by running it on arrays that hold nodes and no values."""

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node
from numtoolkit._importers.numpy_calls.arrays import hollow_like, is_array
from numtoolkit._importers.numpy_calls.dispatch import Tracer
from numtoolkit._importers.numpy_calls.intercepts import intercepting
from numtoolkit._importers.tracing import Tracing, named_leaves
from numtoolkit._process import exclusive, silenced


def trace(tracing: Tracing) -> dict[str, Node]:
    tracer, wanted = Tracer(tracing), tracing.checked_gradients()
    inputs = {name: tracing.inputs[name] for name in tracing.arguments}
    given = {
        name: tracer.array(tracing.nodes[name], format_of(x.dtype).dtype, hollow_like(x))
        for name, x in inputs.items()
    }
    try:
        with (
            exclusive(),
            silenced(),
            np.errstate(all="ignore"),
            intercepting(tracer),
        ):
            result = tracing.call(given)
    except Exception as error:
        # NumPy raises an error of its own when it cannot store an element.
        refused = error.__cause__ if isinstance(error.__cause__, InputError) else error
        raise tracing.failure(refused, "NumPy") from error
    arrays = {n: x for n, x in named_leaves(result) if is_array(x)}
    outputs = {name: tracer.node_of(x) for name, x in arrays.items()}
    if tracing.gradients is not None and outputs:
        seeds: dict[Node, Node] = {}
        for name, seed in tracing.seeds(outputs).items():
            seeds[outputs[name]] = seeds[outputs[name]] + seed if outputs[name] in seeds else seed
        found = gradients(seeds, [tracing.nodes[name] for name in wanted])
        arrays, outputs = given, dict(zip(wanted, found, strict=True))
    tracing.formats = {name: format_of(arrays[name].dtype) for name in outputs}
    return outputs
