"""ONNX's products, convolutions, pools, norms and softmaxes, as nodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._floats.formats import FLOAT32, format_of
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, constant
from numtoolkit._graph.pooling import Pool, sliding
from numtoolkit._importers.onnx.moves import flattened
from numtoolkit._importers.onnx.node import OnnxNode, Rule, Tensor, wrapping

_ONE_AXIS_SINCE = 13  # before this opset, a softmax runs over its axis and all later ones


def _gemm(node: OnnxNode) -> Node:
    a, b = (
        build.transpose(node[n]) if node.get(f"trans{s}") else node[n] for n, s in enumerate("AB")
    )
    product, bias = composites.matmul(a, b), node.optional(2)
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    product = product if alpha == 1 else product * alpha
    return product + (bias if beta == 1 else bias * beta) if bias and beta else product


def _integer_product(node: OnnxNode) -> Tensor:
    a, b, a_zero, b_zero = node[0], node[1], node.optional(2), node.optional(3)
    a = a - (build.unsqueeze(a_zero, -1) if a_zero.ndim == 1 else a_zero) if a_zero else a
    return Tensor(composites.matmul(a, b - b_zero if b_zero else b), format_of(np.dtype(np.int32)))


def _einsum(node: OnnxNode) -> Any:
    operands, arrow, result = node.get("equation").replace(" ", "").partition("->")
    labels = operands.split(",")
    if len(labels) != 2 or not arrow or any(len({*one}) < len(one) for one in labels):
        return NotImplemented
    return composites.einsum(node[0], labels[0], node[1], labels[1], result)


def _along_rows(code: Callable[..., Node], node: OnnxNode, since: float = _ONE_AXIS_SINCE) -> Node:
    if node.opset >= since:
        return code(*node.nodes, node.get("axis", -1))
    rows = (flattened(x, node.get("axis", 1)) for x in node.nodes)
    return build.reshape(code(*rows, 1), node[0].shape)


def _softmax_gradient(dy: Node, y: Node, axis: int) -> Node:
    return y * (dy - build.reduce("sum", dy * y, axis))


def _log_softmax_gradient(dy: Node, y: Node, axis: int) -> Node:
    return dy - apply("exp", y) * build.reduce("sum", dy, axis)


def _geometry(node: OnnxNode, sizes: Sequence[int]) -> tuple[Any, Any, Any]:
    """Strides, the padding at both ends of each axis, and dilations."""
    rank, auto = len(sizes), node.get("auto_pad", "NOTSET")
    strides, dilations = (node.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.get("pads", [0] * 2 * rank)
    ends = list(zip(pads[:rank], pads[rank:], strict=True))
    for axis, length in enumerate(node[0].shape[2:] if auto.startswith("SAME") else ()):
        total = max(dilations[axis] * (sizes[axis] - 1) - (length - 1) % strides[axis], 0)
        before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        ends[axis] = before, total - before
    return strides, ends, dilations


def _biased(out: Node, bias: Node | None) -> Node:
    return out if bias is None else out + build.along(bias, 1, out.ndim)


def _convolution(node: OnnxNode) -> Node:
    geometry = _geometry(node, node[1].shape[2:])
    out = composites.convolution(node[0], node[1], *geometry, node.get("group", 1))
    return _biased(out, node.optional(2))


def _transposed_convolution(node: OnnxNode) -> Any:
    if node.get("output_shape") or node.get("auto_pad", "").startswith("SAME"):
        return NotImplemented
    strides, ends, dilations = _geometry(node, node[1].shape[2:])
    extra = node.get("output_padding", [0] * len(ends))
    ends = [(before, after - more) for (before, after), more in zip(ends, extra, strict=True)]
    group = node.get("group", 1)
    out = composites.transposed_convolution(node[0], node[1], strides, ends, dilations, group)
    return _biased(out, node.optional(2))


def _pool(node: OnnxNode) -> Pool:
    x, sizes = node[0], node.get("kernel_shape")
    axes = zip(x.shape[2:], sizes, *_geometry(node, sizes), strict=True)
    return Pool(range(2, x.ndim), [sliding(*one, bool(node.get("ceil_mode"))) for one in axes])


def _normalised(
    x: Node, axes: Any, node: OnnxNode, centred: bool = True, default_epsilon: float = 1e-5
) -> tuple[Node, ...]:
    """With the mean and the reciprocal of the deviation."""
    mean = composites.mean(x, axes)
    x = x - mean if centred else x
    epsilon = node.get("epsilon", default_epsilon)
    inverse = apply("rsqrt", composites.mean(apply("square", x), axes) + epsilon)
    return x * inverse, mean, inverse


def _layer_norm(centred: bool, node: OnnxNode) -> list[Any]:
    x = node[0]
    out, mean, inverse = _normalised(x, range(node.get("axis", -1) % x.ndim, x.ndim), node, centred)
    out = out * node[1] + bias if (bias := node.optional(2)) else out * node[1]
    statistics = (mean, inverse) if centred else (inverse,)
    return [Tensor(out, node.format(1)), *(Tensor(one, FLOAT32) for one in statistics)]


def _skip_norm(centred: bool, node: OnnxNode) -> list[Any]:
    """ONNX Runtime's, which first adds a residual and a bias."""
    x = node[0] + node[1]
    x = composites.held(x + bias if (bias := node.optional(3 + centred)) else x, node.format())
    out, mean, inverse = _normalised(x, -1, node, centred, default_epsilon=1e-12)
    out = out * node[2] + shift if centred and (shift := node.optional(3)) else out * node[2]
    return [out, Tensor(mean, FLOAT32), Tensor(inverse, FLOAT32), x]


