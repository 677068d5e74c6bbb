"""The gradient of attention's softmax, as fused kernels form it."""

import functools
import operator
from collections.abc import Iterator

from numtoolkit._graph import build
from numtoolkit._graph.nodes import NEW, Node, apply, broadcast, number, permute, written_at
from numtoolkit._graph.structure import softmaxes, uncast, unviewed

_DEEPEST = 4  # steps between the sum and a factor of its terms


def with_keys_summed_first(total: Node) -> Node:
    """`sum(weights * (g @ v.T))` as `sum(g * (weights @ v))`, however the softmax was written.

    A flash backward pass does so to use the output that the forward pass stored, rounded.
    """
    if total.kind != "reduce" or total.op != "sum" or len(total.axes) != 1:
        return total
    with written_at(total.origin):
        factors = list(_factors(total.args[0], total.axis, _DEEPEST))
        of_rows = [(step, x) for step, x in factors if x.shape[total.axis] == 1]
        varying = [x for _, x in factors if x.shape[total.axis] != 1]
        products = [x for x in varying if unviewed(x).kind == "contract"]
        others = [x for x in varying if x not in products]
        if len(products) != 1 or not others:
            return total
        result, rest = total, functools.reduce(operator.mul, others)
        if any(map(_is_exponential, others)):
            result = _summed_last(total, rest, products[0])
        elif any(map(_is_exponential, unviewed(products[0]).args)):  # the output is there already
            result = broadcast(build.contract(rest, products[0], total.axis), total.shape)
        for step, x in of_rows if result is not total else ():
            result = apply(step, result, x)
        return result


def _factors(x: Node, axis: int, depth: int) -> Iterator[tuple[str, Node]]:
    """Each with "mul" or "div". Only what is constant along `axis` divides."""
    inner = uncast(x)
    if not depth or x.shape[axis] == 1 or _is_exponential(x):
        yield "mul", x
    elif inner.is_map("mul"):
        for arg in inner.args:
            yield from _factors(arg, axis, depth - 1)
    elif inner.is_map("neg") or (inner.is_map("div") and inner.args[1].shape[axis] == 1):
        yield from _factors(inner.args[0], axis, depth - 1)
        yield ("div", inner.args[1]) if inner.args[1:] else ("mul", number(-1, x.ndim))
    else:
        yield "mul", x


def _is_exponential(x: Node) -> bool:
    return unviewed(x).is_map("exp", "exp2") or any(softmaxes([unviewed(x)]))


def _summed_last(total: Node, weights: Node, product: Node) -> Node:
    view = uncast(product)
    if view.kind != "permute" or not weights.shape == view.shape == total.args[0].shape:
        return total
    inner, keys = uncast(view.args[0]), view.axes[total.axis]
    if inner.kind != "contract" or keys == NEW or inner.size != view.size:
        return total
    grad, values = sorted(inner.args, key=lambda operand: operand.shape[keys])
    if grad.shape[keys] != 1:
        return total
    back = [view.axes.index(axis) if axis in view.axes else NEW for axis in range(inner.ndim)]
    output = build.contract(permute(weights, back), values, keys)
    return permute(build.contract(grad, output, inner.axes), view.axes)
