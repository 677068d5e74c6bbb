"""The ops, one file a family. An op is one formula or a short program, and names no fault."""

from numtoolkit._ops import (
    attention,
    elementwise,
    matmul,
    norms,
    reductions,
    scaled_matmul,
    selections,
    softmax,
)

__all__ = [
    "attention",
    "elementwise",
    "matmul",
    "norms",
    "reductions",
    "scaled_matmul",
    "selections",
    "softmax",
]