def _instance_norm(node: OnnxNode) -> Node:
    out = _normalised(node[0], range(2, node[0].ndim), node)[0]
    return _biased(out * build.along(node[1], 1, out.ndim), node[2])


def _batch_norm(node: OnnxNode) -> Any:
    if node.get("training_mode"):
        return NotImplemented
    # Before opset 9, each may have every axis but the batch's.
    shape = (-1, *node[1].shape[1:], *[1] * (node[0].ndim - 1 - node[1].ndim))
    scale, bias, mean, variance = (build.reshape(node[n], shape) for n in range(1, 5))
    return composites.batch_norm(node[0], scale, bias, mean, variance, node.get("epsilon", 1e-5))


_SOURCES: dict[str, Callable[..., Any]] = {
    "half_pixel": lambda i, scale, old: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old: (i + 0.5) / scale - 0.5 if i[1:].size else i,
    "asymmetric": lambda i, scale, old: i / scale,
    "align_corners": lambda i, scale, old: i * (old - 1) / max(len(i) - 1, 1),
}
_NEAREST: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(node: OnnxNode) -> Any:
    x, mode, sizes = node[0], node.get("mode", "nearest"), node.integers(3)
    source = _SOURCES.get(node.get("coordinate_transformation_mode", "half_pixel"))
    is_stretched = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    # ONNX does not say how an interpolated integer is rounded.
    is_known = mode == "nearest" or (mode == "linear" and not node.format().is_integer)
    if node.opset < 11 or node.get("antialias") or not (is_known and source and is_stretched):
        return NotImplemented
    rounding = _NEAREST[node.get("nearest_mode", "round_prefer_floor")]
    for place, axis in enumerate(node.get("axes", range(x.ndim))):
        old = x.shape[axis]
        scale = sizes[place] / old if sizes else node.numbers(2)[place]
        if scale == 1:
            continue
        new = sizes[place] if sizes else int(np.float32(scale) * old)  # as ONNX infers shapes
        single, double = (
            np.clip(source(np.arange(new, dtype=kind), kind(scale), old), 0, old - 1)
            for kind in (np.float32, np.float64)
        )
        # The scale has been rounded, so a coordinate that is nearly on a boundary is meant to be.
        boundary = np.rint(2 * double) / 2
        at = np.where(abs(double - boundary) <= FLOAT32.epsilon * (double + 1), boundary, double)
        if mode == "nearest":
            x = _nearest(x, axis, *map(rounding, (at, single, double)))
        else:
            x = _linear(x, axis, at, single)
    return x


def _nearest(x: Node, axis: int, exact: np.ndarray, single: np.ndarray, double: np.ndarray) -> Node:
    """The `exact` neighbours, in doubt where float32 or float64 coordinates pick another."""
    picked, other = build.take(x, exact, axis), np.where(single == exact, double, single)
    if np.array_equal(other, exact):
        return picked
    old, new = x.shape[axis], len(exact)
    is_exact = apply("div", new, old) <= new / old  # true, unless the quotient is rounded
    return apply("where", is_exact, picked, build.take(x, other, axis))


def _linear(x: Node, axis: int, at: np.ndarray, single: np.ndarray) -> Node:
    """The neighbours are those of the float32 coordinates too, which may lean on one more."""
    below, above = np.floor(np.minimum(at, single)), np.ceil(np.maximum(at, single))
    # A coordinate is rounded before half a pixel is taken off it.
    weight = build.along(constant(at + 1) - constant(below + 1), axis, x.ndim)
    return build.take(x, below, axis) * (1 - weight) + build.take(x, above, axis) * weight


RULES: dict[str, Rule] = {
    "MatMul": wrapping(lambda node: composites.matmul(node[0], node[1])),
    "MatMulInteger": _integer_product,
    "Gemm": _gemm,
    "Einsum": wrapping(_einsum),
    "Softmax": partial(_along_rows, composites.softmax),
    "LogSoftmax": partial(_along_rows, composites.log_softmax),
    # ONNX Runtime's gradients say by their names which meaning `axis` has.
    "SoftmaxGrad": partial(_along_rows, _softmax_gradient, since=math.inf),
    "SoftmaxGrad_13": partial(_along_rows, _softmax_gradient, since=0),
    "LogSoftmaxGrad": partial(_along_rows, _log_softmax_gradient, since=math.inf),
    "LogSoftmaxGrad_13": partial(_along_rows, _log_softmax_gradient, since=0),
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": lambda node: _pool(node).reduced("max", node[0]),
    "AveragePool": lambda node: _pool(node).mean(node[0], node.get("count_include_pad")),
    "GlobalMaxPool": lambda node: build.reduce("max", node[0], range(2, node[0].ndim)),
    "GlobalAveragePool": lambda node: composites.mean(node[0], range(2, node[0].ndim)),
    "LayerNormalization": partial(_layer_norm, True),
    "RMSNormalization": partial(_layer_norm, False),
    "SimplifiedLayerNormalization": partial(_layer_norm, False),
    "SkipLayerNormalization": partial(_skip_norm, True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "Resize": _resize,
}
