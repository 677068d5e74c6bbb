"""`summary.summarise` on a device: a tally for each group of elements, then one small record."""

import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.fused.nearest import upper_word
from numtoolkit._engine.summary import HISTOGRAM_EDGES, SUSPECTS_KEPT, WORST_KEPT, Element, Summary
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format

_NO_INDEX = 2**31 - 1
NOWHERE = np.int32(_NO_INDEX)
_RANKED_AT_ONCE = 1024
_ABOVE = (*(f"above {edge:g}" for edge in HISTOGRAM_EDGES), "infinite")
_COUNTS = (
    "unjudged",
    "outside",
    "misrounded",
    "nan_mismatches",
    "infinity_mismatches",
    "signed_zero_mismatches",
    "flushed",
    *_ABOVE,
)


class Tally(NamedTuple):
    """Indices are flat, into the slab's output."""

    counts: tuple[Array, ...]  # in the order of `_COUNTS`
    sums: tuple[Array, ...]  # of |ULPs|, ULPs, squared errors and squared references
    maxima: tuple[Array, ...]  # absolute and relative errors
    worst_size: Array
    worst_index: Array
    suspect: Array

    @classmethod
    def empty(cls) -> "Tally":
        zero = np.float64(0)
        return cls((np.int32(0),) * len(_COUNTS), (zero,) * 4, (zero,) * 2, zero, NOWHERE, NOWHERE)

    def counting(self, **flags: Array) -> "Tally":
        counts = dict(zip(_COUNTS, self.counts, strict=True))
        for name, flag in flags.items():
            counts[name] = counts[name] + flag.sum(dtype=np.int32)
        return self._replace(counts=tuple(counts.values()))

    def only_if(self, possible: Array, update: Callable[["Tally"], "Tally"]) -> "Tally":
        """`update` must change nothing unless `possible`."""
        return Tally(*jax.lax.cond(possible, update, lambda same: same, self))


class Candidates(NamedTuple):
    """Elements that may be among the worst."""

    index: Array
    actual: Array
    reference: Array
    ulps: Array


