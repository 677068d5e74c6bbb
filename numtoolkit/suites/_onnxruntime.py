"""ONNX Runtime's tests of SoftmaxGrad and LogSoftmaxGrad."""

import math
from functools import partial

from numtoolkit._case.case import Case
from numtoolkit.suites._draws import between, minstd_uniform
from numtoolkit.suites._suite import Suite

_SEED = 5566
_OPS = {"SoftmaxGrad": "softmax_grad", "LogSoftmaxGrad": "log_softmax_grad"}
_SHAPES = {
    "SmallTensor_LastAxis": (4, 2, 128),
    "SmallTensor_AllAxis": (4, 2, 128),
    "LargeTensor_LastAxis": (8, 16, 2048),
    "LargeTensor_AllAxis": (8, 16, 512),
    "LargeTensor_LastAxis_Float16": (8, 16, 2048),
    "LargeTensor_LastAxis_Float16_NoPowerOfTwo": (8, 16, 1500),
    "LargeTensor_AllAxis_Float16": (8, 16, 512),
    "LargeTensor_AllAxis_Float16_NoPowerOfTwo": (8, 16, 1500),
}


def onnxruntime_softmax_gradients() -> Suite:
    """Return the CUDA and ROCm kernel tests, by their own names and with upstream's tolerances.

    An AllAxis test is two cases. Those of opset 13 seed from the clock; here all use one seed.
    """
    recipes = {}
    for version in ("", "_13"):
        for test, op in _OPS.items():
            for suffix, shape in _SHAPES.items():
                if version and "Float16" in suffix:
                    continue
                for axis in (0, 1) if "AllAxis" in suffix else (2,):
                    name = f"{test}{version}_{suffix} axis={axis}"
                    recipes[name] = partial(_case, op, suffix, shape, axis, bool(version))
    return Suite(recipes)


def _case(op: str, suffix: str, shape: tuple[int, ...], axis: int, is_opset_13: bool) -> Case:
    dtype = "float16" if "Float16" in suffix else "float32"
    first, second = minstd_uniform(2 * math.prod(shape), _SEED).reshape(2, *shape)
    dy = between(first, 0 if is_opset_13 else -1, 1)
    y = between(second, 0.02 if is_opset_13 else -1.02, 1.02)  # noise, and no softmax's output
    is_long_log = (op, suffix, is_opset_13) == ("log_softmax_grad", "LargeTensor_AllAxis", False)
    tolerance = 1e-3 if dtype == "float16" or is_long_log else 1e-4
    # Before opset 13, the axis is where the tensor is folded into rows.
    axes = axis if is_opset_13 or axis == len(shape) - 1 else tuple(range(axis, len(shape)))
    inputs = {"dy": dy.astype(dtype), "y": y.astype(dtype)}
    return Case(op, inputs, tolerance=(tolerance, tolerance), axis=axes)
