"""From an op and a kernel's signature to the cases of a hunt."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._case.parameters import checked_parameters
from numtoolkit._engine.host.passes import reference_of, replay
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._hunting.families import FAMILIES, Draw, Family
from numtoolkit._hunting.shapes import default_shapes, input_shapes
from numtoolkit._measure.check import check_case
from numtoolkit._ops.definition import Definition, Op
from numtoolkit._ops.geometry import line_up, uses_axis

_SPREADS = (1, 1 / 2, 1 / 4, 1 / 8)
_INTEGER_SCALE = 16  # families lie around 1, where integers are too few
_PRODUCT_REACH = 60  # binades that any partial product may move from 1, in whatever order
_LARGEST = 1 << 26  # elements of one shape


def hunting_cases(
    definition: Definition,
    kernel: Kernel,
    formats: Sequence[Format],
    shapes: Sequence[Shape] | None,
    families: Sequence[str],
    seed: int,
    params: Mapping[str, Any],
) -> tuple[int, Iterator[Case | None]]:
    """How many are tried, and each of them: None where a family does not suit the op or type."""
    params, named = checked_parameters(definition, params, False), parameters_of(kernel)
    names = [name for name, needed in definition.inputs.items() if needed or name in named]
    names += ["prior"] * bool(definition.scaled and params.get("beta"))
    formula = definition.trace(names, params)
    if uses_axis(formula) and "axis" in named and definition.axis is None:
        params.setdefault("axis", -1)
    axis = params.get("axis", definition.axis) if uses_axis(formula) else -1
    if not all(isinstance(a, int | None) for a in (axis if isinstance(axis, tuple) else [axis])):
        raise InputError(f"axis={axis!r} must be a whole number or a tuple of them, as in (0, 2).")
    blanks = [
        _blank(definition, formula, names, shape, axis, fmt, params)
        for fmt in formats
        for shape in shapes or default_shapes(formula, axis)
    ]
    cases = (_filled(blank, family, seed) for family in families for blank in blanks)
    return len(families) * len(blanks), cases


def _blank(
    definition: Definition,
    formula: FormulaNode,
    names: list[str],
    shape: Shape,
    axis: Any,
    fmt: Format,
    params: Mapping[str, Any],
) -> Case:
    """A case of the right shapes and types, which takes no memory."""
    if math.prod(shape) > _LARGEST and not any(formula.find("dot")):
        raise InputError(f"The shape {shape} is over {_LARGEST:,} elements. Hunt with smaller.")
    axes = line_up(definition, formula, {"": shape}, axis).axes if uses_axis(formula) else ()
    shapes = input_shapes(definition, formula, names, shape, axes)
    zero = np.zeros((), fmt.dtype)
    return Case(Op(definition), {n: np.broadcast_to(zero, s) for n, s in shapes.items()}, **params)


def _filled(blank: Case, name: str, seed: int) -> Case | None:
    family, names = FAMILIES[name], list(blank.inputs)
    first = blank.inputs[names[0]]
    label = f"{name}, {first.dtype.name}{list(blank._plan.geometry.shape)}"
    # Seeded by what it is, so that a case stays the same when a hunt is narrowed down to it.
    rng = np.random.default_rng([seed, zlib.crc32(label.encode())])
    choices = [[n] for n in rng.permutation(names)] if family.one_input else [names]
    for chosen in choices:
        for spread in _SPREADS:
            inputs = {
                n: _input(blank, n, family if n in chosen else FAMILIES["normal"], rng, spread)
                for n in names
            }
            if any(tensor is None for tensor in inputs.values()):
                break
            case = blank._replace(inputs=inputs, note=label)
            if _is_fair(case, family):
                return case
    return None


def _input(
    blank: Case, name: str, family: Family, rng: np.random.Generator, spread: float
) -> np.ndarray | None:
    plan, like = blank._plan, blank.inputs[name]
    formula, fmt = plan.strict, format_of(like.dtype)
    places = plan.geometry.places.get(name, ())
    along = [own for own, axis in enumerate(places) if axis in plan.geometry.axes]
    ends = range(-len(along), 0)
    by_rows = np.moveaxis(like, along, ends).shape
    length = math.prod(like.shape[own] for own in along)
    output = fmt if formula.gives_positions else plan.problem.store.format
    values = family.fill(
        Draw(rng, (like.size // length, length), name, fmt, output, formula, spread)
    )
    if values is None:
        return None
    operands = {
        step: {arg.name for node in formula.find(step) for arg in node.args}
        for step in ("sqrt", "rsqrt", "log", "prod")
    }
    if fmt.is_integer:
        values = values * _INTEGER_SCALE * spread
    if fmt.lowest == 0 or name in operands["sqrt"] | operands["rsqrt"] | operands["log"]:
        values = abs(values)
    if name in operands["prod"]:
        values = _multipliable(values, spread)
    finite = np.where(np.isfinite(values), round_to(values, fmt, saturate=True), values)
    return np.asarray(np.moveaxis(encode(finite, fmt).reshape(by_rows), ends, along), order="C")


def _multipliable(values: np.ndarray, spread: float) -> np.ndarray:
    """Moved toward ±1 until no order of multiplying a row can overflow or underflow."""
    is_ordinary = np.isfinite(values) & (values != 0)
    logarithms = np.log2(abs(np.where(is_ordinary, values, 1)))
    travel = abs(logarithms).sum(axis=1, keepdims=True)
    scaled = logarithms * (_PRODUCT_REACH * spread / np.maximum(travel, _PRODUCT_REACH * spread))
    return np.where(is_ordinary, np.copysign(np.exp2(scaled), values), values)


def _is_fair(case: Case, family: Family) -> bool:
    """Whether the answer is in range, and each healthy form of the op finds it as it stands."""
    plan = case._plan
    problem, fmt = plan.problem.but(formula=plan.strict), plan.problem.store.format
    reference = reference_of(problem, False)
    in_range = (reference >= float(fmt.lowest)) & (reference <= float(fmt.largest))
    if not all(np.isfinite(t.astype(np.float64)).all() for t in case.inputs.values()):
        in_range |= np.isinf(reference) & fmt.has_infinity
    if not (in_range | (np.isnan(reference) & family.gives_nan & fmt.has_nan)).all():
        return False
    forms = [plan.strict, *(formula for form, formula in plan.forms.items() if form.fix is None)]
    outputs = (replay(problem.but(formula=form)).reshape(plan.shape) for form in forms)
    return all(check_case(case._replace(actual=output)) for output in outputs)
