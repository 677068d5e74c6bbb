"""`summary.summarise` on a device: a running tally of groups of elements."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.fused.nearest import upper_word
from numtoolkit._engine.summary import HISTOGRAM_EDGES
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format

NOWHERE = np.int32(2**31 - 1)  # the index of no element
# Each edge is a power of two, so the upper word of the next float64 below a size settles its bin.
_EDGE_WORDS = [int(np.float64(edge).view(np.int64) >> 32) for edge in HISTOGRAM_EDGES]
ABOVE = (*(f"above {edge:g}" for edge in HISTOGRAM_EDGES), "infinite")
COUNTS = (
    "misrounded",
    *ABOVE[:-1],
    "outside",
    "unjudged",
    "signed_zero_mismatches",
    "flushed",
    "nan_mismatches",
    "infinity_mismatches",
    ABOVE[-1],
)
MOST_GROUPS = 255  # that one tally can take in, since each lane counts in bytes
_BYTES = [divmod(number, 4) for number in range(len(COUNTS))]  # which word, and where in it


class Tally(NamedTuple):
    """Indices are flat, into the slab's output.

    Until it is `totalled`, each place in a group is a lane with counts and sums of its own, so
    that threads seldom need to talk to each other.
    """

    counts: tuple[Array, ...]  # in the order of `COUNTS`; four to a word until totalled
    sums: tuple[Array, ...]  # of |ULPs|, ULPs, squared errors and squared references
    maxima: tuple[Array, ...]  # absolute and relative errors
    worst_size: Array
    worst_index: Array
    suspect: Array

    @classmethod
    def empty(cls, lanes: int) -> "Tally":
        counts = (jnp.zeros(lanes, np.int32),) * (_BYTES[-1][0] + 1)
        zero = np.float64(0)
        return cls(counts, (jnp.zeros(lanes, np.float64),) * 4, (zero,) * 2, zero, NOWHERE, NOWHERE)

    def counting(self, **flags: Array) -> "Tally":
        words = list(self.counts)
        for name, flag in flags.items():
            word, byte = _BYTES[COUNTS.index(name)]
            words[word] = jnp.where(flag, words[word] + (1 << 8 * byte), words[word])
        return self._replace(counts=tuple(words))

    def only_if(self, possible: Array, update: Callable[["Tally"], "Tally"]) -> "Tally":
        """`update` must change nothing unless `possible`."""
        return Tally(*jax.lax.cond(possible, update, lambda same: same, self))

    def totalled(self) -> "Tally":
        counts = ((self.counts[word] >> 8 * byte) & 0xFF for word, byte in _BYTES)
        return self._replace(
            counts=tuple(lanes.sum(dtype=np.int32) for lanes in counts),
            sums=tuple(lanes.sum() for lanes in self.sums),
        )


def precedes(a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
    """Of two pairs of size and index, the larger comes first, and then the earlier."""
    return (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def worse(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    first = precedes(a, b)
    return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])


def tally(
    so_far: Tally, judged: Judged, index: Array, first: Array, fmt: Format, finite: bool
) -> Tally:
    """Take in a group of elements, whose padding must be judged as an exact zero.

    `first` is the least of `index`. If `finite` is not true of the group, the sum of squared
    errors is not finite either. Most groups set no record and have nothing rare to count, so that
    work is skipped after a cheap test.
    """
    actual, reference, bound, ulps, right, outside, unjudged = judged
    size, error = abs(ulps), abs(actual - reference)
    if unjudged is not None:
        so_far = so_far.counting(unjudged=unjudged)
    if not finite:
        broken, both_finite = size == np.inf, (abs(actual) < np.inf) & (abs(reference) < np.inf)
        is_nan = broken & ((actual != actual) | (reference != reference))
        kinds = {"nan_mismatches": is_nan, "infinity_mismatches": broken & ~is_nan & ~both_finite}
        so_far = so_far.only_if(_any(broken), partial(Tally.counting, infinite=broken, **kinds))
        error, reference = (jnp.where(both_finite, values, 0.0) for values in (error, reference))
        ulps = jnp.where(broken, 0.0, ulps)
    terms = (abs(ulps), ulps, error * error, reference * reference)
    so_far = so_far._replace(sums=tuple(map(operator.add, so_far.sums, terms)))

    # The exact test against a bound is dear, and the compiler moves it into `take_outside`.
    deferred = finite and bound is not None
    if deferred:
        doubtful = ~right & ~(error < bound)
    else:
        doubtful, so_far = outside & (so_far.suspect == NOWHERE), so_far.counting(outside=outside)

    def take_outside(tally: Tally) -> Tally:
        tally = tally.counting(outside=outside) if deferred else tally
        suspect = jnp.minimum(tally.suspect, jnp.where(outside, index, NOWHERE).min())
        return tally._replace(suspect=suspect)

    def take_zeros(tally: Tally) -> Tally:
        zero, exact = actual == 0, judged.reference
        other_sign = ((upper_word(actual) ^ upper_word(exact)) < 0) & fmt.has_negative_zero
        return tally.counting(
            signed_zero_mismatches=zero & right & other_sign,
            flushed=zero & ~right & (abs(exact) < fmt.smallest_normal),
        )

    def take_records(tally: Tally) -> Tally:
        relative = error / jnp.where(reference == 0, np.inf, abs(reference))
        maxima = tuple(map(jnp.maximum, tally.maxima, (error.max(), relative.max())))
        largest = size.max()
        here = largest, jnp.where(size == largest, index, NOWHERE).min()
        worst_size, worst_index = worse((tally.worst_size, tally.worst_index), here)
        return tally._replace(maxima=maxima, worst_size=worst_size, worst_index=worst_index)

    def take_bins(tally: Tally) -> Tally:
        edges = zip(ABOVE[:-1], _EDGE_WORDS, strict=True)
        return tally.counting(**{name: below >= word for name, word in edges})

    def take_rarities(tally: Tally) -> Tally:
        tally = tally.only_if(_any(doubtful), take_outside)
        tally = tally if fmt.is_integer else tally.only_if(_any(actual == 0), take_zeros)
        return tally.only_if(_any(sets_record), take_records)

    below, worst = _word_below(size), so_far.worst_size
    to_beat = jnp.where(first < so_far.worst_index, _word_below(worst), upper_word(worst))
    sets_record = (error > so_far.maxima[0]) | (error > so_far.maxima[1] * abs(reference))
    sets_record |= below >= to_beat
    has_rarities = _any(doubtful | sets_record | (actual == 0))
    so_far = so_far.counting(misrounded=~right).only_if(below.max() >= _EDGE_WORDS[0], take_bins)
    return so_far.only_if(has_rarities, take_rarities)


def _word_below(sizes: Array) -> Array:
    return ((jax.lax.bitcast_convert_type(sizes, np.int64) - 1) >> 32).astype(np.int32)


def _any(flags: Array) -> Array:
    return flags.astype(np.int32).max() != 0  # Triton reduces no booleans
