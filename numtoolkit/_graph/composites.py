"""Operations that take several nodes, written once for every importer."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import build
from numtoolkit._graph.build import Axes, contract, reduce, reshape, squeeze
from numtoolkit._graph.nodes import Node, Operand, apply, as_node, broadcast, walk
from numtoolkit._graph.primitives import ELEMENTWISE, JOINS
from numtoolkit._graph.structure import is_held_by, is_typed_as, is_within

Labels = Sequence[Hashable]
_ARGUMENT = "@argument"


def einsum(a: Node, a_labels: Labels, b: Node, b_labels: Labels, result: Labels) -> Node:
    """A product of two operands, with a label for each axis. None repeats within an operand."""
    summed = [label for label in dict.fromkeys([*a_labels, *b_labels]) if label not in result]
    joint = [*result, *summed]
    a, b = build.arranged(a, a_labels, joint), build.arranged(b, b_labels, joint)
    axes = range(len(result), len(joint))
    return squeeze(contract(a, b, axes), axes) if summed else a * b


def dot_general(a: Node, b: Node, paired: Mapping[int, int], batch: Sequence[int] = ()) -> Node:
    """Return a product that sums over each axis of `b` and its pair in `a`, but for `batch`."""
    labels = [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in (*range(a.ndim), *labels) if label not in paired.values()]
    return einsum(a, range(a.ndim), b, labels, [*batch, *free])


def matmul(a: Node, b: Node) -> Node:
    """As `np.matmul`."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not (..., M, K) and (..., K, N)")
    rows, columns = ["m"][: a.ndim - 1], ["n"][: b.ndim - 1]
    batch = [range(2 - x.ndim, 0) for x in (a, b)]
    result = [*max(batch, key=len), *rows, *columns]
    return einsum(a, [*batch[0], *rows, "k"], b, [*batch[1], "k", *columns], result)


def mean(x: Node, axes: Axes = None, keep: bool = True) -> Node:
    return reduce("sum", x, axes, keep) / math.prod(x.shape[a] for a in build.axes_of(x, axes))


def variance(x: Node, axes: Axes = None, keep: bool = True, correction: float = 0) -> Node:
    count = math.prod(x.shape[axis] for axis in build.axes_of(x, axes))
    squares = reduce("sum", apply("square", x - mean(x, axes)), axes, keep)
    return squares / max(count - correction, 0)


def batch_norm(
    x: Node, scale: Node | None, bias: Node | None, mean: Node, variance: Node, eps: float
) -> Node:
    """With stored statistics. Kernels fold the mean into the bias, and so lose digits near it."""
    factor = apply("rsqrt", variance + eps)
    factor = factor if scale is None else factor * scale
    return x * factor + (-(mean * factor) if bias is None else bias - mean * factor)


