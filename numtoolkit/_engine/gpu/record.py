"""`summary.summarise` on a device: one short vector there, and from it a `Summary` on the host."""

import itertools
import math
import operator
from collections.abc import Callable
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Partial
from numtoolkit._engine.gpu.compiled import Piece, TileSpec
from numtoolkit._engine.gpu.families import tiling_for_device
from numtoolkit._engine.gpu.groups import Statistics, in_groups, tally
from numtoolkit._engine.gpu.stream import Stream
from numtoolkit._engine.gpu.verdicts import Outputs
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import HISTOGRAM_EDGES, SUSPECTS_KEPT, WORST_KEPT, Element, Summary
from numtoolkit._engine.tiles import relocated
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format

_GROUP = 1 << 12  # elements reduced together, and examined together if one is among the worst
_RANKED = 1024  # numbers, up to which each is compared with every other
_COUNTS = (
    *("misrounded", "outside", "unjudged", "signed_zero_mismatches", "flushed"),
    *("nan_mismatches", "infinity_mismatches"),
)
_BEYOND = len(HISTOGRAM_EDGES) + 1  # counts of infinite errors, and of errors past each edge
_FIELD = 16  # bits of a count, which must hold `_GROUP`; two counts share a word
_SUMS = 4


def summarise_on_device(problem: Problem) -> Summary:
    """The problem's carrier must be float64, and no axis empty."""
    tiling, padded = tiling_for_device(problem)
    shape, parts = tiling.problem.output_shape, []
    for box, vector in Stream(tiling, TileSpec.of(tiling, padded)).over_outputs(record):
        size = math.prod(min(part.stop, n) - part.start for part, n in zip(box, shape, strict=True))
        parts.append(relocated(_read(vector.tolist(), size), box, shape))
    return Summary.of(parts)


def record(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> Array:
    """One float64 vector, for one download."""
    partials, shape = spec.reduced(piece, partials), spec.output_shape
    length = min(_GROUP, math.prod(shape))

    def outputs(pick: Callable[[Array], Array]) -> Outputs:
        estimate = spec.estimate_of(pick, piece, partials)
        return Outputs.of(estimate, pick(spec.stored(piece)), pick(spec.in_output(piece)))

    def measure(elements: tuple[Outputs, Array]) -> Statistics:
        return _statistics(elements[0].judged(spec.problem), elements[1], spec.store.format)

    groups = outputs(lambda array: in_groups(jnp.broadcast_to(array, shape), length))
    left = length - jax.lax.broadcasted_iota(np.int32, groups.actual.shape, 1)
    totals, (*maxima, worst, left) = tally(measure, (groups, left), (1,))
    words, sums = totals[:-_SUMS], totals[-_SUMS:]
    counts = [word >> shift & (1 << _FIELD) - 1 for word in words for shift in (0, _FIELD)]
    ends = length * jnp.arange(1, left.size + 1, dtype=np.int32)
    suspects = jnp.where(left > 0, ends - left, -1)
    # The worst ten are all in the ten groups whose own worst are worst. These are judged again.
    chosen = jnp.sort(_top(worst))
    index = (chosen[:, None] * length + jnp.arange(length, dtype=np.int32)).ravel()
    again = outputs(lambda array: _elements(array, shape, index)).judged(spec.problem)
    places = _top(abs(again.ulps))
    examined = (field[places] for field in (index, again.actual, again.reference, again.ulps))
    parts = (
        jnp.stack([*counts[: len(_COUNTS) + _BEYOND], *sums], dtype=np.float64).sum(1),
        jnp.stack(maxima).max(1),
        *(jnp.pad(field, (0, WORST_KEPT - places.size)) for field in examined),
        in_groups(suspects, -(-suspects.size // SUSPECTS_KEPT), -1).max(1),
    )
    return jnp.concatenate(parts, dtype=np.float64)


def _elements(array: Array, shape: Shape, index: Array) -> Array:
    """At flat indices into the `shape` that `array` broadcasts to; zero past its end."""
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    own = zip(jnp.unravel_index(index, shape), sizes, strict=True)
    found = array.reshape(sizes)[tuple(place if size > 1 else 0 for place, size in own)]
    return jnp.where(index < math.prod(shape), found, array.dtype.type(0))


def _statistics(judged: Judged, left: Array, fmt: Format) -> Statistics:
    """`left` counts the elements from this one to the end of its group."""
    actual, reference, _, ulps, right, outside, unjudged = judged
    unjudged = False if unjudged is None else unjudged
    size, zero = abs(ulps), (actual == 0) & (not fmt.is_integer)
    broken, finite = size == np.inf, jnp.isfinite(actual) & jnp.isfinite(reference)
    is_nan = broken & (jnp.isnan(actual) | jnp.isnan(reference))
    other_sign = (jnp.signbit(actual) != jnp.signbit(reference)) & fmt.has_negative_zero
    flushed = zero & ~right & (abs(reference) < fmt.smallest_normal)
    flags = [~right, outside, unjudged, zero & right & other_sign, flushed, is_nan]
    flags += [broken & ~is_nan & ~finite, broken, *(size > edge for edge in HISTOGRAM_EDGES)]
    pairs = itertools.zip_longest(flags[::2], flags[1::2], fillvalue=False)
    words = [jnp.int32(low) + (jnp.int32(high) << _FIELD) for low, high in pairs]
    error, reference = (jnp.where(finite, abs(x), 0) for x in (actual - reference, reference))
    ulps = jnp.where(broken, 0, ulps)
    sums = [abs(ulps), ulps, error * error, reference * reference]
    relative = error / jnp.where(reference == 0, np.inf, reference)
    return [*words, *sums], [error, relative, size, jnp.where(outside, left, 0)]


def _top(sizes: Array) -> Array:
    """The places of the largest few, in order; of equals, the earlier. Sorting is much slower."""
    if sizes.size > _RANKED:
        length = max(math.isqrt(sizes.size // WORST_KEPT), 2)
        rows = in_groups(sizes, length, -1)
        chosen = jnp.sort(_top(rows.max(1)))
        inner = _top(rows[chosen].ravel())
        return chosen[inner // length] * length + inner % length
    return _ranked(sizes)


def _ranked(sizes: Array) -> Array:
    place = jnp.arange(sizes.size, dtype=np.int32)
    is_ahead = (sizes > sizes[:, None]) | ((sizes == sizes[:, None]) & (place < place[:, None]))
    wanted = jnp.arange(min(WORST_KEPT, sizes.size), dtype=np.int32)[:, None]
    return jnp.where(is_ahead.sum(1, np.int32) == wanted, place, 0).max(1)


def _read(vector: list[float], size: int) -> Summary:
    """The summary of a tile with `size` elements, less its padding."""
    values = iter(vector)
    counts, beyond, sums, maxima, *fields = (
        list(islice(values, n)) for n in (len(_COUNTS), _BEYOND, _SUMS, 2, *[WORST_KEPT] * 4)
    )
    named: dict[str, Any] = dict(zip(_COUNTS, map(int, counts), strict=True))
    above = [size - named["unjudged"], *map(int, beyond[1:]), int(beyond[0]), 0]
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
        suspects=tuple(sorted(set(map(int, values)) - {-1})),
        **named,
    )
