"""The kernel reads or writes with the wrong strides or offset."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from numtoolkit._engine.host import reference_of
from numtoolkit._engine.sources import Strided, row_major_strides
from numtoolkit._faults import masks
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._faults.words import listing
from numtoolkit._floats.rounding import spacing

_LARGEST_SEARCHED = 1 << 22  # elements, for looking the output's values up in the reference
_RUN = 8

Reading = tuple[str, tuple[int, ...], int, float]  # words, strides, offset, rarity


def _permutations(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Other orders in which the axes could lie in memory, slowest first."""
    every = tuple(range(len(shape)))
    swapped = (*every[:-2], *every[:-3:-1])
    orders = itertools.permutations(every) if len(shape) <= 4 else ()
    seen = {tuple(axis for axis in every if shape[axis] > 1)}
    for order in (every[::-1], swapped, *orders):
        if (effect := tuple(axis for axis in order if shape[axis] > 1)) not in seen:
            seen.add(effect)
            yield order


def _order_words(order: tuple[int, ...]) -> str:
    return "column-major" if list(order) == sorted(order)[::-1] else f"in axis order {order}"


def _readings(shape: tuple[int, ...]) -> Iterator[Reading]:
    packed = row_major_strides(shape)
    for order in _permutations(shape):
        by_axis = dict(zip(order, row_major_strides([shape[a] for a in order]), strict=True))
        strides = tuple(by_axis[axis] for axis in range(len(shape)))
        yield f"as if it were {_order_words(order)}", strides, 0, 3
    rows = [stride for stride, size in zip(packed, shape, strict=True) if size > 1]
    for offset in dict.fromkeys([*range(1, 17), 32, 64, *rows]):
        for signed in (offset, -offset):
            yield f"with its offset off by {signed:+}", packed, signed, 6.5
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        stride = packed[axis]
        padded = [stride + extra for extra, tile in masks.paddings(stride) if tile <= 256]
        for other in dict.fromkeys([0, stride + 1, stride - 1, 2 * stride, *padded[: stride - 1]]):
            outer = row_major_strides(shape[: axis + 1])
            strides = (*(other * step for step in outer), *packed[axis + 1 :])
            yield f"with stride {other} on axis {axis}, where it is {stride}", strides, 0, 7


def _looked_up(scene: Scene) -> Iterator[Reading]:
    """For an elementwise op: find where in the right answer the output's values lie."""
    problem, shape = scene.problem, scene.problem.shape
    if problem.axes or not shape or math.prod(shape) > _LARGEST_SEARCHED or shape[-1] < 3:
        return
    truth, actual = reference_of(problem, False).ravel(), scene.tensor()
    allowed = (
        4 * spacing(truth, scene.output) * (not scene.output.is_integer) + scene.output.is_integer
    )

    def address(index: tuple[int, ...]) -> int | None:
        run = actual[index][:_RUN].astype(float)
        starts = np.arange(len(truth) - len(run) + 1)
        for place, value in enumerate(run):
            starts = starts[abs(truth[starts + place] - value) <= allowed[starts + place]]
        return int(starts[0]) if len(starts) else None

    origin, packed = (0,) * (len(shape) - 1), row_major_strides(shape)
    if (offset := address(origin)) is not None:
        steps = [(*origin[:a], min(1, shape[a] - 1), *origin[a + 1 :]) for a in range(len(origin))]
        found = zip(map(address, steps), packed, strict=False)
        strides = (*(usual if at is None else at - offset for at, usual in found), 1)
        yield f"with its offset off by {offset:+}", packed, offset, 9
        yield f"with strides {strides} and offset {offset}, not {packed} and 0", strides, offset, 10


def _fits_float64(tensor: np.ndarray) -> bool:
    """A misread tensor is carried in float64, which must not change it any further."""
    is_long = tensor.dtype.kind in "iu" and tensor.itemsize == 8
    return not is_long or max(int(tensor.max(initial=0)), -int(tensor.min(initial=0))) <= 2**53


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    problem = scene.problem
    tensors = {node.name: scene.tensor(node.name) for node in scene.inputs}
    tensors = {name: tensor for name, tensor in tensors.items() if _fits_float64(tensor)}
    full = [name for name, tensor in tensors.items() if tensor.shape == problem.shape]
    for names in [full] * (len(full) > 1) + [[name] for name in tensors]:
        shape = tensors[names[0]].shape
        subject = f"{listing(names)} {'is' if len(names) == 1 else 'are'} read"

        def reading(words: str, sources: dict[str, Any], rarity: float) -> Hypothesis:
            changes = {"inputs": {**problem.inputs, **sources}}
            return Hypothesis(
                words, scene.formula, rarity, 0, "", changes, reads_unknown_memory=True
            )

        for words, strides, offset, rarity in (*_readings(shape), *_looked_up(scene)):
            misread = {name: Strided(tensors[name], shape, strides, offset) for name in names}
            yield reading(f"{subject} {words}", misread, rarity)
        for order in _permutations(shape):
            packed = row_major_strides(shape)
            misread = {n: Strided(tensors[n].transpose(order), shape, packed) for n in names}
            yield reading(f"{subject} as if packed, but lies {_order_words(order)}", misread, 4)
    shape = problem.output_shape
    for order in _permutations(shape):
        written = np.reshape(scene.tensor(), [shape[axis] for axis in order])
        changes = {"actual": written.transpose(np.argsort(order))}
        yield Hypothesis(
            f"the output is written {_order_words(order)}", scene.formula, 4, changes=changes
        )


FAULT = Fault(
    "wrong_layout",
    "wrong",
    "Pass the tensor's real strides and offset to the kernel, or make it contiguous first.",
    _propose,
)
