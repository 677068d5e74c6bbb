"""The safetensors format: a length, a JSON header, then the tensors' bytes end to end.

The `safetensors` library is not used, because for NumPy it copies every tensor into memory, when
reading and when writing, and refuses float8. The tests hold this module to that library.
"""

import io
import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import Tensors, contents, damaged, naming, packed, parsing, replacing
from numtoolkit._floats.formats import FLOAT4, FORMATS, dtype_named, nibbles

_DTYPES = {
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
# The format has no int4, and its packed F4 and F6 cannot hold every count. So these are written as
# U8, a value to a byte, and the prefix with a tensor's name gives its type in the metadata.
_UNPACKED = [name for name, fmt in FORMATS.items() if fmt.spare_bits and not fmt.is_bool]
_TRUE_DTYPE = "numtoolkit.dtype."
_CODES = {dtype: code for code, dtype in _DTYPES.items()} | dict.fromkeys(_UNPACKED, "U8")
_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_ELEMENTS_PER_WRITE = 1 << 20


def read_safetensors(
    source: str | os.PathLike[str] | bytes,
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The read-only tensors and the metadata of a file, which is mapped if large, or of bytes."""
    with naming("safetensors data" if isinstance(source, bytes) else source):
        data = memoryview(source) if isinstance(source, bytes) else contents(source)
        tensors, metadata = parse(data)
        return {name: fetch() for name, fetch in tensors.items()}, metadata


def write_safetensors(
    path: str | os.PathLike[str], tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Replace `path` atomically, with every bit kept and no whole tensor copied in memory."""
    with replacing(path) as file:
        _write(file, tensors, metadata)


def safetensors_bytes(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    file = io.BytesIO()
    _write(file, tensors, metadata)
    return file.getvalue()


def recognises(data: memoryview) -> bool:
    return data[8:10] == b'{"' and 0 < int.from_bytes(data[:8], "little") < len(data)


def parse(data: memoryview) -> tuple[Tensors, dict[str, str]]:
    if data[8:9] != b"{":
        raise InputError("This is not a safetensors file, or it is cut short. Check the path.")
    length = int.from_bytes(data[:8], "little")
    if length > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise damaged(f"The header claims {length} bytes, in a file of {len(data)}")
    body = data[8 + length :]
    tensors: Tensors = {}
    with parsing("The safetensors header"):
        header = json.loads(bytes(data[8 : 8 + length]))
        metadata = dict(header.pop("__metadata__", None) or {})
        spans = sorted(entry["data_offsets"] for entry in header.values())
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        for name, entry in header.items():
            part = body[slice(*entry["data_offsets"])]
            marked = metadata.pop(_TRUE_DTYPE + name, None)
            tensors[name] = partial(_tensor, part, str(entry["dtype"]), entry["shape"], marked)
    if not all(isinstance(value, str) for value in metadata.values()):
        raise damaged("The metadata holds something other than text")
    if [*starts, len(body)] != [0, *ends]:
        raise damaged(
            f"The header lays out {max(ends, default=0)} bytes of tensors, which do not tile "
            f"the {len(body)} that follow it"
        )
    return tensors, metadata


def _tensor(data: memoryview, code: str, shape: list[int], true_dtype: object) -> np.ndarray:
    if code == "F4":
        return packed(nibbles(np.frombuffer(data, np.uint8)).data, FLOAT4.dtype, shape)
    if code not in _DTYPES:
        raise InputError(
            f"The dtype {code!r} is not supported. Save the tensor as one of: {', '.join(_DTYPES)}."
        )
    if true_dtype is not None and (code != "U8" or true_dtype not in _UNPACKED):
        raise InputError(
            f"A {code} tensor is marked as {true_dtype!r:.40}, an unknown type. Upgrade numtoolkit."
        )
    return packed(data, dtype_named(str(true_dtype or _DTYPES[code])), shape)


def _write(file: BinaryIO, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    # Widest first, after a padded header, so that every tensor is aligned when mapped.
    arrays = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, array in arrays:
        dtype = array.dtype.newbyteorder("=")
        if dtype.name not in _CODES:
            raise InputError(f"`{name}` has the dtype {dtype}, which a file cannot hold. Cast it.")
        if dtype.name in _UNPACKED:
            header["__metadata__"][_TRUE_DTYPE + name] = dtype.name
        span = (end, end + array.nbytes)
        header[name] = {"dtype": _CODES[dtype.name], "shape": array.shape, "data_offsets": span}
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, array in arrays:
        bits = np.dtype(f"u{array.dtype.itemsize}")
        for chunk in np.nditer(
            np.asarray(array).view(bits.newbyteorder(array.dtype.byteorder)),
            flags=["external_loop", "buffered", "zerosize_ok"],
            op_dtypes=[bits.newbyteorder("<")],
            order="C",
            buffersize=_ELEMENTS_PER_WRITE,
        ):
            file.write(np.asarray(chunk).tobytes())
