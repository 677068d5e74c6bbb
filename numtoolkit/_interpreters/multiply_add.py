"""Fused multiply-add from float64 ops, since neither NumPy nor JAX has one that is sure to fuse.

The method is Boldo and Melquiond's, "Emulation of a FMA and correctly rounded sums".
"""

from collections.abc import Callable

import numpy as np

from numtoolkit._floats.arrays import Array, namespace


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return `a + b` and exactly what rounding took from it, which is NaN if it is not finite."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


def add_to_odd(a: Array, b: Array) -> Array:
    """`a + b` with its last bit set if inexact, so that a later, narrower rounding is right."""
    xp = namespace(a, b)
    rounded, lost = two_sum(a, b)
    bits = xp.asarray(rounded).view(np.int64)
    nudge = xp.where((lost > 0) == (rounded > 0), 1, -1)
    return xp.where((abs(lost) > 0) & (bits & 1 == 0), bits + nudge, bits).view(np.float64)


def _halves(a: Array) -> tuple[Array, Array]:
    bits = namespace(a).asarray(a).view(np.int64)
    high = ((bits + (1 << 26)) & -(1 << 27)).view(np.float64)
    return high, a - high


def fma_float64(a: Array, b: Array, c: Array, opaque: Callable[[Array], Array]) -> Array:
    """`a * b + c`, rounded once. Near overflow and underflow it is rounded twice."""
    xp = namespace(a, b, c)
    product = opaque(a * b)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    rounded, rest = two_sum(c, product)
    fused = rounded + add_to_odd(rest, lost)
    return xp.where(xp.isfinite(fused), fused, rounded)
