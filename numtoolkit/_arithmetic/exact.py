"""Reductions that are as exact as their carrier allows."""

import math

import numpy as np

from numtoolkit._arithmetic import accumulate
from numtoolkit._arithmetic.nodes import Node
from numtoolkit._arithmetic.steps import IDENTITY
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.rounding import binade

_SAFE_FRACTIONS = 512  # each is at least 1/2, so their product is a normal float64


def compensated_sum(terms: Array, magnitude: Array, axes: tuple[int, ...]) -> Array:
    """A NumPy sum with about twice the carrier's digits. `magnitude` is the sum of `abs(terms)`.

    Adding and removing a power of two above `magnitude` splits each term into a part that sums
    without error and a small rest (Rump, Ogita and Oishi, "Accurate floating-point summation").
    """
    anchor = 4 * binade(magnitude)
    coarse = (terms + anchor) - anchor
    total = coarse.sum(axes, keepdims=True) + (terms - coarse).sum(axes, keepdims=True)
    usable = np.isfinite(total) & (magnitude > 0)
    return total if usable.all() else np.where(usable, total, terms.sum(axes, keepdims=True))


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


def contract(a: Array, b: Array, axes: tuple[int, ...]) -> Array:
    """The sum of `a * b`, as a real matrix product for operands shaped (M, 1, K) and (1, N, K)."""
    xp = namespace(a, b)
    if not (a.ndim >= 3 and axes == (a.ndim - 1,) and a.shape[-2] == 1 and b.shape[-3] == 1):
        return (a * b).sum(axes, keepdims=True)
    left, right = a[..., 0, :], xp.swapaxes(b[..., 0, :, :], -1, -2)
    if left.dtype.itemsize > 8:
        return _extended_product(left, right)[..., None]
    return (left @ right)[..., None]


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


def select(node: Node, values: Array, axes: tuple[int, ...], so_far: Array | None) -> Array:
    """The running max or min. When NaN is skipped, a row with nothing else gives NaN."""
    xp = namespace(values)
    largest = node.step == "max"
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype)
        identity = xp.asarray(limits.min if largest else limits.max, values.dtype)
    else:
        identity = IDENTITY[node.step]
    reduce = xp.max if largest else xp.min
    if values.dtype.kind != "f" or values.size == 0 or (xp is np and not node.skips_nan):
        extreme = reduce(values, axes, keepdims=True, initial=identity)
    else:
        # XLA's own reductions cannot be trusted with NaN, so it never sees one.
        is_nan = values != values
        extreme = reduce(xp.where(is_nan, identity, values), axes, keepdims=True)
        poisoned = (xp.all if node.skips_nan else xp.any)(is_nan, axes, keepdims=True)
        extreme = xp.where(poisoned, np.nan, extreme)
    if so_far is None:
        return extreme
    if node.skips_nan:
        return (xp.fmax if largest else xp.fmin)(so_far, extreme)
    return (xp.maximum if largest else xp.minimum)(so_far, extreme)
