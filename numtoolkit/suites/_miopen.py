"""MIOpen's reductions and casts."""

import itertools
from functools import partial

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import untouched
from numtoolkit._case.outputs import Destination
from numtoolkit._floats.arrays import Shape, row_major_strides
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit.suites._suite import Suite

_DRIVERS = {
    "float64": "reducefp64 -D 64,3,280,81",
    "float32": "reduce -D 64,3,280,81",
    "float16": "reducefp16 -D 4,3,60,50",
}
_REDUCTIONS = ("sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2")  # by -O

_TYPES = ("float32", "float16", "bfloat16", "int32", "int8")
_ALPHAS = {"1/127^2": 1 / 127**2, "1/127": 1 / 127, "127": 127.0, "1": 1.0}
_USUAL_VIEW = ((32, 8, 10), (7, 11))  # a shape, and the source's and destination's offsets
_SHAPES = (
    *((16, 4, 8, 1, 4), (2, 4, 8, 8, 4), (16, 4, 8, 4), (13, 8, 4, 8), (3, 8, 7), (16, 4, 10)),
    *((3, 8), (16, 4), (4,)),
)
_OFFSETS = ((0, 0), (0, 2), (4, 0), (5, 7))
_SOURCE, _DESTINATION = (32, 16, 32, 16, 16), (32, 32, 16, 16, 16)  # the tensors around the views
_MARGIN = 256  # elements of the destination that are kept past the view's end


def miopen_reductions() -> Suite:
    """Return the eight reductions over four sets of axes in three types, as MIOpenDriver lines."""
    recipes = {}
    every = itertools.product(_DRIVERS.items(), enumerate(_REDUCTIONS), range(1, 5))
    for (dtype, driver), (number, op), reduced in every:
        line = f"{driver} -R {','.join(map(str, range(reduced)))} -O {number}"
        recipes[f"{op} {dtype}: {line}"] = partial(Case.from_miopen, f"MIOpenDriver {line}")
    return Suite(recipes)


def miopen_casts(*, every_view: bool = False) -> Suite:
    """Return each pair of five types, at four scales, clamped and not, into a strided view.

    `every_view` adds 36 other shapes and offsets to the test's usual one.
    """
    views = [_USUAL_VIEW, *(itertools.product(_SHAPES, _OFFSETS) if every_view else ())]
    recipes = {}
    every = itertools.product(views, _TYPES, _TYPES, _ALPHAS.items(), (False, True))
    for (shape, offsets), source, to, (scale, alpha), clamp in every:
        name = f"{source} to {to} alpha={scale} clamp={clamp}"
        name += f" shape={shape} offsets={offsets}" if every_view else ""
        recipes[name] = partial(_cast, source, to, alpha, clamp, shape, offsets)
    return Suite(recipes)


def _cast(source: str, to: str, alpha: float, clamp: bool, shape: Shape, offsets: Shape) -> Case:
    fmt = format_of(source)
    coordinates = np.unravel_index(_addresses(shape, _SOURCE) + offsets[0], _SOURCE)
    mixed = 173 + np.tensordot((613, 547, 701, 877, 1049), coordinates, 1)
    values = mixed % min(32767, fmt.largest)
    end = int(_addresses(shape, _DESTINATION).max()) + offsets[1] + 1
    buffer = untouched(end + _MARGIN, format_of(to))
    strides = row_major_strides(_DESTINATION)[-len(shape) :]
    return Case(
        "cast",
        {"x": encode(round_to(values.astype(np.float64), fmt), fmt)},
        destination=Destination(buffer, buffer, shape, strides, offsets[1]),
        to=to,
        alpha=alpha,
        clamp=clamp,
    )


def _addresses(shape: Shape, around: Shape) -> np.ndarray:
    return np.tensordot(row_major_strides(around)[-len(shape) :], np.indices(shape), 1)
