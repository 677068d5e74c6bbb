"""Other projects' test matrices as lists of cases, with the inputs that those tests draw."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import overload

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import untouched
from numtoolkit._case.outputs import Destination
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape, row_major_strides
from numtoolkit._floats.formats import INT64, format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._vendors.miopen import REDUCTIONS

__all__ = [
    "Suite",
    "composable_kernel_softmax",
    "miopen_casts",
    "miopen_reductions",
    "onnxruntime_softmax_gradients",
]

_NAMES_SHOWN = 12


class Suite(Sequence[Case]):
    """Index it by position, slice or name. Each case is made afresh, with its name as `note`."""

    def __init__(self, recipes: Mapping[str, Callable[[], Case]]) -> None:
        self._recipes = dict(recipes)
        self.names = tuple(recipes)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Case]:
        return (self[name] for name in self.names)

    @overload
    def __getitem__(self, key: int | str) -> Case: ...
    @overload
    def __getitem__(self, key: slice) -> "Suite": ...
    def __getitem__(self, key: int | str | slice) -> "Case | Suite":
        if isinstance(key, slice):
            return Suite({name: self._recipes[name] for name in self.names[key]})
        name = key if isinstance(key, str) else self.names[key]
        if name not in self._recipes:
            raise InputError(f"No case is named {name!r}. See `names`, or use `matching`.")
        return self._recipes[name]()._replace(note=name)

    def matching(self, *phrases: str) -> "Suite":
        """Return the cases whose names hold every phrase, as whole words and in any letter case.

        So "float16" does not match "bfloat16", nor "-R 0" match "-R 0,1".
        """
        patterns = [rf"(?<![a-z0-9,]){re.escape(phrase)}(?![a-z0-9,/^])" for phrase in phrases]
        names = [n for n in self.names if all(re.search(p, n, re.IGNORECASE) for p in patterns)]
        if not names:
            example = f" Names look like {self.names[0]!r}." if self.names else ""
            raise InputError(f"No case's name holds all of {list(phrases)}.{example}")
        return Suite({name: self._recipes[name] for name in names})

    def __repr__(self) -> str:
        more = [f"... and {len(self) - _NAMES_SHOWN:,} more"] if len(self) > _NAMES_SHOWN else []
        return "\n".join([f"Suite of {len(self):,}:", *self.names[:_NAMES_SHOWN], *more])


_CK_SEED = 11939
_CK_SCALES = ((2, 0), (0, 2), (2, 2))
_CK_SHAPES = {
    3: ((2, 128, 1024), (4, 16, 8448), (128, 128, 64)),
    4: ((1, 2, 128, 1024), (2, 4, 16, 8448), (1, 128, 128, 64)),
}
_CK_ODD_SHAPES = {3: (3, 63, 1032), 4: (1, 3, 63, 1032)}


def composable_kernel_softmax() -> Suite:
    """Return `alpha * softmax(x) + beta * prior` at ranks 3 and 4, over each kind of axes."""
    recipes = {}
    for dtype, rank in itertools.product(("float16", "float32", "int8"), _CK_SHAPES):
        for (test, shape, axes), (alpha, beta) in itertools.product(_ck_tests(rank), _CK_SCALES):
            where = f"shape={'x'.join(map(str, shape))} axis={','.join(map(str, axes))}"
            name = f"{test} {dtype} {where} alpha={alpha} beta={beta}"
            recipes[name] = partial(_ck_case, dtype, shape, axes, alpha, beta)
    return Suite(recipes)


def _ck_tests(rank: int) -> Iterator[tuple[str, Shape, Shape]]:
    last = rank - 1
    tests: dict[str, list[Shape]] = {
        "ReduceOutermostDim": [(last,)],
        "ReduceMiddleDim": [(axis,) for axis in range(last)],
        "ReduceMultipleDimsWithOutermost": [(axis, last) for axis in range(last)],
        "ReduceMultipleMiddleDims": [(0, 1), (0, 2), (0, 1, 2)] if rank > 3 else [(0, 1)],
        "ReduceAllDims": [tuple(range(rank))],
    }
    for test, choices in tests.items():
        yield from itertools.product([test], _CK_SHAPES[rank], choices)
    yield from (("ReduceOddLengths", _CK_ODD_SHAPES[rank], (axis,)) for axis in (last, last - 1))


def _ck_case(dtype: str, shape: Shape, axes: Shape, alpha: int, beta: int) -> Case:
    drawn = _between(_mersenne(math.prod(shape), _CK_SEED), -5, 5).astype(np.float64)
    x = np.copysign(round_to(drawn, INT64, "nearest_away"), drawn).astype(dtype).reshape(shape)
    # The test fills each tensor from a fresh engine with the same seed.
    inputs = {"x": x, "prior": x}
    tolerance = (0.0, 1.0) if dtype == "int8" else "ck"
    return Case("softmax", inputs, tolerance=tolerance, axis=axes, alpha=alpha, beta=beta)


_DRIVERS = {
    "float64": "reducefp64 -D 64,3,280,81",
    "float32": "reduce -D 64,3,280,81",
    "float16": "reducefp16 -D 4,3,60,50",
}
_CAST_TYPES = ("float32", "float16", "bfloat16", "int32", "int8")
_ALPHAS = {"1/127^2": 1 / 127**2, "1/127": 1 / 127, "127": 127.0, "1": 1.0}
_USUAL_VIEW = ((32, 8, 10), (7, 11))  # a shape, and the source's and destination's offsets
_CAST_SHAPES = (
    *((16, 4, 8, 1, 4), (2, 4, 8, 8, 4), (16, 4, 8, 4), (13, 8, 4, 8), (3, 8, 7), (16, 4, 10)),
    *((3, 8), (16, 4), (4,)),
)
_OFFSETS = ((0, 0), (0, 2), (4, 0), (5, 7))
_SOURCE, _DESTINATION = (32, 16, 32, 16, 16), (32, 32, 16, 16, 16)  # the tensors around the views
_MARGIN = 256  # elements of the destination that are kept past the view's end


def miopen_reductions() -> Suite:
    """Return the eight reductions over four sets of axes in three types, as MIOpenDriver lines."""
    recipes = {}
    every = itertools.product(_DRIVERS.items(), REDUCTIONS.items(), range(1, 5))
    for (dtype, driver), (number, op), reduced in every:
        line = f"{driver} -R {','.join(map(str, range(reduced)))} -O {number}"
        recipes[f"{op} {dtype}: {line}"] = partial(Case.from_miopen, f"MIOpenDriver {line}")
    return Suite(recipes)


def miopen_casts(*, every_view: bool = False) -> Suite:
    """Return each pair of five types, at four scales, clamped and not, into a strided view.

    `every_view` adds 36 other shapes and offsets to the test's usual one.
    """
    views = [_USUAL_VIEW, *(itertools.product(_CAST_SHAPES, _OFFSETS) if every_view else ())]
    recipes = {}
    every = itertools.product(views, _CAST_TYPES, _CAST_TYPES, _ALPHAS.items(), (False, True))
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


_ORT_SEED = 5566
_ORT_OPS = {"SoftmaxGrad": "softmax_grad", "LogSoftmaxGrad": "log_softmax_grad"}
_ORT_SHAPES = {
    "SmallTensor_LastAxis": (4, 2, 128),
    "SmallTensor_AllAxis": (4, 2, 128),
    "LargeTensor_LastAxis": (8, 16, 2048),
    "LargeTensor_AllAxis": (8, 16, 512),
    "LargeTensor_LastAxis_Float16": (8, 16, 2048),
    "LargeTensor_LastAxis_Float16_NoPowerOfTwo": (8, 16, 1500),
    "LargeTensor_AllAxis_Float16": (8, 16, 512),
    "LargeTensor_AllAxis_Float16_NoPowerOfTwo": (8, 16, 1500),
}


def onnxruntime_softmax_gradients() -> Suite:
    """Return the CUDA and ROCm kernel tests, by their own names and with upstream's tolerances.

    An AllAxis test is two cases. Those of opset 13 seed from the clock; here all use one seed.
    """
    recipes = {}
    for version, test, suffix in itertools.product(("", "_13"), _ORT_OPS, _ORT_SHAPES):
        if not (version and "Float16" in suffix):
            for axis in (0, 1) if "AllAxis" in suffix else (2,):
                name = f"{test}{version}_{suffix} axis={axis}"
                recipes[name] = partial(_ort_case, _ORT_OPS[test], suffix, axis, bool(version))
    return Suite(recipes)


def _ort_case(op: str, suffix: str, axis: int, is_opset_13: bool) -> Case:
    shape, dtype = _ORT_SHAPES[suffix], "float16" if "Float16" in suffix else "float32"
    first, second = _minstd(2 * math.prod(shape), _ORT_SEED).reshape(2, *shape)
    dy = _between(first, 0 if is_opset_13 else -1, 1)
    y = _between(second, 0.02 if is_opset_13 else -1.02, 1.02)  # noise, and no softmax's output
    is_long_log = (op, suffix, is_opset_13) == ("log_softmax_grad", "LargeTensor_AllAxis", False)
    tolerance = 1e-3 if dtype == "float16" or is_long_log else 1e-4
    # Before opset 13, the axis is where the tensor is folded into rows.
    axes = axis if is_opset_13 or axis == len(shape) - 1 else tuple(range(axis, len(shape)))
    inputs = {"dy": dy.astype(dtype), "y": y.astype(dtype)}
    return Case(op, inputs, tolerance=(tolerance, tolerance), axis=axes)


def _minstd(count: int, seed: int) -> np.ndarray:
    """Return the draws of std::default_random_engine, as fractions of its range."""
    multiplier, modulus = 16807, 2**31 - 1
    states = np.array([seed * multiplier % modulus])
    while len(states) < count:
        # The state n steps on is this one times the multiplier to the n.
        states = np.concatenate([states, states * pow(multiplier, len(states), modulus) % modulus])
    return (states[:count] - 1) / 2**31


def _mersenne(count: int, seed: int) -> np.ndarray:
    """Return the same of std::mt19937, which NumPy's legacy generator seeds alike."""
    return np.random.RandomState(seed).randint(2**32, size=count, dtype="u4") / 2**32


def _between(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return what libstdc++'s uniform_real_distribution<float> makes of them, bit for bit."""
    uniform = np.minimum(draws.astype(np.float32), np.nextafter(np.float32(1), np.float32(0)))
    return uniform * (np.float32(high) - np.float32(low)) + np.float32(low)
