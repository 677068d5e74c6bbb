"""The little that differs between NumPy and JAX arrays, so that one code serves both."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array, or a JAX array or tracer

# The carrier for float64 and 64-bit integer data: 64 bits on x86-64, 113 on Linux on Arm. On
# Windows and Apple silicon it is float64, and budgets then allow for the reference's own error.
EXTENDED = np.dtype(np.longdouble)


def namespace(*arrays: Array) -> Any:
    """`jax.numpy` if any argument is a JAX array, else `numpy`."""
    if all(isinstance(array, np.ndarray | np.generic | float | int) for array in arrays):
        return np
    import jax.numpy as jnp

    return jnp


def same_value(a: Array, b: Array) -> Array:
    """Equality in which NaN equals NaN, and the two zeros are equal."""
    return (a == b) | ((a != a) & (b != b))
