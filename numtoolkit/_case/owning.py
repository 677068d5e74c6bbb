"""Keep a failing case as it was, when the kernel's buffers are used again."""

import functools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from numtoolkit._case.case import Case
from numtoolkit._engine.tensors import download, is_resident, load_jax, own_jax_settings
from numtoolkit._files.buffers import is_mapped
from numtoolkit._floats.arrays import Array
from numtoolkit._importers.function import Trace
from numtoolkit._importers.tracing import with_leaves

MOST_COPIED = 1 << 28  # bytes
_MOST_SPANNED = 1 << 26  # bytes, of a view and its gaps
_CHUNK = 1 << 16  # elements


@contextmanager
def on_copies(case: Case) -> Iterator[None]:
    """Let the case hold copies of its tensors, if there is room. They stay only if it is `kept`."""
    case._require_unchanged()
    before, tensors = vars(case), case._tensors()
    is_in_a_file = any(isinstance(t, np.ndarray) and is_mapped(t) for t in tensors)  # and stays
    if not (case._is_copy or is_in_a_file) and sum(t.nbytes for t in tensors) <= MOST_COPIED:
        with suppress(MemoryError, RuntimeError):  # XLA's, for a full GPU
            case.__dict__ = vars(_copy_of(case)) | {"_is_copy": True, "_file_name": case._file_name}
    try:
        yield
    finally:
        if not case._is_kept:
            case.__dict__ = before


def keep(case: Case) -> None:
    """Have the case keep its copies, or else refuse to be used once its tensors have changed."""
    if not (case._is_copy or case._is_kept):
        before = _checksums(tensors := case._tensors())
        vars(case)["_has_changed"] = lambda: _checksums(tensors) != before
    vars(case)["_is_kept"] = True


def _copy_of(case: Case) -> Case:
    parts = {
        role: with_leaves(getattr(case, role), lambda _, tensor: _copied(tensor))
        for role in ("inputs", "actual", "expected", "indices")
    }
    if (view := case.destination) is not None:
        parts["destination"] = replace(view, before=_copied(view.before), after=_copied(view.after))
    if case._is_function:
        program = case._trace.program.rewritten(
            lambda _, node: node.but(value=_copied(node.value)) if node.kind == "constant" else node
        )
        call = replace(case._trace.call, inputs=parts["inputs"])
        parts["op"] = replace(case._function, _earlier=Trace(program, call))
        parts["inputs"] = {**parts["inputs"], **case._absent}
    return case._replace(**parts)


def _copied(tensor: Array) -> Array:
    if is_resident(tensor):
        with own_jax_settings():
            return tensor.copy().block_until_ready()
    start, end = np.lib.array_utils.byte_bounds(tensor)
    size = tensor.itemsize
    has_odd_strides = any(stride < 0 or stride % size for stride in tensor.strides)
    if not tensor.nbytes < end - start <= _MOST_SPANNED or has_odd_strides:
        return tensor.copy(order="K")
    # A kernel that ignores a view's strides reads its gaps, so the search needs those too.
    memory = as_strided(tensor.view(f"u{size}"), ((end - start) // size,), (size,)).copy()
    return as_strided(memory, tensor.shape, tensor.strides).view(tensor.dtype)


def _checksums(tensors: list[Array]) -> list[int]:
    launched = list(map(_checksum, tensors))  # all of them, before waiting for any
    return [int(download(total)) for total in launched]


def _checksum(tensor: Array) -> Array:
    """Return a sum of the tensor's bits and their places, without holding a copy of it."""
    if is_resident(tensor):
        with own_jax_settings():
            return _checksum_on_device()(tensor)
    bits, total = tensor.view(f"u{tensor.itemsize}"), 0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    reading: Any = ["readonly", "contig"]
    for chunk in np.nditer(bits, flags, [reading], buffersize=_CHUNK):
        total = zlib.crc32(chunk, total)  # type: ignore[arg-type]
    return total


@functools.cache
def _checksum_on_device() -> Any:
    jax = load_jax()

    def checksum(tensor: Array) -> Array:
        bits = tensor.astype("float64").view("uint64").ravel()
        mixed = (bits ^ (bits >> 32)) * (2 * jax.numpy.arange(bits.size, dtype="uint64") + 1)
        return mixed.sum()

    return jax.jit(checksum)
