"""Products, layers and other operations of several nodes, written once for every importer."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import build
from numtoolkit._graph.build import Axes, contract, reduce, reshape, squeeze
from numtoolkit._graph.nodes import Node, Operand, apply, as_node, broadcast, walk
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._graph.structure import extent, is_held_by, is_typed_as, is_within

Labels = Sequence[Hashable]
# How a window moves along an axis: its stride, the padding at both ends, and its dilation.
Sweep = tuple[int, Sequence[int], int]
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by the libraries' names for the approximations
_ARGUMENT = "@argument"


def product(a: Node, a_labels: Labels, b: Node, b_labels: Labels, result: Labels) -> Node:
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
    return product(a, range(a.ndim), b, labels, [*batch, *free])


def matmul(a: Node, b: Node) -> Node:
    """As `np.matmul`."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not (..., M, K) and (..., K, N)")
    rows, columns = ["m"][: a.ndim - 1], ["n"][: b.ndim - 1]
    batch = [range(2 - x.ndim, 0) for x in (a, b)]
    result = [*max(batch, key=len), *rows, *columns]
    return product(a, [*batch[0], *rows, "k"], b, [*batch[1], "k", *columns], result)


def einsum(subscripts: str, *operands: Node) -> Node:
    """Return `np.einsum`, as products of two operands in the order that NumPy finds cheapest."""
    shapes = (np.broadcast_to(0.0, x.shape) for x in operands)
    (_, *steps), report = np.einsum_path(subscripts, *shapes, optimize=("greedy", 1 << 62))
    # Its first line has the subscripts in full: with the result, and letters for an ellipsis.
    given, result = report.split()[2].split("->")
    terms = list(map(_without_repeats, operands, given.split(",")))
    for step in steps:
        joined = [terms.pop(place) for place in sorted(step, reverse=True)]
        while len(joined) > 1:
            a, b = joined.pop(), joined.pop()
            needed = result + "".join(labels for _, labels in terms + joined)
            kept = "".join(label for label in dict.fromkeys(needed) if label in a[1] + b[1])
            joined.append((product(*a, *b, kept), kept))
        terms += joined
    ((x, labels),) = terms
    x = reduce("sum", x, [axis for axis, label in enumerate(labels) if label not in result])
    return build.arranged(x, labels, result)


def _without_repeats(x: Node, labels: str) -> tuple[Node, str]:
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            diagonal = build.gather(x, build.positions(x.shape[axis], first, x.ndim), axis)
            return _without_repeats(squeeze(diagonal, axis), labels[:axis] + labels[axis + 1 :])
    return x, labels


def times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def gemm(ab: Node, bias: Node | None, alpha: float, beta: float) -> Node:
    return times(ab, alpha) + times(bias, beta) if bias and beta else times(ab, alpha)


def sum_of(op: str, x: Node, axes: Axes, keep: bool) -> Node:
    return reduce("sum", apply(op, x), axes, keep)


def mean(x: Node, axes: Axes = None, keep: bool = True) -> Node:
    return reduce("sum", x, axes, keep) / math.prod(x.shape[a] for a in build.axes_of(x, axes))


def variance(x: Node, axes: Axes = None, keep: bool = True, correction: float = 0) -> Node:
    count = math.prod(x.shape[axis] for axis in build.axes_of(x, axes))
    squares = reduce("sum", apply("square", x - mean(x, axes)), axes, keep)
    return squares / max(count - correction, 0)


def per_channel(x: Node, scale: Node | None = None, bias: Node | None = None) -> Node:
    x = x if scale is None else x * build.along(scale, 1, x.ndim)
    return x if bias is None else x + build.along(bias, 1, x.ndim)


def normalised(x: Node, axes: Axes, eps: float, centred: bool = True) -> list[Node]:
    """Return `x` normalised, its mean, and the reciprocal of its deviation."""
    centre = mean(x, axes)
    x = x - centre if centred else x
    inverse = apply("rsqrt", mean(apply("square", x), axes) + eps)
    return [x * inverse, centre, inverse]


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


def softmax_gradient(grad: Node, y: Node, axis: int, *_: Any) -> Node:
    return y * (grad - reduce("sum", grad * y, axis))


def log_softmax_gradient(grad: Node, y: Node, axis: int, *_: Any) -> Node:
    return grad - apply("exp", y) * reduce("sum", broadcast(grad, y.shape), axis)


def triangle(x: Node, diagonal: int, lower: bool) -> Node:
    rows, columns = build.positions(x.shape[-2], 0, 2), build.positions(x.shape[-1], 1, 2)
    return apply("where", columns <= rows + diagonal if lower else columns >= rows + diagonal, x, 0)


def dilated(x: Node, axis: int, gap: int, fill: Operand = 0.0) -> Node:
    """With `gap` fillers between neighbours."""
    if not gap or not x.shape[axis]:
        return x
    spaced = build.pad(build.unsqueeze(x, axis + 1), axis + 1, 0, gap, fill)
    merged = reshape(spaced, build.with_length(x.shape, axis, x.shape[axis] * (gap + 1)))
    return build.pad(merged, axis, 0, -gap)


