"""The kernel reads or writes the right values in the wrong places."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._engine.host.passes import reference_of
from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import NEW, Node, constant
from numtoolkit._graph.structure import (
    number_in,
    unviewed,
)
from numtoolkit._hypotheses import masks, rearrangements, selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at, with_operand
from numtoolkit._hypotheses.programs.rearrangements import (
    Rearrangement,
    across_axes,
    along_axis,
    dealt,
    picking,
)
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written, names_of
from numtoolkit._hypotheses.rearrangements import axis_orders, order_words
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._wording import listing

_LARGEST_SEARCHED = 1 << 22  # elements, for looking the output's values up in the reference
_RUN = 8
_FEWEST_MOVED = 4  # different values

Reading = tuple[str, tuple[int, ...], int, float]  # words, strides, offset, rarity
_AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
_MOST_CHUNKS = 6
_LONGEST_WORD = 16  # values packed in one integer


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


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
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
    is_varied = sampled.variety >= _FEWEST_MOVED and selections.gives_values(sampled.problem)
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


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    yield from _repeats(sampled)
    yield from _pairings(sampled)
    yield from _packings(sampled)
    yield from _chunks(sampled)
    yield from _indices(sampled)
    for tensor in sampled.tensors:
        yield from _gaps(sampled, tensor)
    pads = (s for s in sampled.nodes if s.kind == "concatenate")
    shifts = {1} | {a.shape[s.axis] for s in pads for a in s.args if number_in(a) is not None}
    for group in _read_together(sampled):
        origin = sampled.first_use(group[0])
        for way in _ways(group, shifts):
            detail, edits = f"{names_of(group)} read {way.words}", dict.fromkeys(group, way.edit)
            yield Change(detail, edits, way.rarity, origin, "", way.reads_unknown_memory)
    for way in _ways([sampled.root], [1]):
        detail, edits = f"the output is the true one, read {way.words}", {sampled.root: way.edit}
        yield Change(detail, edits, way.rarity + 1, None, "", way.reads_unknown_memory)


def _ways(group: list[Node], shifts: Sequence[int] | set[int]) -> Iterator[Rearrangement]:
    shape = group[0].shape
    for axis in (axis for axis in range(-len(shape), 0) if shape[axis] > 1):
        yield from along_axis(shape[axis], axis, shifts)
    yield from across_axes(shape)


def _read_together(sampled: SampledOutput) -> Iterator[list[Node]]:
    """Each tensor, and those of one shape, which often share their index arithmetic."""
    tensors = [tensor for tensor in sampled.tensors if tensor.size > 1]
    yield from ([tensor] for tensor in tensors)
    for shape in dict.fromkeys(tensor.shape for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.shape == shape]
        if len(alike) > 1:
            yield alike
        if len(alike) == 3:
            yield alike[1:]


def _gaps(sampled: SampledOutput, tensor: Node) -> Iterator[Change]:
    values = sampled.problem.inputs[tensor.name] if tensor.kind == "input" else tensor.value
    if not isinstance(values, np.ndarray) or values.flags.c_contiguous or min(values.strides) <= 0:
        return
    strides = [stride * values.itemsize for stride in row_major_strides(values.shape)]
    reach = sum((n - 1) * stride for n, stride in zip(values.shape, values.strides, strict=True))
    if reach >= values.nbytes - values.itemsize:  # so that we stay inside its memory
        bits = np.lib.stride_tricks.as_strided(values.view(f"u{values.itemsize}"), strides=strides)
        packed = constant(bits.view(values.dtype))
        detail = f"`{tensor.name}` is a strided view, and is read as if it were contiguous"
        yield Change(detail, {tensor: lambda _: packed}, 1, sampled.first_use(tensor))


def _repeats(sampled: SampledOutput) -> Iterator[Change]:
    def is_repeat(stage: Node) -> bool:
        is_merged = any(reader.kind == "reshape" for reader in sampled.readers[stage])
        return stage.kind == "permute" and stage.size > stage.args[0].size > 1 and is_merged

    repeats = list(filter(is_repeat, sampled.nodes))
    groups = [[stage] for stage in repeats[:8]] + [repeats] * (len(repeats) > 1)
    for group, side in itertools.product(groups, (-1, 1)):
        wrong, right = ("in turn", "in groups")[::-side]
        detail = f"{names_of(group)} repeated {wrong}, where the function repeats {right}"
        fix = "Check the index: i // copies gives groups, and i % count gives turns."
        yield at(group, partial(_repeated_otherwise, side), detail, 1.5, fix=fix)


def _repeated_otherwise(side: int, repeat: Node) -> Node:
    axis = next(p for p, a in enumerate(repeat.axes) if a == NEW and repeat.shape[p] > 1)
    return build.reshape(build.transpose(repeat, axis, axis + side), repeat.shape)


def _pairings(sampled: SampledOutput) -> Iterator[Change]:
    """The kernel pairs other elements along an axis, and so is right for a shuffled tensor."""
    shape = sampled.root.shape
    origin = next((s.origin for s in sampled.nodes if s.kind in ("gather", "reshape")), None)
    for axis in (axis for axis in range(-len(shape), 0) if shape[axis] > 2):
        length = shape[axis]
        lengths = {t: t.shape[axis] for t in sampled.tensors if t.ndim >= -axis}
        shorter = {n for n in lengths.values() if 1 < n < length}
        # Only the first part of the axis may be paired, as in a partial rotation.
        parts = {length} | {n * k for n in shorter for k in (1, 2) if n * k < length and axis == -1}
        ways = [(length, n, "groups are taken in turn, not in runs") for n in shorter]
        for part in (part for part in parts if part > 2):
            ways += [(part, 2, "neighbours are paired, not halves")]
            ways += [(part, part // 2, "halves are paired, not neighbours")]
        for part, hands, words in (way for way in ways if way[0] % way[1] == 0):
            order = np.concatenate([dealt(part, hands), np.arange(part, length)])
            along = tuple(tensor for tensor, n in lengths.items() if n in (part, length))
            for group in {along, tuple(t for t in along if t.shape == shape)} - {()}:
                edits = {tensor: picking(order[: lengths[tensor]], axis) for tensor in group}
                edits[sampled.root] = picking(np.argsort(order), axis)
                yield Change(f"along axis {axis}, {words}", edits, 2.5, origin)


def _packings(sampled: SampledOutput) -> Iterator[Change]:
    def is_unpacked(stage: Node) -> bool:
        is_short = stage.kind == "reshape" and 1 < stage.args[0].shape[-1] <= _LONGEST_WORD
        return is_short and stage.args[0].ndim > stage.ndim

    for group in sampled.sites(is_unpacked):
        count = group[0].args[0].shape[-1]
        orders = {"in the opposite order": np.arange(count)[::-1]}
        if count == len(_AWQ):
            orders |= {"in AWQ's order": np.array(_AWQ), "as if in AWQ's order": np.argsort(_AWQ)}
            orders["with each byte's nibbles swapped"] = np.arange(count) ^ 1
        fix = "Check which value the kernel takes from the low bits of each word."
        for words, order in orders.items():
            edit = partial(_within_words, picking(order, -1))
            yield at(group, edit, f"the {count} values of each word come {words}", 1.5, fix=fix)
        detail = f"the {count} values of each word go to {count} blocks, not to neighbours"
        yield at(group, partial(_within_words, build.transpose), detail, 3, fix=fix)
    for group in sampled.sites(lambda s: s.kind == "concatenate" and len(s.args) == 2):
        yield at(group, lambda s: s.but(args=s.args[::-1]), "the two parts change places", 2.5)


def _chunks(sampled: SampledOutput) -> Iterator[Change]:
    """The kernel takes the equal parts of a tensor, such as a cell's gates, in another order."""
    slices = [
        s for s in sampled.nodes if s.kind == "gather" and unviewed(s.args[1]).kind == "positions"
    ]
    for source in dict.fromkeys(stage.args[0] for stage in slices):
        parts = [stage for stage in slices if stage.args[0] is source]
        for a, b in itertools.combinations(parts, 2) if len(parts) <= _MOST_CHUNKS else ():
            if a.shape == b.shape and a.axis == b.axis:
                starts = sorted(unviewed(part.args[1]).value for part in (a, b))
                where = f"from {starts[0]} and {starts[1]}"
                detail = f"the parts of {as_written(source)} {where} change places"
                swap = {a: _indexed_as(b), b: _indexed_as(a)}
                yield Change(detail, swap, 3, a.origin, habits=(tuple(starts),))


