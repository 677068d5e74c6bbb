"""ATen's operators as nodes. A rule takes the operator's arguments, with nodes for tensors.

PyTorch decomposes the rest into these. A rule may return NotImplemented, to have it do so.
Softmaxes, norms and activations have rules so that they stay whole, for the faults to recognise.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._floats.formats import BFLOAT16, FLOAT16
from numtoolkit._graph import build, composites, indexing
from numtoolkit._graph.composites import GELUS, Sweep, derivative, flattened, position_of, times
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.indexing import Pool, cut_to
from numtoolkit._graph.nodes import Node, Operand, apply, as_node, broadcast
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY
from numtoolkit._graph.structure import is_typed_as
from numtoolkit._importers.elementwise import COMMON, Rule, renamed

_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _index_put(x: Node, indices: Any, values: Node, accumulate: bool = False, *_: Any) -> Node:
    return indexing.assigned(x, indices, values, "sum" if accumulate else None)


def _gather(x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    return build.gather(cut_to(x, index.shape, dim % x.ndim), index, dim)


def _scatter(x: Node, dim: int, index: Node, src: Operand, reduce: str | None = None) -> Node:
    src = as_node(src)
    sent = cut_to(src, index.shape) if src.ndim else src
    return indexing.scattered(x, index, sent, dim, reduce and _REDUCTIONS[reduce])


def _scatter_reduce(
    x: Node, dim: int, index: Node, src: Node, reduce: str, include_self: bool = True
) -> Node:
    start = x if include_self else _scatter(x, dim, index, IDENTITY[_REDUCTIONS[reduce]])
    total = _scatter(start, dim, index, src, reduce)
    if reduce != "mean":
        return total
    counts = _scatter(broadcast(include_self, x.shape), dim, index, 1, "sum")
    return total / apply("maximum", counts, 1)


def _of_one_rank(rule: Rule) -> Rule:
    """PyTorch lets a scalar pass for a vector here."""
    return lambda x, dim, index, *rest, **settings: (
        rule(x, dim, index, *rest, **settings) if x.ndim == index.ndim > 0 else NotImplemented
    )


def _masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    counts = build.scan("sum", flattened(broadcast(mask, shape)), 0)
    return apply("where", mask, build.reshape(indexing.moved(source, counts), shape), x)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    """Floats that truncate are decomposed, as their quotient is rounded first."""
    if rounding_mode == "trunc":
        return composites.truncated_quotient(a, b)
    return apply("floor_div" if rounding_mode else "div", a, b)


def _integer_power(x: Operand, exponent: Operand) -> Node:
    power = composites.power(x, exponent)
    if not isinstance(exponent, Node):
        return power
    is_whole = apply("or", exponent >= 0, apply("same", apply("abs", x), 1))
    return apply("rint", apply("where", is_whole, power, 0))


def _reduction(combine: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False: combine(x, None if dim == [] else dim, keepdim)


def _extreme(op: Any) -> Rule:
    def rule(x: Node, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Node):
            return apply(f"{op}imum", x, dim)
        value = build.reduce(op, x, dim, keepdim)
        return value if dim is None else (value, position_of(op, x, dim, keepdim))

    return rule


def _sort(
    x: Node, dim: int = -1, descending: bool = False, stable: bool = False, has_nan: bool = True
) -> Any:
    return composites.ordered(x, dim, None, descending, "first" if stable else "any", has_nan)


def _topk(
    x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, has_nan: bool = True
) -> Any:
    return composites.ordered(x, dim, k, largest, "any" if sorted else "unordered", has_nan)


def _kth(x: Node, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim:
        return x, as_node(0)
    found = [build.sliced(part, dim, slice(k - 1, k)) for part in _sort(x, dim)]
    return found if keepdim else [build.squeeze(part, dim) for part in found]


def _median(x: Node, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two, and NaN if there is one."""
    if dim is None or not x.ndim:
        found = _median(flattened(x), 0)
        return found[0] if dim is None else found
    middle = _kth(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    largest = _extreme("max")(x, dim, keepdim)
    is_number = apply("same", largest[0], largest[0])
    return [apply("where", is_number, *both) for both in zip(middle, largest, strict=True)]


def _running(op: build.Reduction, x: Node, dim: int) -> Any:
    if not x.ndim:
        return x, as_node(0)
    best, places = build.scan(op, x, dim), build.positions(x.shape[dim], dim, x.ndim)
    is_best = apply("or", apply("same", x, best), COMMON["isnan"](x))
    return best, build.scan("max", apply("where", is_best, places, 0), dim)


def _variance(x: Node, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Node:
    return composites.variance(x, dim or None, keepdim, 1 if correction is None else correction)


def _arange(start: float, end: float | None = None, step: float = 1) -> Node:
    start, end = (0, start) if end is None else (start, end)
    count = max(math.ceil((end - start) / step), 0)
    if step == 1 and start == int(start):
        return build.positions(count, start=int(start))
    return build.positions(count) * step + start if start else build.positions(count) * step


def _concatenate(parts: Sequence[Node], dim: int = 0) -> Node:
    return build.concatenate([part for part in parts if part.shape != (0,)] or parts[:1], dim)


def _pad(x: Node, pad: Sequence[int], value: float = 0) -> Node:
    for place in range(len(pad) // 2):
        x = build.pad(x, -1 - place, pad[2 * place], pad[2 * place + 1], value)
    return x


def _sweeps(rank: int, *settings: Any, extra: Any = 0) -> list[Sweep]:
    """Strides, padding and dilations are for each axis or for all. `extra` lengthens a result."""
    columns = (np.broadcast_to(one, rank).tolist() for one in (*settings, extra))
    return [(by, (n, n - more), gap) for by, n, gap, more in zip(*columns, strict=True)]


def _sliding(rank: int, x: Node, ceil_mode: bool, size: Any, stride: Any, *rest: Any) -> Pool:
    sizes, sweeps = np.broadcast_to(size, rank), _sweeps(rank, stride or size, *rest)
    return Pool(x, [*map(indexing.sliding, x.shape[-rank:], sizes, sweeps, [ceil_mode] * rank)])


def _adaptive(x: Node, counts: Sequence[int]) -> Pool:
    return Pool(x, [*map(indexing.adaptive, x.shape[-len(counts) :], counts)])


def _largest(pool: Pool) -> tuple[Node, Node]:
    return pool.reduced("max"), pool.positions("max")


def _average_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor: int | None = None,
) -> Any:  # fmt: skip
    pool = _sliding(rank, x, ceil_mode, size, stride, padding, 1)
    return pool.reduced("sum") / divisor if divisor else pool.mean(count_include_pad)


def _max_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:  # fmt: skip
    return _largest(_sliding(rank, x, ceil_mode, size, stride, padding, dilation))


def _max_pool_gradient(rank: int, grad: Node, x: Node, *rest: Any) -> Node:
    return indexing.unpooled(rank, grad, x, positions=rest[-1])


_POOLS: dict[str, Any] = {
    name: rule
    for rank in (2, 3)
    for name, rule in {
        f"avg_pool{rank}d": partial(_average_pool, rank),
        f"max_pool{rank}d_with_indices": partial(_max_pool, rank),
        f"max_pool{rank}d_with_indices_backward": partial(_max_pool_gradient, rank),
        f"_adaptive_avg_pool{rank}d": lambda x, counts: _adaptive(x, counts).mean(),
        f"adaptive_max_pool{rank}d": lambda x, counts: _largest(_adaptive(x, counts)),
        f"adaptive_max_pool{rank}d_backward": partial(_max_pool_gradient, rank),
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


def _plus(product: Rule) -> Rule:
    return lambda x, a, b, beta=1, alpha=1: composites.gemm(product(a, b), x, alpha, beta)


def _scaled_mm(a: Node, b: Node, a_scale: Node, b_scale: Node, bias: Any = None, *_: Any) -> Any:
    if a_scale.shape[1:] > (1,) or b_scale.shape[:-1] > (1,):  # scales for blocks
        return NotImplemented
    product = composites.matmul(a, b) * a_scale * b_scale
    return product if bias is None else product + bias


def _convolution(x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    *geometry, transposed, extra, groups = settings
    convolve = composites.transposed_convolution if transposed else composites.convolution
    sweeps = _sweeps(x.ndim - 2, *geometry, extra=extra if transposed else 0)
    out = convolve(x, weight, sweeps, groups)
    if bias is None:
        return out
    for narrow in (FLOAT16, BFLOAT16):  # PyTorch stores what cuDNN gives, and then adds the bias
        out = build.cast(out, narrow) if is_typed_as(weight, narrow) else out
    return composites.per_channel(out, bias=bias)


def _convolution_backward(grad: Node, x: Node, weight: Node, _: Any, *settings: Any) -> list[Node]:
    *geometry, transposed, extra, groups, _ = settings
    convolve = composites.convolution if transposed else composites.transposed_convolution
    if not transposed:  # the gradient of `x` is one product in a kernel too, at its full length
        short = convolve(grad, weight, _sweeps(x.ndim - 2, *geometry), groups)
        extra = np.subtract(x.shape[2:], short.shape[2:])
    of_x = convolve(grad, weight, _sweeps(x.ndim - 2, *geometry, extra=extra), groups)
    source = apply("copy", weight)  # apart from `x`, even if they are one tensor
    (of_weight,) = gradients({_convolution(x, source, None, *settings[:-1]): grad}, [source])
    others = [axis for axis in range(grad.ndim) if axis != 1]
    return [of_x, of_weight, build.reduce("sum", grad, others, keep=False)]


def _group_norm(x: Node, weight: Any, bias: Any, *sizes: Any) -> tuple[Node, Node, Node]:
    batch, _, _, groups, eps = sizes
    rows = build.reshape(x, (batch, groups, x.size // max(batch * groups, 1)))
    out, mean, scale = composites.normalised(rows, 2, eps)
    out = composites.per_channel(build.reshape(out, x.shape), weight, bias)
    return out, build.squeeze(mean, 2), build.squeeze(scale, 2)


def _batch_norm(x: Node, *rest: Any) -> Any:
    *tensors, is_training, _, eps = rest
    if is_training:
        return NotImplemented
    scale, bias, mean, variance = (t and build.along(t, 1, x.ndim) for t in tensors)
    return composites.batch_norm(x, scale, bias, mean, variance, eps), as_node(0), as_node(0)


_FILLS = {"zeros": 0, "ones": 1, "empty": 0}
# What an operator does if its result is an integer, or a truth value.
ON_INTEGERS: dict[str, Rule] = {
    "pow": _integer_power,
    "sign": partial(apply, "sign"),
    "sort": partial(_sort, has_nan=False),
    "topk": partial(_topk, has_nan=False),
}
ON_TRUTHS: dict[str, Rule] = ON_INTEGERS | {"bitwise_not": COMMON["logical_not"]}

# The dispatcher broadcasts each result to the operator's shape, and gives it the operator's type.
RULES: dict[str, Rule] = {
    **COMMON,
    **renamed(bitwise_left_shift="shift_left", __lshift__="shift_left"),
    **renamed(bitwise_right_shift="shift_right", __rshift__="shift_right"),
    **{
        form.format(name): lambda *_, fill=fill: as_node(fill)
        for name, fill in _FILLS.items()
        for form in ("{}", "{}_like", "new_{}", "{}_strided", "new_{}_strided")
    },
    **dict.fromkeys(("full", "full_like", "new_full", "fill"), lambda *args: as_node(args[-1])),
    **dict.fromkeys(("clone", "_to_copy"), lambda x: x),
    **dict.fromkeys(
        ("sign", "sgn"), lambda x: apply("where", apply("same", x, x), apply("sign", x), 0)
    ),
    "zero": lambda x: as_node(0),
    "scalar_tensor": as_node,
    "copy": lambda x, source, non_blocking=False: as_node(source),
    "arange": _arange,
    "add": lambda a, b, alpha=1: apply("add", a, times(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("sub", a, times(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("sub", b, times(a, alpha)),
    "div": _divide,
    "pow": composites.power,
    "round": lambda x, decimals=0: NotImplemented if decimals else apply("rint", x),
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "clamp": composites.clipped,
    "clamp_min": composites.clipped,
    "clamp_max": lambda x, high: composites.clipped(x, None, high),
    "sum": _reduction(partial(build.reduce, "sum")),
    "prod": _reduction(partial(build.reduce, "prod")),
    "amax": _reduction(partial(build.reduce, "max")),
    "amin": _reduction(partial(build.reduce, "min")),
    "mean": _reduction(composites.mean),
    "logsumexp": _reduction(composites.logsumexp),
    "any": composites.any_of,
    "all": composites.all_of,
    "max": _extreme("max"),
    "min": _extreme("min"),
    "argmax": partial(position_of, "max"),
    "argmin": partial(position_of, "min"),
    "var": _variance,
    "var_mean": lambda x, dim=None, correction=None, keepdim=False: (
        _variance(x, dim, correction, keepdim),
        composites.mean(x, dim or None, keepdim),
    ),
    "cumsum": partial(build.scan, "sum"),
    "cumprod": partial(build.scan, "prod"),
    "cummax": partial(_running, "max"),
    "cummin": partial(_running, "min"),
    "kthvalue": _kth,
    "median": _median,
    "sort": _sort,
    "topk": _topk,
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    "flip": composites.flipped,
    "repeat": composites.tiled,
    "tril": lambda x, diagonal=0: composites.triangle(x, diagonal, lower=True),
    "triu": lambda x, diagonal=0: composites.triangle(x, diagonal, lower=False),
    **dict.fromkeys(("index", "_unsafe_index"), indexing.indexed),
    **dict.fromkeys(("index_put", "_unsafe_index_put", "_index_put_impl"), _index_put),
    "index_select": lambda x, dim, index: build.take(x, flattened(index), dim) if x.ndim else x,
    "embedding": lambda weight, indices, *_: build.take(weight, indices, 0),
    "masked_scatter": _masked_scatter,
    "gather": _of_one_rank(_gather),
    "scatter": _of_one_rank(_scatter),
    "scatter_add": _of_one_rank(partial(_scatter, reduce="sum")),
    "scatter_reduce": _of_one_rank(_scatter_reduce),
    **_POOLS,
    **dict.fromkeys(("mm", "mv", "dot", "vdot", "_int_mm"), composites.matmul),
    "bmm": _bmm,
    "addmm": _plus(composites.matmul),
    "addmv": _plus(composites.matmul),
    "baddbmm": _plus(_bmm),
    "addbmm": _plus(lambda a, b: composites.product(a, "bmk", b, "bkn", "mn")),
    "_scaled_mm": _scaled_mm,
    "native_batch_norm": _batch_norm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_group_norm": _group_norm,
    "_softmax": lambda x, dim, half_to_float: composites.softmax(x, dim),
    "_safe_softmax": lambda x, dim, dtype=None: composites.softmax(x, dim, guarded=True),
    "_log_softmax": lambda x, dim, half_to_float: composites.log_softmax(x, dim),
    "_softmax_backward_data": composites.softmax_gradient,
    "_log_softmax_backward_data": composites.log_softmax_gradient,
    "gelu": lambda x, approximate="none": apply(GELUS[approximate], x),
    "gelu_backward": lambda grad, x, approximate="none": grad * derivative(GELUS[approximate], x),
    "silu_backward": lambda grad, x: grad * derivative("silu", x),
    "sigmoid_backward": lambda grad, y: grad * ELEMENTWISE["sigmoid"].derivatives[0](apply, y, y),
    "tanh_backward": lambda grad, y: grad * ELEMENTWISE["tanh"].derivatives[0](apply, y, y),
}
