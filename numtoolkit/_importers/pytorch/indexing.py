"""ATen's gathers and scatters, as nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.indexing import Indices, assigned, indexed, spliced
from numtoolkit._graph.nodes import Node, Operand, apply, as_node, broadcast
from numtoolkit._graph.primitives import IDENTITY

_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _index_put(x: Node, indices: Indices, values: Node, accumulate: bool = False) -> Node:
    return assigned(x, indices, values, "sum" if accumulate else None)


def _cut_to(x: Node, shape: Sequence[int], but: int | None = None) -> Node:
    for axis, length in enumerate(shape):
        x = x if axis == but else build.sliced(x, axis, slice(length))
    return x


def _gather(x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    return build.gather(_cut_to(x, index.shape, dim % x.ndim), index, dim)


def _scatter(x: Node, dim: int, index: Node, src: Operand, reduce: str | None = None) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    for axis, length in enumerate(index.shape):
        if axis != dim % x.ndim and length < x.shape[axis]:  # the rest stays as it is
            part = _scatter(build.sliced(x, axis, slice(length)), dim, index, src, reduce)
            return spliced(x, part, axis, 0)
    src = as_node(src)
    sent = _cut_to(src, index.shape) if src.ndim else src
    return composites.put_along(x, index, sent, dim, reduce and _REDUCTIONS[reduce])


def _scatter_reduce(
    x: Node, dim: int, index: Node, src: Node, reduce: str, include_self: bool = True
) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    start = x if include_self else _scatter(x, dim, index, IDENTITY[_REDUCTIONS[reduce]])
    total = _scatter(start, dim, index, src, reduce)
    if reduce != "mean":
        return total
    counts = _scatter(broadcast(include_self, x.shape), dim, index, 1, "sum")
    return total / apply("maximum", counts, 1)


def _masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    counts = build.scan("sum", build.reshape(broadcast(mask, shape), (-1,)), 0)
    padded = build.pad(build.reshape(source, (source.size,)), 0, 1, 0)
    return apply("where", mask, build.reshape(build.take(padded, counts, 0), shape), x)


def _index_select(x: Node, dim: int, index: Node) -> Node:
    return build.take(x, build.reshape(index, (index.size,)), dim) if x.ndim else x


RULES: dict[str, Callable[..., Any]] = {
    "index": indexed,
    "_unsafe_index": indexed,
    "index_put": _index_put,
    "_unsafe_index_put": _index_put,
    "_index_put_impl": lambda x, at, values, accumulate=False, unsafe=False: _index_put(
        x, at, values, accumulate
    ),
    "index_select": _index_select,
    "embedding": lambda weight, indices, *_: build.take(weight, indices, 0),
    "masked_scatter": _masked_scatter,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, "sum"),
    "scatter_reduce": _scatter_reduce,
}
