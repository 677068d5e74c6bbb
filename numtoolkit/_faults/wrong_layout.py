"""The kernel reads or writes with the wrong strides or offset."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._engine.host.passes import reference_of
from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.rounding import spacing
from numtoolkit._hypotheses import masks, rearrangements, selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.rearrangements import axis_orders, order_words
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._wording import listing

_LARGEST_SEARCHED = 1 << 22  # elements, for looking the output's values up in the reference
_RUN = 8
_FEWEST_MOVED = 4  # different values

Reading = tuple[str, tuple[int, ...], int, float]  # words, strides, offset, rarity


def _readings(shape: tuple[int, ...]) -> Iterator[Reading]:
    packed = row_major_strides(shape)
    for order in axis_orders(shape):
        by_axis = dict(zip(order, row_major_strides([shape[a] for a in order]), strict=True))
        strides = tuple(by_axis[axis] for axis in range(len(shape)))
        yield f"as if it were {order_words(order)}", strides, 0, 3
    rows = [stride for stride, size in zip(packed, shape, strict=True) if size > 1]
    for offset in dict.fromkeys([*range(1, 17), 32, 64, *rows]):
        for signed in (offset, -offset):
            yield f"with its offset off by {signed:+}", packed, signed, 6.5
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        stride = packed[axis]
        padded = [stride + extra for extra, tile in masks.paddings(stride) if tile <= 256]
        for other in dict.fromkeys(
            [0, stride + 1, stride - 1, 2 * stride, 3 * stride, *padded[: stride - 1]]
        ):
            outer = row_major_strides(shape[: axis + 1])
            strides = (*(other * step for step in outer), *packed[axis + 1 :])
            yield f"with stride {other} on axis {axis}, where it is {stride}", strides, 0, 7


def _looked_up(sampled: SampledProblem) -> Iterator[Reading]:
    """For an elementwise op: find where in the right answer the output's values lie."""
    problem, shape = sampled.problem, sampled.problem.shape
    if problem.axes or not shape or math.prod(shape) > _LARGEST_SEARCHED or shape[-1] < 3:
        return
    truth, actual = reference_of(problem, False).ravel(), sampled.tensor()
    allowed = (
        4 * spacing(truth, sampled.output) * (not sampled.output.is_integer)
        + sampled.output.is_integer
    )

    def address(index: tuple[int, ...]) -> int | None:
        run = actual[index][:_RUN].astype(float)
        starts = np.arange(len(truth) - len(run) + 1)
        for offset, value in enumerate(run):
            starts = starts[abs(truth[starts + offset] - value) <= allowed[starts + offset]]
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


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    problem = sampled.problem
    tensors = {node.name: sampled.tensor(node.name) for node in sampled.inputs}
    tensors = {name: tensor for name, tensor in tensors.items() if _fits_float64(tensor)}
    full = [name for name, tensor in tensors.items() if tensor.shape == problem.shape]
    for names in [full] * (len(full) > 1) + [[name] for name in tensors]:
        shape = tensors[names[0]].shape
        subject = f"{listing(names)} {'is' if len(names) == 1 else 'are'} read"

        def reading(words: str, sources: dict[str, Any], rarity: float) -> Hypothesis:
            changes = {"inputs": {**problem.inputs, **sources}}
            return Hypothesis(
                words, sampled.formula, rarity, 0, "", changes, reads_unknown_memory=True
            )

        for words, strides, offset, rarity in (*_readings(shape), *_looked_up(sampled)):
            misread = {name: Strided(tensors[name], shape, strides, offset) for name in names}
            yield reading(f"{subject} {words}", misread, rarity)
        for order in axis_orders(shape):
            packed = row_major_strides(shape)
            misread = {n: Strided(tensors[n].transpose(order), shape, packed) for n in names}
            yield reading(f"{subject} as if packed, but lies {order_words(order)}", misread, 4)
    yield from _misread(sampled, tensors, rearrangements.without_gaps)
    along_rows = {n.name: tensors[n.name] for n in sampled.inputs if n.varies and n.name in tensors}
    yield from _misread(sampled, along_rows, partial(_misaligned, shape=problem.shape))
    for words, output, rarity in rearrangements.usual(sampled.tensor()):
        yield Hypothesis(words, sampled.formula, rarity, changes={"actual": output})
    yield from selections.other_origins(sampled)


def _misread(
    sampled: SampledProblem,
    tensors: dict[str, np.ndarray],
    misreadings: Callable[[np.ndarray], Iterable[tuple[str, np.ndarray]]],
) -> Iterator[Hypothesis]:
    """Each way to misread an input, for every input that it applies to and for each alone."""
    ways: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        for words, misread in misreadings(tensor):
            ways.setdefault(words, {})[name] = misread
    for words, sources in ways.items():
        for names in dict.fromkeys([tuple(sources), *((name,) for name in sources)]):
            detail = f"{listing(names)} {'is' if len(names) == 1 else 'are'} {words}"
            changes = {"inputs": {**sampled.problem.inputs, **{n: sources[n] for n in names}}}
            yield Hypothesis(detail, sampled.formula, 5, changes=changes, reads_unknown_memory=True)


def _misaligned(tensor: np.ndarray, shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
    """Wrong ways to stretch a vector, such as a weight or a divisor, over a larger tensor."""
    along = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    if len(along) != 1 or tensor.shape == shape:
        return
    vector = tensor.ravel()
    for axis, size in enumerate(shape):
        if axis != along[0] and size == len(vector):
            words = f"broadcast along axis {axis}, and not along axis {along[0]}"
            yield words, np.broadcast_to(np.swapaxes(tensor, axis, along[0]), shape)
    for tile in (tile for tile in masks.TILES if 32 <= tile < len(vector)):
        words = f"indexed by the place in a tile of {tile}, so that the first {tile} values repeat"
        yield words, np.resize(vector[:tile], tensor.shape)


def _long_shots(sampled: SampledProblem) -> Iterator[Hypothesis]:
    is_varied = sampled.variety >= _FEWEST_MOVED and not sampled.problem.returns_indices
    if is_varied and sampled.summary.size <= _LARGEST_SEARCHED:
        truth = reference_of(sampled.problem, False)
        yield Hypothesis(
            f"the output has the right values in the wrong places; the failing elements "
            f"{sampled.pattern.words()}",
            sampled.formula,
            rarity=8,
            fix="Check the index arithmetic of the loads and the stores.",
            changes={"actual": rearrangements.ranked_like(sampled.tensor(), truth)},
            fingerprint="Put in the order of the true values, every output is right.",
        )


FAULT = Fault(
    "wrong_layout",
    "wrong",
    "Pass the tensor's real strides and offset to the kernel, or make it contiguous first.",
    _propose,
    long_shots=_long_shots,
    is_about_places=True,
)
