"""A reference function with its kernel, its inputs and its faults."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch


@dataclass(frozen=True)
class Subject:
    """`kernel(fault, **inputs)` works in float32. `faults` maps each to its right causes."""

    reference: Callable
    kernel: Callable
    draw: Callable
    faults: dict[str, str]

    def run(self, fault, dtype, seed):
        """The inputs and the kernel's output, as tensors. Floats are stored in `dtype`."""

        def store(value):
            if isinstance(value, dict):
                return {name: store(part) for name, part in value.items()}
            tensor = torch.from_numpy(np.ascontiguousarray(value))
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        inputs = store(self.draw(np.random.default_rng(seed)))
        loaded = {n: (x.float() if x.is_floating_point() else x).numpy() for n, x in inputs.items()}
        with np.errstate(all="ignore"):
            return inputs, store(self.kernel(fault, **loaded))


def normal(rng, **shapes):
    return {name: rng.standard_normal(shape) for name, shape in shapes.items()}


def bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
