"""JAX's primitives as stages.

A rule takes the operands, the equation's parameters, and the operands' `types`. It may return
NotImplemented, to leave the primitive to JAX.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format, format_of
from numtoolkit._importers.array_types import shifted_left, unless_zero, with_sentinels_in
from numtoolkit._importers.jaxpr import indexing, layers
from numtoolkit._program import build, composites
from numtoolkit._program.extents import clamped, extent, is_within
from numtoolkit._program.stages import NEW, Stage, apply, arrange, as_stage, compact
from numtoolkit._program.structure import number_in

Rule = Callable[..., Any]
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


def select(which: Stage, *cases: Stage) -> Stage:
    if (known := number_in(which)) is not None:
        return cases[int(known)]
    result = cases[0]
    for place, case in enumerate(cases[1:], 1):
        result = apply("where", which if len(cases) == 2 else which >= place, case, result)
    return result


def _less(a: Stage, b: Stage, types: Types, **_: Any) -> Stage:
    """JAX asks of every index whether it is negative."""
    is_never = types[0].is_integer and extent(a)[0] >= extent(b)[1]
    return as_stage(0) if is_never else apply("less", a, b)


def _maximum(a: Stage, b: Stage, types: Types, **_: Any) -> Stage:
    for x, floor in ((a, b), (b, a)):
        if number_in(floor) == -math.inf:
            return x
        if number_in(floor) == 0 and not types[0].is_integer:
            return apply("relu", x)
    return apply("maximum", a, b)


def _divide(a: Stage, b: Stage, types: Types, **_: Any) -> Stage:
    if not (fmt := types[0]).is_integer:
        return apply("div", a, b)
    all_ones = -1 if fmt.lowest else fmt.largest
    return unless_zero(b, composites.truncated_quotient(a, b), all_ones)


def _remainder(a: Stage, b: Stage, types: Types, **_: Any) -> Stage:
    rest = composites.truncated_remainder(a, b)
    return unless_zero(b, rest, a) if types[0].is_integer else rest


def _round(x: Stage, rounding_method: Any, **_: Any) -> Stage:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return apply("rint", x)
    return apply("trunc", x + 0.5 * apply("sign", x))


def _not(x: Stage, types: Types, **_: Any) -> Stage:
    return apply("not", x) if types[0].is_bool else apply("sub", -1, x)


def _shift_right_logical(x: Stage, count: Stage, types: Types, **_: Any) -> Any:
    fmt = types[0]
    if not fmt.lowest or is_within(x, 0, fmt.largest):
        return apply("shift_right", x, count)
    if fmt.precision > 53:
        return NotImplemented
    unsigned = apply("mod", x, fmt.largest - fmt.lowest + 1)
    return build.cast(apply("shift_right", unsigned, count), fmt)


def _shift_right_arithmetic(x: Stage, count: Stage, types: Types, **_: Any) -> Any:
    """The top bit is copied, even in an unsigned type."""
    is_plain = types[0].lowest or is_within(x, 0, types[0].largest // 2)
    return apply("shift_right", x, count) if is_plain else NotImplemented


def _convert(x: Stage, new_dtype: Any, types: Types, **_: Any) -> Stage:
    old, new = types[0], format_of(new_dtype)
    if new.is_integer and old.is_integer and is_within(x, new.lowest, new.largest):
        return x
    if new.is_integer and not (old.is_integer or new.is_bool):  # XLA saturates
        x = clamped(apply("where", apply("same", x, x), x, 0), int(new.lowest), int(new.largest))
    if not (new.is_integer or new.holds(old)):
        x = with_sentinels_in(x, new)
    return composites.converted(x, old, new)


def _reduce_precision(x: Stage, exponent_bits: int, mantissa_bits: int, types: Types) -> Any:
    fmt = _BY_BITS.get((exponent_bits, mantissa_bits))
    return NotImplemented if fmt is None else composites.converted(x, types[0], fmt)


def _broadcast(x: Stage, shape: Any, broadcast_dimensions: Any, **_: Any) -> Stage:
    places = list(broadcast_dimensions)
    return arrange(x, [places.index(p) if p in places else NEW for p in range(len(shape))], shape)


def _reshape(x: Stage, new_sizes: Any, dimensions: Any = None, **_: Any) -> Stage:
    return build.reshape(x if dimensions is None else arrange(x, dimensions), new_sizes)


def _slice(x: Stage, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Stage:
    for axis, part in enumerate(
        zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)
    ):
        x = build.sliced(x, axis, slice(*part))
    return x


def _split(x: Stage, sizes: Sequence[int], axis: int, **_: Any) -> list[Stage]:
    ends = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [build.sliced(x, axis, slice(*part)) for part in ends]


def _unstack(x: Stage, axis: int, **_: Any) -> list[Stage]:
    return [build.selected(x, axis, index) for index in range(x.shape[axis])]


def _pad(x: Stage, fill: Stage, padding_config: Any, **_: Any) -> Stage:
    for axis, (before, after, gap) in enumerate(padding_config):
        x = build.pad(composites.dilated(x, axis, gap, fill), axis, before, after, fill)
    return x


def _reduction(step: build.Reduction, only_truths: bool = False) -> Rule:
    def rule(x: Stage, axes: Sequence[int], types: Types, **_: Any) -> Any:
        if only_truths and not types[0].is_bool:
            return NotImplemented
        if not x.size and only_truths:
            return as_stage(step == "min")
        return build.reduce(step, x, axes, keep=False)

    return rule


def _cumulative(step: build.Reduction) -> Rule:
    def rule(x: Stage, axis: int, reverse: bool, **_: Any) -> Stage:
        turned = [axis] * reverse
        return composites.flipped(build.scan(step, composites.flipped(x, turned), axis), turned)

    return rule


def _sort(*operands: Stage, dimension: int, is_stable: bool, num_keys: int, **_: Any) -> Any:
    def picked(x: Stage, order: Stage) -> Stage:
        line = compact(x)
        is_count = line.size == x.shape[dimension] == line.shape[dimension]
        source = line.args[0] if line.kind == "arrange" else line
        if is_count and source.kind == "positions" and not source.value:
            return order
        return build.gather(x, order, dimension)

    for key in reversed(range(num_keys)):
        order = build.rank(
            operands[key], dimension, None, "first" if is_stable or num_keys > 1 else "any"
        )
        operands = tuple(picked(x, order) for x in operands)
    return operands


def _top_k(x: Stage, k: int, types: Types, axis: int = -1, **_: Any) -> list[Stage]:
    order = build.rank(-x if types[0].is_integer else composites.nan_first(x), axis, k)
    return [build.gather(x, order, axis), order]


_SAME_NAME = (
    *("add", "sub", "mul", "neg", "abs", "sign", "floor", "ceil", "square", "sqrt", "rsqrt", "exp"),
    *("exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf"),
    *("erfc", "and", "or", "xor"),
)
_STEPS = {
    **{name: name for name in _SAME_NAME},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"add_any": "add", "min": "minimum", "logistic": "sigmoid", "erf_inv": "erfinv"},
    **{"fma": "fma", "fmuladd": "fma", "eq": "same", "le": "less_equal"},
}

RULES: dict[str, Rule] = {
    **{name: _plain(partial(apply, step)) for name, step in _STEPS.items()},
    "lt": _less,
    "gt": _plain(lambda a, b: a > b),
    "ge": _plain(lambda a, b: a >= b),
    "ne": _plain(lambda a, b: apply("not", apply("same", a, b))),
    "is_finite": _plain(lambda x: apply("same", apply("finite", x), x)),
    "select_n": _plain(select),
    "max": _maximum,
    "clamp": _plain(lambda low, x, high: apply("minimum", apply("maximum", x, low), high)),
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
    **dict.fromkeys(("empty", "empty2"), _plain(lambda: as_stage(0))),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions, **_: build.squeeze(x, dimensions),
    "transpose": lambda x, permutation, **_: arrange(x, permutation),
    "rev": lambda x, dimensions, **_: composites.flipped(x, dimensions),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "stack": lambda *parts, axis, **_: composites.stacked(parts, axis),
    "concatenate": lambda *parts, dimension, **_: build.concatenate(parts, dimension),
    "tile": lambda x, reps, **_: composites.tiled(x, reps),
    "pad": _pad,
    **{f"reduce_{step}": _reduction(step) for step in get_args(build.Reduction)},
    **{f"cum{step}": _cumulative(step) for step in get_args(build.Reduction)},
    "reduce_and": _reduction("min", only_truths=True),
    "reduce_or": _reduction("max", only_truths=True),
    "argmax": lambda x, axes, **_: composites.position_of("max", x, axes[0]),
    "argmin": lambda x, axes, **_: composites.position_of("min", x, axes[0]),
    "sort": _sort,
    "top_k": _top_k,
    **indexing.RULES,
    **layers.RULES,
}
