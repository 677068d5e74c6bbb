"""`summary.summarise` on a device: one short vector there, and from it a `Summary` on the host."""

import itertools
import math
import operator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.summary import HISTOGRAM_EDGES, SUSPECTS_KEPT, WORST_KEPT, Element, Summary
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format

_GROUP = 1024  # elements that are reduced together, and examined together if one is among the worst
_COUNTS = (
    *("misrounded", "outside", "unjudged", "signed_zero_mismatches", "flushed"),
    *("nan_mismatches", "infinity_mismatches"),
)
_BEYOND = len(HISTOGRAM_EDGES) + 1  # counts of errors past each edge, and of infinite ones
_FIELD = 16  # bits of a count, which must hold `_GROUP`; two counts share a word
_NOWHERE = np.int32(2**31 - 1)  # the index of no element


def _in_groups(values: Array, length: int, padding: Array) -> Array:
    flat = values.ravel()
    return jnp.pad(flat, (0, -flat.size % length), constant_values=padding).reshape(-1, length)


def record(judged: Judged, inside: Array | None, fmt: Format) -> Array:
    """One float64 vector, for one download. `inside` is false in the padding."""
    shape = judged.actual.shape
    length = max(min(_GROUP, math.prod(shape)), 1)

    def grouped(field: Array | None, padding: Array) -> Array:
        field = padding if field is None else field
        field = field if inside is None else jnp.where(inside, field, padding)
        return _in_groups(jnp.broadcast_to(field, shape), length, padding)

    paddings = Judged(0.0, 0.0, 0.0, 0.0, True, False, False)
    groups = Judged(*map(grouped, judged, paddings))
    counts, sums, (*maxima, worst), suspects = _reduce_groups(groups, fmt)
    # The worst ten are all in the ten groups whose own worst are worst.
    chosen = jnp.sort(_largest(worst))
    index = chosen[:, None] * length + jnp.arange(length)
    places = _largest(abs(groups.ulps[chosen]).ravel())
    examined = (index, *(field[chosen] for field in (groups.actual, groups.reference, groups.ulps)))
    parts = (
        *(count.sum(keepdims=True) for count in counts),
        *(part.astype(np.float64).sum(keepdims=True) for part in sums),
        *(part.max(keepdims=True) for part in maxima),
        *(jnp.pad(field.ravel()[places], (0, WORST_KEPT - places.size)) for field in examined),
        _in_groups(suspects, -(-suspects.size // SUSPECTS_KEPT), _NOWHERE).min(1),
    )
    return jnp.concatenate([part.astype(np.float64) for part in parts])


def _reduce_groups(groups: Judged, fmt: Format) -> tuple[Any, ...]:
    """Every statistic of each group, from one reduction, which reads each element once."""
    actual, reference, _, ulps, right, outside, unjudged = groups
    size, zero = abs(ulps), (actual == 0) & (not fmt.is_integer)
    broken, finite = size == np.inf, jnp.isfinite(actual) & jnp.isfinite(reference)
    is_nan = broken & (jnp.isnan(actual) | jnp.isnan(reference))
    other_sign = (jnp.signbit(actual) != jnp.signbit(reference)) & fmt.has_negative_zero
    flushed = zero & ~right & (abs(reference) < fmt.smallest_normal)
    flags = [~right, outside, unjudged, zero & right & other_sign, flushed]
    flags += [
        is_nan,
        broken & ~is_nan & ~finite,
        *(size > edge for edge in HISTOGRAM_EDGES),
        broken,
    ]
    pairs = itertools.zip_longest(flags[::2], flags[1::2], fillvalue=False)
    words = [jnp.int32(low) + (jnp.int32(high) << _FIELD) for low, high in pairs]
    error, reference = (jnp.where(finite, abs(x), 0) for x in (actual - reference, reference))
    ulps = jnp.where(broken, 0, ulps)
    sums = [abs(ulps), ulps, error * error, reference * reference]
    maxima = [error, error / jnp.where(reference == 0, np.inf, reference), size]
    index = jnp.arange(size.size, dtype=np.int32).reshape(size.shape)

    def merge(a: Any, b: Any) -> Any:
        joins = jnp.add, jnp.add, jnp.maximum, jnp.minimum
        return tuple(map(jax.tree.map, joins, a, b))

    terms = words, sums, maxima, jnp.where(outside, index, _NOWHERE)
    nothing = *jax.tree.map(lambda term: term.dtype.type(0), terms[:3]), _NOWHERE
    words, *rest = jax.lax.reduce(terms, nothing, merge, (1,))
    counts = [word >> shift & (1 << _FIELD) - 1 for word in words for shift in (0, _FIELD)]
    return counts[: len(flags)], *rest


def _largest(sizes: Array) -> Array:
    """The places of the largest few, in order; of equals, the earlier. Sorting is much slower."""
    if sizes.size > _GROUP:
        length = max(math.isqrt(sizes.size // WORST_KEPT), 2)
        rows = _in_groups(sizes, length, -1)
        chosen = jnp.sort(_largest(rows.max(1)))
        inner = _ranked(rows[chosen].ravel())
        return chosen[inner // length] * length + inner % length
    return _ranked(sizes)


def _ranked(sizes: Array) -> Array:
    place = jnp.arange(sizes.size, dtype=np.int32)
    is_ahead = (sizes > sizes[:, None]) | ((sizes == sizes[:, None]) & (place < place[:, None]))
    wanted = jnp.arange(min(WORST_KEPT, sizes.size), dtype=np.int32)[:, None]
    return jnp.where(is_ahead.sum(1, np.int32) == wanted, place, 0).max(1)


def read_record(vector: list[float], size: int) -> Summary:
    """The summary of a tile with `size` elements, less its padding."""
    values = iter(vector)
    counts, beyond, sums, maxima, *fields = (
        list(islice(values, n)) for n in (len(_COUNTS), _BEYOND, 4, 2, *[WORST_KEPT] * 4)
    )
    named: dict[str, Any] = dict(zip(_COUNTS, map(int, counts), strict=True))
    above = [size - named["unjudged"], *map(int, beyond), 0]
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
        suspects=tuple(sorted(set(map(int, values)) - {int(_NOWHERE)})),
        **named,
    )
