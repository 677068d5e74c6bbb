"""ONNX Runtime sessions as kernels."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numtoolkit._case.live import Kernel
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import format_of
from numtoolkit.kernels._functions import Adapter

# TensorProto's numbers for the types that ONNX Runtime does not take from NumPy.
_TYPE_NUMBERS = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
}


def from_onnxruntime(session: Any, *, feed: Mapping[str, np.ndarray] | None = None) -> Kernel:
    """Return a kernel that runs an `onnxruntime.InferenceSession` and gives its first output.

    Inputs are matched by name, in any letter case, or else by order. `feed` holds the graph's
    other inputs, such as `axes`. Shapes can shrink only along the model's symbolic dimensions.
    """
    if not hasattr(session, "run_with_ort_values"):
        raise InputError(
            f"from_onnxruntime takes a session, not a {type(session).__name__}. "
            "Make one with onnxruntime.InferenceSession(model)."
        )
    fixed, declared = dict(feed or {}), [graph_input.name for graph_input in session.get_inputs()]
    for stranger in fixed.keys() - set(declared):
        raise unknown("graph input in feed", stranger, declared)
    names = [name for name in declared if name not in fixed]

    def call(**inputs: np.ndarray) -> np.ndarray:
        inputs = {name: tensor for name, tensor in inputs.items() if name not in fixed}
        if len(inputs) != len(names):
            raise InputError(
                f"The model takes {names}, but the case has {list(inputs)}. "
                "Give the model's other inputs as feed={name: array}."
            )
        by_name = {name.lower(): tensor for name, tensor in inputs.items()}
        same_names = by_name.keys() == {name.lower() for name in names}
        tensors = [by_name[name.lower()] for name in names] if same_names else inputs.values()
        first = session.get_outputs()[0].name
        return run_session(session, dict(zip(names, tensors, strict=True)) | fixed, [first])[first]

    return Adapter(call, (), "from_onnxruntime(session)")


def run_session(
    session: Any, feed: Mapping[str, np.ndarray], outputs: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return those named, or else every output that is a tensor of numbers."""
    are_numbers = (o for o in session.get_outputs() if re.match(r"tensor\((?!string)", o.type))
    names = list(outputs or (output.name for output in are_numbers))
    # An OrtValue borrows its array's memory, so the arrays are kept until the run ends.
    packed = {name: np.array(array, order="C") for name, array in feed.items()}
    values = {name: _to_value(array) for name, array in packed.items()}
    return dict(zip(names, map(_to_array, session.run_with_ort_values(names, values)), strict=True))


def _to_value(array: np.ndarray) -> Any:
    from onnxruntime import OrtValue

    if (number := _TYPE_NUMBERS.get(array.dtype.name)) is None:
        return OrtValue.ortvalue_from_numpy(array)
    return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), number)


def _to_array(value: Any) -> np.ndarray:
    for name, number in _TYPE_NUMBERS.items():
        if value.element_type() == number:
            array = np.empty(value.shape(), format_of(name).dtype)
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
            return array
    return np.array(value.numpy())
