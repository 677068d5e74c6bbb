"""Errors in units in the last place, and the bits behind a value."""

import numpy as np

from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import encode, spacing
from numtoolkit._floats.store import Store


def ulp_error(actual: Array, reference: Array, store: Store) -> Array:
    """`(actual - reference) / spacing`, with the output format's spacing at the reference.

    A NaN or infinity that the reference correctly rounds to counts 0. Any other mismatch with a
    non-finite side is infinite: negative if `actual` is below the reference, else positive.
    """
    xp = namespace(actual, reference)
    with np.errstate(all="ignore"):
        gap = spacing(reference, store.format)
        ulps = (actual - reference) / gap
        if xp is np and np.isfinite(ulps).all():
            return ulps
        # Two finite float64 numbers can overflow in their difference, but not once scaled.
        finite = xp.where(xp.isfinite(ulps), ulps, actual / gap - reference / gap)
        agrees = ~xp.isfinite(actual) & store.matches(actual, reference)
        special = xp.where(agrees, 0.0, xp.where(actual < reference, -np.inf, np.inf))
        return xp.where(xp.isfinite(actual) & xp.isfinite(reference), finite, special)


def hex_bits(value: Array, fmt: Format) -> str:
    """The bit pattern of one number of `fmt`, given in its own dtype or in a wider one."""
    stored = np.asarray(value)
    if stored.dtype != fmt.dtype and fmt.has_infinity:
        stored = np.array(float(stored), fmt.dtype)  # exact, and far quicker
    elif stored.dtype != fmt.dtype:
        stored = encode(stored.astype(np.longdouble), fmt)
    return f"0x{int(np.asarray(stored).view(fmt.bit_pattern)):0{2 * fmt.dtype.itemsize}x}"
