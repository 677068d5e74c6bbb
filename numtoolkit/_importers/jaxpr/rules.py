"""JAX's primitives as nodes.

A rule takes the operands, the equation's parameters, and the operands' `types`. It may return
NotImplemented, to leave the primitive to JAX.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import numpy as np

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format, format_of
from numtoolkit._graph import build, composites
from numtoolkit._graph.extents import clamped, extent, is_within
from numtoolkit._graph.nodes import NEW, Node, apply, as_node, compact, permute
from numtoolkit._graph.pooling import Pool, sliding
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.structure import number_in
from numtoolkit._importers.array_types import shifted_left, unless_zero, with_sentinels_in
from numtoolkit._importers.elementwise import COMMON, Rule, renamed
from numtoolkit._importers.jaxpr import indexing

Types = Sequence[Format]

# These return their operands.
SAME = (
    *("copy", "stop_gradient", "name", "device_put", "optimization_barrier", "stage", "real"),
    *("sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "pvary"),
)
_BY_BITS = {(8, 23): FLOAT32, (8, 10): TF32, (8, 7): BFLOAT16, (5, 10): FLOAT16}


def _plain(compute: Rule) -> Rule:
    """The rule for a primitive whose parameters change nothing."""
    return lambda *operands, **_: compute(*operands)


def select(which: Node, *cases: Node) -> Node:
    if (known := number_in(which)) is not None:
        return cases[int(known)]
    result = cases[0]
    for place, case in enumerate(cases[1:], 1):
        result = apply("where", which if len(cases) == 2 else which >= place, case, result)
    return result


def _less(a: Node, b: Node, types: Types, **_: Any) -> Node:
    """JAX asks of every index whether it is negative."""
    is_never = types[0].is_integer and extent(a)[0] >= extent(b)[1]
    return as_node(0) if is_never else apply("less", a, b)


def _maximum(a: Node, b: Node, types: Types, **_: Any) -> Node:
    for x, floor in ((a, b), (b, a)):
        if number_in(floor) == -math.inf:
            return x
        if number_in(floor) == 0 and not types[0].is_integer:
            return apply("relu", x)
    return apply("maximum", a, b)


def _divide(a: Node, b: Node, types: Types, **_: Any) -> Node:
    if not (fmt := types[0]).is_integer:
        return apply("div", a, b)
    all_ones = -1 if fmt.lowest else fmt.largest
    return unless_zero(b, composites.truncated_quotient(a, b), all_ones)


def _remainder(a: Node, b: Node, types: Types, **_: Any) -> Node:
    rest = composites.truncated_remainder(a, b)
    return unless_zero(b, rest, a) if types[0].is_integer else rest


def _round(x: Node, rounding_method: Any, **_: Any) -> Node:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return apply("rint", x)
    return apply("trunc", x + 0.5 * apply("sign", x))


def _not(x: Node, types: Types, **_: Any) -> Node:
    return apply("not", x) if types[0].is_bool else apply("sub", -1, x)


def _shift_right_logical(x: Node, count: Node, types: Types, **_: Any) -> Any:
    fmt = types[0]
    if not fmt.lowest or is_within(x, 0, fmt.largest):
        return apply("shift_right", x, count)
    if fmt.precision > 53:
        return NotImplemented
    unsigned = apply("mod", x, fmt.largest - fmt.lowest + 1)
    return build.cast(apply("shift_right", unsigned, count), fmt)


def _shift_right_arithmetic(x: Node, count: Node, types: Types, **_: Any) -> Any:
    """The top bit is copied, even in an unsigned type."""
    is_plain = types[0].lowest or is_within(x, 0, types[0].largest // 2)
    return apply("shift_right", x, count) if is_plain else NotImplemented


def _convert(x: Node, new_dtype: Any, types: Types, **_: Any) -> Node:
    old, new = types[0], format_of(new_dtype)
    if new.is_integer and old.is_integer and is_within(x, new.lowest, new.largest):
        return x
    if new.is_integer and not (old.is_integer or new.is_bool):  # XLA saturates
        x = clamped(apply("where", apply("same", x, x), x, 0), int(new.lowest), int(new.largest))
    if not (new.is_integer or new.holds(old)):
        x = with_sentinels_in(x, new)
    return composites.converted(x, old, new)


def _reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int, types: Types) -> Any:
    fmt = _BY_BITS.get((exponent_bits, mantissa_bits))
    return NotImplemented if fmt is None else composites.converted(x, types[0], fmt)


def _broadcast(x: Node, shape: Any, broadcast_dimensions: Any, **_: Any) -> Node:
    places = list(broadcast_dimensions)
    return permute(x, [places.index(p) if p in places else NEW for p in range(len(shape))], shape)


def _reshape(x: Node, new_sizes: Any, dimensions: Any = None, **_: Any) -> Node:
    return build.reshape(x if dimensions is None else permute(x, dimensions), new_sizes)


def _slice(x: Node, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Node:
    parts = zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    for axis, part in enumerate(parts):
        x = build.sliced(x, axis, slice(*part))
    return x


def _split(x: Node, sizes: Sequence[int], axis: int, **_: Any) -> list[Node]:
    ends = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [build.sliced(x, axis, slice(*part)) for part in ends]


def _unstack(x: Node, axis: int, **_: Any) -> list[Node]:
    return [build.selected(x, axis, index) for index in range(x.shape[axis])]


def _pad(x: Node, fill: Node, padding_config: Any, **_: Any) -> Node:
    for axis, (before, after, gap) in enumerate(padding_config):
        x = build.pad(composites.dilated(x, axis, gap, fill), axis, before, after, fill)
    return x


def _reduction(op: build.Reduction, only_truths: bool = False) -> Rule:
    def rule(x: Node, axes: Sequence[int], types: Types, **_: Any) -> Any:
        if only_truths and not types[0].is_bool:
            return NotImplemented
        if not x.size and only_truths:
            return as_node(op == "min")
        return build.reduce(op, x, axes, keep=False)

    return rule


def _cumulative(op: build.Reduction) -> Rule:
    def rule(x: Node, axis: int, reverse: bool, **_: Any) -> Node:
        turned = [axis] if reverse else []
        return composites.flipped(build.scan(op, composites.flipped(x, turned), axis), turned)

    return rule


def _sort(*operands: Node, dimension: int, is_stable: bool, num_keys: int, **_: Any) -> Any:
    def picked(x: Node, order: Node) -> Node:
        line = compact(x)
        is_count = line.size == x.shape[dimension] == line.shape[dimension]
        source = line.args[0] if line.kind == "permute" else line
        if is_count and source.kind == "positions" and not source.value:
            return order
        return build.gather(x, order, dimension)

    ties: build.Ties = "first" if is_stable or num_keys > 1 else "any"
    for key in reversed(range(num_keys)):
        order = build.argsort(operands[key], dimension, None, ties)
        operands = tuple(picked(x, order) for x in operands)
    return operands


def _top_k(x: Node, k: int, types: Types, axis: int = -1, **_: Any) -> list[Node]:
    order = build.argsort(-x if types[0].is_integer else composites.nan_first(x), axis, k)
    return [build.gather(x, order, axis), order]


def _dot_general(a: Node, b: Node, dimension_numbers: Any, **_: Any) -> Node:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    paired = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch), strict=True))
    return composites.dot_general(a, b, paired, a_batch)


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


_ELEMENTWISE = COMMON | renamed(square="square", add_any="add", min="minimum", logistic="sigmoid")
_ELEMENTWISE |= renamed(erf_inv="erfinv", fma="fma", fmuladd="fma")

RULES: dict[str, Rule] = {
    **{name: _plain(rule) for name, rule in _ELEMENTWISE.items()},
    "lt": _less,
    "select_n": _plain(select),
    "max": _maximum,
    "clamp": _plain(lambda low, x, high: composites.clipped(x, low, high)),
    "div": _divide,
    "rem": _remainder,
    "round": _round,
    "pow": _plain(lambda x, y: composites.power(x, number_in(y) or y)),
    "integer_pow": lambda x, y, **_: composites.power(x, y),
    "cbrt": _plain(lambda x: apply("sign", x) * apply("pow", apply("abs", x), 1 / 3)),
    "one_minus_square": _plain(lambda x: (1 + x) * (1 - x)),
    "not": _not,
    "shift_left": lambda x, count, types, **_: shifted_left(x, count, types[0]),
    "shift_right_logical": _shift_right_logical,
    "shift_right_arithmetic": _shift_right_arithmetic,
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
    "iota": lambda shape, dimension, **_: build.positions(shape[dimension], dimension, len(shape)),
    **dict.fromkeys(("empty", "empty2"), _plain(lambda: as_node(0))),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions, **_: build.squeeze(x, dimensions),
    "transpose": lambda x, permutation, **_: permute(x, permutation),
    "rev": lambda x, dimensions, **_: composites.flipped(x, dimensions),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "stack": lambda *parts, axis, **_: composites.stacked(parts, axis),
    "concatenate": lambda *parts, dimension, **_: build.concatenate(parts, dimension),
    "tile": lambda x, reps, **_: composites.tiled(x, reps),
    "pad": _pad,
    **{f"reduce_{op}": _reduction(op) for op in get_args(build.Reduction)},
    **{f"cum{op}": _cumulative(op) for op in get_args(build.Reduction)},
    "reduce_and": _reduction("min", only_truths=True),
    "reduce_or": _reduction("max", only_truths=True),
    "argmax": lambda x, axes, **_: composites.position_of("max", x, axes[0]),
    "argmin": lambda x, axes, **_: composites.position_of("min", x, axes[0]),
    "sort": _sort,
    "top_k": _top_k,
    **indexing.RULES,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_reduce_window, "sum"),
    "reduce_window_max": partial(_reduce_window, "max"),
    "reduce_window_min": partial(_reduce_window, "min"),
    "select_and_scatter_add": _pool_gradient,
}
