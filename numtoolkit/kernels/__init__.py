"""Adapters that make a kernel of a JAX or PyTorch function, an ONNX Runtime session or a program.

A NumPy function needs none: it takes the inputs by name and returns the output.
"""

from numtoolkit.kernels._functions import from_jax, from_onnxruntime, from_torch
from numtoolkit.kernels._program import from_program

__all__ = ["from_jax", "from_onnxruntime", "from_program", "from_torch"]
