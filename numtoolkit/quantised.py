"""Unpack quantised tensors as kernels and checkpoints store them. See docs/quantised.md.

Each function takes NumPy, JAX or PyTorch tensors, and gives new NumPy arrays.
"""

import numbers
from collections.abc import Sequence

import numpy as np

from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT4, FORMATS, format_of, nibbles

__all__ = ["unpack", "unpack_awq", "unpack_gptq", "unswizzle"]

_UINT4 = FORMATS["uint4"]
# The shape of `qweight`, and its columns for each one of `qzeros`.
_SCHEMES = {"GPTQ": ("(K/8, N)", 8), "AWQ": ("(K, N/8)", 1)}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's columns is


def unpack(words: Array, dtype: object, *, axis: int = -1, high_first: bool = False) -> np.ndarray:
    """The float4, int4 or uint4 values in integers of any width, along a longer `axis`.

    A word's lowest four bits come first, or with `high_first` its highest.
    """
    fmt = format_of(dtype)
    if fmt.bits != 4:
        raise InputError(f"dtype is {fmt}, which is not four bits wide. Give fp4, int4 or uint4.")
    array = native(as_tensor(words, "words"))
    if array.dtype == FLOAT4.dtype and array.shape != words.shape:  # PyTorch's pairs
        array = array.view(np.uint8)[..., ::2] | array.view(np.uint8)[..., 1::2] << 4
    if array.dtype.kind not in "iu":
        raise InputError(
            f"`words` is {array.dtype.name}, which holds no packed values. Pass the integers as "
            "they are stored; nt.load has already unpacked a file's float4."
        )
    if not (isinstance(axis, numbers.Integral) and -array.ndim <= axis < array.ndim):
        raise InputError(
            f"axis={axis!r} is not an axis of `words`, of shape {array.shape}. Give the one that "
            "was packed."
        )
    array = np.moveaxis(array, axis, -1)
    codes = nibbles(array[..., ::-1])[..., ::-1] if high_first else nibbles(array)
    return np.ascontiguousarray(np.moveaxis(codes, -1, axis)).view(fmt.dtype)


def unpack_gptq(
    qweight: Array, qzeros: Array, *, version: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """A four-bit GPTQ layer's uint4 weights (K, N) and int8 zero points (groups, N).

    Version 1 stores each zero point less one, and a stored 15 is refused. `gptq_v2` does not.
    """
    if version not in (1, 2):
        raise InputError(f"version={version!r} must be 1, or 2 for the format gptq_v2.")
    weights, zeros = _layer("GPTQ", qweight, qzeros)
    stored = nibbles(zeros).view(np.int8)
    if version == 1 and (wrapped := np.argwhere(stored == 15)).size:
        raise InputError(
            f"`qzeros` stores 15 for (group, column) {tuple(wrapped[0].tolist())}. In version 1 "
            "that is a zero point of 0, which may have changed its neighbours, or else 16. For "
            "a checkpoint of GPTQModel, pass `qzeros + 0x11111111` with version=2. For another, "
            "version=2 gives the values as stored: add 1 as your kernel does."
        )
    return unpack(weights, _UINT4, axis=0), stored + np.int8(version == 1)


def unpack_awq(qweight: Array, qzeros: Array) -> tuple[np.ndarray, np.ndarray]:
    """The uint4 weights (K, N) and int8 zero points (groups, N) of a layer in AWQ's GEMM layout."""
    weights, zeros = _layer("AWQ", qweight, qzeros)
    if len(weights) % len(zeros):
        raise InputError(
            f"The {len(zeros)} groups of `qzeros` do not divide the {len(weights)} rows of "
            "`qweight`. Check that both are of one layer, and in this order."
        )
    return _in_column_order(weights).view(_UINT4.dtype), _in_column_order(zeros).view(np.int8)


def unswizzle(scales: Array, shape: Sequence[int]) -> np.ndarray:
    """Block scales as a plain matrix, from the 128×4 tiles that Blackwell's kernels read.

    `shape` is the result's: an operand's rows, and its blocks along K. Padding is dropped.
    """
    array = native(as_tensor(scales, "scales"))
    is_pair = isinstance(shape, Sequence) and len(shape) == 2
    if not (is_pair and all(isinstance(n, numbers.Integral) and n > 0 for n in shape)):
        raise InputError(f"shape={shape!r} must be (rows, blocks along K), such as (256, 8).")
    rows, columns = map(int, shape)
    down, across = -(-rows // 128), -(-columns // 4)
    if array.size != 512 * down * across:
        raise InputError(
            f"Swizzled scales for {(rows, columns)} are padded to {(128 * down, 4 * across)}, "
            f"which is {512 * down * across} elements, but `scales` has {array.size}. "
            + (
                "They look unswizzled already: reshape them."
                if array.size == rows * columns
                else "The shape is (M or N, K/32) for MX, and (M or N, K/16) for NVFP4."
            )
        )
    # Within a tile, a row's place among 32 counts for more than which 32 it is among.
    tiles = array.reshape(down, across, 32, 4, 4).transpose(0, 3, 2, 1, 4)
    return tiles.reshape(128 * down, 4 * across)[:rows, :columns].copy()


def _layer(scheme: str, qweight: Array, qzeros: Array) -> tuple[np.ndarray, np.ndarray]:
    given = {"qweight": qweight, "qzeros": qzeros}
    arrays = {name: native(as_tensor(tensor, name)) for name, tensor in given.items()}
    for name, array in arrays.items():
        if array.dtype not in (np.int32, np.uint32) or array.ndim != 2 or not array.size:
            raise InputError(
                f"`{name}` is {array.dtype.name} of shape {array.shape}. Pass one layer's matrix "
                "of int32 words, as the checkpoint has it."
            )
    (weights, zeros), (layout, ratio) = arrays.values(), _SCHEMES[scheme]
    suited = [name for name, (_, n) in _SCHEMES.items() if weights.shape[1] == n * zeros.shape[1]]
    if scheme in suited:
        return weights, zeros
    hints = (f"These shapes suit unpack_{name.lower()}." for name in suited)
    hint = next(hints, "Check the layer and its number of bits.")
    raise InputError(
        f"`qzeros` has shape {zeros.shape}, but four-bit {scheme} stores `qweight` as {layout} and "
        f"`qzeros` as (groups, N/8), so {weights.shape} needs "
        f"(groups, {weights.shape[1] / ratio:.10g}). {hint}"
    )


def _in_column_order(words: np.ndarray) -> np.ndarray:
    return nibbles(words[..., None])[..., _AWQ_NIBBLES].reshape(len(words), -1)
