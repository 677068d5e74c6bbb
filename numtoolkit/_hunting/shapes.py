"""From an op and a kernel's signature to the cases of a hunt, at shapes around tile boundaries."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._case.parameters import checked_parameters
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format
from numtoolkit._hunting.families import FAMILIES
from numtoolkit._hunting.filling import filled, generator_for
from numtoolkit._ops.definition import Definition, Op
from numtoolkit._ops.geometry import checked_axis, normalise_axes
from numtoolkit._ops.template import ROW, Template

# Warps, blocks and the lengths at which libraries change kernels, from both sides.
_TILES = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
LENGTHS = tuple(sorted((1, 2, 3, 7, 96, 1500, *(t + d for t in _TILES for d in (-1, 0, 1)))))
_ROWS = 7  # enough for one wrong output a row to show its cause
_MANY_ROWS = (33, 129, 1025)
_MATRIX_SIDES = (3, 16, 17, 33, 65, 129)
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
    """Return how many are tried, and each: None where a family does not suit the op or type."""
    params, named = checked_parameters(definition, params, False), parameters_of(kernel)
    names = [name for name, needed in definition.inputs.items() if needed or name in named]
    names += ["prior"] if definition.scaled and params.get("beta") else []
    formula = definition.trace(names, params)
    if formula.uses_axis and "axis" in named and definition.axis is None:
        params.setdefault("axis", -1)
    axes = checked_axis(params.get("axis", definition.axis) if formula.uses_axis else -1)

    def blank(shape: Shape, fmt: Format) -> Case:
        own = _input_shapes(definition, formula, names, shape, axes).items()
        inputs = {name: np.broadcast_to(np.zeros((), fmt.dtype), one) for name, one in own}
        return Case(Op(definition), inputs, **params, note=f"{fmt.dtype.name}{list(shape)}")

    def drawn(case: Case, family: str) -> Case | None:
        rng = generator_for(label := f"{family}, {case.note}", seed)
        order = rng.permutation(names).tolist() if FAMILIES[family].one_input else names
        return filled(case._replace(note=label), order, FAMILIES[family], rng, "normal")

    blanks = [blank(shape, fmt) for fmt in formats for shape in shapes or _shapes(formula, axes)]
    return len(families) * len(blanks), (drawn(case, name) for name in families for case in blanks)


def _shapes(formula: Template, axes: Shape | None) -> Iterator[Shape]:
    """Yield the usual ones, which for a matrix product are (M, N, K). No axis means one row."""
    if formula.find("dot"):
        for place, length in enumerate(LENGTHS):
            side = _MATRIX_SIDES[place % len(_MATRIX_SIDES)]
            yield (side, 5, length) if place // len(_MATRIX_SIDES) % 2 else (5, side, length)
        return
    if axes is None:
        yield from ((1, length) for length in LENGTHS)
        return
    # Enough for the axes counted from the front and those counted from the back not to meet.
    rank = max(max((0, *(a + 1 for a in axes))) - min((0, *axes)), 2)
    reduced = sorted(a % rank for a in axes)
    kept = [a for a in range(rank) if a not in reduced]
    for length, rows in (*((n, _ROWS) for n in LENGTHS), *((5, n) for n in _MANY_ROWS if kept)):
        sizes = dict.fromkeys(kept[:1], rows) | dict.fromkeys(reduced[-1:], length)
        yield tuple(sizes.get(a, 2) for a in range(rank))


def _input_shapes(
    definition: Definition, formula: Template, names: list[str], shape: Shape, axes: Shape | None
) -> dict[str, Shape]:
    if formula.find("dot"):
        return _matrix_shapes(formula, names, shape)
    if math.prod(shape) > _LARGEST:
        raise InputError(f"The shape {shape} is over {_LARGEST:,} elements. Hunt with smaller.")
    axes = normalise_axes(axes, shape) if formula.uses_axis else ()
    along = tuple(shape[axis] for axis in axes)
    across = tuple(length for axis, length in enumerate(shape) if axis not in axes)
    special = dict.fromkeys(definition.along_axis, along)
    special |= dict.fromkeys(definition.per_row, across)
    special["prior"] = shape if formula.root.shape == ROW else across
    return {name: special.get(name, shape) for name in names}


def _matrix_shapes(formula: Template, names: Sequence[str], shape: Shape) -> dict[str, Shape]:
    if len(shape) < 3:
        raise InputError(f"The shape {shape} is too short for a matrix product. Give (M, N, K).")
    *batch, m, n, k = shape
    left, right = formula.sides
    sides = dict.fromkeys(left, (*batch, m, k)) | dict.fromkeys(right, (*batch, k, n))
    return {name: sides.get(name, (n,)) for name in names}
