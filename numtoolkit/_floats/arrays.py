"""The little that differs among arrays, so that one code serves NumPy's, JAX's and printed ones."""

import functools
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array, or a JAX array or tracer
Shape: TypeAlias = tuple[int, ...]

# The carrier for float64 and 64-bit integer data: 64 bits on x86-64, 113 on Linux on Arm. On
# Windows and Apple silicon it is float64, and budgets then allow for the reference's own error.
EXTENDED = np.dtype(np.longdouble)

_ON_HOST = (np.ndarray, np.generic, float, int)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any argument is a JAX array, else `numpy`."""
    for array in arrays:
        if not isinstance(array, _ON_HOST):
            import jax.numpy as jnp

            return jnp
    return np


def is_traced(array: Array) -> bool:
    """Whether JAX is compiling, so that the array has no values to look at."""
    return namespace(array) is not np and isinstance(array, sys.modules["jax"].core.Tracer)


def widen(array: Array, carrier: np.dtype[Any]) -> Array:
    """A copy in float64 or wider, exact for every format that the carrier holds."""
    if namespace(array) is np:
        return array.astype(carrier)
    import jax

    if jax.default_backend() != "cpu" or array.dtype.name not in ("float32", "bfloat16"):
        return array.astype(carrier)
    # On a CPU, XLA's conversion reads these formats' subnormals as zero.
    width = 8 * array.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(array, f"int{width}").astype(np.int32) << (32 - width)
    magnitude = bits & 0x7FFFFFFF
    tiny = magnitude.astype(carrier) * jax.numpy.where(bits < 0, -(2.0**-149), 2.0**-149)
    return jax.numpy.where(magnitude < 1 << 23, tiny, array.astype(carrier))


def same_value(a: Array, b: Array) -> Array:
    """Equality in which NaN equals NaN, and the two zeros are equal."""
    return (a == b) | ((a != a) & (b != b))


def total(*errors: Array | None) -> Any:
    """The sum of the errors that are not None, or None."""
    present = [error for error in errors if error is not None]
    return functools.reduce(operator.add, present) if present else None


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Uncertainty:
    """The true value lies within `absolute + relative * |shown|` of the one shown."""

    absolute: float = 0.0
    relative: float = 0.0

    def around(self, shown: Array) -> Array:
        return self.absolute + self.relative * abs(shown)


class PrintedArray(np.ndarray):
    """An array that remembers how coarsely it was printed, through views, copies and casts."""

    uncertainty: Uncertainty | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.uncertainty = getattr(source, "uncertainty", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # Arithmetic makes new values, to which the printed digits say nothing.
        return array[()] if return_scalar else np.asarray(array)


def with_uncertainty(values: np.ndarray, uncertainty: Uncertainty) -> PrintedArray:
    printed = values.view(PrintedArray)
    printed.uncertainty = uncertainty
    return printed
