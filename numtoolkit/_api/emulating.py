"""A GPU's matrix product, bit for bit, on any machine."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.boxes import around, lengths
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError, checked_count
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._interpreters.block_sums import add, dot, load
from numtoolkit._interpreters.matrix_units import family_of, operand_format, unit_of
from numtoolkit._process import interruptible

_TILE = 4096  # outputs whose block of products stays in the processor's cache
_LOADED = 1 << 20  # operands' elements that are held in float64 at a time


@interruptible
def emulate_matmul(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    gpu: str,
    instruction: str | None = None,
    accumulator: object = "float32",
    promote_every: int | None = None,
) -> np.ndarray:
    """Return the bits of `a @ b + c` on that GPU's matrix unit, batched as in NumPy.

    float32 operands are read as TF32, without their low 13 bits. `instruction` is "mma.sync",
    "wgmma", "tcgen05" or "mfma", and defaults to the GPU's newest. The result has the type of the
    `accumulator`, float32 or float16. With `promote_every`, each run of that many products is
    summed from zero and added to `c` by an ordinary addition, as cuBLAS does with 128 in float8.
    """
    a, b = native(as_tensor(a, "a")), native(as_tensor(b, "b"))
    formats = operand_format(format_of(a.dtype)), operand_format(format_of(b.dtype))
    family, held = family_of(gpu), format_of(accumulator)
    unit = unit_of(family, *formats, instruction)
    if held not in (offered := unit.accumulators(formats[0])):
        raise InputError(
            f"{family.name} cannot sum {formats[0]} products in {held}. Use accumulator="
            f"{' or '.join(repr(fmt.name) for fmt in offered)}, and cast the result."
        )
    if promote_every is not None and checked_count("promote_every", promote_every) % unit.block:
        raise InputError(
            f"promote_every={promote_every} must be a multiple of {unit.block}, the number of "
            f"{formats[0]} products that {family.name} adds at a time."
        )
    result = _start(c, _result_shape(a.shape, b.shape), held)

    # Line both operands up along the result's axes, behind the summed one.
    rank, columns = max(a.ndim, b.ndim, 2), b[:, None] if b.ndim == 1 else b
    left = np.moveaxis(np.array(a, ndmin=rank, copy=None), -1, 0)[..., None]
    right = np.moveaxis(np.array(columns, ndmin=rank, copy=None), -2, 0)[..., None, :]
    totals = result.reshape(np.broadcast_shapes(left.shape[1:], right.shape[1:]))
    for tile in _tiles(totals.shape):
        parts = [_part(x, tile) for x in (left, right)]
        total = totals[tile].astype(np.float64)
        width = sum(math.prod(part.shape[1:]) for part in parts)
        run = promote_every or max(_LOADED // width // unit.block, 1) * unit.block
        for first in range(0, len(left), run):
            x, y = map(load, (part[first : first + run] for part in parts), formats)
            if promote_every:
                total = add(total, dot(unit, x, y, formats, 0.0, held), held)
            else:
                total = dot(unit, x, y, formats, total, held)
        totals[tile] = total
    return result


def _result_shape(a: Shape, b: Shape) -> Shape:
    shapes = f"`a` has shape {a} and `b` has shape {b}."
    if not (a and b):
        raise InputError(f"{shapes} A matrix product needs at least one axis in each.")
    if (depth := a[-1]) != b[-min(len(b), 2)]:
        fitting = (*b[:-2], depth, *b[1:][-1:])
        hint = " Does `b` need transposing?" if b[-1] == depth else ""
        raise InputError(f"{shapes} For this `a`, `b` would need shape {fitting}.{hint}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise InputError(
            f"{shapes} Their batch axes, {a[:-2]} and {b[:-2]}, must be equal or 1."
        ) from None
    return (*batch, *a[-2:-1], *b[1:][-1:])


def _start(c: Array | None, shape: Shape, held: Format) -> np.ndarray:
    start = np.zeros(shape, held.dtype)
    if c is None:
        return start
    c = native(as_tensor(c, "c"))
    if not held.holds(format_of(c.dtype)):
        raise InputError(f"`c` is {c.dtype}, but the sum is held in {held}. Cast `c` to {held}.")
    try:
        start[...] = np.broadcast_to(c, shape)
    except ValueError:
        raise InputError(
            f"`c` has shape {c.shape}, but must broadcast to the product's, which is {shape}."
        ) from None
    return start


def _tiles(shape: Shape) -> Iterator[tuple[slice, ...]]:
    """Yield tiles of a few rows, long along the last axis, where NumPy's loops are quickest."""
    first = around((*shape[:-1], min(shape[-1], _TILE // 16)), [0] * len(shape), _TILE)
    sides = zip(shape, lengths(first), strict=True)
    cuts = ([slice(at, at + step) for at in range(0, length, step)] for length, step in sides)
    return itertools.product(*cuts)


def _part(operand: np.ndarray, tile: tuple[slice, ...]) -> np.ndarray:
    sides = zip(tile, operand.shape[1:], strict=True)
    return operand[:, *(cut if length > 1 else slice(None) for cut, length in sides)]
