"""The kernel reads or writes the right bits as another type."""

import itertools
from collections.abc import Iterator
from functools import partial

from numtoolkit._floats.formats import FORMATS, Format
from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import names_of
from numtoolkit._program.stages import (
    Stage,
    apply,
    table,
)
from numtoolkit._program.structure import (
    number_in,
)


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    by_format: dict[Format, list[Stage]] = {}
    for tensor in sampled.tensors:
        assert tensor.format is not None
        by_format.setdefault(tensor.format, []).append(tensor)
    for fmt, tensors in by_format.items():
        groups = [[tensor] for tensor in tensors[:4]] + [tensors] * (len(tensors) > 1)
        for other, group in itertools.product(_same_size(fmt), groups):
            read, origin = partial(_read_as, sampled, other), sampled.first_use(group[0])
            detail = f"{names_of(group)} {fmt}, but read as {other}"
            yield Change(detail, dict.fromkeys(group, read), 2, origin)
            if other.has_nan and not other.has_negative_zero:  # whose bits are its NaN
                yield Change(detail, dict.fromkeys(group, partial(_without_nan, read)), 2, origin)
    nibbles = [stage for stage in sampled.stages if _is_nibble(sampled, stage)]
    if nibbles:
        for words, edit in {
            "signed, where the function takes them as unsigned": lambda s: s - 16 * (s >= 8),
            "two's complement, where the function offsets them by 8": lambda s: apply("xor", s, 8),
        }.items():
            yield at(nibbles, edit, f"the 4-bit values are read as {words}", 2)
    for group in sampled.sites(lambda s: s.kind == "convert" and not s.format.is_integer):  # type: ignore[union-attr]
        for other in _same_size(group[0].format):  # type: ignore[arg-type]
            detail = f"the kernel converts to {other}, not to {group[0].format}"
            yield at(group, lambda s, other=other: s.but(format=other), detail, 3)


def _same_size(fmt: Format) -> list[Format]:
    def width(one: Format) -> tuple[int, bool, bool]:
        return one.dtype.itemsize, one.is_integer, one.is_in_version_1 and one.largest > 100

    if fmt.dtype.itemsize > 2 or not width(fmt)[2]:
        return []
    return [other for other in FORMATS.values() if other is not fmt and width(other) == width(fmt)]


def _read_as(sampled: SampledOutput, other: Format, tensor: Stage) -> Stage:
    values = sampled.problem.inputs[tensor.name] if tensor.kind == "input" else tensor.value
    return table(values.view(other.dtype))


def _without_nan(read: Edit, tensor: Stage) -> Stage:
    return apply("where", apply("same", found := read(tensor), found), found, 0)


def _is_nibble(sampled: SampledOutput, stage: Stage) -> bool:
    if stage.is_map("and"):
        return 15 in map(number_in, stage.args)
    is_last = not any(reader.is_map("and") for reader in sampled.readers[stage])
    return stage.is_map("shift_right") and number_in(stage.args[1]) == 4 and is_last


FAULT = ProgramFault(
    "wrong_format",
    "wrong",
    "Make the kernel, its dispatch and the dump agree on the type, and on whether it has a sign.",
    _propose,
)
