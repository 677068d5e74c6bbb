"""Tiles whose shape many problems share, so that a new shape seldom needs a new program."""

import itertools
import math

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Placed, Source
from numtoolkit._engine.tensors import is_resident, lent
from numtoolkit._engine.tiles import ROWS_ACROSS, Tiling
from numtoolkit._floats.arrays import Shape

# Elements in a tile.
UPLOADED = 1 << 22
SHARED = 1 << 24  # an H100 takes less time over these than Python takes to ask
IN_PLACE = 1 << 28

OWN_PROGRAM = 1 << 26  # elements, from which a problem is not copied to fit a family
_MOST_WASTE = 4
_PRODUCT_SIDES = (1, 64, 256, 1024, 2048, 4096)


def tiling_for_device(problem: Problem) -> tuple[Tiling, Shape]:
    """The tiles, and the axes along which they may overhang.

    The problem may be reshaped, but its rows and its outputs keep their flat indices.
    """
    room = SHARED if problem.is_resident else UPLOADED
    if problem.is_contraction:
        return _family(problem, _product_tile(problem.shape, room))
    elements = math.prod(problem.shape)
    # Padding between the parts of a row would move its positions.
    if elements < OWN_PROGRAM and len((simple := _merged(problem)).axes) <= 1:
        tile = _row_tile(simple, room)
        tiles = math.prod(-(-size // side) for size, side in zip(simple.shape, tile, strict=True))
        if tiles * room <= room + _MOST_WASTE * elements:
            return _family(simple, tile)
    return with_overhang(Tiling.of(problem, IN_PLACE if problem.is_resident else UPLOADED))


def with_overhang(tiling: Tiling) -> tuple[Tiling, Shape]:
    shape = tiling.problem.shape
    return tiling, tuple(axis for axis, side in enumerate(tiling.tile) if shape[axis] % side)


def _family(problem: Problem, tile: Shape) -> tuple[Tiling, Shape]:
    return Tiling(problem, tile), tuple(axis for axis, side in enumerate(tile) if side > 1)


def _power_of_four(size: int) -> int:
    return 1 << ((size - 1).bit_length() + 1) // 2 * 2


def _row_tile(problem: Problem, room: int) -> Shape:
    """The first axis takes the room that the others leave, however short it is."""
    tile: list[int] = []
    for axis, size in reversed(list(enumerate(problem.shape))):
        is_across = axis > max(problem.axes, default=axis)
        most = max((room // ROWS_ACROSS if is_across else room) // math.prod(tile), 1)
        tile.insert(0, min(_power_of_four(size), most) if axis else most)
    return tuple(tile)


def _product_tile(shape: Shape, room: int) -> Shape:
    most = math.isqrt(room)
    m, n, k = (min([most, *(s for s in _PRODUCT_SIDES if s >= size)]) for size in shape[-3:])
    if k < shape[-1]:
        k = min(_power_of_four(shape[-1]), room // max(m, n))
    tile, matrices = [m, n, k], room // max(m * n, m * k, n * k)
    for size in reversed(shape[:-3]):
        tile.insert(0, min(_power_of_four(size), matrices))
        matrices //= tile[0]
    return tuple(tile)


def _merged(problem: Problem) -> Problem:
    """Without axes of length 1, and with one axis for neighbours that no tensor tells apart."""
    placed = {name: s for name, s in problem.sources.items() if _reshapes_freely(s)}
    long = [axis for axis, size in enumerate(problem.shape) if size > 1]
    if len(placed) < len(problem.sources) or not long:
        return problem

    def lengths(source: Source) -> dict[int, int]:
        assert isinstance(source, Placed)
        return dict(zip(source.axes, source.tensor.shape, strict=True))

    def role(axis: int) -> tuple[object, ...]:
        spans = ((own.get(axis, 1) > 1, shape[axis] > 1) for own, shape in extents)
        return axis in problem.axes, *spans

    extents = [(lengths(source), source.shape) for source in placed.values()]
    runs = [list(run) for _, run in itertools.groupby(long, role)]
    if len(runs) == len(problem.shape):
        return problem

    def reshaped(source: Source) -> Placed:
        assert isinstance(source, Placed)
        sizes = lengths(source)
        own = tuple(math.prod(sizes.get(axis, 1) for axis in run) for run in runs)
        tensor = source.tensor if own == source.tensor.shape else lent(source.tensor).reshape(own)
        return Placed(tensor, tuple(range(len(runs))), joined(source.shape))

    def joined(shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in run) for run in runs)

    return problem.but(
        inputs={name: reshaped(s) for name, s in problem.inputs.items() if name in placed},
        actual=None if problem.actual is None else reshaped(problem.actual),
        shape=joined(problem.shape),
        axes=tuple(place for place, run in enumerate(runs) if run[0] in problem.axes),
    )


def _reshapes_freely(source: Source) -> bool:
    if not isinstance(source, Placed) or list(source.axes) != sorted(source.axes):
        return False
    tensor = source.tensor
    return is_resident(tensor) or (isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous)
