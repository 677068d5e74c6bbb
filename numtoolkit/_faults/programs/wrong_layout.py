"""The kernel reads or writes the right values in the wrong places."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._hypotheses.programs import rearrangements
from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.rearrangements import dealt, picking
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import formula, names_of
from numtoolkit._program import build, composites
from numtoolkit._program.stages import NEW, Stage, table
from numtoolkit._program.structure import (
    number_in,
    unviewed,
)

_AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
_MOST_CHUNKS = 6
_LONGEST_WORD = 16  # values packed in one integer


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    yield from _repeats(sampled)
    yield from _pairings(sampled)
    yield from _packings(sampled)
    yield from _chunks(sampled)
    yield from _indices(sampled)
    for tensor in sampled.tensors:
        yield from _gaps(sampled, tensor)
    pads = (s for s in sampled.stages if s.kind == "concatenate")
    shifts = {1} | {a.shape[s.axis] for s in pads for a in s.args if number_in(a) is not None}
    for group in _read_together(sampled):
        origin = sampled.first_use(group[0])
        for way in _ways(group, shifts):
            detail, edits = f"{names_of(group)} read {way.words}", dict.fromkeys(group, way.edit)
            yield Change(detail, edits, way.rarity, origin, "", way.reads_unknown_memory)
    for way in _ways([sampled.root], [1]):
        detail, edits = f"the output is the true one, read {way.words}", {sampled.root: way.edit}
        yield Change(detail, edits, way.rarity + 1, None, "", way.reads_unknown_memory)


def _ways(
    group: list[Stage], shifts: Sequence[int] | set[int]
) -> Iterator[rearrangements.Rearrangement]:
    shape = group[0].shape
    for axis in (axis for axis in range(-len(shape), 0) if shape[axis] > 1):
        yield from rearrangements.along_axis(shape[axis], axis, shifts)
    yield from rearrangements.across_axes(shape)


def _read_together(sampled: SampledOutput) -> Iterator[list[Stage]]:
    """Each tensor, and those of one shape, which often share their index arithmetic."""
    tensors = [tensor for tensor in sampled.tensors if tensor.size > 1]
    yield from ([tensor] for tensor in tensors)
    for shape in dict.fromkeys(tensor.shape for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.shape == shape]
        if len(alike) > 1:
            yield alike
        if len(alike) == 3:
            yield alike[1:]


def _gaps(sampled: SampledOutput, tensor: Stage) -> Iterator[Change]:
    values = sampled.problem.inputs[tensor.name] if tensor.kind == "input" else tensor.value
    if not isinstance(values, np.ndarray) or values.flags.c_contiguous or min(values.strides) <= 0:
        return
    strides = [stride * values.itemsize for stride in row_major_strides(values.shape)]
    reach = sum((n - 1) * stride for n, stride in zip(values.shape, values.strides, strict=True))
    if reach >= values.nbytes - values.itemsize:  # so that we stay inside its memory
        bits = np.lib.stride_tricks.as_strided(values.view(f"u{values.itemsize}"), strides=strides)
        packed = table(bits.view(values.dtype))
        detail = f"`{tensor.name}` is a strided view, and is read as if it were contiguous"
        yield Change(detail, {tensor: lambda _: packed}, 1, sampled.first_use(tensor))


def _repeats(sampled: SampledOutput) -> Iterator[Change]:
    def is_repeat(stage: Stage) -> bool:
        is_merged = any(reader.kind == "reshape" for reader in sampled.readers[stage])
        return stage.kind == "arrange" and stage.size > stage.args[0].size > 1 and is_merged

    repeats = list(filter(is_repeat, sampled.stages))
    groups = [[stage] for stage in repeats[:8]] + [repeats] * (len(repeats) > 1)
    for group, side in itertools.product(groups, (-1, 1)):
        wrong, right = ("in turn", "in groups")[::-side]
        detail = f"{names_of(group)} repeated {wrong}, where the function repeats {right}"
        fix = "Check the index: i // copies gives groups, and i % count gives turns."
        yield at(group, partial(_repeated_otherwise, side), detail, 1.5, fix=fix)


def _repeated_otherwise(side: int, repeat: Stage) -> Stage:
    axis = next(p for p, a in enumerate(repeat.axes) if a == NEW and repeat.shape[p] > 1)
    return build.reshape(build.transpose(repeat, axis, axis + side), repeat.shape)


def _pairings(sampled: SampledOutput) -> Iterator[Change]:
    """The kernel pairs other elements along an axis, and so is right for a shuffled tensor."""
    shape = sampled.root.shape
    origin = next((s.origin for s in sampled.stages if s.kind in ("gather", "reshape")), None)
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
    def is_unpacked(stage: Stage) -> bool:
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
        s for s in sampled.stages if s.kind == "gather" and unviewed(s.args[1]).kind == "positions"
    ]
    for source in dict.fromkeys(stage.args[0] for stage in slices):
        parts = [stage for stage in slices if stage.args[0] is source]
        for a, b in itertools.combinations(parts, 2) if len(parts) <= _MOST_CHUNKS else ():
            if a.shape == b.shape and a.axis == b.axis:
                starts = sorted(unviewed(part.args[1]).value for part in (a, b))
                detail = (
                    f"the parts of {formula(source)} from {starts[0]} and {starts[1]} change places"
                )
                swap = {a: _indexed_as(b), b: _indexed_as(a)}
                yield Change(detail, swap, 3, a.origin, habits=(tuple(starts),))


def _indexed_as(other: Stage) -> Edit:
    return lambda gather: with_operand(gather, 1, other.args[1])


def _within_words(edit: Edit, merged: Stage) -> Stage:
    return build.reshape(edit(merged.args[0]), merged.shape)


def _indices(sampled: SampledOutput) -> Iterator[Change]:
    for stage in sampled.stages:
        is_index = (
            stage.kind == "input" and stage in sampled.whole and stage not in sampled.carries_data
        )
        if is_index or (stage.kind == "positions" and stage in sampled.carries_data):
            for shift in (1, -1):
                detail = f"{formula(stage)} is one too {'high' if shift > 0 else 'low'}"
                yield at([stage], lambda s, n=shift: s + n, detail, 3)
        if stage.kind == "positions" and stage.value and stage in sampled.carries_data:
            detail = f"positions count from 0, not from {stage.value:,}"
            yield at([stage], lambda s: s.but(value=0), detail, 2.5)
        if is_index and stage.ndim:
            detail = f"`{stage.name}` is ignored, and elements are taken in their stored order"
            yield at([stage], lambda s: build.flat_positions(s.shape), detail, 3)
            yield at([stage], lambda s: build.positions(s.shape[-1]), detail, 3.5)
    for group in sampled.sites(lambda s: s.kind == "scan"):
        yield at(group, _scanned_backwards, f"{formula(group[0])} runs from the other end", 3)


def _scanned_backwards(scan: Stage) -> Stage:
    backwards = with_operand(scan, 0, composites.flipped(scan.args[0], scan.axis))
    return composites.flipped(backwards, scan.axis)


FAULT = ProgramFault(
    "wrong_layout",
    "wrong",
    "Check the strides, offsets and index arithmetic with which the kernel reaches that tensor.",
    _propose,
)
