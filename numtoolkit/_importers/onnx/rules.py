"""ONNX's elementwise operators, casts and reductions, as stages."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._files.onnx_tensor import dtype_of
from numtoolkit._floats.formats import FLOAT32, Format, format_of
from numtoolkit._importers.onnx.node import Node, Rule, Tensor, wrapping
from numtoolkit._program import build, composites
from numtoolkit._program.stages import Operand, Stage, apply, broadcast
from numtoolkit._program.structure import number_in

BOOL, INT64 = format_of(np.dtype(bool)), format_of(np.dtype(np.int64))


def _step(name: str) -> Rule:
    return lambda node: apply(name, *node.stages)


def _folded(name: str) -> Rule:
    return lambda node: functools.reduce(partial(apply, name), node.stages)


def _quotient(node: Node, a: Stage, b: Operand) -> Stage:
    return composites.truncated_quotient(a, b) if node.format().is_integer else a / b


def _test(code: Callable[..., Stage]) -> Rule:
    return lambda node: Tensor(code(*node.stages), BOOL)


def _power(node: Node) -> Stage:
    x, exponent, is_integer = node[0], number_in(node[1]), node.format().is_integer
    if is_integer and (node.format(1).is_integer or exponent in range(64)):
        return _integer_power(x, node[1])
    result = composites.power(x, node[1] if exponent is None else exponent)
    result = broadcast(result, np.broadcast_shapes(x.shape, node[1].shape))
    return apply("trunc", result) if is_integer else result


def _integer_power(x: Stage, exponent: Stage) -> Stage:
    """Return the power by repeated squaring, which is exact where `pow` may round."""
    # Beyond 63 only 0, 1 and -1 do not overflow, and for them only the parity matters.
    bits = apply("minimum", apply("abs", exponent), 62 + apply("mod", exponent, 2))
    result: Operand = 1
    for _ in range(6):
        result = result * apply("where", apply("mod", bits, 2), x, 1)
        bits = apply("floor_div", bits, 2)
        x = apply("square", apply("where", bits, x, 1))  # a square that is not needed may be huge
    return apply("where", exponent < 0, composites.truncated_quotient(1, result), result)


def _clip(node: Node) -> Stage:
    x, fmt = node[0], node.format()
    # A missing limit is the type's own, but a kernel may clip a narrow type in float32.
    is_wide = not fmt.is_integer and fmt.holds(FLOAT32)
    limits = (("min", "maximum", fmt.lowest), ("max", "minimum", fmt.largest))
    for position, (name, step, default) in enumerate(limits, 1):
        limit = node.optional(position) or node.get(name, default if is_wide else None)
        x = x if limit is None else apply(step, x, limit)
    return x


def _saturated(x: Stage, fmt: Format) -> Stage:
    return apply("minimum", apply("maximum", x, fmt.lowest), fmt.largest)


def _cast(node: Node, to: Format) -> Any:
    x = node[0]
    if to.name in ("int4", "uint4") or "e8m0" in to.name:  # which have rules of their own
        return NotImplemented
    if to.dtype.itemsize == 1 and not to.is_integer and (node.get("saturate", 1) or not to.has_nan):
        x = _saturated(x, to)
    return Tensor(composites.converted(x, node.format(), to), to)


def _per_block(node: Node, position: int) -> Operand:
    """A scale or a zero point, laid out against the tensor."""
    x, given, axis = node[0], node.optional(position), node.get("axis", 1)
    if given is None or given.size == 1:
        return 0 if given is None else build.reshape(given, ())
    if size := node.get("block_size"):
        return build.take(given, np.arange(x.shape[axis]) // size, axis)
    return build.along(given, axis, x.ndim)


def _quantise(node: Node) -> Tensor:
    to = node.format(2) if node.optional(2) else format_of(dtype_of(node.get("output_dtype") or 2))
    scaled = composites.held(node[0] / _per_block(node, 1), node.format(1))
    if not to.is_integer:
        return Tensor(
            build.cast(_saturated(scaled, to) if node.get("saturate", 1) else scaled, to), to
        )
    return Tensor(_saturated(apply("rint", scaled) + _per_block(node, 2), to), to)


def _dequantise(node: Node) -> Tensor:
    to = format_of(dtype_of(code)) if (code := node.get("output_dtype")) else node.format(1)
    x = node[0] - _per_block(node, 2) if node.optional(2) else node[0]
    return Tensor(x * _per_block(node, 1), to)


def _reduction(combine: Callable[..., Stage], is_whole: bool = True) -> Rule:
    """`is_whole` says whether integers combine to an integer."""

    def rule(node: Node) -> Stage:
        axes = node.integers(1, "axes") or (() if node.get("noop_with_empty_axes") else None)
        result = combine(node[0], axes, bool(node.get("keepdims", 1)))
        return apply("trunc", result) if node.format().is_integer and not is_whole else result

    return rule


def _mean(node: Node) -> Stage:
    total = _reduction(partial(build.reduce, "sum"))(node)
    return _quotient(node, total, node[0].size // max(total.size, 1))


def _position(step: str, node: Node) -> Tensor:
    x, axis, is_last = node[0], node.get("axis", 0), node.get("select_last_index")
    x = composites.flipped(x, axis) if is_last else x
    found = composites.position_of(step, x, axis, bool(node.get("keepdims", 1)), "first")
    return Tensor(x.shape[axis] - 1 - found if is_last else found, INT64)


def _top(node: Node) -> list[Any]:
    x, axis, (count,) = node[0], node.get("axis", -1), node.integers(1, "k")
    ties: build.Ties = "first" if node.get("sorted", 1) else "unordered"
    order = build.rank(-x if node.get("largest", 1) else x, axis, count, ties)
    return [build.gather(x, order, axis), Tensor(order, INT64)]


def _running_sum(node: Node) -> Stage:
    (axis,), turned = node.integers(1), node.get("reverse")
    x = composites.flipped(node[0], axis) if turned else node[0]
    x = build.scan("sum", build.pad(x, axis, 1, -1) if node.get("exclusive") else x, axis)
    return composites.flipped(x, axis) if turned else x


def _with_bias(step: str) -> Rule:
    return lambda node: apply(step, functools.reduce(partial(apply, "add"), node.stages))


_SAME_NAME = ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")
_STEPS = {
    **{n: n.lower() for n in (*_SAME_NAME, "Erf", "Sigmoid", "Relu", "Floor", "Ceil", "Sign")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name.lower() for name in ("Not", "And", "Or", "Xor")},
    "Round": "rint",
    "Log1p": "log1p",
    "Expm1": "expm1",
}

RULES: dict[str, Rule] = {
    **{name: _step(step) for name, step in _STEPS.items()},
    **{n: wrapping(_step(n.lower())) for n in ("Add", "Sub", "Mul", "Abs", "Neg")},
    "Div": wrapping(lambda node: _quotient(node, node[0], node[1])),
    "Sum": _folded("add"),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Mean": lambda node: _folded("add")(node) / len(node.inputs),
    "Mod": lambda node: (
        composites.truncated_remainder(*node.stages) if node.get("fmod") else _step("mod")(node)
    ),
    "Reciprocal": lambda node: 1 / node[0],
    "Pow": wrapping(_power),
    "Clip": _clip,
    "Softplus": lambda node: (
        apply("relu", node[0]) + apply("log1p", apply("exp", -apply("abs", node[0])))
    ),
    "Gelu": lambda node: apply(
        "gelu_tanh" if node.get("approximate") == "tanh" else "gelu", node[0]
    ),
    "BiasGelu": _with_bias("gelu"),
    "FastGelu": _with_bias("gelu_tanh"),
    "QuickGelu": lambda node: node[0] * apply("sigmoid", node[0] * node.get("alpha", 1.702)),
    "Where": lambda node: Tensor(apply("where", *node.stages), node.format(1)),
    "Equal": _test(partial(apply, "same")),
    "Less": _test(lambda a, b: a < b),
    "LessOrEqual": _test(lambda a, b: a <= b),
    "Greater": _test(lambda a, b: a > b),
    "GreaterOrEqual": _test(lambda a, b: a >= b),
    "IsNaN": _test(lambda x: apply("not", apply("same", x, x))),
    "IsInf": lambda node: Tensor(
        apply("same", node[0], math.inf) * node.get("detect_positive", 1)
        + apply("same", node[0], -math.inf) * node.get("detect_negative", 1),
        BOOL,
    ),
    "Cast": lambda node: _cast(node, format_of(dtype_of(node.get("to")))),
    "CastLike": lambda node: _cast(node, node.format(1)),
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "ReduceSum": _reduction(partial(build.reduce, "sum")),
    "ReduceProd": _reduction(partial(build.reduce, "prod")),
    "ReduceMax": _reduction(partial(build.reduce, "max")),
    "ReduceMin": _reduction(partial(build.reduce, "min")),
    "ReduceMean": _mean,
    "ReduceLogSumExp": _reduction(composites.logsumexp, is_whole=False),
    "ReduceL1": _reduction(lambda x, *how: build.reduce("sum", apply("abs", x), *how)),
    "ReduceSumSquare": _reduction(lambda x, *how: build.reduce("sum", apply("square", x), *how)),
    "ReduceL2": _reduction(
        lambda x, *how: apply("sqrt", build.reduce("sum", apply("square", x), *how)), is_whole=False
    ),
    "ArgMax": partial(_position, "max"),
    "ArgMin": partial(_position, "min"),
    "TopK": _top,
    "CumSum": wrapping(_running_sum),
}
