"""Arithmetic that is as exact as its carrier allows: reductions and fused multiply-add."""

import math
import operator
from collections.abc import Callable

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, namespace
from numtoolkit._floats.rounding import binade
from numtoolkit._graph.nodes import Node
from numtoolkit._interpreters import accumulate

_SAFE_FRACTIONS = 512  # each is at least 1/2, so their product is a normal float64


def compensated_sum(terms: Array, magnitude: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """A sum in two parts, with about twice the carrier's digits. `magnitude` sums `abs(terms)`.

    Adding and removing a power of two above `magnitude` splits each term into a part that sums
    without error and a small rest (Rump, Ogita and Oishi, "Accurate floating-point summation").
    """
    xp = namespace(terms)
    anchor = 4 * binade(magnitude)
    anchor = xp.where(anchor < np.inf, anchor, 0.0)  # which leaves a plain sum
    coarse = (terms + anchor) - anchor
    rest = (terms - coarse).sum(axes, keepdims=True)
    return coarse.sum(axes, keepdims=True), xp.where(xp.isfinite(rest), rest, 0.0)


def sum_of_squares(terms: Array, axes: tuple[int, ...]) -> Array:
    if namespace(terms) is not np:
        return (terms * terms).sum(axes, keepdims=True)
    every = list(range(terms.ndim))
    kept = [axis for axis in every if axis not in axes]
    return np.expand_dims(np.einsum(terms, every, terms, every, kept), axes)


def scaled_product(factors: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """A product as a fraction and a power of two, so that nothing overflows on the way."""
    xp, exponent = namespace(factors), 0
    rows = accumulate.rows_last(factors, axes)
    while True:
        rows, exponents = xp.frexp(rows)
        exponent = exponent + exponents.astype(np.int64).sum(-1)
        if rows.shape[-1] == 1:
            return xp.expand_dims(rows[..., 0], axes), xp.expand_dims(exponent, axes)
        group = min(max(rows.shape[-1], 1), _SAFE_FRACTIONS)
        groups = max(1, -(-rows.shape[-1] // group))
        filler = xp.ones((*rows.shape[:-1], groups * group - rows.shape[-1]), rows.dtype)
        rows = xp.concatenate([rows, filler], -1).reshape(*rows.shape[:-1], groups, group).prod(-1)


def contracted(
    a: Array, b: Array, axes: Shape, matmul: Callable[[Array, Array], Array] = operator.matmul
) -> Array:
    """Return the sum of `a * b` over `axes`, as one batched matrix product."""
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    rows = [axis for axis in kept if b.shape[axis] == 1 != a.shape[axis]]
    columns = [axis for axis in kept if a.shape[axis] == 1 != b.shape[axis]]
    batch = [axis for axis in kept if axis not in rows and axis not in columns]

    def matrices(x: Array, *groups: list[int]) -> Array:
        order = [axis for group in groups for axis in group]
        lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose(order + [a for a in range(x.ndim) if a not in order]).reshape(lengths)

    matmul = _extended_product if a.dtype.itemsize > 8 and (rows or columns) else matmul
    product = matmul(matrices(a, batch, rows, list(axes)), matrices(b, batch, list(axes), columns))
    lengths = [*(a.shape[axis] for axis in batch + rows), *(b.shape[axis] for axis in columns)]
    order = np.argsort([*batch, *rows, *columns, *axes]).tolist()
    return product.reshape(lengths + [1] * len(axes)).transpose(order)


def _extended_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A product to about 70 bits from three float64 ones, since BLAS has no wider type.

    Each row and column is cut to so few bits that their products sum without error (Ozaki, Ogita,
    Oishi and Rump, "Error-free transformations of matrix multiplication").
    """
    bits = (52 - math.ceil(math.log2(max(left.shape[-1], 2)))) // 2

    def split(matrix: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        largest = np.abs(matrix).max(axis, keepdims=True, initial=0, where=np.isfinite(matrix))
        scale = np.where(largest > 0, binade(largest), 1) * 2.0 ** (1 - bits)
        scaled = matrix / scale
        high = np.rint(scaled)
        return high.astype(np.float64), (scaled - high).astype(np.float64), scale

    (a_high, a_low, a_scale), (b_high, b_low, b_scale) = split(left, -1), split(right, -2)
    rest = a_high @ b_low + a_low @ (b_high + b_low)
    product = ((a_high @ b_high).astype(left.dtype) + rest) * a_scale * b_scale
    if np.isfinite(rest).all():
        return product
    return np.where(np.isfinite(rest), product, left.astype(np.float64) @ right.astype(np.float64))


def extreme_of(node: Node, a: Array, b: Array) -> Array:
    """Return the one that a max or min selects."""
    first = a > b if node.op == "max" else a < b
    return namespace(a, b).where(first | ((b != b) if node.numerics.skips_nan else (a != a)), a, b)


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
    """`a * b + c`, rounded once. Near overflow and underflow it is rounded twice.

    The method is Boldo and Melquiond's, "Emulation of a FMA and correctly rounded sums".
    """
    xp = namespace(a, b, c)
    product = opaque(a * b)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    rounded, rest = two_sum(c, product)
    fused = rounded + add_to_odd(rest, lost)
    return xp.where(xp.isfinite(fused), fused, rounded)
