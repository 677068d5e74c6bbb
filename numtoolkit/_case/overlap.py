"""Refuse an output that lies in the memory of an input, which the kernel has then overwritten."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace

import numpy as np

from numtoolkit._engine.borrowed import Borrowed
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._engine.tensors import is_resident
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, row_major_strides
from numtoolkit._program.program import Program
from numtoolkit._program.stages import VIEWS, Stage, substitute, table, walk

_MOST_WORK = 1 << 20  # steps, to prove that two interleaved views have no element in common


def any_overlap(inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> bool:
    """Return whether any output shares memory with any input. Tensors may be of any library."""
    written = [_footprint(tensor) for tensor in outputs.values()]
    return any(_overlap(a, b) for a in map(_footprint, inputs.values()) for b in written)


def refuse_overwritten(
    program: Program, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> None:
    """Raise `InputError` if an output shares memory with a tensor that the program reads.

    An output that is the very view which the program takes of that tensor is harmless.
    """
    written = {name: _footprint(tensor) for name, tensor in outputs.items()}
    for leaf in (stage for stage in program.stages if stage.kind in ("input", "table")):
        read = _footprint(inputs[leaf.name] if leaf.kind == "input" else leaf.value)
        for name, output in written.items():
            if _overlap(read, output) and not _is_view(program.outputs[name], leaf, read, output):
                whose = f"`{leaf.name}`" if leaf.name else "a tensor that the function uses"
                raise InputError(
                    f"{f'The output {name!r}' if name else '`actual`'} shares memory with {whose}, "
                    "so the values that the kernel read may be lost. If the kernel works in "
                    "place, run it on a copy, and pass the original as the input."
                )


def _is_view(root: Stage, leaf: Stage, read: np.ndarray, output: np.ndarray) -> bool:
    """Return whether `root` only picks from `leaf`, and picks the output's own addresses."""
    only_moves = all(stage.kind in VIEWS or not stage.args for stage in walk([root]))
    if not only_moves or read.itemsize != output.itemsize:
        return False
    (moved,) = substitute([root], {leaf: table(_addresses(read))})
    if any(stage.kind == "input" for stage in walk([moved])):
        return False
    return np.array_equal(Evaluator({})(moved).value.ravel(), _addresses(output).ravel())


def _addresses(array: np.ndarray) -> np.ndarray:
    places: Iterable[tuple[Array, int]] = zip(
        np.indices(array.shape, sparse=True), array.strides, strict=True
    )
    return np.asarray(sum((i * step for i, step in places), array.ctypes.data), np.int64)


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _footprint(tensor: Array) -> np.ndarray:
    """Return an array at the tensor's addresses. Never read it: they may be a GPU's."""
    tensor = tensor.bits if isinstance(tensor, Borrowed) else tensor
    if 0 in tensor.shape:
        return np.empty(0)
    if hasattr(tensor, "data_ptr"):
        start, strides = tensor.data_ptr(), tensor.stride()
    elif is_resident(tensor) and len(tensor.devices()) == 1:
        start, strides = tensor.unsafe_buffer_pointer(), row_major_strides(tensor.shape)
    else:
        return np.asarray(tensor)
    size = tensor.dtype.itemsize
    layout = {"shape": tuple(tensor.shape), "strides": tuple(size * step for step in strides)}
    layout |= {"typestr": f"|V{size}", "data": (start, True), "version": 3}  # type: ignore[dict-item]
    return np.asarray(SimpleNamespace(__array_interface__=layout))
