"""ATen's operators as nodes. A rule takes the operator's arguments, with nodes for tensors.

PyTorch decomposes the rest into these. A rule may return NotImplemented, to have it do so.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numtoolkit._graph import build, composites
from numtoolkit._graph.composites import position_of, truth
from numtoolkit._graph.nodes import Node, Operand, apply, as_node
from numtoolkit._importers.pytorch import indexing, layers, pools
from numtoolkit._importers.pytorch.views import VIEWS, written

Rule = Callable[..., Any]


def _times(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return apply("floor_div", a, b)
    return apply("trunc", apply("div", a, b)) if rounding_mode else apply("div", a, b)


def _divide_integers(a: Operand, b: Operand, rounding_mode: str) -> Node:
    return (
        _divide(a, b, "floor") if rounding_mode == "floor" else composites.truncated_quotient(a, b)
    )


def _integer_power(x: Operand, exponent: Operand) -> Node:
    power = composites.power(x, exponent)
    if not isinstance(exponent, Node):
        return power
    is_whole = apply("or", exponent >= 0, apply("same", apply("abs", x), 1))
    return apply("rint", apply("where", is_whole, power, 0))


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _is_zero(x: Operand) -> Node:
    return apply("not", x)


def _reduction(combine: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False: combine(x, None if dim == [] else dim, keepdim)


def _extreme(step: Any) -> Rule:
    def rule(x: Node, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Node):
            return apply(f"{step}imum", x, dim)
        value = build.reduce(step, x, dim, keepdim)
        return value if dim is None else (value, position_of(step, x, dim, keepdim))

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


def _running(step: build.Reduction, x: Node, dim: int) -> Any:
    if not x.ndim:
        return x, as_node(0)
    best, places = build.scan(step, x, dim), build.positions(x.shape[dim], dim, x.ndim)
    is_best = apply("or", apply("same", x, best), _is_zero(apply("same", x, x)))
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


_SAME_NAME = (
    *("abs", "neg", "mul", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin"),
    *("cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc", "erfinv", "sigmoid", "silu", "relu"),
    *("floor", "ceil", "trunc", "maximum", "minimum", "where"),
)
_STEPS = {
    **{name: name for name in _SAME_NAME},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{"bitwise_left_shift": "shift_left", "__lshift__": "shift_left"},
    **{"bitwise_right_shift": "shift_right", "__rshift__": "shift_right", "logical_not": "not"},
    **{"remainder": "mod", "floor_divide": "floor_div", "lt": "less", "le": "less_equal"},
    "eq": "same",
}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0}
# What an operator does if its result is an integer, or a truth value.
ON_INTEGERS: dict[str, Rule] = {
    "div": _divide_integers,
    "pow": _integer_power,
    "sign": partial(apply, "sign"),
    "sort": partial(_sort, has_nan=False),
    "topk": partial(_topk, has_nan=False),
}
ON_TRUTHS: dict[str, Rule] = ON_INTEGERS | {"bitwise_not": _is_zero}

# The dispatcher broadcasts each result to the operator's shape, and gives it the operator's type.
RULES: dict[str, Rule] = {
    **{name: partial(apply, step) for name, step in _STEPS.items()},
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
    "reciprocal": lambda x: 1 / x,
    "pow": composites.power,
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "round": lambda x, decimals=0: NotImplemented if decimals else apply("rint", x),
    "fmod": composites.truncated_remainder,
    "fmax": partial(composites.skipping_nan, "maximum"),
    "fmin": partial(composites.skipping_nan, "minimum"),
    "hypot": composites.hypotenuse,
    "gt": lambda a, b: apply("less", b, a),
    "ge": lambda a, b: apply("less_equal", b, a),
    "ne": lambda a, b: _is_zero(apply("same", a, b)),
    "isnan": lambda x: _is_zero(apply("same", x, x)),
    "isinf": lambda x: apply("same", apply("abs", x), math.inf),
    "logical_and": lambda a, b: apply("and", truth(a), truth(b)),
    "logical_or": lambda a, b: apply("or", truth(a), truth(b)),
    "logical_xor": lambda a, b: apply("xor", truth(a), truth(b)),
    "bitwise_not": lambda x: -1 - x,
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "sum": _reduction(partial(build.reduce, "sum")),
    "prod": _reduction(partial(build.reduce, "prod")),
    "amax": _reduction(partial(build.reduce, "max")),
    "amin": _reduction(partial(build.reduce, "min")),
    "mean": _reduction(composites.mean),
    "logsumexp": _reduction(composites.logsumexp),
    "any": lambda x, dim=None, keepdim=False: build.reduce("sum", truth(x), dim, keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: build.reduce("sum", _is_zero(x), dim, keepdim) < 1,
    "max": _extreme("max"),
    "min": _extreme("min"),
    "argmax": lambda x, dim=None, keepdim=False: position_of("max", x, dim, keepdim),
    "argmin": lambda x, dim=None, keepdim=False: position_of("min", x, dim, keepdim),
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
    **indexing.RULES,
    **layers.RULES,
    **pools.RULES,
}
