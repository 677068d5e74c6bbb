"""How a rule is called for one ONNX node.

A rule takes the node's inputs by position, as nodes, and by name the attributes that it asks for,
or all with `**named`. It may also ask for the inputs' `types`, the `opset` and how many `outputs`.
It returns a `Tensor`, a node of the first input's type, a list of those, or NotImplemented, which
leaves the operator to ONNX's definition.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.formats import Format, format_of
from numtoolkit._graph.nodes import Node, broadcast, constant, number
from numtoolkit._importers.elementwise import Rule
from numtoolkit._importers.tracing import Tracing

# Inputs of these names are settings, which arrive as their values. Many were once attributes.
_LISTS = ("axes", "shape", "starts", "ends", "steps", "split", "pads", "repeats", "scales", "sizes")
_NUMBERS = ("axis", "k", "value", "start", "limit", "delta", "training_mode")
_signature = functools.cache(inspect.signature)


class Tensor(NamedTuple):
    node: Node
    format: Format

    @classmethod
    def constant(cls, values: np.ndarray, name: str = "") -> "Tensor":
        if values.size == 1:
            return cls(broadcast(number(values.item()), values.shape), format_of(values.dtype))
        return cls(constant(values, name), format_of(values.dtype))


def by_rule(
    rule: Rule, inputs: Sequence[Tensor | None], attributes: Any, tracing: Tracing, **facts: int
) -> Any:
    """Return what the rule gives. An optional input that is left out is None."""
    signature = _signature(rule)
    call, asked = signature.bind_partial(*(x and x.node for x in inputs)), signature.parameters
    for name, x in zip(list(call.arguments), inputs, strict=False):
        if x is None:
            del call.arguments[name]
        elif name in (*_LISTS, *_NUMBERS):
            values = [*map(int if x.format.is_integer else float, tracing.values(x.node).flat)]
            call.arguments[name] = values if name in _LISTS else values[0]
    offered = {**attributes, **facts, "types": [x and x.format for x in inputs]}
    call.arguments.update((name, x) for name, x in offered.items() if name in asked)
    call.arguments["named"] = {name: x for name, x in attributes.items() if name not in asked}
    signature.bind(*call.args, **call.kwargs)  # says what is missing, without naming the rule
    return rule(*call.args, **call.kwargs)
