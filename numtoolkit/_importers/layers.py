"""The products, sorts and parts of layers that several libraries have, as nodes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast, permute


def einsum(subscripts: str, *operands: Node) -> Node:
    """Return `np.einsum`, as products of two operands in the order that NumPy finds cheapest."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = [(x, _labels(t, x.ndim)) for x, t in zip(operands, given.split(","), strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    if not arrow:
        wanted = "..." + "".join(sorted(n for n in counts if isinstance(n, str) and counts[n] == 1))
    batch = sum(isinstance(label, int) for label in counts)
    result = _labels(wanted, len(wanted.replace("...", "")) + batch)
    terms = [_without_repeats(*term) for term in terms]
    shapes = (np.broadcast_to(0.0, x.shape) for x in operands)
    for step in np.einsum_path(subscripts, *shapes, optimize=("greedy", 1 << 62))[0][1:]:
        joined = [terms.pop(place) for place in sorted(step, reverse=True)]
        while len(joined) > 1:
            a, b = joined.pop(), joined.pop()
            needed = [*result, *(label for _, labels in terms + joined for label in labels)]
            kept = [label for label in dict.fromkeys(needed) if label in (*a[1], *b[1])]
            joined.append((composites.einsum(*a, *b, kept), kept))
        terms += joined
    ((x, labels),) = terms
    x = build.reduce("sum", x, [axis for axis, label in enumerate(labels) if label not in result])
    return permute(x, [labels.index(label) for label in result])


def _labels(term: str, ndim: int) -> list[Any]:
    """The axes of an ellipsis are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]


def _without_repeats(x: Node, labels: list[Any]) -> tuple[Node, list[Any]]:
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            diagonal = build.gather(x, build.positions(x.shape[axis], first, x.ndim), axis)
            rest = labels[:axis] + labels[axis + 1 :]
            return _without_repeats(build.squeeze(diagonal, axis), rest)
    return x, labels


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def gemm(product: Node, bias: Node | None, alpha: float, beta: float) -> Node:
    return times(product, alpha) + times(bias, beta) if bias and beta else times(product, alpha)


def per_channel(x: Node, scale: Node | None = None, bias: Node | None = None) -> Node:
    x = x if scale is None else x * build.along(scale, 1, x.ndim)
    return x if bias is None else x + build.along(bias, 1, x.ndim)


def normalised(x: Node, axes: build.Axes, eps: float, centred: bool = True) -> list[Node]:
    """Return `x` normalised, its mean, and the reciprocal of its deviation."""
    mean = composites.mean(x, axes)
    x = x - mean if centred else x
    inverse = apply("rsqrt", composites.mean(apply("square", x), axes) + eps)
    return [x * inverse, mean, inverse]


def sum_of(op: str, x: Node, axes: build.Axes, keep: bool) -> Node:
    return build.reduce("sum", apply(op, x), axes, keep)


def gelu(x: Node, approximate: str = "none") -> Node:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


def softmax_gradient(grad: Node, y: Node, axis: int, *_: Any) -> Node:
    return y * (grad - build.reduce("sum", grad * y, axis))


def log_softmax_gradient(grad: Node, y: Node, axis: int, *_: Any) -> Node:
    return grad - apply("exp", y) * build.reduce("sum", broadcast(grad, y.shape), axis)


def ordered(
    x: Node, axis: int, count: int | None, falling: bool, ties: build.Ties, has_nan: bool = True
) -> list[Node]:
    """Return the first `count` values in order, and their positions. NaN is the largest."""
    if not x.ndim:
        return [x, as_node(0)]
    keys = x if not falling else composites.nan_first(x) if has_nan else -x
    order = build.argsort(keys, axis, count, ties)
    return [build.gather(x, order, axis), order]


def scanned(op: build.Reduction, x: Node, axis: int, reverse: bool) -> Node:
    turned = [axis] if reverse else []
    return composites.flipped(build.scan(op, composites.flipped(x, turned), axis), turned)


def split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    ends = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [build.sliced(x, axis, slice(*part)) for part in ends]