def convolution(x: Node, weight: Node, sweeps: Sequence[Sweep], groups: int) -> Node:
    """`x` is (batch, channels, ...) and `weight` is (filters, channels / groups, ...)."""
    x = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    grouped = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    places, taps = ([(role, axis) for axis in range(len(sweeps))] for role in ("place", "tap"))
    paired = [label for pair in zip(places, taps, strict=True) for label in pair]
    for axis, (_, (before, after), _) in enumerate(sweeps, 3):
        x = build.pad(x, axis, before, after)
    for place, (stride, _, dilation) in enumerate(sweeps):
        # The axis becomes two: the window, and the tap within it.
        axis, size = 3 + 2 * place, weight.shape[2 + place]
        starts = np.arange(0, x.shape[axis] - dilation * (size - 1), stride)
        x = build.take(x, starts[:, None] + dilation * np.arange(size), axis)
    out = product(x, [*"bgc", *paired], grouped, [*"gfc", *taps], [*"bgf", *places])
    return reshape(out, (out.shape[0], weight.shape[0], *out.shape[3:]))


def transposed_convolution(x: Node, weight: Node, sweeps: Sequence[Sweep], groups: int) -> Node:
    """`weight` is (channels, filters / groups, ...), and the padding is cut from the result."""
    channels, filters, *sizes = weight.shape
    weight = build.transpose(reshape(weight, (groups, channels // groups, filters, *sizes)), 1, 2)
    weight, full = reshape(weight, (groups * filters, channels // groups, *sizes)), []
    for axis, (stride, ends, dilation) in enumerate(sweeps, 2):
        x, weight = dilated(x, axis, stride - 1), flipped(weight, axis)
        full.append((1, [dilation * (weight.shape[axis] - 1) - n for n in ends], dilation))
    return convolution(x, weight, full, groups)


def truth(x: Operand) -> Node:
    """1 where `x` is not zero."""
    return apply("not", apply("not", x))


def converted(x: Node, old: Format, new: Format) -> Node:
    """A change of type. One that loses nothing, or only what float32 always may, is no step."""
    if new.holds(old) or (new is FLOAT32 and old is not FLOAT64):
        return x
    if new.is_bool:
        return truth(x)
    if new.is_integer and old is FLOAT32 and 2**old.precision < max(map(abs, extent(x))) < math.inf:
        x = rounded(x, old)  # a long integer has lost its last digits on the way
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


def scanned(op: build.Reduction, x: Node, axis: int, reverse: bool) -> Node:
    turned = [axis] if reverse else []
    return flipped(build.scan(op, flipped(x, turned), axis), turned)


def split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    ends = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [build.sliced(x, axis, slice(*part)) for part in ends]


def flattened(x: Node, start: int = 0) -> Node:
    """Return `x` with its axes from `start` on as one."""
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:])))


def stacked(parts: Sequence[Node], axis: int) -> Node:
    return build.concatenate([build.unsqueeze(part, axis) for part in parts], axis)


def repeated(x: Node, axis: int, times: int) -> Node:
    """As `np.repeat`."""
    apart = build.unsqueeze(x, axis + 1)
    spread = broadcast(apart, build.with_length(apart.shape, axis + 1, times))
    return reshape(spread, build.with_length(x.shape, axis, x.shape[axis] * times))


def tiled(x: Node, repeats: Sequence[int]) -> Node:
    """As `np.tile`."""
    pairs = list(itertools.zip_longest(repeats[::-1], x.shape[::-1], fillvalue=1))[::-1]
    apart = reshape(x, [n for _, length in pairs for n in (1, length)])
    spread = broadcast(apart, [n for pair in pairs for n in pair])
    return reshape(spread, [count * length for count, length in pairs])


def nan_first(x: Node, descending: bool = True) -> Node:
    """Return the keys for an argsort of floats in which NaN comes first, ahead even of infinity."""
    keys = apply("maximum", -x if descending else x, FLOAT64.lowest)
    return apply("where", apply("same", x, x), keys, -math.inf)


def ordered(
    x: Node, axis: int, count: int | None, falling: bool, ties: build.Ties, has_nan: bool = True
) -> list[Node]:
    """Return the first `count` values in order, and their positions. NaN is the largest."""
    if not x.ndim:
        return [x, as_node(0)]
    keys = x if not falling else nan_first(x) if has_nan else -x
    order = build.argsort(keys, axis, count, ties)
    return [build.gather(x, order, axis), order]


def position_of(
    op: str, x: Node, axis: int | None = None, keep: bool = False, ties: build.Ties = "any"
) -> Node:
    """Of the "max" or "min". NaN beats every number."""
    if axis is None or not x.ndim:
        return reshape(position_of(op, flattened(x), 0), (1,) * x.ndim if keep else ())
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
