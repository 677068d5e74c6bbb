"""NumPy's and SciPy's ufuncs and functions as nodes, by their names.

A rule has NumPy's parameters. Those in `OPERANDS` arrive as nodes, those in `STORED` as nodes
of the result's type, and those in `SEQUENCES` as lists. A call that does not fit its rule, or gets
NotImplemented, is left to NumPy.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numtoolkit._graph import build, composites
from numtoolkit._graph.composites import truth
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast, permute
from numtoolkit._graph.structure import number_in
from numtoolkit._importers.numpy_calls import products

Rule = Callable[..., Any]
OPERANDS = ("a", "b", "x", "y", "condition", "indices", "a_min", "a_max", "min", "max")
STORED = ("fill_value", "constant_values", "initial")
SEQUENCES = ("arrays", "operands")


def _not(x: Node) -> Node:
    return apply("not", x)


def _maximum(a: Node, b: Node) -> Node:
    if 0 in (number_in(a), number_in(b)):
        return broadcast(
            apply("relu", b if number_in(a) == 0 else a), np.broadcast_shapes(a.shape, b.shape)
        )
    return apply("maximum", a, b)


def _logaddexp(a: Node, b: Node) -> Node:
    gap = apply("where", apply("same", a, b), 0, -apply("abs", a - b))
    return apply("add", apply("maximum", a, b), apply("log1p", apply("exp", gap)))


_SAME_NAME = (
    *("add", "square", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan"),
    *("sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "erf"),
    *("arctan2", "erfc", "erfinv", "floor", "ceil", "trunc", "rint", "sign", "minimum", "less"),
    "less_equal",
)
_STEPS = {
    **{name: name for name in _SAME_NAME},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "equal": "same"},
    **{"absolute": "abs", "fabs": "abs", "remainder": "mod", "floor_divide": "floor_div"},
    **{"left_shift": "shift_left", "right_shift": "shift_right", "logical_not": "not"},
    "expit": "sigmoid",
}
UFUNCS: dict[str, Rule] = {
    **{name: partial(apply, step) for name, step in _STEPS.items()},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("power", "float_power"), lambda a, b: composites.power(a, number_in(b) or b)),
    "maximum": _maximum,
    "fmax": partial(composites.skipping_nan, "maximum"),
    "fmin": partial(composites.skipping_nan, "minimum"),
    "reciprocal": lambda x: 1 / x,
    "fmod": composites.truncated_remainder,
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "hypot": composites.hypotenuse,
    "logaddexp": _logaddexp,
    "ndtr": lambda x: 0.5 * apply("erfc", x * -math.sqrt(0.5)),
    "log_expit": lambda x: -_logaddexp(as_node(0), -x),
    "logit": lambda x: apply("log", x / (1 - x)),
    "xlogy": lambda a, b: apply("where", apply("same", a, 0), 0, a * apply("log", b)),
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "not_equal": lambda a, b: _not(apply("same", a, b)),
    "isnan": lambda x: _not(apply("same", x, x)),
    "isinf": lambda x: apply("same", apply("abs", x), math.inf),
    "isfinite": lambda x: apply("same", apply("finite", x), x),
    "logical_and": lambda a, b: apply("and", truth(a), truth(b)),
    "logical_or": lambda a, b: apply("or", truth(a), truth(b)),
    "logical_xor": lambda a, b: apply("xor", truth(a), truth(b)),
    "invert": lambda x: -1 - x,
    "matmul": composites.matmul,
    "vecdot": lambda a, b: build.squeeze(build.contract(a, b, -1), -1),
}
# The ufuncs whose `reduce`, `accumulate` and `at` are known.
COMBINATIONS: dict[str, build.Reduction] = {
    **{"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
}


def _total(step: build.Reduction) -> Rule:
    return lambda a, axis=None, dtype=None, *, keepdims=False: build.reduce(step, a, axis, keepdims)


def _extreme(step: build.Reduction) -> Rule:
    def rule(a: Node, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Node:
        found = build.reduce(step, a, axis, keepdims)
        return found if initial is None else apply(f"{step}imum", found, initial)

    return rule


def _flat(a: Node, axis: int | None) -> tuple[Node, int]:
    return (build.reshape(a, (a.size,)), 0) if axis is None else (a, axis)


def _variance(
    a: Node, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Node:
    return composites.variance(a, axis, keepdims, ddof)


def _deviation(
    a: Node, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Node:
    return apply("sqrt", composites.variance(a, axis, keepdims, ddof))


def _norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = len(build.axes_of(x, axis)) == 1
    if ord in (None, "fro") or (ord == 2 and is_vector):
        return apply("sqrt", build.reduce("sum", apply("square", x), axis, keepdims))
    if ord in (1, math.inf) and is_vector:
        return build.reduce("sum" if ord == 1 else "max", apply("abs", x), axis, keepdims)
    return NotImplemented


def _clip(
    a: Node, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    for step, end in (("maximum", a_min or min), ("minimum", a_max or max)):
        a = a if end is None else apply(step, a, end)
    return a


def _order(a: Node, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Node:
    is_stable = stable or kind in ("stable", "mergesort")
    return build.argsort(*_flat(a, axis), None, "first" if is_stable else "any")


def _sorted(a: Node, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Node:
    a, axis = _flat(a, axis)
    return build.gather(a, build.argsort(a, axis), axis)


def _picked(pick: Rule, a: Node, indices: Node, axis: int | None) -> Any:
    a, axis = _flat(a, axis)
    return pick(a, composites.wrapped(indices, a.shape[axis]), axis)


def _repeat(a: Node, repeats: Any, axis: int | None = None) -> Node:
    a, axis = _flat(a, axis)
    axis %= a.ndim
    if np.ndim(repeats):
        return build.take(a, np.arange(a.shape[axis]).repeat(repeats), axis)
    apart = build.unsqueeze(a, axis + 1)
    spread = broadcast(apart, build.with_length(apart.shape, axis + 1, int(repeats)))
    return build.reshape(spread, build.with_length(a.shape, axis, a.shape[axis] * int(repeats)))


def _pad(a: Node, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    is_plain = mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    if not is_plain or as_node(constant_values).ndim:
        return NotImplemented
    for axis, ends in enumerate(np.broadcast_to(pad_width, (a.ndim, 2)).tolist()):
        if mode == "constant":
            a = build.pad(a, axis, ends[0], ends[1], constant_values)
        elif any(ends):
            a = build.take(a, np.pad(np.arange(a.shape[axis]), ends, mode), axis)
    return a


def _roll(a: Node, shift: Any, axis: Any = None) -> Node:
    if axis is None:
        return build.reshape(_roll(build.reshape(a, (a.size,)), np.sum(shift), 0), a.shape)
    for by, along in np.broadcast(shift, axis):
        a = build.take(a, np.roll(np.arange(a.shape[along]), by), along)
    return a


def _diff(a: Node, n: int = 1, axis: int = -1) -> Node:
    for _ in range(n):
        a = build.sliced(a, axis, slice(1, None)) - build.sliced(a, axis, slice(-1))
    return a


def _at_least(ndim: int, a: Node) -> Node:
    return broadcast(a, (1,) * (ndim - a.ndim) + a.shape)


def _windows(x: Node, window_shape: Any, axis: Any = None) -> Node:
    axes = (
        range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    )
    for size, along in zip(np.atleast_1d(window_shape), axes, strict=True):
        x = build.take(x, np.arange(x.shape[along] - size + 1)[:, None] + np.arange(size), along)
        x = permute(x, [*(other for other in range(x.ndim) if other != along + 1), along + 1])
    return x


def _filled(value: float) -> Rule:
    return lambda a, dtype=None, *, shape=None: broadcast(
        value, _shape(a.shape if shape is None else shape)
    )


def _shape(given: int | Sequence[int]) -> Sequence[int]:
    return np.broadcast_shapes(given)


# The result has the type that NumPy gives for arrays of one element.
COMPUTING: dict[str, Rule] = {
    "sum": _total("sum"),
    "prod": _total("prod"),
    **dict.fromkeys(("max", "amax"), _extreme("max")),
    **dict.fromkeys(("min", "amin"), _extreme("min")),
    "mean": lambda a, axis=None, dtype=None, *, keepdims=False: composites.mean(a, axis, keepdims),
    "var": _variance,
    "std": _deviation,
    "norm": _norm,
    "any": lambda a, axis=None, *, keepdims=False: (
        build.reduce("sum", truth(a), axis, keepdims) > 0
    ),
    "all": lambda a, axis=None, *, keepdims=False: build.reduce("sum", _not(a), axis, keepdims) < 1,
    "count_nonzero": lambda a, axis=None, *, keepdims=False: build.reduce(
        "sum", truth(a), axis, keepdims
    ),
    "argmax": lambda a, axis=None, *, keepdims=False: composites.position_of(
        "max", a, axis, keepdims
    ),
    "argmin": lambda a, axis=None, *, keepdims=False: composites.position_of(
        "min", a, axis, keepdims
    ),
    "cumsum": lambda a, axis=None, dtype=None: build.scan("sum", *_flat(a, axis)),
    "cumprod": lambda a, axis=None, dtype=None: build.scan("prod", *_flat(a, axis)),
    "softmax": lambda x, axis=None: composites.softmax(x, axis),
    "log_softmax": lambda x, axis=None: composites.log_softmax(x, axis),
    "logsumexp": lambda a, axis=None, *, keepdims=False: composites.logsumexp(a, axis, keepdims),
    "argsort": _order,
    "where": lambda condition, x, y: apply("where", condition, x, y),
    "clip": _clip,
    "isneginf": lambda x: apply("same", x, -math.inf),
    "isposinf": lambda x: apply("same", x, math.inf),
    **dict.fromkeys(
        ("round", "around"), lambda a, decimals=0: NotImplemented if decimals else apply("rint", a)
    ),
    **products.RULES,
}
# The result has the type of `dtype`, or else of the values that were given.
MOVING: dict[str, Rule] = {
    "sort": _sorted,
    "partition": lambda a, kth, axis=-1: _sorted(a, axis),
    "take": lambda a, indices, axis=None: _picked(build.take, a, indices, axis),
    "take_along_axis": lambda a, indices, axis=-1: _picked(build.gather, a, indices, axis),
    "concatenate": lambda arrays, axis=0, *, dtype=None: build.concatenate(
        [_flat(a, axis)[0] for a in arrays], axis or 0
    ),
    "stack": lambda arrays, axis=0, *, dtype=None: composites.stacked(arrays, axis),
    "vstack": lambda arrays: build.concatenate([_at_least(2, a) for a in arrays], 0),
    "hstack": lambda arrays: build.concatenate(
        [_at_least(1, a) for a in arrays], int(arrays[0].ndim > 1)
    ),
    "repeat": _repeat,
    "tile": lambda a, reps: composites.tiled(
        a, [1] * (a.ndim - np.size(reps)) + np.ravel(reps).tolist()
    ),
    "pad": _pad,
    "roll": _roll,
    "diff": _diff,
    "tril": lambda a, k=0: composites.triangle(a, k, lower=True),
    "triu": lambda a, k=0: composites.triangle(a, k, lower=False),
    "broadcast_to": lambda a, shape, subok=False: broadcast(a, _shape(shape)),
    "sliding_window_view": _windows,
    **dict.fromkeys(("zeros_like", "empty_like"), _filled(0)),
    "ones_like": _filled(1),
    "full_like": lambda a, fill_value, dtype=None: broadcast(fill_value, a.shape),
    "full": lambda shape, fill_value, dtype=None: broadcast(fill_value, _shape(shape)),
}
