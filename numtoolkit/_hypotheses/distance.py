"""How far a model's output is from the kernel's."""

import numpy as np

from numtoolkit._floats.arrays import Array, namespace, same_value
from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._floats.rounding import spacing


def steps_apart(actual: np.ndarray, predicted: np.ndarray, fmt: Format) -> np.ndarray:
    """The distance in ULPs, up to the number of bit patterns, which stands for "unrelated"."""
    if fmt.precision <= FLOAT64.precision:  # long doubles are slow, and add nothing here
        actual, predicted = np.asarray(actual, float), np.asarray(predicted, float)
    apart = np.abs(actual - predicted) / spacing(np.maximum(abs(actual), abs(predicted)), fmt)
    unrelated = 2.0 ** (8 * fmt.dtype.itemsize)
    return np.where(same_value(actual, predicted), 0.0, np.fmin(apart, unrelated)).astype(float)


def description_bits(apart: np.ndarray) -> float:
    """The bits needed to correct a model's output into the kernel's. Models are ranked by it."""
    return float(np.count_nonzero(apart) + np.log2(1 + apart).sum())


def same_bits(actual: Array, predicted: Array) -> Array:
    """Equality that tells the zeros apart, and takes any NaN for any other."""
    xp = namespace(actual, predicted)
    same_sign = xp.signbit(actual) == xp.signbit(predicted)
    return ((actual == predicted) & same_sign) | (xp.isnan(actual) & xp.isnan(predicted))
