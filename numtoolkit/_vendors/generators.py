"""The random inputs that other projects' tests draw, bit for bit."""

import numpy as np

from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._floats.rounding import encode, round_to

MIOPEN_SEED = 12345678

_MULTIPLIER, _INCREMENT, _MODULUS = 1103515245, 12345, 2**31
_BLOCK = 1 << 16


def miopen_uniform(count: int, fmt: Format, *, seed: int = MIOPEN_SEED) -> np.ndarray:
    """The first `count` values in [0, 1] of MIOpenDriver's linear congruential generator.

    Types narrower than float32 are rounded through it, as the driver's are.
    """
    # k steps are one affine map: s -> a^k s + c (1 + a + ... + a^(k-1)). Wrapping at 2^32 does no
    # harm, as the modulus divides that.
    powers = np.cumprod(np.full(_BLOCK, _MULTIPLIER), dtype=np.uint32)
    shifts = (np.cumsum(powers, dtype=np.uint32) - powers + 1) * _INCREMENT
    values = np.empty(count, fmt.dtype)
    state = seed % _MODULUS
    for start in range(0, count, _BLOCK):
        states = (powers * state + shifts)[: count - start] % _MODULUS
        state = int(states[-1])
        uniform = states / _MODULUS
        if FLOAT32.holds(fmt):
            uniform = round_to(uniform, FLOAT32)
        values[start : start + _BLOCK] = encode(round_to(uniform, fmt), fmt)
    return values
