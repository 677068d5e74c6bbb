"""ATen's operators as nodes. A rule takes the operator's arguments, with nodes for tensors.

PyTorch decomposes the rest into these. A rule may return NotImplemented, to have it do so.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.composites import position_of
from numtoolkit._graph.indexing import Indices, assigned, cut_to, indexed, scattered
from numtoolkit._graph.nodes import Node, Operand, apply, as_node, broadcast
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._importers.elementwise import COMMON, Rule, renamed
from numtoolkit._importers.pytorch import layers
from numtoolkit._importers.pytorch.views import VIEWS, written

_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod"}


_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _index_put(x: Node, indices: Indices, values: Node, accumulate: bool = False, *_: Any) -> Node:
    return assigned(x, indices, values, "sum" if accumulate else None)


def _gather(x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    return build.gather(cut_to(x, index.shape, dim % x.ndim), index, dim)


def _scatter(x: Node, dim: int, index: Node, src: Operand, reduce: str | None = None) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    src = as_node(src)
    sent = cut_to(src, index.shape) if src.ndim else src
    return scattered(x, index, sent, dim, reduce and _REDUCTIONS[reduce])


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


def _times(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return apply("floor_div", a, b)
    return apply("trunc", apply("div", a, b)) if rounding_mode else apply("div", a, b)


def _divide_integers(a: Operand, b: Operand, rounding_mode: str) -> Node:
    is_floor = rounding_mode == "floor"
    return apply("floor_div", a, b) if is_floor else composites.truncated_quotient(a, b)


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


def _ordered(
    x: Node, dim: int, count: int | None, falling: bool, ties: build.Ties, has_nan: bool
) -> Any:
    if not x.ndim:
        return x, as_node(0)
    keys = x if not falling else composites.nan_first(x) if has_nan else -x
    order = build.argsort(keys, dim, count, ties)
    return build.gather(x, order, dim), order


def _sort(
    x: Node, dim: int = -1, descending: bool = False, stable: bool = False, has_nan: bool = True
) -> Any:
    return _ordered(x, dim, None, descending, "first" if stable else "any", has_nan)


def _topk(
    x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, has_nan: bool = True
) -> Any:
    return _ordered(x, dim, k, largest, "any" if sorted else "unordered", has_nan)


def _kth(x: Node, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim:
        return x, as_node(0)
    found = [build.selected(part, dim, k - 1) for part in _sort(x, dim)]
    return [build.unsqueeze(part, dim) for part in found] if keepdim else found


def _median(x: Node, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two, and NaN if there is one."""
    if dim is None or not x.ndim:
        found = _median(build.reshape(x, (x.size,)), 0)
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


_FILLS = {"zeros": 0, "ones": 1, "empty": 0}
# What an operator does if its result is an integer, or a truth value.
ON_INTEGERS: dict[str, Rule] = {
    "div": _divide_integers,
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
    **{f"{name}_copy": rule for name, rule in VIEWS.items()},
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
    "add": lambda a, b, alpha=1: apply("add", a, _times(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("sub", a, _times(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("sub", b, _times(a, alpha)),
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
    "slice_scatter": written("slice"),
    "select_scatter": written("select"),
    **dict.fromkeys(("index", "_unsafe_index"), indexed),
    **dict.fromkeys(("index_put", "_unsafe_index_put", "_index_put_impl"), _index_put),
    "index_select": _index_select,
    "embedding": lambda weight, indices, *_: build.take(weight, indices, 0),
    "masked_scatter": _masked_scatter,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, "sum"),
    "scatter_reduce": _scatter_reduce,
    **layers.RULES,
}
