"""ONNX's operators as nodes. `node.py` says how a rule is called."""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._files.onnx_tensor import dtype_of
from numtoolkit._floats.formats import BOOL, FLOAT32, INT64, Format, format_of
from numtoolkit._graph import build, composites, indexing
from numtoolkit._graph.indexing import Pool, cut_to, scattered, sliding, wrapped
from numtoolkit._graph.nodes import Node, Operand, apply, broadcast, constant, permute
from numtoolkit._graph.structure import number_in
from numtoolkit._importers.elementwise import COMMON, Rule, renamed
from numtoolkit._importers.onnx.node import Tensor

Types = Sequence[Format]
Ints = Sequence[int]

MAY_WRAP = {"Add", "Sub", "Mul", "Div", "Abs", "Neg", "Pow", "CumSum", "MatMul", "Einsum"}
MAY_WRAP |= {"ScatterElements", "ScatterND"}
_EXPONENT_ROUNDINGS = {"up": "toward_positive", "down": "toward_zero", "nearest": "nearest_away"}
_SCATTERS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _folded(op: str, *parts: Node) -> Node:
    return functools.reduce(partial(apply, op), parts)


def _quotient(a: Node, b: Operand, types: Types) -> Node:
    return composites.truncated_quotient(a, b) if types[0].is_integer else a / b


def _test(name: str, *operands: Node) -> Tensor:
    return Tensor(COMMON[name](*operands), BOOL)


def _is_infinite(x: Node, detect_positive: int = 1, detect_negative: int = 1) -> Tensor:
    is_top, is_bottom = apply("same", x, math.inf), apply("same", x, -math.inf)
    return Tensor(is_top * detect_positive + is_bottom * detect_negative, BOOL)


def _power(x: Node, y: Node, types: Types) -> Node:
    exponent = number_in(y)
    if types[0].is_integer and (types[1].is_integer or exponent in range(64)):
        return _integer_power(x, y)
    result = composites.power(x, y if exponent is None else exponent)
    result = broadcast(result, np.broadcast_shapes(x.shape, y.shape))
    return apply("trunc", result) if types[0].is_integer else result


def _integer_power(x: Node, exponent: Node) -> Node:
    """Return the power by repeated squaring, which is exact where `pow` may round."""
    # Beyond 63 only 0, 1 and -1 do not overflow, and for them only the parity matters.
    bits = apply("minimum", apply("abs", exponent), 62 + apply("mod", exponent, 2))
    result: Operand = 1
    for _ in range(6):
        result = result * apply("where", apply("mod", bits, 2), x, 1)
        bits = apply("floor_div", bits, 2)
        x = x * apply("where", bits, x, 1)  # a square that is not needed may be huge
    return apply("where", exponent < 0, composites.truncated_quotient(1, result), result)


def _clip(x: Node, min: Any = None, max: Any = None, *, types: Types) -> Node:
    # A missing limit is the type's own, but a kernel may clip a narrow type in float32.
    if not (fmt := types[0]).is_integer and fmt.holds(FLOAT32):
        min, max = fmt.lowest if min is None else min, fmt.largest if max is None else max
    return composites.clipped(x, min, max)


def _saturated(x: Node, fmt: Format) -> Node:
    return composites.clipped(x, fmt.lowest, fmt.largest)


def _cast(x: Node, like: Any = None, *, types: Types, saturate: int = 1, **named: Any) -> Tensor:
    new = types[1] if like else format_of(dtype_of(named["to"]))
    if new.dtype.itemsize == 1 and not new.is_integer and (saturate or not new.has_nan):
        x = _saturated(x, new)
    if not new.has_zero:
        mode = _EXPONENT_ROUNDINGS[named.get("round_mode", "up")]
        return Tensor(Node("convert", (x,), x.shape, mode, format=new), new)
    if new.is_integer and new.bits == 4 and not types[0].is_integer:
        return Tensor(apply("rint", x), new)  # beyond its range, the result is undefined
    return Tensor(composites.converted(x, types[0], new), new)


