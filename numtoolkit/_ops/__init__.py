"""The ops, one file a family. An op is one formula, and names no fault."""

from numtoolkit._ops import elementwise, matmul, norms, reductions, selections, softmax

__all__ = ["elementwise", "matmul", "norms", "reductions", "selections", "softmax"]
