"""Accumulate rows in a given order, rounding at every addition."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._graph.numerics import Combine, Order


def rows_last(values: Array, axes: tuple[int, ...]) -> Array:
    """Put the reduced axes last, as one."""
    kept = [axis for axis in range(values.ndim) if axis not in axes]
    moved = values.transpose(*kept, *axes)
    length = int(np.prod(moved.shape[len(kept) :]))
    return moved.reshape(*moved.shape[: len(kept)], length)


def _pad(values: Array, before: int, multiple: int, identity: float) -> Array:
    after = -(before + values.shape[-1]) % multiple
    if not (before or after):
        return values
    widths = [(0, 0)] * (values.ndim - 1) + [(before, after)]
    return _materialised(namespace(values).pad(values, widths, constant_values=identity))


def _materialised(values: Array) -> Array:
    """Keeps XLA from fusing a whole padded tree, which hit an illegal address on a GPU."""
    if namespace(values) is np:
        return values
    import jax

    return jax.lax.optimization_barrier(values)


def deal(rows: Array, order: Order, start: int, identity: float) -> Array:
    """Deal (..., n) rows out as (turns, ..., lanes, chunk). They begin at position `start`."""
    lanes, vector = order.layout(rows.shape[-1])
    round_size = lanes * vector * order.chunk
    rows = _pad(rows, start % round_size, round_size, identity)
    lead, rounds = rows.shape[:-1], rows.shape[-1] // round_size
    dealt = rows.reshape(*lead, rounds, lanes, vector, order.chunk)
    turns_first = namespace(rows).moveaxis(dealt, (-4, -2), (0, 1))
    return turns_first.reshape(rounds * vector, *lead, lanes, order.chunk)


def scan(take: Callable[..., Array], totals: Array, *turns: Array) -> Array:
    """`totals = take(totals, *turn)` for each turn along the first axis."""
    if namespace(totals, *turns) is np:
        for turn in zip(*turns, strict=True):
            totals = take(totals, *turn)
        return totals
    import jax

    return jax.lax.scan(lambda carry, turn: (take(carry, *turn), None), totals, turns)[0]


def combine_lanes(
    totals: Array, order: Order, join: Callable[[Array, Array], Array], identity: float
) -> Array:
    """Reduce the last axis as the order says."""
    if not order.warp:
        return _combine(totals, order.combine, join, identity)
    warps = _pad(totals, 0, order.warp, identity)
    warps = warps.reshape(*warps.shape[:-1], warps.shape[-1] // order.warp, order.warp)
    return _combine(_combine(warps, order.combine, join, identity), order.across, join, identity)


def _combine(totals: Array, how: Combine, join: Callable[..., Any], identity: float) -> Array:
    if how == "serial":
        lanes_first = namespace(totals).moveaxis(totals, -1, 0)
        return scan(join, lanes_first[0], lanes_first[1:])
    length = totals.shape[-1]
    totals = _pad(totals, int(not length), 1 << max(length - 1, 0).bit_length(), identity)
    while (half := totals.shape[-1] // 2) > 0:
        if how == "halving":
            totals = join(totals[..., :half], totals[..., half:])
        else:
            totals = join(totals[..., 0::2], totals[..., 1::2])
        totals = _materialised(totals)
    return totals[..., 0]