def _per_block(x: Node, given: Node, axis: int = 1, block_size: int = 0, **_: Any) -> Node:
    """Return a scale or a zero point, laid out against the tensor."""
    if given.size == 1:
        return build.reshape(given, ())
    if block_size:
        return build.take(given, np.arange(x.shape[axis]) // block_size, axis)
    return build.along(given, axis, x.ndim)


def _quantise(x: Node, scale: Node, zero: Any = None, *, types: Types, **named: Any) -> Tensor:
    to = types[2] if zero else format_of(dtype_of(named.get("output_dtype") or 2))
    scaled = composites.held(x / _per_block(x, scale, **named), types[1])
    if not to.is_integer:
        scaled = _saturated(scaled, to) if named.get("saturate", 1) else scaled
        return Tensor(build.cast(scaled, to), to)
    shifted = apply("rint", scaled) + (_per_block(x, zero, **named) if zero else 0)
    return Tensor(_saturated(shifted, to), to)


def _dequantise(x: Node, scale: Node, zero: Any = None, *, types: Types, **named: Any) -> Tensor:
    to = format_of(dtype_of(code)) if (code := named.get("output_dtype")) else types[1]
    centred = x - _per_block(x, zero, **named) if zero else x
    return Tensor(centred * _per_block(x, scale, **named), to)


def _reduction(combine: Rule, is_whole: bool = True) -> Rule:
    """`is_whole` says whether integers combine to an integer."""

    def rule(
        x: Node, axes: Ints = (), *, types: Types, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        result = combine(x, axes or (() if noop_with_empty_axes else None), bool(keepdims))
        if types[0].is_integer and not x.size:  # the largest of nothing is the lowest
            return _saturated(result, types[0])
        return apply("trunc", result) if types[0].is_integer and not is_whole else result

    return rule


def _mean(x: Node, axes: Ints = (), *, types: Types, **named: Any) -> Node:
    total = _reduction(partial(build.reduce, "sum"))(x, axes, types=types, **named)
    return _quotient(total, x.size // max(total.size, 1), types)


def _position(
    op: str, x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    x = composites.flipped(x, axis) if select_last_index else x
    found = composites.position_of(op, x, axis, bool(keepdims), "first")
    return Tensor(x.shape[axis] - 1 - found if select_last_index else found, INT64)


def _top(x: Node, k: int, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Any]:
    ties: build.Ties = "first" if sorted else "unordered"
    values, order = composites.ordered(x, axis, k, bool(largest), ties, has_nan=False)
    return [values, Tensor(order, INT64)]


def _running_sum(x: Node, axis: int, exclusive: int = 0, reverse: int = 0) -> Node:
    if exclusive:
        x = build.pad(x, axis, -1, 1) if reverse else build.pad(x, axis, 1, -1)
    return composites.scanned("sum", x, axis, bool(reverse))


def _constant(**named: Any) -> Tensor:
    ((name, value),) = named.items()
    dtype = None if name == "value" else np.float32 if "float" in name else np.int64
    return Tensor.constant(np.asarray(value, dtype))


def _filled(shape: Ints, value: Any = None) -> Tensor:
    value = np.float32(0) if value is None else value
    return Tensor(broadcast(float(value.item()), shape), format_of(value.dtype))


def _range(start: float, limit: float, delta: float) -> Node:
    count = max(math.ceil((limit - start) / delta), 0)
    if count < 2 or (float(start).is_integer() and float(delta).is_integer()):
        return build.positions(count) * delta + start
    # ONNX defines it by a loop, whose roundings add up.
    return build.scan("sum", build.pad(broadcast(delta, (count - 1,)), 0, 1, 0, start), 0)


def _reshape(x: Node, shape: Ints, allowzero: int = 0) -> Node:
    return build.reshape(x, [n if n or allowzero else x.shape[a] for a, n in enumerate(shape)])


def _flattened(x: Node, axis: int = 1) -> Node:
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _unsqueeze(x: Node, axes: Ints = ()) -> Node:
    return build.reshape(x, np.expand_dims(np.broadcast_to(False, x.shape), axes).shape)


def _slice(x: Node, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Node:
    cuts = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in cuts:
        x = build.sliced(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


def _split(x: Node, split: Ints = (), *, outputs: int, axis: int = 0) -> list[Node]:
    return composites.split(x, split or [-(-x.shape[axis] // outputs)] * outputs, axis)


def _pad(x: Node, pads: Ints, value: float = 0, axes: Ints = (), mode: str = "constant") -> Node:
    axes = axes or range(x.ndim)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = composites.padded(x, axis, (before, after), mode, value)
    return x


def _gather_elements(x: Node, index: Node, axis: int = 0) -> Node:
    return build.gather(cut_to(x, index.shape, axis % x.ndim), wrapped(index, x.shape[axis]), axis)


def _scatter(x: Node, index: Node, updates: Node, axis: int = 0, reduction: str = "none") -> Node:
    return scattered(x, wrapped(index, x.shape[axis]), updates, axis, _SCATTERS[reduction])


def _coordinates(index: Node, batch_dims: int = 0) -> list[Node]:
    batch = [build.positions(index.shape[a], a, index.ndim - 1) for a in range(batch_dims)]
    return batch + [build.take(index, np.array(n), -1) for n in range(index.shape[-1])]


def _depth_to_space(x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (batch, _, height, width), n = x.shape, blocksize
    x = build.reshape(x, (batch, *((n, n, -1) if mode == "DCR" else (-1, n, n)), height, width))
    x = permute(x, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return build.reshape(x, (batch, -1, height * n, width * n))


def _dropout(x: Node, ratio: Any = None, training_mode: int = 0, *, opset: int) -> Any:
    if training_mode:
        raise ValueError("it is random")
    return [x, Tensor(broadcast(1, x.shape), BOOL)] if opset >= 12 else x  # which defines the mask


def _gemm(a: Node, b: Node, c: Any = None, alpha: float = 1, beta: float = 1, **named: Any) -> Node:
    a = build.transpose(a) if named.get("transA") else a
    b = build.transpose(b) if named.get("transB") else b
    return composites.gemm(composites.matmul(a, b), c, alpha, beta)


def _integer_product(a: Node, b: Node, a_zero: Any = None, b_zero: Any = None) -> Tensor:
    a = a - (build.unsqueeze(a_zero, -1) if a_zero.ndim == 1 else a_zero) if a_zero else a
    return Tensor(composites.matmul(a, b - b_zero if b_zero else b), format_of(np.dtype(np.int32)))


def _along_rows(code: Rule, since: float = 13) -> Rule:
    """Before the opset `since`, a softmax runs over its axis and all later ones."""

    def rule(*operands: Node, opset: int, **named: int) -> Node:
        if opset >= since:
            return code(*operands, named.get("axis", -1))
        rows = (_flattened(x, named.get("axis", 1)) for x in operands)
        return build.reshape(code(*rows, 1), operands[0].shape)

    return rule


def _sweeps(x: Node, sizes: Ints, auto_pad: str = "", **named: Any) -> list[composites.Sweep]:
    rank = len(sizes)
    strides, dilations = (named.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = named.get("pads", [0] * 2 * rank), named.get("output_padding", [0] * rank)
    ends = [(pads[axis], pads[rank + axis] - extra[axis]) for axis in range(rank)]
    for axis, length in enumerate(x.shape[2:] if auto_pad.startswith("SAME") else ()):
        total = max(dilations[axis] * (sizes[axis] - 1) - (length - 1) % strides[axis], 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        ends[axis] = before, total - before
    return list(zip(strides, ends, dilations, strict=True))


def _convolution(x: Node, weight: Node, bias: Any = None, group: int = 1, **named: Any) -> Node:
    out = composites.convolution(x, weight, _sweeps(x, weight.shape[2:], **named), group)
    return composites.per_channel(out, bias=bias)


def _transposed(x: Node, weight: Node, bias: Any = None, group: int = 1, **named: Any) -> Any:
    if named.get("output_shape") or named.get("auto_pad", "").startswith("SAME"):
        return NotImplemented
    out = composites.transposed_convolution(x, weight, _sweeps(x, weight.shape[2:], **named), group)
    return composites.per_channel(out, bias=bias)


def _pool(op: str, x: Node, kernel_shape: Ints, ceil_mode: int = 0, **named: Any) -> Node:
    axes = zip(x.shape[2:], kernel_shape, _sweeps(x, kernel_shape, **named), strict=True)
    pool = Pool(x, [sliding(*one, bool(ceil_mode)) for one in axes])
    return pool.mean(named.get("count_include_pad", 0)) if op == "mean" else pool.reduced("max")


def _layer_norm(
    centred: bool, x: Node, scale: Node, bias: Any = None, *, types: Types, **named: Any
) -> list[Any]:
    axes = range(named.get("axis", -1) % x.ndim, x.ndim)
    out, mean, inverse = composites.normalised(x, axes, named.get("epsilon", 1e-5), centred)
    out = out * scale + bias if bias else out * scale
    statistics = (mean, inverse) if centred else (inverse,)
    return [Tensor(out, types[1]), *(Tensor(one, FLOAT32) for one in statistics)]


def _skip_norm(
    centred: bool, x: Node, skip: Node, scale: Node, *rest: Any, types: Types, **named: Any
) -> list[Any]:
    """ONNX Runtime's, which first adds a residual and a bias."""
    shift, bias, *_ = (*rest, None, None) if centred else (None, *rest, None)
    x = composites.held(x + skip + bias if bias else x + skip, types[0])
    out, mean, inverse = composites.normalised(x, -1, named.get("epsilon", 1e-12), centred)
    out = out * scale + shift if shift else out * scale
    return [out, Tensor(mean, FLOAT32), Tensor(inverse, FLOAT32), x]


def _instance_norm(x: Node, scale: Node, bias: Node, epsilon: float = 1e-5) -> Node:
    return composites.per_channel(
        composites.normalised(x, range(2, x.ndim), epsilon)[0], scale, bias
    )


def _batch_norm(x: Node, *weights: Node, epsilon: float = 1e-5, training_mode: int = 0) -> Any:
    if training_mode:
        return NotImplemented
    # Before opset 9, each may have every axis but the batch's.
    shape = (-1, *weights[0].shape[1:], *[1] * (x.ndim - 1 - weights[0].ndim))
    scale, bias, mean, variance = (build.reshape(weight, shape) for weight in weights)
    return composites.batch_norm(x, scale, bias, mean, variance, epsilon)


_SOURCES: dict[str, Rule] = {
    "half_pixel": lambda i, scale, old: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old: (i + 0.5) / scale - 0.5 if i[1:].size else i,
    "asymmetric": lambda i, scale, old: i / scale,
    "align_corners": lambda i, scale, old: i * (old - 1) / max(len(i) - 1, 1),
}
_NEAREST: dict[str, Rule] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    x: Node, roi: Any = None, scales: Any = (), sizes: Ints = (), *, types: Types, **named: Any
) -> Any:
    mode = named.get("mode", "nearest")
    source = _SOURCES.get(named.get("coordinate_transformation_mode", "half_pixel"))
    is_stretched = named.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    # ONNX does not say how an interpolated integer is rounded.
    is_known = mode == "nearest" or (mode == "linear" and not types[0].is_integer)
    if named.get("antialias") or not (is_known and source and is_stretched and (scales or sizes)):
        return NotImplemented
    rounding = _NEAREST[named.get("nearest_mode", "round_prefer_floor")]
    for place, axis in enumerate(named.get("axes", range(x.ndim))):
        old = x.shape[axis]
        scale = sizes[place] / old if sizes else scales[place]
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


_SAME_NAME = (
    *("Add", "Sub", "Mul", "Abs", "Neg", "Sign", "Floor", "Ceil", "Reciprocal", "Sqrt", "Erf"),
    *("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Relu", "And", "Or", "Xor", "Sin", "Cos", "Tan"),
    *("Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
)
_TESTS = {"Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge", "Equal": "eq"}

RULES: dict[str, Rule] = {
    **{name: COMMON[name.lower()] for name in _SAME_NAME},
    **renamed(Not="not", Round="rint"),
    **{name: partial(_test, test) for name, test in (*_TESTS.items(), ("IsNaN", "isnan"))},
    "IsInf": _is_infinite,
    "Div": _quotient,
    "Sum": partial(_folded, "add"),
    "Max": partial(_folded, "maximum"),
    "Min": partial(_folded, "minimum"),
    "Mean": lambda *parts: _folded("add", *parts) / len(parts),
    "Mod": lambda a, b, fmod=0: COMMON["fmod" if fmod else "remainder"](a, b),
    "Pow": _power,
    "Clip": _clip,
    "Softplus": lambda x: apply("relu", x) + apply("log1p", apply("exp", -apply("abs", x))),
    "Gelu": lambda x, approximate="none": apply(composites.GELUS[approximate], x),
    "BiasGelu": lambda *parts: apply("gelu", _folded("add", *parts)),
    "FastGelu": lambda x, bias=None: apply("gelu_tanh", x + bias if bias else x),
    "QuickGelu": lambda x, alpha=1.702: x * apply("sigmoid", x * alpha),
    "Where": lambda condition, a, b, types: Tensor(apply("where", condition, a, b), types[1]),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "ReduceSum": _reduction(partial(build.reduce, "sum")),
    "ReduceProd": _reduction(partial(build.reduce, "prod")),
    "ReduceMax": _reduction(partial(build.reduce, "max")),
    "ReduceMin": _reduction(partial(build.reduce, "min")),
    "ReduceMean": _mean,
    "ReduceLogSumExp": _reduction(composites.logsumexp, is_whole=False),
    "ReduceL1": _reduction(partial(composites.sum_of, "abs")),
    "ReduceSumSquare": _reduction(partial(composites.sum_of, "square")),
    "ReduceL2": _reduction(lambda *how: apply("sqrt", composites.sum_of("square", *how)), False),
    "ArgMax": partial(_position, "max"),
    "ArgMin": partial(_position, "min"),
    "TopK": _top,
    "CumSum": _running_sum,
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Shape": lambda x, start=0, end=None: Tensor.constant(np.array(x.shape[start:end], np.int64)),
    "Size": lambda x: Tensor.constant(np.array(x.size, np.int64)),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Reshape": _reshape,
    "Flatten": _flattened,
    "Squeeze": lambda x, axes=(): build.squeeze(x, axes or None),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=(): permute(x, perm or range(x.ndim)[::-1]),
    "Expand": lambda x, shape: broadcast(x, np.broadcast_shapes(x.shape, shape)),
    "Tile": composites.tiled,
    "Concat": lambda *parts, axis: build.concatenate(parts, axis),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Trilu": lambda x, k=0, upper=1: composites.triangle(x, k, lower=not upper),
    "DepthToSpace": _depth_to_space,
    "Gather": lambda x, index, axis=0: build.take(x, wrapped(index, x.shape[axis]), axis),
    "GatherElements": _gather_elements,
    "GatherND": lambda x, index, batch_dims=0: indexing.indexed(x, _coordinates(index, batch_dims)),
    "ScatterElements": _scatter,
    "ScatterND": lambda x, index, updates, reduction="none": indexing.assigned(
        x, _coordinates(index), updates, _SCATTERS[reduction]
    ),
    "MatMul": composites.matmul,
    "MatMulInteger": _integer_product,
    "Gemm": _gemm,
    "Einsum": lambda *operands, equation: composites.einsum(equation, *operands),
    "Softmax": _along_rows(composites.softmax),
    "LogSoftmax": _along_rows(composites.log_softmax),
    # ONNX Runtime's gradients say by their names which meaning `axis` has.
    "SoftmaxGrad": _along_rows(composites.softmax_gradient, since=math.inf),
    "SoftmaxGrad_13": _along_rows(composites.softmax_gradient, since=0),
    "LogSoftmaxGrad": _along_rows(composites.log_softmax_gradient, since=math.inf),
    "LogSoftmaxGrad_13": _along_rows(composites.log_softmax_gradient, since=0),
    "Conv": _convolution,
    "ConvTranspose": _transposed,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "mean"),
    "GlobalMaxPool": lambda x: build.reduce("max", x, range(2, x.ndim)),
    "GlobalAveragePool": lambda x: composites.mean(x, range(2, x.ndim)),
    "LayerNormalization": partial(_layer_norm, True),
    "RMSNormalization": partial(_layer_norm, False),
    "SimplifiedLayerNormalization": partial(_layer_norm, False),
    "SkipLayerNormalization": partial(_skip_norm, True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "Resize": _resize,
}
