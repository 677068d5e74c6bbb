"""The kernel reads or writes the bits as another type."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.formats import FORMATS, TF32, Format
from numtoolkit._floats.store import Store
from numtoolkit._hypotheses.fault import Fault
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


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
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


FAULT = Fault(
    "wrong_format",
    "wrong",
    "Make the kernel, its dispatch and the dump agree on the type. Of two types of one size, "
    "such as float16 and bfloat16 or the fn and fnuz float8s, neither can stand for the other.",
    _propose,
)
