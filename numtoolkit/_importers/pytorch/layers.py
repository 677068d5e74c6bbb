"""Products, convolutions, pools, softmaxes and activations, kept whole to be recognised."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numtoolkit._floats.formats import BFLOAT16, FLOAT16
from numtoolkit._graph import build, composites
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.indexing import cut_to
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast
from numtoolkit._graph.pooling import Pool, adaptive, sliding
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._graph.structure import is_typed_as


def _sliding(rank: int, x: Node, ceil_mode: bool, size: Any, stride: Any, *rest: Any) -> Pool:
    columns = (np.broadcast_to(one, rank).tolist() for one in (size, stride or size, *rest))
    axes = zip(x.shape[-rank:], *columns, strict=True)
    taps = [sliding(length, n, by, (pad, pad), gap, ceil_mode) for length, n, by, pad, gap in axes]
    return Pool(range(x.ndim - rank, x.ndim), taps)


def _adaptive(x: Node, counts: Sequence[int]) -> Pool:
    axes = range(x.ndim - len(counts), x.ndim)
    return Pool(axes, [adaptive(x.shape[a], n) for a, n in zip(axes, counts, strict=True)])


def _largest(pool: Pool, x: Node) -> tuple[Node, Node]:
    return pool.reduced("max", x), pool.positions("max", x)


def _average_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    pool = _sliding(rank, x, ceil_mode, size, stride, padding, 1)
    if divisor_override:
        return pool.reduced("sum", x) / divisor_override
    return pool.mean(x, count_include_pad)


def _max_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:  # fmt: skip
    return _largest(_sliding(rank, x, ceil_mode, size, stride, padding, dilation), x)


def _max_pool_gradient(rank: int, grad: Node, x: Node, *rest: Any) -> Node:
    return Pool(range(x.ndim - rank, x.ndim), ()).sent_back(grad, rest[-1], x.shape)


_POOLS: dict[str, Any] = {
    name: rule
    for rank in (2, 3)
    for name, rule in {
        f"avg_pool{rank}d": functools.partial(_average_pool, rank),
        f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank),
        f"max_pool{rank}d_with_indices_backward": functools.partial(_max_pool_gradient, rank),
        f"_adaptive_avg_pool{rank}d": lambda x, counts: _adaptive(x, counts).mean(x),
        f"adaptive_max_pool{rank}d": lambda x, counts: _largest(_adaptive(x, counts), x),
        f"adaptive_max_pool{rank}d_backward": functools.partial(_max_pool_gradient, rank),
    }.items()
}


def _batch_of(x: Node) -> tuple[int, ...]:
    """The axes that PyTorch merged into the first, to call `bmm`."""
    inner = x.args[0] if x.kind == "permute" and x.args[0].ndim == 3 else x
    is_merged = inner.kind == "reshape" and inner.args[0].shape[-2:] == inner.shape[-2:]
    return inner.args[0].shape[:-2] if is_merged and inner.shape[0] == x.shape[0] else x.shape[:1]


def _unmerged(x: Node, batch: tuple[int, ...]) -> Node:
    if x.kind == "permute" and x.axes == (0, 2, 1) and x.size == x.args[0].size:
        return build.transpose(_unmerged(x.args[0], batch))
    return build.reshape(x, (*batch, *x.shape[1:]))


def _bmm(a: Node, b: Node) -> Node:
    batch = min(_batch_of(a), _batch_of(b), key=len)
    product = composites.matmul(_unmerged(a, batch), _unmerged(b, batch))
    return build.reshape(product, (a.shape[0], *product.shape[-2:]))


def _plus(product: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def rule(x: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
        result = product(a, b) if alpha == 1 else product(a, b) * alpha
        return result + (x if beta == 1 else x * beta) if beta else result

    return rule


def _scaled_mm(a: Node, b: Node, a_scale: Node, b_scale: Node, bias: Any = None, *_: Any) -> Any:
    if a_scale.shape[1:] > (1,) or b_scale.shape[:-1] > (1,):  # scales for blocks
        return NotImplemented
    product = composites.matmul(a, b) * a_scale * b_scale
    return product if bias is None else product + bias


def _convolution(x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    transposed, *geometry = _geometry(weight, *settings)
    convolve = composites.transposed_convolution if transposed else composites.convolution
    out = convolve(x, weight, *geometry)
    if bias is None:
        return out
    for narrow in (FLOAT16, BFLOAT16):  # PyTorch stores what cuDNN gives, and then adds the bias
        out = build.cast(out, narrow) if is_typed_as(weight, narrow) else out
    return out + build.along(bias, 1, out.ndim)


def _geometry(weight: Node, *settings: Any) -> tuple[Any, ...]:
    stride, padding, dilation, transposed, output_padding, groups = settings
    stride, padding, dilation, extra = (
        list(values) * ((weight.ndim - 2) // len(values))
        for values in (stride, padding, dilation, output_padding if transposed else [0])
    )
    ends = [(n, n - more) for n, more in zip(padding, extra, strict=True)]
    return transposed, stride, ends, dilation, groups


def _convolution_backward(
    grad: Node, x: Node, weight: Node, bias_sizes: Any, *settings: Any
) -> list[Node]:
    transposed, stride, ends, *rest = _geometry(weight, *settings[:-1])
    convolve = composites.convolution if transposed else composites.transposed_convolution
    # The gradient of `x` is one product in a kernel too, once its length is right.
    lengths = convolve(grad, weight, stride, ends, *rest).shape[2:]
    short = [0 if transposed else want - n for want, n in zip(x.shape[2:], lengths, strict=True)]
    ends = [(before, after - n) for (before, after), n in zip(ends, short, strict=True)]
    of_x = cut_to(convolve(grad, weight, stride, ends, *rest), x.shape)
    source = apply("copy", weight)  # apart from `x`, even if they are one tensor
    (of_weight,) = gradients({_convolution(x, source, None, *settings[:-1]): grad}, [source])
    others = [axis for axis in range(grad.ndim) if axis != 1]
    return [of_x, of_weight, build.reduce("sum", grad, others, keep=False)]


def _group_norm(x: Node, weight: Any, bias: Any, *sizes: Any) -> tuple[Node, Node, Node]:
    batch, _, _, groups, eps = sizes
    rows = build.reshape(x, (batch, groups, x.size // max(batch * groups, 1)))
    mean, scale = composites.mean(rows, 2), apply("rsqrt", composites.variance(rows, 2) + eps)
    out = build.reshape((rows - mean) * scale, x.shape)
    out = out if weight is None else out * build.along(weight, 1, x.ndim)
    out = out if bias is None else out + build.along(bias, 1, x.ndim)
    return out, build.squeeze(mean, 2), build.squeeze(scale, 2)


def _batch_norm(x: Node, *rest: Any) -> Any:
    *tensors, is_training, _, eps = rest
    if is_training:
        return NotImplemented
    scale, bias, mean, variance = (t and build.along(t, 1, x.ndim) for t in tensors)
    return composites.batch_norm(x, scale, bias, mean, variance, eps), as_node(0), as_node(0)


def _gelu(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu"


RULES: dict[str, Callable[..., Any]] = {
    **_POOLS,
    **dict.fromkeys(("mm", "mv", "dot", "vdot", "_int_mm"), composites.matmul),
    "bmm": _bmm,
    "addmm": _plus(composites.matmul),
    "addmv": _plus(composites.matmul),
    "baddbmm": _plus(_bmm),
    "addbmm": _plus(lambda a, b: composites.einsum(a, "bmk", b, "bkn", "mn")),
    "_scaled_mm": _scaled_mm,
    "native_batch_norm": _batch_norm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_group_norm": _group_norm,
    "_softmax": lambda x, dim, half_to_float: composites.softmax(x, dim),
    "_safe_softmax": lambda x, dim, dtype=None: composites.softmax(x, dim, guarded=True),
    "_log_softmax": lambda x, dim, half_to_float: composites.log_softmax(x, dim),
    "_softmax_backward_data": lambda grad, y, dim, dtype: (
        y * (grad - build.reduce("sum", grad * y, dim))
    ),
    "_log_softmax_backward_data": lambda grad, y, dim, dtype: (
        grad - apply("exp", y) * build.reduce("sum", broadcast(grad, y.shape), dim)
    ),
    "gelu": lambda x, approximate="none": apply(_gelu(approximate), x),
    "gelu_backward": lambda grad, x, approximate="none": (
        grad * composites.derivative(_gelu(approximate), x)
    ),
    "silu_backward": lambda grad, x: grad * composites.derivative("silu", x),
    "sigmoid_backward": lambda grad, y: grad * ELEMENTWISE["sigmoid"].derivatives[0](apply, y, y),
    "tanh_backward": lambda grad, y: grad * ELEMENTWISE["tanh"].derivatives[0](apply, y, y),
}
