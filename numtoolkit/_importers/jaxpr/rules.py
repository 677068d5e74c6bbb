"""JAX's primitives as nodes.

A rule takes the operands, the equation's parameters, and the operands' `types`. It may return
NotImplemented, to leave the primitive to JAX.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, get_args

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format, format_of
from numtoolkit._graph import build, composites
from numtoolkit._graph.build import arranged
from numtoolkit._graph.composites import flattened
from numtoolkit._graph.indexing import Pool, assigned, put_along, sliding, spliced, unpooled
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast, compact, permute
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.structure import clamped, extent, is_within, number_in
from numtoolkit._importers import elementwise
from numtoolkit._importers.elementwise import COMMON, Rule, renamed, unless_zero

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
    if -math.inf in (number_in(a), number_in(b)):
        return a if number_in(b) == -math.inf else b
    return apply("maximum", a, b) if types[0].is_integer else elementwise.maximum(a, b)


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
    return elementwise.converted(x, old, new)


def _reduce_precision(x: Node, exponent_bits: int, mantissa_bits: int, types: Types) -> Any:
    fmt = _BY_BITS.get((exponent_bits, mantissa_bits))
    return NotImplemented if fmt is None else composites.converted(x, types[0], fmt)


def _broadcast(x: Node, shape: Any, broadcast_dimensions: Any, **_: Any) -> Node:
    return arranged(x, broadcast_dimensions, range(len(shape)))


def _reshape(x: Node, new_sizes: Any, dimensions: Any = None, **_: Any) -> Node:
    return build.reshape(x if dimensions is None else permute(x, dimensions), new_sizes)


def _slice(x: Node, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Node:
    parts = zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    for axis, part in enumerate(parts):
        x = build.sliced(x, axis, slice(*part))
    return x


def _pad(x: Node, fill: Node, padding_config: Any, **_: Any) -> Node:
    for axis, (before, after, gap) in enumerate(padding_config):
        x = build.pad(composites.dilated(x, axis, gap, fill), axis, before, after, fill)
    return x


def _reduction(op: build.Reduction) -> Rule:
    return lambda x, axes, **_: build.reduce(op, x, axes, keep=False)


def _of_truths(combine: Rule) -> Rule:
    return lambda x, axes, types, **_: combine(x, axes) if types[0].is_bool else NotImplemented


def _cumulative(op: build.Reduction) -> Rule:
    return lambda x, axis, reverse, **_: composites.scanned(op, x, axis, reverse)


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
    return composites.ordered(x, axis, k, True, "any", has_nan=not types[0].is_integer)


class _Picks(NamedTuple):
    """Where each element of a gather's result, or of a scatter's updates, lies in the operand."""

    order: list[int]  # the operand's axes that appear whole, and then those that are picked from
    places: list[int]  # where the former appear
    flat: Node  # the position over the latter as one axis, clamped
    is_inside: Node | None  # None if every window is sure to be


def _picks(x: Node, indices: Node, sizes: Sequence[int], numbers: Sequence[Any]) -> _Picks:
    windows, collapsed, mapped, batched, batches = numbers
    ndim = len(windows) + indices.ndim - 1
    outer = [place for place in range(ndim) if place not in windows]
    shown = [axis for axis in range(x.ndim) if axis not in (*collapsed, *batched)]
    places = dict(zip(shown, windows, strict=True))
    kept = {axis: outer[batch] for axis, batch in zip(batched, batches, strict=True)}
    kept |= {a: p for a, p in places.items() if a not in mapped and sizes[a] == x.shape[a]}
    picked = [axis for axis in range(x.ndim) if axis not in kept]
    flat, tests = None, []
    for axis in picked:
        index, last = as_node(0), x.shape[axis] - sizes[axis]
        if axis in mapped:
            index = arranged(build.selected(indices, -1, mapped.index(axis)), outer, range(ndim))
            tests += [] if is_within(index, 0, last) else [index >= 0, index <= last]
            index = clamped(index, 0, last)
        if sizes[axis] != 1:
            index = index + build.positions(sizes[axis], places[axis], ndim)
        flat = index if flat is None else flat * x.shape[axis] + index
    is_inside = reduce(partial(apply, "and"), tests) if tests else None
    return _Picks([*kept, *picked], [*kept.values()], compact(flat or as_node(0), ndim), is_inside)


def _gather(
    x: Node, indices: Node, dimension_numbers: Any, slice_sizes: Any, mode: Any, **params: Any
) -> Node:
    order, places, flat, is_inside = _picks(x, indices, slice_sizes, dimension_numbers)
    # It picks along an axis that only the indices have, or else along one more.
    free = [place for place in range(flat.ndim) if place not in places]
    along = max(free, key=lambda place: flat.shape[place], default=flat.ndim)
    index = flat if free else build.unsqueeze(flat, -1)
    rows = arranged(flattened(permute(x, order), len(places)), [*places, along], range(index.ndim))
    result = build.squeeze(build.gather(rows, index, along), () if free else along)
    if is_inside is None or mode.name != "FILL_OR_DROP":
        return result
    return apply("where", is_inside, result, float(params["fill_value"]))


def _scatter(
    op: str | None, x: Node, indices: Node, updates: Node, dimension_numbers: Any, **params: Any
) -> Any:
    if op is None and params.get("update_jaxpr") is not None:  # `.at[...].apply`
        return NotImplemented
    windows, inserted, _, batched, _ = dimension_numbers
    lengths = (updates.shape[place] for place in windows)
    sizes = [1 if axis in (*inserted, *batched) else next(lengths) for axis in range(x.ndim)]
    order, places, flat, is_inside = _picks(x, indices, sizes, dimension_numbers)
    x = permute(x, order)
    rows = flattened(x, len(places))
    length = rows.shape[-1]
    if is_inside and params["mode"].name != "CLIP":
        # Updates that are out of range go to one more place, which is then cut off.
        rows, flat = build.pad(rows, -1, 0, 1), apply("where", is_inside, flat, length)
    free = [place for place in range(updates.ndim) if place not in places]
    index = compact(broadcast(flat, updates.shape), keep=free)
    index, sent = (flattened(permute(one, places + free), len(places)) for one in (index, updates))
    changed = build.sliced(put_along(rows, index, sent, -1, op), -1, slice(length))
    return arranged(build.reshape(changed, x.shape), order, range(x.ndim))


def _dynamic_slice(x: Node, *starts: Node, slice_sizes: Sequence[int], **_: Any) -> Node:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        last = x.shape[axis] - size
        if (first := _known(start, last)) is None:
            x = build.take(x, clamped(start, 0, last) + build.positions(size), axis)
        else:
            x = build.sliced(x, axis, slice(first, first + size))
    return x


def _dynamic_update_slice(x: Node, update: Node, *starts: Node, **_: Any) -> Node:
    axis = next((a for a in range(x.ndim) if x.shape[a] != update.shape[a]), None)
    if axis is None:
        return update
    start, size, length = starts[axis], update.shape[axis], x.shape[axis]
    band = _dynamic_slice(x, *starts, slice_sizes=build.with_length(x.shape, axis, size))
    band = _dynamic_update_slice(band, update, *starts)
    if (first := _known(start, length - size)) is not None:
        return spliced(x, band, axis, first)
    places = clamped(start, 0, length - size) + build.positions(size)
    return assigned(x, [*[None] * axis, places], band)


def _known(start: Node, last: int) -> int | None:
    found = number_in(start) if last else 0
    return None if found is None else min(max(int(found), 0), last)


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
    sweeps = zip(params["window_strides"], params["padding"], params["rhs_dilation"], strict=True)
    out = composites.convolution(x, weight, list(sweeps), groups)
    return arranged(out, dimension_numbers.out_spec, range(out.ndim))


def _pool(x: Node, window_dimensions: Any, **params: Any) -> tuple[Pool, list[int]]:
    """Return the pool, and the order of axes that puts the pooled ones last."""
    dilations = params.get("window_dilation") or [1] * x.ndim
    sweeps = zip(params["window_strides"], params["padding"], dilations, strict=True)
    windows = list(zip(window_dimensions, sweeps, strict=True))
    axes = [axis for axis, window in enumerate(windows) if window != (1, (1, (0, 0), 1))] or [0]
    order = sorted(range(x.ndim), key=axes.__contains__)
    return Pool(permute(x, order), [sliding(x.shape[a], *windows[a]) for a in axes]), order


def _reduce_window(op: build.Reduction, x: Node, **params: Any) -> Node:
    for axis, spacing in enumerate(params["base_dilation"]):
        x = composites.dilated(x, axis, spacing - 1, IDENTITY[op])
    pool, order = _pool(x, **params)
    return arranged(pool.reduced(op), order, range(x.ndim))


def _pool_gradient(grad: Node, x: Node, select_prim: Any, **params: Any) -> Node:
    pool, order = _pool(x, **params)
    chosen = pool.positions("max" if select_prim.name == "ge" else "min")
    sums = unpooled(len(pool.taps), permute(grad, order), pool.x, chosen)
    return arranged(sums, order, range(x.ndim))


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
    "integer_pow": lambda x, y, **_: composites.power(x, y),
    "cbrt": _plain(lambda x: apply("sign", x) * apply("pow", apply("abs", x), 1 / 3)),
    "one_minus_square": _plain(lambda x: (1 + x) * (1 - x)),
    "not": _not,
    "shift_left": lambda x, count, types, **_: elementwise.shifted_left(x, count, types[0]),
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
    "split": lambda x, sizes, axis, **_: composites.split(x, sizes, axis),
    "unstack": lambda x, axis, **_: [build.selected(x, axis, n) for n in range(x.shape[axis])],
    "stack": lambda *parts, axis, **_: composites.stacked(parts, axis),
    "concatenate": lambda *parts, dimension, **_: build.concatenate(parts, dimension),
    "tile": lambda x, reps, **_: composites.tiled(x, reps),
    "pad": _pad,
    **{f"reduce_{op}": _reduction(op) for op in get_args(build.Reduction)},
    **{f"cum{op}": _cumulative(op) for op in get_args(build.Reduction)},
    "reduce_and": _of_truths(composites.all_of),
    "reduce_or": _of_truths(composites.any_of),
    "argmax": lambda x, axes, **_: composites.position_of("max", x, axes[0]),
    "argmin": lambda x, axes, **_: composites.position_of("min", x, axes[0]),
    "sort": _sort,
    "top_k": _top_k,
    "gather": _gather,
    "scatter": partial(_scatter, None),
    "scatter-add": partial(_scatter, "sum"),
    "scatter-sub": lambda x, at, updates, **params: _scatter("sum", x, at, -updates, **params),
    "scatter-mul": partial(_scatter, "prod"),
    "scatter-max": partial(_scatter, "max"),
    "scatter-min": partial(_scatter, "min"),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": partial(_reduce_window, "sum"),
    "reduce_window_max": partial(_reduce_window, "max"),
    "reduce_window_min": partial(_reduce_window, "min"),
    "select_and_scatter_add": _pool_gradient,
}
