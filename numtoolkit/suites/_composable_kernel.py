"""Composable Kernel's tests of softmax."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import INT64
from numtoolkit._floats.rounding import round_to
from numtoolkit.suites._draws import between, mersenne_uniform
from numtoolkit.suites._suite import Suite

_SEED = 11939
_SCALES = ((2, 0), (0, 2), (2, 2))
_SHAPES = {
    3: ((2, 128, 1024), (4, 16, 8448), (128, 128, 64)),
    4: ((1, 2, 128, 1024), (2, 4, 16, 8448), (1, 128, 128, 64)),
}
_ODD_SHAPES = {3: (3, 63, 1032), 4: (1, 3, 63, 1032)}


def composable_kernel_softmax() -> Suite:
    """Return `alpha * softmax(x) + beta * prior` at ranks 3 and 4, over each kind of axes."""
    recipes = {}
    for dtype, rank in itertools.product(("float16", "float32", "int8"), _SHAPES):
        for (test, shape, axes), (alpha, beta) in itertools.product(_tests(rank), _SCALES):
            where = f"shape={'x'.join(map(str, shape))} axis={','.join(map(str, axes))}"
            name = f"{test} {dtype} {where} alpha={alpha} beta={beta}"
            recipes[name] = partial(_case, dtype, shape, axes, alpha, beta)
    return Suite(recipes)


def _tests(rank: int) -> Iterator[tuple[str, Shape, Shape]]:
    last = rank - 1
    tests: dict[str, list[Shape]] = {
        "ReduceOutermostDim": [(last,)],
        "ReduceMiddleDim": [(axis,) for axis in range(last)],
        "ReduceMultipleDimsWithOutermost": [(axis, last) for axis in range(last)],
        "ReduceMultipleMiddleDims": [(0, 1), (0, 2), (0, 1, 2)] if rank > 3 else [(0, 1)],
        "ReduceAllDims": [tuple(range(rank))],
    }
    for test, choices in tests.items():
        yield from itertools.product([test], _SHAPES[rank], choices)
    yield from (("ReduceOddLengths", _ODD_SHAPES[rank], (axis,)) for axis in (last, last - 1))


def _case(dtype: str, shape: Shape, axes: Shape, alpha: int, beta: int) -> Case:
    drawn = between(mersenne_uniform(math.prod(shape), _SEED), -5, 5).astype(np.float64)
    x = np.copysign(round_to(drawn, INT64, "nearest_away"), drawn).astype(dtype).reshape(shape)
    # The test fills each tensor from a fresh engine with the same seed.
    inputs = {"x": x, "prior": x}
    tolerance = (0.0, 1.0) if dtype == "int8" else "ck"
    return Case("softmax", inputs, tolerance=tolerance, axis=axes, alpha=alpha, beta=beta)
