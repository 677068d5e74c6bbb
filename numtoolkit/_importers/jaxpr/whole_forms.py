"""`jax.nn` leaves only its steps in a jaxpr. Put them together again, so that they can be named."""

import math
from collections.abc import Iterator
from typing import Any

from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.structure import number_in, softmaxes, uncast

# A pattern is a number, a name for any node, or an op with the patterns of its operands.
Names = dict[str, Node]
_CUBIC = ("add", "x", ("mul", 0.044715, ("pow", "x", 3)))
_TANH = ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC))
_ACTIVATIONS = {
    "sigmoid": ("sigmoid", "x"),  # which XLA takes apart itself
    "silu": ("mul", "x", ("sigmoid", "x")),
    "gelu": ("mul", ("mul", 0.5, "x"), ("erfc", ("mul", ("neg", "x"), math.sqrt(0.5)))),
    "gelu_tanh": ("mul", "x", ("mul", 0.5, ("add", 1, _TANH))),
}
_OF_TOTAL = ("neg", ("sum", ("mul", ("mul", "grad", ("div", 1, ("square", "total"))), "weights")))
_SOFTMAX_GRADIENT = ("mul", ("add", ("div", "grad", "total"), _OF_TOTAL), "weights")
_TERMS = ("mul", "y", "grad")
_CUSTOM_SOFTMAX_GRADIENT = ("add", _TERMS, ("mul", "y", ("sum", ("neg", _TERMS))))


def whole_form(node: Node, fmt: Format) -> Node:
    """`node`, which JAX computes in `fmt`, or the same as fewer steps."""
    if not node.is_map("add", "mul", "sigmoid"):
        return node
    for op, pattern in _ACTIVATIONS.items():
        for names in _matches(pattern, node, {}, fmt):
            whole = apply(op, names["x"])
            if whole.kind == "map" and whole.shape == node.shape:
                return whole if fmt.holds(FLOAT32) else whole.but(format=fmt)
    for names in _matches(_SOFTMAX_GRADIENT, node, {}, fmt):
        for found in softmaxes([names["weights"] / names["total"]]):
            if found.total.axes == names["sum"].axes and found.result.shape == node.shape:
                return _through_softmax(composites.held(found.result, fmt), names, fmt)
    for names in _matches(_CUSTOM_SOFTMAX_GRADIENT, node, {}, fmt):
        return _through_softmax(names["y"], names, fmt)
    return node


def _through_softmax(y: Node, names: Names, fmt: Format) -> Node:
    average = build.reduce("sum", composites.held(names["grad"] * y, fmt), names["sum"].axes)
    return apply("mul", y, composites.held(names["grad"] - composites.held(average, fmt), fmt))


def _matches(pattern: Any, node: Node, names: Names, fmt: Format) -> Iterator[Names]:
    if isinstance(pattern, str):
        if uncast(names.get(pattern, node)) is uncast(node):
            yield {pattern: node} | names
    elif not isinstance(pattern, tuple):
        if (value := number_in(node)) and math.isclose(value, pattern, rel_tol=fmt.epsilon):
            yield names
    elif (inner := uncast(node)).op == pattern[0] and inner.kind in ("map", "reduce"):
        for args in {inner.args, inner.args[::-1]} if inner.is_map("add", "mul") else [inner.args]:
            for first in _matches(pattern[1], args[0], {inner.op: inner} | names, fmt):
                yield from _matches(pattern[2], args[1], first, fmt) if args[1:] else [first]
