"""The gradient of nodes, as nodes, and that of attention's softmax as fused kernels form it."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from numtoolkit._errors import InputError
from numtoolkit._graph import build
from numtoolkit._graph.nodes import NEW, Node, apply, broadcast, number, permute, walk, written_at
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._graph.structure import softmaxes, subtracted_max, uncast, unviewed

_REVERSED = slice(None, None, -1)
_DEEPEST = 4  # steps between the sum and a factor of its terms


def gradients(seeds: Mapping[Node, Node], sources: Sequence[Node]) -> list[Node]:
    """`seeds` gives the gradient of each output. A source that none depends on gets zeros."""
    nodes, moving = walk(seeds), set(sources)
    for node in nodes:
        if any(arg in moving for arg in node.args):
            moving.add(node)
    flowing, whole = dict(seeds), {found.result: found for found in softmaxes(nodes)}
    for node in reversed(nodes):
        if node not in flowing or node in sources:
            continue
        with written_at(node.origin and replace(node.origin, is_gradient=True)):
            grad = flowing[node]
            parts: list[tuple[Node, Node | None]]
            if found := whole.get(node):  # as kernels write it, with no path through the maximum
                average = build.reduce("sum", grad * node, found.total.axes)
                parts = [(found.scores, node * (grad - average))]
            elif pair := _through_logsumexp(node, grad):
                parts = [pair]
            else:
                wanted = (one for one in enumerate(node.args) if one[1] in moving)
                parts = [(arg, _pulled(node, place, grad)) for place, arg in wanted]
            for arg, part in parts:
                if part is not None and arg in moving:
                    part = _summed_to(part, arg)
                    flowing[arg] = flowing[arg] + part if arg in flowing else part
    return [flowing.get(source) or broadcast(0, source.shape) for source in sources]


def _through_logsumexp(node: Node, grad: Node) -> tuple[Node, Node] | None:
    """The gradient of a log-softmax or log-sum-exp as kernels form it: from its own result."""
    log = node.args[-1] if node.is_map("add", "sub") else node
    if log is node or not log.is_map("log") or (total := log.args[0]).kind != "reduce":
        return None
    if total.op != "sum" or not total.args[0].is_map("exp"):
        return None
    shifted = total.args[0].args[0]
    if (top := subtracted_max(shifted)) is None or top.shape != total.shape:
        return None
    x, shift = shifted.args
    if node.op == "sub" and node.args[0] is shifted:
        return x, grad - apply("exp", node) * build.reduce("sum", grad, total.axes)
    is_total = node.op == "add" and node.args[0] is shift
    return (x, grad * apply("exp", x - node)) if is_total else None


def _summed_to(part: Node, arg: Node) -> Node:
    stretched = [axis for axis, length in enumerate(arg.shape) if length == 1 != part.shape[axis]]
    return broadcast(build.reduce("sum", part, stretched), arg.shape)


def _pulled(node: Node, place: int, grad: Node) -> Node | None:
    """The gradient of one operand, before it is summed over the axes that it broadcasts along."""
    arg = node.args[place]
    match node.kind:
        case "map":
            return _through_map(node, place, grad)
        case "cast" | "convert":
            assert node.format is not None
            return None if node.format.is_integer else build.cast(grad, node.format)
        case "reshape":
            return build.reshape(grad, arg.shape)
        case "permute":
            grad = build.reduce("sum", grad, [p for p, a in enumerate(node.axes) if a == NEW])
            return build.arranged(grad, node.axes, range(arg.ndim))
        case "concatenate":
            start = sum(part.shape[node.axis] for part in node.args[:place])
            return build.sliced(grad, node.axis, slice(start, start + arg.shape[node.axis]))
        case "contract":
            other = node.args[1 - place]
            over = [axis for axis in range(arg.ndim) if arg.shape[axis] == 1 != grad.shape[axis]]
            return build.contract(grad, other, over) if over else grad * other
        case "gather" if place == 0:
            return _scattered(node, grad)
        case "scatter" if place == 0 and node.op == "sum":
            return build.gather(grad, node.args[1], node.axis)
        case "reduce" if node.op == "sum":
            return broadcast(grad, arg.shape)
        case "reduce" if node.op == "prod":
            return grad * _product_of_others(arg, node.axes)
        case "reduce":
            is_extreme = apply("same", arg, node)
            return grad * is_extreme / build.reduce("sum", is_extreme, node.axes)
        case "scan" if node.op == "sum":
            backwards = build.scan("sum", build.sliced(grad, node.axis, _REVERSED), node.axis)
            return build.sliced(backwards, node.axis, _REVERSED)
        case "argsort" | "gather" | "scatter" if node.kind == "argsort" or place == 1:
            return None
    raise InputError(
        f"The gradient of {node.op or node.name} ({node.origin}) is not known here. "
        "Write the function in PyTorch or JAX, which differentiate it themselves."
    )


def _through_map(node: Node, place: int, grad: Node) -> Node | None:
    derivatives = ELEMENTWISE[node.op].derivatives
    if node.op == "where":  # a product with zero would keep the other side's NaN
        sides = (grad, 0) if place == 1 else (0, grad)
        return apply("where", node.args[0], *sides) if place else None
    if place >= len(derivatives):
        return None
    derivative = derivatives[place](apply, node, *node.args)
    return grad * derivative if isinstance(derivative, Node) else grad if derivative == 1 else -grad


def _product_of_others(x: Node, axes: Sequence[int]) -> Node:
    is_zero = apply("same", x, 0)
    factors = apply("where", is_zero, 1, x)
    no_other_zero = apply("same", build.reduce("sum", is_zero, axes), is_zero)
    return apply("where", no_other_zero, build.reduce("prod", factors, axes) / factors, 0)


def _scattered(node: Node, grad: Node) -> Node:
    """Axes that only the index has are joined to the one that it picks along."""
    (x, index), axis = node.args, node.axis
    extra = [a for a in range(x.ndim) if a != axis and x.shape[a] == 1 != index.shape[a]]
    others = [a for a in range(x.ndim) if a != axis and a not in extra]

    def joined(part: Node) -> Node:
        moved = permute(part, [*others, axis, *extra])
        return build.reshape(moved, (*moved.shape[: len(others)], -1))

    sums = build.scatter("sum", joined(grad), joined(index), -1, x.shape[axis])
    return build.arranged(sums, [*others, axis], range(x.ndim))


def with_keys_summed_first(total: Node) -> Node:
    """`sum(weights * (g @ v.T))` as `sum(g * (weights @ v))`, however the softmax was written.

    A flash backward pass does so to use the output that the forward pass stored, rounded.
    """
    if total.kind != "reduce" or total.op != "sum" or len(total.axes) != 1:
        return total
    with written_at(total.origin):
        factors = list(_factors(total.args[0], total.axis, _DEEPEST))
        of_rows = [(op, x) for op, x in factors if x.shape[total.axis] == 1]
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
        for op, x in of_rows if result is not total else ():
            result = apply(op, result, x)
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
    output = build.contract(build.arranged(weights, view.axes, range(inner.ndim)), values, keys)
    return permute(build.contract(grad, output, inner.axes), view.axes)
