"""Many tallies become one short vector on the device, and that a `Summary` on the host."""

import math
import operator
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.fused.tally import ABOVE, COUNTS, NOWHERE, Tally, precedes, worse
from numtoolkit._engine.summary import SUSPECTS_KEPT, WORST_KEPT, Element, Summary
from numtoolkit._floats.arrays import Array

_RANKED_AT_ONCE = 1024


class Candidates(NamedTuple):
    """Elements that may be among the worst."""

    index: Array
    actual: Array
    reference: Array
    ulps: Array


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
        chosen = _ranked(*jax.lax.reduce(groups, (np.float64(-1), NOWHERE), worse, (1,)))
        inner = _ranked(*(group[chosen].ravel() for group in groups))
        return chosen[inner // length] * length + inner % length
    return _ranked(size, index)


def _ranked(size: Array, index: Array) -> Array:
    place = jnp.arange(size.size, dtype=np.int32)
    # Padding and repeats tie on both keys.
    key = index.astype(np.int64) << 32 | place
    rank = precedes((size[None, :], key[None, :]), (size[:, None], key[:, None])).sum(1, np.int32)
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


def read_record(vector: list[float], size: int) -> Summary:
    """The summary of a slab with `size` elements, less its padding."""
    values = iter(vector)
    counts, sums, maxima = (list(islice(values, n)) for n in (len(COUNTS), 4, 2))
    fields = [list(islice(values, WORST_KEPT)) for _ in Candidates._fields]
    named: dict[str, Any] = dict(zip(COUNTS, map(int, counts), strict=True))
    above = [size - named["unjudged"], *map(named.pop, ABOVE), 0]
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
        suspects=tuple(sorted(set(map(int, values)) - {int(NOWHERE)})),
        **named,
    )