def _indexed_as(other: Node) -> Edit:
    return lambda gather: with_operand(gather, 1, other.args[1])


def _within_words(edit: Edit, merged: Node) -> Node:
    return build.reshape(edit(merged.args[0]), merged.shape)


def _indices(sampled: SampledOutput) -> Iterator[Change]:
    for stage in sampled.nodes:
        is_index = (
            stage.kind == "input" and stage in sampled.whole and stage not in sampled.carries_data
        )
        if is_index or (stage.kind == "positions" and stage in sampled.carries_data):
            for shift in (1, -1):
                detail = f"{as_written(stage)} is one too {'high' if shift > 0 else 'low'}"
                yield at([stage], lambda s, n=shift: s + n, detail, 3)
        if stage.kind == "positions" and stage.value and stage in sampled.carries_data:
            detail = f"positions count from 0, not from {stage.value:,}"
            yield at([stage], lambda s: s.but(value=0), detail, 2.5)
        if is_index and stage.ndim:
            detail = f"`{stage.name}` is ignored, and elements are taken in their stored order"
            yield at([stage], lambda s: build.flat_positions(s.shape), detail, 3)
            yield at([stage], lambda s: build.positions(s.shape[-1]), detail, 3.5)
    for group in sampled.sites(lambda s: s.kind == "scan"):
        yield at(group, _scanned_backwards, f"{as_written(group[0])} runs from the other end", 3)


def _scanned_backwards(scan: Node) -> Node:
    backwards = with_operand(scan, 0, composites.flipped(scan.args[0], scan.axis))
    return composites.flipped(backwards, scan.axis)


FAULT = Fault(
    "wrong_layout",
    "wrong",
    "Pass the tensor's real strides and offset to the kernel, or make it contiguous first, and "
    "check the kernel's index arithmetic.",
    changes=_changes,
    replays=_replays,
    long_shots=_long_shots,
    is_about_places=True,
)
