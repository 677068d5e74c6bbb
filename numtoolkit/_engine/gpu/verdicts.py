"""Verdicts on a device. Instructions set its pace, so an output that `rounds_plainly` takes few."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.evaluation import Reducer, Tile
from numtoolkit._engine.gpu.backend import unpadded
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.screening import LEANING, Screened, screened
from numtoolkit._engine.verdicts import Judged, is_sane, judge
from numtoolkit._floats.arrays import Array, same_value, widen
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._interpreters.interpreter import Estimate

_FLOAT64 = np.dtype(np.float64)


def reducer(
    reduce: Callable[[Problem, Tile], Any], problem: Problem, *key: Hashable, is_small: bool = True
) -> Reducer[Any]:
    """Return one that judges the problem's output. `key` is whatever else it depends on."""
    assert problem.actual is not None
    key = reduce.__code__, settings_of(problem), problem.rows, key
    return Reducer(partial(reduce, problem), key, ((problem.actual, 0),), is_small)


def settings_of(problem: Problem) -> Hashable:
    return problem.store, problem.is_comparison, *problem.printed.items()


class Outputs(NamedTuple):
    """Elements and their estimates, in arrays of one shape that are zero in the padding."""

    actual: Array
    value: Array  # with any bound as its imaginary part, so that XLA computes the two together
    also: tuple[Array, ...]

    @classmethod
    def of(cls, estimate: Estimate, stored: Array, is_inside: Array) -> "Outputs":
        value, bound, also = estimate
        if bound is not None:
            value = jax.lax.complex(*jnp.broadcast_arrays(value, bound))
        whole = cls(widen(stored, _FLOAT64), value, also)
        return jax.tree.map(lambda array: jnp.where(is_inside, array, 0), whole)  # type: ignore[no-any-return]

    @classmethod
    def on(cls, problem: Problem, tile: Tile) -> "Outputs":
        assert problem.actual is not None
        estimate = tile.evaluator.interpreter.estimate(tile.results()[0])
        return cls.of(estimate, tile.stored(problem.actual), unpadded(tile))

    @property
    def estimate(self) -> Estimate:
        bound = self.value.imag if jnp.iscomplexobj(self.value) else None
        return Estimate(self.value.real, bound, self.also)

    def judged(self, problem: Problem) -> Judged:
        if problem.rounds_plainly:
            return _judged_plainly(problem, self.estimate, self.actual)
        found = judge(problem, self.estimate, self.actual)
        # On a CPU, XLA reads float64's spacing at zero as zero.
        return found._replace(ulps=jnp.where(found.actual == found.reference, 0.0, found.ulps))

    def screened(self, problem: Problem, share: float) -> Screened:
        """`share` is how much of the bound may be relied on."""
        value, bound, also = self.estimate
        estimate = Estimate(value, None if bound is None else share * bound, also)
        if problem.rounds_plainly:
            return _screened_plainly(problem.store.format, estimate, self.actual)
        return screened(judge(problem, estimate, self.actual))


def _per_ulp(fmt: Format, value: Array) -> Array:
    """One over the spacing, from the top half of the bits. It is finite even if `value` is not."""
    exponent = (value.view(np.int64) >> 32).astype(np.uint32) & 0x7FF << 20
    exponent = jnp.maximum(exponent, (1023 + fmt.min_exponent) << 20)
    inverted = np.uint32((2045 + fmt.precision) << 20) - exponent
    return (inverted.astype(np.uint64) << 32).view(np.float64)


def _rounds_to(fmt: Format, value: Array, actual: Array) -> Array:
    """`store.matches(actual, value)`."""
    scale = _per_ulp(fmt, value)
    overflow = fmt.largest + float(spacing(np.float64(fmt.largest), fmt)) / 2
    overflows = (abs(value) >= overflow) & (actual == value * np.inf)
    return same_value(jnp.rint(value * scale), actual * scale) | overflows


def _is_within(fmt: Format, value: Array, bound: Array, actual: Array) -> Array:
    """Whether a number within a positive `bound` of a finite `value` rounds to `actual`."""
    low, high = value - bound, value + bound
    nearest = jnp.where(actual > high, high, jnp.where(actual >= low, actual, low))
    return _rounds_to(fmt, nearest, actual) & (bound > 0) & jnp.isfinite(value)


def _judged_plainly(problem: Problem, estimate: Estimate, actual: Array) -> Judged:
    """What `judge` gives."""
    fmt, (value, bound, _) = problem.store.format, estimate
    right = inside = _rounds_to(fmt, value, actual)
    error = actual - value
    special = jnp.where(right, 0.0, jnp.where(actual < value, -np.inf, np.inf))
    ulps = jnp.where(abs(error) < np.inf, error * _per_ulp(fmt, value), special)
    for other in estimate.also:
        inside |= _rounds_to(fmt, other, actual)
    if bound is None:
        return Judged(actual, value, None, ulps, right, ~inside, None)
    sane = is_sane(problem, actual, value)
    unjudged = ~jnp.isfinite(bound) & jnp.isfinite(value) & sane
    inside |= (_is_within(fmt, value, bound, actual) & sane) | unjudged
    reference, ulps = jnp.where(unjudged, actual, value), jnp.where(unjudged, 0.0, ulps)
    return Judged(actual, reference, bound, ulps, right & ~unjudged, ~inside, unjudged)


def _screened_plainly(fmt: Format, floor: Estimate, actual: Array) -> Screened:
    """A floor is used only for finite elements."""
    value = floor.value
    error = actual - value
    ulps = error * _per_ulp(fmt, value)
    is_finite = abs(ulps) < np.inf
    nearest = value
    if floor.bound is not None:
        reach = jnp.where(is_finite & (floor.bound > 0), floor.bound, 0.0)
        nearest = jnp.where(abs(error) < reach, actual, value + jnp.copysign(reach, error))
    sure = _rounds_to(fmt, nearest, actual)
    for other in floor.also:
        sure |= _rounds_to(fmt, other, actual)
    ulps = jnp.where(is_finite, ulps, 0)
    outward = jnp.where(jnp.signbit(value), -ulps, ulps)
    lean = (outward > LEANING).astype(np.int32) - (outward < -LEANING).astype(np.int32)
    return Screened(~sure, lean, ulps)
