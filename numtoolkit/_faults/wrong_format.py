"""The kernel reads or writes the bits as another type."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.formats import FORMATS, TF32, Format
from numtoolkit._floats.store import Store
from numtoolkit._graph.nodes import (
    Node,
    apply,
    constant,
)
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import names_of
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_LARGEST_COPIED = 1 << 24  # elements, for a type of another size


def _others(fmt: Format) -> list[Format]:
    whole_bytes = (f for f in FORMATS.values() if f is not TF32 and not f.spare_bits)
    # Exponents alone are often kept as integers, but pass for no other float.
    return [f for f in whole_bytes if f.dtype != fmt.dtype and (f.has_zero or fmt.is_integer)]


def _as(tensor: np.ndarray, fmt: Format) -> Any:
    """The first bytes of `tensor`'s buffer as as many elements of `fmt`, or None if too costly."""
    if fmt.dtype.itemsize == tensor.itemsize:
        return tensor.view(fmt.dtype)
    if fmt.is_integer or fmt.dtype.itemsize == 1 or tensor.size > _LARGEST_COPIED:
        return None
    raw = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    values = raw[: raw.size - raw.size % fmt.dtype.itemsize].view(fmt.dtype)
    if values.size >= tensor.size:
        return values[: tensor.size].reshape(tensor.shape)
    return Strided(values, tensor.shape, row_major_strides(tensor.shape)) if values.size else None


def _storing(store: Store, fmt: Format) -> Store:
    if fmt.is_integer == store.format.is_integer:
        return replace(store, format=fmt)
    return Store(fmt, "toward_zero", "wrap") if fmt.is_integer else Store(fmt)


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    problem = sampled.problem
    # Misread bits give all sorts of values. Zero and NaN look the same in every type.
    seen = sampled.actual[sampled.failing]
    if not (np.isfinite(seen) & (seen != 0)).any():
        return
    tensors = {node.name: sampled.tensor(node.name) for node in sampled.inputs}
    for fmt in dict.fromkeys(sampled.inputs.values()):
        alike = [node.name for node, own in sampled.inputs.items() if own == fmt]
        for names in [alike] + [[name] for name in alike if len(alike) > 1]:
            subject = f"the {fmt} bits of {' and '.join(names)} are read as"
            for other in _others(fmt):
                misread = {name: _as(tensors[name], other) for name in names}
                if all(source is not None for source in misread.values()):
                    yield from _reading(sampled, f"{subject} {other}", misread, fmt, other)
    for other in _others(sampled.output):
        if isinstance(written := _as(sampled.tensor(), other), np.ndarray):
            yield Hypothesis(
                f"the output holds {other} bits, where the case says {sampled.output}",
                sampled.formula,
                rarity=3,
                changes={"actual": written, "store": _storing(problem.store, other)},
            )


def _reading(
    sampled: SampledProblem, detail: str, misread: dict[str, Any], fmt: Format, other: Format
) -> Iterator[Hypothesis]:
    problem = sampled.problem
    changes = {"inputs": {**problem.inputs, **misread}}
    runs_out = other.dtype.itemsize > fmt.dtype.itemsize
    yield Hypothesis(detail, sampled.formula, 3, changes=changes, reads_unknown_memory=runs_out)
    if sampled.output == fmt and other.dtype.itemsize == fmt.dtype.itemsize:
        if np.isnan(sampled.rows.stored[sampled.failing].view(other.dtype)).all():
            return  # any wrong bits would match as NaN
        written = {"actual": _as(sampled.tensor(), other)}
        written["store"] = _storing(problem.store, other)
        yield Hypothesis(f"{detail}, and written so", sampled.formula, 4, changes=changes | written)


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    by_format: dict[Format, list[Node]] = {}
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
    nibbles = [stage for stage in sampled.nodes if _is_nibble(sampled, stage)]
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


def _read_as(sampled: SampledOutput, other: Format, tensor: Node) -> Node:
    values = sampled.problem.inputs[tensor.name] if tensor.kind == "input" else tensor.value
    return constant(values.view(other.dtype))


def _without_nan(read: Edit, tensor: Node) -> Node:
    return apply("where", apply("same", found := read(tensor), found), found, 0)


def _is_nibble(sampled: SampledOutput, stage: Node) -> bool:
    if stage.is_map("and"):
        return 15 in map(number_in, stage.args)
    is_last = not any(reader.is_map("and") for reader in sampled.readers[stage])
    return stage.is_map("shift_right") and number_in(stage.args[1]) == 4 and is_last


FAULT = Fault(
    "wrong_format",
    "wrong",
    "Make the kernel, its dispatch and the dump agree on the type and its sign. Of two types of "
    "one size, such as float16 and bfloat16 or the fn and fnuz float8s, neither can stand for the"
    " other.",
    changes=_changes,
    replays=_replays,
)
