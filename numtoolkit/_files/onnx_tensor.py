"""One ONNX TensorProto, as in test folders and ONNX Runtime's node dumps."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import Tensors, are_counts, damaged, parsing
from numtoolkit._floats.formats import format_of

SUFFIXES = (".pb", ".tensorproto")


def import_onnx() -> ModuleType:
    try:
        import onnx
    except ImportError as error:
        raise InputError("ONNX files need the onnx package. Run: pip install onnx") from error
    return onnx


def parsed(message: str, data: memoryview) -> Any:
    """`data` as the ONNX message of that name."""
    proto = getattr(import_onnx(), message)()
    with parsing(f"The ONNX {message}"):
        proto.ParseFromString(data)
    return proto


def read(data: memoryview) -> Tensors:
    proto = parsed("TensorProto", data)
    return {str(proto.name): lambda: array(proto)}


def dtype_of(code: int) -> np.dtype[Any]:
    onnx = import_onnx()
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise damaged(f"It is not an ONNX tensor of a known type (data_type is {code})")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    return format_of(dtype).dtype


def array(proto: Any) -> np.ndarray:
    onnx = import_onnx()
    dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(
            "The tensor's data is in another file. Load that one as raw bytes, with "
            f'dtype="{dtype.name}", shape={shape}.'
        )
    if not are_counts(shape) or math.prod(shape) > 2 * proto.ByteSize():  # at most two to a byte
        raise damaged(f"The tensor's {proto.ByteSize()} bytes do not make {dtype.name} {shape}")
    with parsing(f"The tensor of {dtype.name} {shape}"):
        return onnx.numpy_helper.to_array(proto)
