"""NumPy's and SciPy's ufuncs and functions as nodes, by their names.

A rule has NumPy's parameters. Those in `OPERANDS` arrive as nodes, those in `STORED` as nodes
of the result's type, and those in `SEQUENCES` as lists. A call that does not fit its rule, or gets
NotImplemented, is left to NumPy.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._floats.formats import Format
from numtoolkit._graph import build, composites
from numtoolkit._graph.composites import einsum, flattened, truth
from numtoolkit._graph.indexing import wrapped
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast
from numtoolkit._graph.structure import extent, unviewed
from numtoolkit._importers import elementwise
from numtoolkit._importers.elementwise import COMMON, Rule, renamed, unless_zero
from numtoolkit._importers.tracing import Tracing

MAY_WRAP = (
    *("add", "subtract", "multiply", "negative", "absolute", "square", "power", "left_shift"),
    *("invert", "matmul", "vecdot", "dot", "vdot", "inner", "outer", "einsum", "tensordot", "diff"),
    *("sum", "prod", "cumsum", "cumprod"),
)
DIVISIONS = ("floor_divide", "remainder", "fmod")
_ON_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "right_shift")
# The least constant with which each can take a number of 32 bits past 53.
_LENGTHENING = {"multiply": 2**21, "left_shift": 21, "power": 2}
OPERANDS = ("a", "b", "x", "y", "condition", "indices", "a_min", "a_max", "min", "max")
STORED = ("fill_value", "constant_values", "initial")
SEQUENCES = ("arrays", "operands")


def _einsum(subscripts: Any, *operands: Node, optimize: Any = False, dtype: Any = None) -> Any:
    return einsum(subscripts, *operands) if isinstance(subscripts, str) else NotImplemented


def _tensordot(a: Node, b: Node, axes: Any = 2) -> Node:
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    pairs = zip(np.ravel(ours).tolist(), np.ravel(theirs).tolist(), strict=True)
    paired = {j % b.ndim: i % a.ndim for i, j in pairs}
    if any(b.shape[j] != a.shape[i] for j, i in paired.items()):
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match along the summed axes")
    return composites.dot_general(a, b, paired)


def _dot(a: Node, b: Node) -> Node:
    return _tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


def ufunc(tracing: Tracing, name: str, operands: Sequence[Node], fmt: Format) -> Any:
    """Return a result before it wraps, or NotImplemented if float64 would lose its low bits."""
    if fmt.is_bool:
        return UFUNCS[{"invert": "logical_not", "add": "logical_or"}.get(name, name)](*operands)
    if name == "reciprocal":
        return NotImplemented
    rule = partial(elementwise.shifted_left, fmt=fmt) if name == "left_shift" else UFUNCS[name]
    result = rule(*operands)
    if fmt.precision > 53 and name in (*MAY_WRAP, *DIVISIONS, *_ON_BITS):
        constants = (x for x in operands if unviewed(x).kind in ("number", "constant"))
        largest = max((abs(end) for x in constants for end in extent(x)), default=0)
        if largest >= 2**53 or (
            largest >= _LENGTHENING.get(name, np.inf)
            and (abs(tracing.values(result)) >= 2**53).any()
        ):
            return NotImplemented
    return unless_zero(operands[1], result, 0) if name in DIVISIONS else result


def _logaddexp(a: Node, b: Node) -> Node:
    gap = apply("where", apply("same", a, b), 0, -apply("abs", a - b))
    return apply("add", apply("maximum", a, b), apply("log1p", apply("exp", gap)))


UFUNCS: dict[str, Rule] = {
    **COMMON,
    **renamed(subtract="sub", multiply="mul", divide="div", negative="neg", absolute="abs"),
    **renamed(fabs="abs", square="square", rint="rint", expit="sigmoid", equal="same"),
    **renamed(left_shift="shift_left", right_shift="shift_right"),
    **{"less": COMMON["lt"], "less_equal": COMMON["le"], "not_equal": COMMON["ne"]},
    **{"greater": COMMON["gt"], "greater_equal": COMMON["ge"]},
    **{"isfinite": COMMON["is_finite"], "invert": COMMON["bitwise_not"]},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("power", "float_power"), COMMON["pow"]),
    "maximum": elementwise.maximum,
    "logaddexp": _logaddexp,
    "ndtr": lambda x: 0.5 * apply("erfc", x * -math.sqrt(0.5)),
    "log_expit": lambda x: -_logaddexp(as_node(0), -x),
    "logit": lambda x: apply("log", x / (1 - x)),
    "xlogy": lambda a, b: apply("where", apply("same", a, 0), 0, a * apply("log", b)),
    "matmul": composites.matmul,
    "vecdot": lambda a, b: build.squeeze(build.contract(a, b, -1), -1),
}
# The ufuncs whose `reduce`, `accumulate` and `at` are known.
COMBINATIONS: dict[str, Any] = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
}


def _along(combine: Rule) -> Rule:
    return lambda a, axis=None, *, keepdims=False: combine(a, axis, keepdims)


def _total(combine: Rule) -> Rule:
    return lambda a, axis=None, dtype=None, *, keepdims=False: combine(a, axis, keepdims)


def _extreme(op: build.Reduction) -> Rule:
    def rule(a: Node, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Node:
        found = build.reduce(op, a, axis, keepdims)
        return found if initial is None else apply(f"{op}imum", found, initial)

    return rule


def _flat(a: Node, axis: int | None) -> tuple[Node, int]:
    return (flattened(a), 0) if axis is None else (a, axis)


def _spread(finish: Rule) -> Rule:
    return lambda a, axis=None, dtype=None, *, ddof=0, keepdims=False: finish(
        composites.variance(a, axis, keepdims, ddof)
    )


def _norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = len(build.axes_of(x, axis)) == 1
    if ord in (None, "fro") or (ord == 2 and is_vector):
        return apply("sqrt", composites.sum_of("square", x, axis, keepdims))
    if ord in (1, math.inf) and is_vector:
        return build.reduce("sum" if ord == 1 else "max", apply("abs", x), axis, keepdims)
    return NotImplemented


def _order(a: Node, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Node:
    is_stable = stable or kind in ("stable", "mergesort")
    return build.argsort(*_flat(a, axis), None, "first" if is_stable else "any")


def _sorted(a: Node, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Node:
    a, axis = _flat(a, axis)
    return build.gather(a, build.argsort(a, axis), axis)


def _picked(pick: Rule, a: Node, indices: Node, axis: int | None) -> Any:
    a, axis = _flat(a, axis)
    return pick(a, wrapped(indices, a.shape[axis]), axis)


def _repeat(a: Node, repeats: Any, axis: int | None = None) -> Node:
    a, axis = _flat(a, axis)
    if np.ndim(repeats):
        return build.take(a, np.arange(a.shape[axis]).repeat(repeats), axis)
    return composites.repeated(a, axis % a.ndim, int(repeats))


def _pad(a: Node, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    is_plain = mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    if not is_plain or as_node(constant_values).ndim:
        return NotImplemented
    for axis, ends in enumerate(np.broadcast_to(pad_width, (a.ndim, 2)).tolist()):
        a = composites.padded(a, axis, ends, mode, constant_values)
    return a


def _roll(a: Node, shift: Any, axis: Any = None) -> Node:
    if axis is None:
        return build.reshape(_roll(flattened(a), np.sum(shift), 0), a.shape)
    for by, along in np.broadcast(shift, axis):
        a = build.take(a, np.roll(np.arange(a.shape[along]), by), along)
    return a


def _diff(a: Node, n: int = 1, axis: int = -1) -> Node:
    for _ in range(n):
        a = build.sliced(a, axis, slice(1, None)) - build.sliced(a, axis, slice(-1))
    return a


def _at_least(ndim: int, arrays: Sequence[Node]) -> list[Node]:
    return [broadcast(a, (1,) * (ndim - a.ndim) + a.shape) for a in arrays]


def _filled(value: float) -> Rule:
    return lambda a, dtype=None, *, shape=None: broadcast(
        value, np.broadcast_shapes(a.shape if shape is None else shape)
    )


# The result has the type that NumPy gives for arrays of one element.
COMPUTING: dict[str, Rule] = {
    "sum": _total(partial(build.reduce, "sum")),
    "prod": _total(partial(build.reduce, "prod")),
    **dict.fromkeys(("max", "amax"), _extreme("max")),
    **dict.fromkeys(("min", "amin"), _extreme("min")),
    "mean": _total(composites.mean),
    "var": _spread(lambda variance: variance),
    "std": _spread(COMMON["sqrt"]),
    "norm": _norm,
    "any": _along(composites.any_of),
    "all": _along(composites.all_of),
    "count_nonzero": _along(lambda a, *how: build.reduce("sum", truth(a), *how)),
    "argmax": _along(partial(composites.position_of, "max")),
    "argmin": _along(partial(composites.position_of, "min")),
    "cumsum": lambda a, axis=None, dtype=None: build.scan("sum", *_flat(a, axis)),
    "cumprod": lambda a, axis=None, dtype=None: build.scan("prod", *_flat(a, axis)),
    "softmax": lambda x, axis=None: composites.softmax(x, axis),
    "log_softmax": lambda x, axis=None: composites.log_softmax(x, axis),
    "logsumexp": _along(composites.logsumexp),
    "argsort": _order,
    "where": lambda condition, x, y: apply("where", condition, x, y),
    "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: composites.clipped(
        a, a_min or min, a_max or max
    ),
    "isneginf": lambda x: apply("same", x, -math.inf),
    "isposinf": lambda x: apply("same", x, math.inf),
    **dict.fromkeys(
        ("round", "around"), lambda a, decimals=0: NotImplemented if decimals else apply("rint", a)
    ),
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0),
    "vdot": lambda a, b: _dot(flattened(a), flattened(b)),
    "outer": lambda a, b: build.reshape(a, (a.size, 1)) * build.reshape(b, (1, b.size)),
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
    "vstack": lambda arrays: build.concatenate(_at_least(2, arrays), 0),
    "hstack": lambda arrays: build.concatenate(_at_least(1, arrays), int(arrays[0].ndim > 1)),
    "repeat": _repeat,
    "tile": lambda a, reps: composites.tiled(a, np.ravel(reps).tolist()),
    "pad": _pad,
    "roll": _roll,
    "diff": _diff,
    "tril": lambda a, k=0: composites.triangle(a, k, lower=True),
    "triu": lambda a, k=0: composites.triangle(a, k, lower=False),
    **dict.fromkeys(("zeros_like", "empty_like"), _filled(0)),
    "ones_like": _filled(1),
    "full_like": lambda a, fill_value, dtype=None: broadcast(fill_value, a.shape),
    "full": lambda shape, fill_value, dtype=None: broadcast(fill_value, np.broadcast_shapes(shape)),
}
