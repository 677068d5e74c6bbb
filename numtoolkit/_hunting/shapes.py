"""Shapes around tile boundaries, and each input's part of one."""

from collections.abc import Iterator, Sequence

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._ops.definition import Definition

# Warps, blocks and the lengths at which libraries change kernels, from both sides.
_TILES = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
LENGTHS = tuple(sorted((1, 2, 3, 7, 96, 1500, *(t + d for t in _TILES for d in (-1, 0, 1)))))
_ROWS = 7  # enough for one wrong output a row to show its cause
_MANY_ROWS = (33, 129, 1025)
_MATRIX_SIDES = (3, 16, 17, 33, 65, 129)


def default_shapes(formula: FormulaNode, axis: int | Shape | None) -> Iterator[Shape]:
    """For a matrix product, (M, N, K). Without an axis there is one row."""
    if any(formula.find("dot")):
        for turn, length in enumerate(LENGTHS):
            side = _MATRIX_SIDES[turn % len(_MATRIX_SIDES)]
            yield (side, 5, length) if turn // len(_MATRIX_SIDES) % 2 else (5, side, length)
        return
    if axis is None:
        yield from ((1, length) for length in LENGTHS)
        return
    axes = axis if isinstance(axis, tuple) else (axis,)
    # Enough for the axes counted from the front and those counted from the back not to meet.
    rank = max(max((0, *(a + 1 for a in axes))) - min((0, *axes)), 2)
    reduced = sorted(a % rank for a in axes)
    kept = [a for a in range(rank) if a not in reduced]
    for length, rows in (*((n, _ROWS) for n in LENGTHS), *((5, n) for n in _MANY_ROWS if kept)):
        sizes = dict.fromkeys(kept[:1], rows) | dict.fromkeys(reduced[-1:], length)
        yield tuple(sizes.get(a, 2) for a in range(rank))


def input_shapes(
    definition: Definition, formula: FormulaNode, names: Sequence[str], shape: Shape, axes: Shape
) -> dict[str, Shape]:
    if any(formula.find("dot")):
        return _matrix_shapes(formula, names, shape)
    along = tuple(shape[axis] for axis in axes)
    across = tuple(length for axis, length in enumerate(shape) if axis not in axes)
    special = dict.fromkeys(definition.along_axis, along)
    special |= dict.fromkeys(definition.per_row, across)
    special["prior"] = shape if formula.varies else across
    return {name: special.get(name, shape) for name in names}


def _matrix_shapes(formula: FormulaNode, names: Sequence[str], shape: Shape) -> dict[str, Shape]:
    if len(shape) < 3:
        raise InputError(f"The shape {shape} is too short for a matrix product. Give (M, N, K).")
    *batch, m, n, k = shape
    sides = {
        node.name: (*batch, *own)
        for dot in formula.find("dot")
        for operand, own in zip(dot.args, ((m, k), (k, n)), strict=True)
        for node in operand.find("input")
    }
    return {name: sides.get(name, (n,)) for name in names}
