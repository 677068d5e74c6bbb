"""Where NumPy's integers and truth values differ from the numbers that they stand for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._floats.formats import Format
from numtoolkit._importers.array_types import shifted_left, unless_zero
from numtoolkit._importers.numpy_calls.rules import UFUNCS
from numtoolkit._importers.tracing import Tracing
from numtoolkit._program import composites
from numtoolkit._program.extents import extent, wrapped_to
from numtoolkit._program.stages import Stage
from numtoolkit._program.structure import unviewed

MAY_WRAP = (
    *("add", "subtract", "multiply", "negative", "absolute", "square", "power", "left_shift"),
    *("invert", "matmul", "vecdot", "dot", "vdot", "inner", "outer", "einsum", "tensordot", "diff"),
    *("sum", "prod", "cumsum", "cumprod"),
)
DIVISIONS = ("floor_divide", "remainder", "fmod")
_ON_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "right_shift")
# The least constant with which each can take a number of 32 bits past 53.
_LENGTHENING = {"multiply": 2**21, "left_shift": 21, "power": 2}


def ufunc(tracing: Tracing, name: str, operands: Sequence[Stage], fmt: Format) -> Any:
    """Return a result before it wraps, or NotImplemented if float64 would lose its low bits."""
    if fmt.is_bool:
        return UFUNCS[{"invert": "logical_not", "add": "logical_or"}.get(name, name)](*operands)
    if name == "reciprocal":
        return NotImplemented
    rule = partial(shifted_left, fmt=fmt) if name == "left_shift" else UFUNCS[name]
    result = rule(*operands)
    if fmt.precision > 53 and name in (*MAY_WRAP, *DIVISIONS, *_ON_BITS):
        constants = (x for x in operands if unviewed(x).kind in ("number", "table"))
        largest = max((abs(end) for x in constants for end in extent(x)), default=0)
        if largest >= 2**53 or (
            largest >= _LENGTHENING.get(name, np.inf)
            and (abs(np.asarray(tracing.estimate(result).value)) >= 2**53).any()
        ):
            return NotImplemented
    return unless_zero(operands[1], result, 0) if name in DIVISIONS else result


def wrapped(x: Stage, fmt: Format) -> Stage:
    if not fmt.is_bool:
        return wrapped_to(x, fmt)
    return x if x.is_map("not", "or") else composites.truth(x)
