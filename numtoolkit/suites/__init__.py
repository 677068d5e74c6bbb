"""Other projects' test matrices as lists of cases, with the inputs that those tests draw."""

from numtoolkit.suites._composable_kernel import composable_kernel_softmax
from numtoolkit.suites._miopen import miopen_casts, miopen_reductions
from numtoolkit.suites._onnxruntime import onnxruntime_softmax_gradients
from numtoolkit.suites._suite import Suite

__all__ = [
    "Suite",
    "composable_kernel_softmax",
    "miopen_casts",
    "miopen_reductions",
    "onnxruntime_softmax_gradients",
]
