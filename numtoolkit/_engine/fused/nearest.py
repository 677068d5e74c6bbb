"""`verdicts.judge` in few instructions, for a problem that `rounds_plainly`.

It works on the upper word of each float64, where the exponent is, and never divides.
"""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Estimate
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, same_value, widen
from numtoolkit._floats.formats import Format

_UNIT = 1 << 20  # one step of the exponent, in the upper word
_BIAS = 1023


def upper_word(values: Array) -> Array:
    return (jax.lax.bitcast_convert_type(values, np.int64) >> 32).astype(np.int32)


def _from_upper_word(word: Array) -> Array:
    return jax.lax.bitcast_convert_type(word.astype(np.int64) << 32, np.float64)


def _exponent(values: Array, fmt: Format) -> Array:
    """The exponent field that sets the format's spacing at each value."""
    return jnp.maximum(upper_word(values) & 0x7FF * _UNIT, (fmt.min_exponent + _BIAS) * _UNIT)


def judge_nearest(problem: Problem, estimate: Estimate, stored: Array, finite: bool) -> Judged:
    """With `finite`, the result is right only where the output and the reference are."""
    fmt = problem.store.format
    past_end = math.frexp(fmt.largest)[1]
    # Numbers are compared at a scale where float64 overflows just when the format does.
    scale = 1.0 if finite else 2.0 ** (1024 - past_end)

    def rounded(values: Array) -> Array:
        # Float64's own spacing at `anchor` is the format's at the value, so the addition rounds.
        exponent = _exponent(values, fmt)
        if not finite:
            exponent = jnp.minimum(exponent, (past_end + _BIAS) * _UNIT)
        anchor = _from_upper_word(exponent + (53 - fmt.precision) * _UNIT + _UNIT // 2)
        return ((values + anchor) - anchor) * scale

    actual = widen(stored, problem.carrier)
    value = jnp.broadcast_to(estimate.value, actual.shape)
    target, difference = actual * scale, actual - value
    same = operator.eq if finite else same_value
    correctly_rounded = inside = same(target, rounded(value))
    if estimate.bound is not None:
        # Only the end of the budget that lies toward the output can exclude it.
        end = value + jnp.where(difference < 0, -1.0, 1.0) * estimate.bound
        inside = inside | (abs(difference) < estimate.bound) | (rounded(end) == target)
    for other in estimate.also:
        inside = inside | same(target, rounded(other))

    inverse = 2 * _BIAS * _UNIT - _exponent(value, fmt)
    ulps = difference * _from_upper_word(inverse + (fmt.precision - 1) * _UNIT)
    if not finite:
        special = jnp.where(correctly_rounded, 0.0, jnp.where(actual < value, -np.inf, np.inf))
        ulps = jnp.where(abs(difference) < np.inf, ulps, special)
    return Judged(actual, value, estimate.bound, ulps, correctly_rounded, ~inside, None)