def _precedes(a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
    """Of two pairs of size and index, the larger comes first, and then the earlier."""
    return (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _worse(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    first = _precedes(a, b)
    return jnp.where(first, a[0], b[0]), jnp.where(first, a[1], b[1])


def tally(so_far: Tally, judged: Judged, index: Array, fmt: Format, finite: bool) -> Tally:
    """Take in a group of elements, whose padding must be judged as an exact zero.

    Most groups set no record and have nothing to count in most places, so such work is skipped
    after a cheap test. If `finite` is not true of the group, the sum of squares is not finite.
    """
    actual, reference, bound, ulps, right, outside, unjudged = judged
    size, error, doubtful = abs(ulps), abs(actual - reference), ~right
    if unjudged is not None:
        so_far = so_far.counting(unjudged=unjudged)
    if not finite:
        broken, both_finite = size == np.inf, (abs(actual) < np.inf) & (abs(reference) < np.inf)
        is_nan = broken & ((actual != actual) | (reference != reference))
        kinds = {"nan_mismatches": is_nan, "infinity_mismatches": broken & ~is_nan & ~both_finite}
        so_far = so_far.only_if(_any(broken), partial(Tally.counting, infinite=broken, **kinds))
        error, reference = (jnp.where(both_finite, values, 0.0) for values in (error, reference))
        ulps = jnp.where(broken, 0.0, ulps)
    elif bound is not None:
        doubtful &= ~(error < bound)
    terms = (abs(ulps), ulps, error * error, reference * reference)
    sums = tuple(total + term.sum() for total, term in zip(so_far.sums, terms, strict=True))
    so_far = so_far._replace(sums=sums).counting(misrounded=~right)

    def take_outside(tally: Tally) -> Tally:
        suspect = jnp.minimum(tally.suspect, jnp.where(outside, index, NOWHERE).min())
        return tally.counting(outside=outside)._replace(suspect=suspect)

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
        worst_size, worst_index = _worse((tally.worst_size, tally.worst_index), here)
        return tally._replace(maxima=maxima, worst_size=worst_size, worst_index=worst_index)

    def take_above(name: str, word: int, tally: Tally) -> Tally:
        return tally.counting(**{name: below >= word})

    so_far = so_far.only_if(_any(doubtful), take_outside)
    if not fmt.is_integer:
        so_far = so_far.only_if(_any(actual == 0), take_zeros)
    # Each edge is a power of two, so the upper word of the next float64 down settles the bin.
    below = _word_below(size)
    top = below.max()
    for name, edge in zip(_ABOVE, HISTOGRAM_EDGES, strict=False):
        word = int(np.float64(edge).view(np.int64) >> 32)
        so_far = so_far.only_if(top >= word, partial(take_above, name, word))
    wins_ties = index.min() < so_far.worst_index
    to_beat = jnp.where(wins_ties, _word_below(so_far.worst_size), upper_word(so_far.worst_size))
    larger = (error > so_far.maxima[0]) | (error > so_far.maxima[1] * abs(reference))
    return so_far.only_if(_any(larger | (top >= to_beat)), take_records)


def _word_below(sizes: Array) -> Array:
    return ((jax.lax.bitcast_convert_type(sizes, np.int64) - 1) >> 32).astype(np.int32)


def _any(flags: Array) -> Array:
    return flags.astype(np.int32).max() != 0  # Triton reduces no booleans


def in_rows_of(values: Array, length: int, padding: Array) -> Array:
    flat = values.ravel()
    return jnp.pad(flat, (0, -flat.size % length), constant_values=padding).reshape(-1, length)


def _worst_places(size: Array, index: Array) -> Array:
    """Where in two flat arrays the worst entries are, in order. Sorting would be much slower."""
    if size.size > _RANKED_AT_ONCE:
        # The worst ten are all in the ten groups whose own worst are worst.
        length = max(math.isqrt(size.size // WORST_KEPT), 2)
        length = 1 << (length - 1).bit_length()
        groups = in_rows_of(size, length, -1.0), in_rows_of(index, length, NOWHERE)
        chosen = _ranked(*jax.lax.reduce(groups, (np.float64(-1), NOWHERE), _worse, (1,)))
        inner = _ranked(*(group[chosen].ravel() for group in groups))
        return chosen[inner // length] * length + inner % length
    return _ranked(size, index)


def _ranked(size: Array, index: Array) -> Array:
    place = jnp.arange(size.size, dtype=np.int32)
    # Padding and repeats tie on both keys.
    key = index.astype(np.int64) << 32 | place
    rank = _precedes((size[None, :], key[None, :]), (size[:, None], key[:, None])).sum(1, np.int32)
    wanted = jnp.arange(min(WORST_KEPT, size.size), dtype=np.int32)[:, None]
    return jnp.where(rank == wanted, place, 0).max(1)


def record(tallies: Tally, examine: Callable[[Array], Candidates]) -> Array:
    """One float64 vector, for one download. `examine` gives the elements of some groups."""
    candidates = examine(_worst_places(tallies.worst_size, tallies.worst_index))
    candidates = Candidates(*(field.ravel() for field in candidates))
    places = _worst_places(abs(candidates.ulps), candidates.index)
    spare = (0, WORST_KEPT - places.size)
    suspects = in_rows_of(tallies.suspect, -(-tallies.suspect.size // SUSPECTS_KEPT), NOWHERE)
    parts = (
        jnp.asarray(tallies.counts).sum(1, np.int32),
        jnp.asarray(tallies.sums).sum(1),
        jnp.asarray(tallies.maxima).max(1),
        *(jnp.pad(field[places], spare) for field in candidates),
        suspects.min(1),
    )
    return jnp.concatenate([part.astype(np.float64) for part in parts])


def read_record(vector: np.ndarray, size: int) -> Summary:
    """The summary of a slab with `size` elements, less its padding."""
    values = iter(vector.tolist())
    counts, sums, maxima = (list(islice(values, len(group))) for group in Tally.empty()[:3])
    fields = [list(islice(values, WORST_KEPT)) for _ in Candidates._fields]
    named: dict[str, Any] = dict(zip(_COUNTS, map(int, counts), strict=True))
    above = [size - named["unjudged"], *map(named.pop, _ABOVE), 0]
    return Summary(
        size=size,
        correctly_rounded=size - named.pop("misrounded"),
        absolute_ulp_sum=sums[0],
        signed_ulp_sum=sums[1],
        max_absolute_error=maxima[0],
        max_relative_error=maxima[1],
        error_norm=math.sqrt(sums[2]),
        reference_norm=math.sqrt(sums[3]),
        histogram=tuple(map(operator.sub, above, above[1:])),
        worst=tuple(
            Element(int(index), np.float64(actual), np.float64(reference), ulps)
            for index, actual, reference, ulps in zip(*fields, strict=True)
            if ulps
        ),
        suspects=tuple(index for index in map(int, values) if index < _NO_INDEX),
        **named,
    )