def power(x: Operand, exponent: Operand) -> Node:
    """`pow`, by the plainer steps that kernels use for the usual exponents."""
    if isinstance(exponent, Node):
        return apply("pow", x, exponent)
    if exponent in (-1, -2):
        return 1 / power(x, -exponent)
    op = {1: "copy", 2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
    return apply("pow", x, exponent) if op is None else apply(op, x)


def softmax(x: Node, axis: Axes, guarded: bool = False) -> Node:
    """A row that is masked throughout gives NaN, or zeros if `guarded`."""
    top = reduce("max", x, axis)
    weights = apply("exp", x - (apply("finite", top) if guarded else top))
    total = reduce("sum", weights, axis)
    return weights / (nonzero(total) if guarded else total)


def nonzero(total: Node) -> Node:
    """A divisor, with 1 for 0."""
    return apply("where", apply("same", total, 0), 1, total)


def log_softmax(x: Node, axis: Axes) -> Node:
    shifted = x - reduce("max", x, axis)
    return shifted - apply("log", reduce("sum", apply("exp", shifted), axis))


def logsumexp(x: Node, axes: Axes, keep: bool = True) -> Node:
    top = apply("finite", reduce("max", x, axes))
    result = top + apply("log", reduce("sum", apply("exp", x - top), axes))
    return result if keep else squeeze(result, axes)


def triangle(x: Node, diagonal: int, lower: bool) -> Node:
    rows, columns = build.positions(x.shape[-2], 0, 2), build.positions(x.shape[-1], 1, 2)
    return apply("where", columns <= rows + diagonal if lower else columns >= rows + diagonal, x, 0)


def wrapped(index: Node, length: int) -> Node:
    """Return an index in which negative numbers count from the end."""
    is_positive = is_within(index, 0, math.inf)
    return index if is_positive else apply("where", index < 0, index + length, index)


def _flat_index(x: Node, indices: Sequence[Node]) -> tuple[Node, Node]:
    flat = wrapped(indices[0], x.shape[0])
    for index, length in zip(indices[1:], x.shape[1:], strict=False):
        flat = flat * length + wrapped(index, length)
    return reshape(x, (math.prod(x.shape[: len(indices)]), *x.shape[len(indices) :])), flat


def pick(x: Node, indices: Sequence[Node]) -> Node:
    """`x[i, j, ...]`, for indices into the leading axes that broadcast together."""
    return build.take(*_flat_index(x, indices), 0)


def put_along(x: Node, index: Node, values: Operand, axis: int, op: str | None) -> Node:
    """`x` with values sent along `axis`: combined by a reduction, or else the last one written."""
    axis, length = axis % x.ndim, x.shape[axis]
    if op is not None:
        return apply(JOINS[op], x, build.scatter(op, values, index, axis, length))  # type: ignore[arg-type]
    if not index.size:
        return x
    order = build.positions(index.shape[axis], axis, x.ndim)
    writer = build.scatter("max", order, index, axis, length)
    sent = broadcast(values, build.with_length(x.shape, axis, index.shape[axis]))
    return apply("where", writer < 0, x, build.gather(sent, apply("maximum", writer, 0), axis))


def put(x: Node, indices: Sequence[Node], values: Operand, op: str | None = None) -> Node:
    """`x[i, j, ...] = values`, or `+=` and its like, with indices as for `pick`."""
    rows, flat = _flat_index(x, indices)
    sent = reshape(broadcast(values, (*flat.shape, *rows.shape[1:])), (flat.size, *rows.shape[1:]))
    index = build.along(reshape(flat, (flat.size,)), 0, rows.ndim)
    return reshape(put_along(rows, index, sent, 0, op), x.shape)


def dilated(x: Node, axis: int, gap: int, fill: Operand = 0.0) -> Node:
    """With `gap` fillers between neighbours."""
    if not gap or not x.shape[axis]:
        return x
    spaced = build.pad(build.unsqueeze(x, axis + 1), axis + 1, 0, gap, fill)
    merged = reshape(spaced, build.with_length(x.shape, axis, x.shape[axis] * (gap + 1)))
    return build.pad(merged, axis, 0, -gap)


def convolution(
    x: Node,
    weight: Node,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    groups: int = 1,
) -> Node:
    """`x` is (batch, channels, ...) and `weight` is (filters, channels / groups, ...)."""
    sizes, spatial = weight.shape[2:], range(weight.ndim - 2)
    x = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    grouped = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    places, taps = ([(role, axis) for axis in spatial] for role in ("place", "tap"))
    paired = [label for pair in zip(places, taps, strict=True) for label in pair]
    for axis, (before, after) in enumerate(padding, 3):
        x = build.pad(x, axis, before, after)
    for place, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        axis = 3 + 2 * place  # which becomes two: the window, and the tap within it
        starts = np.arange(0, x.shape[axis] - dilation * (size - 1), stride)
        x = build.take(x, starts[:, None] + dilation * np.arange(size), axis)
    out = einsum(x, [*"bgc", *paired], grouped, [*"gfc", *taps], [*"bgf", *places])
    return reshape(out, (out.shape[0], weight.shape[0], *out.shape[3:]))


def transposed_convolution(
    x: Node,
    weight: Node,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    groups: int = 1,
) -> Node:
    """`weight` is (channels, filters / groups, ...), and `padding` is cut from the result."""
    channels, filters, *sizes = weight.shape
    weight = build.transpose(reshape(weight, (groups, channels // groups, filters, *sizes)), 1, 2)
    weight = reshape(weight, (groups * filters, channels // groups, *sizes))
    for axis, stride in enumerate(strides, 2):
        x, weight = dilated(x, axis, stride - 1), build.sliced(weight, axis, slice(None, None, -1))
    reaches = (dilation * (size - 1) for size, dilation in zip(sizes, dilations, strict=True))
    full = [(n - before, n - after) for n, (before, after) in zip(reaches, padding, strict=True)]
    return convolution(x, weight, [1] * len(sizes), full, dilations, groups)


def truth(x: Operand) -> Node:
    """1 where `x` is not zero."""
    return apply("not", apply("not", x))


def converted(x: Node, old: Format, new: Format) -> Node:
    """A change of type. One that loses nothing, or only what float32 always may, is no step."""
    if new.holds(old) or (new is FLOAT32 and old is not FLOAT64):
        return x
    if new.is_bool:
        return truth(x)
    # A copy may have changed its sign, and so have left an integer's range.
    fits = is_typed_as(x, new) and (not new.is_integer or is_within(x, new.lowest, new.largest))
    return x if fits else build.cast(x, new)


def rounded(x: Operand, fmt: Format) -> Node:
    """Return `x` exactly as `fmt` holds it, where `converted` only lets a kernel round.

    This is for a scalar that is stored in a tensor, and for an operand that a comparison promotes.
    Floats round to nearest and may overflow. Integers truncate and wrap.
    """
    x = as_node(x)
    if x.kind in ("permute", "reshape"):
        return x.but(args=(rounded(x.args[0], fmt),))
    if x.kind == "number":
        store = Store(fmt, "toward_zero", "wrap") if fmt.is_integer else Store(fmt)
        value = np.trunc(x.value) if fmt.precision > 53 else store.round(np.asarray(x.value))
        return x.but(value=float(value))
    if fmt is FLOAT64 or is_held_by(x, fmt):
        return x
    return Node("convert", (x,), x.shape, format=fmt)


def held(x: Node, fmt: Format) -> Node:
    """The result of a library's operation, which gives it in `fmt`."""
    is_narrow = not fmt.is_integer and fmt.precision < FLOAT32.precision
    return build.cast(x, fmt) if is_narrow and not is_typed_as(x, fmt) else x


def truncated_remainder(a: Operand, b: Operand) -> Node:
    """C's `fmod`, which has the sign of `a`."""
    return apply("mul", apply("sign", a), apply("mod", apply("abs", a), apply("abs", b)))


def truncated_quotient(a: Operand, b: Operand) -> Node:
    size = apply("floor_div", apply("abs", a), apply("abs", b))
    return apply("where", apply("xor", apply("less", a, 0), apply("less", b, 0)), -size, size)


def skipping_nan(op: str, a: Node, b: Node) -> Node:
    """A "maximum" or "minimum" that gives NaN only if both operands are."""
    either = apply("where", apply("same", b, b), apply(op, a, b), a)
    return apply("where", apply("same", a, a), either, b)


def clipped(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def any_of(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return reduce("sum", truth(x), axes, keep) > 0


def all_of(x: Node, axes: Axes = None, keep: bool = False) -> Node:
    return reduce("sum", apply("not", x), axes, keep) < 1


def padded(x: Node, axis: int, ends: Sequence[int], mode: Any, fill: Operand = 0.0) -> Node:
    """Return what `np.pad` does along one axis, in a mode that computes nothing."""
    if mode == "constant":
        return build.pad(x, axis, ends[0], ends[1], fill)
    return build.take(x, np.pad(np.arange(x.shape[axis]), ends, mode), axis) if any(ends) else x


def flipped(x: Node, axes: Axes) -> Node:
    for axis in build.axes_of(x, axes):
        x = build.sliced(x, axis, slice(None, None, -1))
    return x


def stacked(parts: Sequence[Node], axis: int) -> Node:
    return build.concatenate([build.unsqueeze(part, axis) for part in parts], axis)


def repeated(x: Node, axis: int, times: int) -> Node:
    """As `np.repeat`."""
    apart = build.unsqueeze(x, axis + 1)
    spread = broadcast(apart, build.with_length(apart.shape, axis + 1, times))
    return reshape(spread, build.with_length(x.shape, axis, x.shape[axis] * times))


def tiled(x: Node, repeats: Sequence[int]) -> Node:
    """As `np.tile`, with a count for every axis."""
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    apart = reshape(x, [n for length in shape for n in (1, length)])
    pairs = list(zip(repeats, shape, strict=True))
    spread = broadcast(apart, [n for pair in pairs for n in pair])
    return reshape(spread, [count * length for count, length in pairs])


def nan_first(x: Node, descending: bool = True) -> Node:
    """Return the keys for an argsort of floats in which NaN comes first, ahead even of infinity."""
    keys = apply("maximum", -x if descending else x, FLOAT64.lowest)
    return apply("where", apply("same", x, x), keys, -math.inf)


def position_of(
    op: str, x: Node, axis: int | None = None, keep: bool = False, ties: build.Ties = "any"
) -> Node:
    """Of the "max" or "min". NaN beats every number."""
    if axis is None or not x.ndim:
        return reshape(position_of(op, reshape(x, (x.size,)), 0), (1,) * x.ndim if keep else ())
    first = build.argsort(nan_first(x, op == "max"), axis, 1, ties)
    return first if keep else squeeze(first, axis)


def derivative(op: str, x: Node) -> Node:
    """The derivative of an activation, marked so that a search can put another's in its place."""
    x = Node("map", (x,), x.shape, "copy", name=_ARGUMENT)
    if op == "silu":  # as kernels write it, so that its terms can be left out
        gate = apply("sigmoid", x)
        found = gate * (1 + x * (1 - gate))
    else:
        found = ELEMENTWISE[op].derivatives[0](apply, apply(op, x), x)
    return Node("map", (broadcast(found, x.shape),), x.shape, "copy", name=op)


def argument_of(marked: Node) -> Node:
    """Return the `x` that `derivative` was given."""
    inner = walk([marked], stop=lambda node: node.name == _ARGUMENT)
    return next(node.args[0] for node in inner if node.name == _ARGUMENT)
