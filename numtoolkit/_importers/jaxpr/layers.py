"""Products, convolutions and pools."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, permute
from numtoolkit._graph.pooling import Pool, sliding
from numtoolkit._graph.primitives import IDENTITY


def _dot_general(a: Node, b: Node, dimension_numbers: Any, **_: Any) -> Node:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    paired = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch), strict=True))
    b_labels = [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in (*range(a.ndim), *b_labels) if label not in paired.values()]
    return composites.einsum(a, range(a.ndim), b, b_labels, [*a_batch, *free])


def _convolution(x: Node, weight: Node, dimension_numbers: Any, **params: Any) -> Node:
    x, weight = permute(x, dimension_numbers.lhs_spec), permute(weight, dimension_numbers.rhs_spec)
    for axis, spacing in enumerate(params["lhs_dilation"], 2):
        x = composites.dilated(x, axis, spacing - 1)
    groups = params["feature_group_count"]
    if (count := params["batch_group_count"]) > 1:  # as in a grouped filter's gradient
        batch, channels, *rest = x.shape
        apart = build.transpose(build.reshape(x, (count, batch // count, channels, *rest)), 0, 1)
        x, groups = build.reshape(apart, (batch // count, count * channels, *rest)), count
    geometry = (params[name] for name in ("window_strides", "padding", "rhs_dilation"))
    out = composites.convolution(x, weight, *geometry, groups)  # type: ignore[call-arg, arg-type]
    return permute(out, np.argsort(dimension_numbers.out_spec).tolist())


def _pool(x: Node, params: dict[str, Any]) -> Pool:
    columns = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    settings = list(zip(*columns, params.get("window_dilation") or [1] * x.ndim, strict=True))
    axes = [axis for axis, one in enumerate(settings) if one != (1, 1, (0, 0), 1)] or [0]
    return Pool(axes, [sliding(x.shape[axis], *settings[axis]) for axis in axes])


def _reduce_window(op: build.Reduction, x: Node, **params: Any) -> Node:
    for axis, spacing in enumerate(params["base_dilation"]):
        x = composites.dilated(x, axis, spacing - 1, IDENTITY[op])
    return _pool(x, params).reduced(op, x)


def _pool_gradient(grad: Node, x: Node, select_prim: Any, **params: Any) -> Node:
    pool = _pool(x, params)
    chosen = pool.positions("max" if select_prim.name == "ge" else "min", x)
    return pool.sent_back(grad, chosen, x.shape)


RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_reduce_window, "sum"),
    "reduce_window_max": partial(_reduce_window, "max"),
    "reduce_window_min": partial(_reduce_window, "min"),
    "select_and_scatter_add": _pool_gradient,
}
