"""The wrong orders in which kernels read a tensor."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, permute
from numtoolkit._hypotheses.programs.change import Edit


class Rearrangement(NamedTuple):
    words: str  # to follow "is read"
    edit: Edit
    rarity: float
    reads_unknown_memory: bool = False


def picking(order: np.ndarray, axis: int) -> Edit:
    return lambda x: build.take(x, order, axis)


def dealt(length: int, hands: int) -> np.ndarray:
    """0, 2, 4, ... and then 1, 3, 5, ..., for two hands."""
    return np.arange(length).reshape(-1, hands).T.reshape(-1)


def along_axis(length: int, axis: int, shifts: Collection[int]) -> Iterator[Rearrangement]:
    """`axis` counts from the end."""
    index, where = np.arange(length), f"along axis {axis}"
    orders = {
        "at index 0 for every index": (0 * index, 2.5),
        "at its last index for every index": (0 * index + length - 1, 5),
        "backwards": (index[::-1], 3),
    }
    for parts in (parts for parts in (2, 4, 8) if length % parts == 0 and length > parts):
        orders[f"from 0 again in each of {parts} parts"] = index % (length // parts), 4
        orders[f"once for every {parts} indices"] = index // parts, 5
    for tile in (tile for tile in (32, 64, 128, 256) if 2 * tile <= length):
        orders[f"from its first tile of {tile} for every tile"] = index % tile, 5.5
    if length % 2 == 0 and length > 2:
        orders["with neighbours swapped"] = index ^ 1, 4
        orders["with its halves swapped"] = np.roll(index, length // 2), 4
        orders["with neighbours in place of halves"] = dealt(length, 2), 3.5
        orders["with halves in place of neighbours"] = dealt(length, length // 2), 3.5
    for words, (order, rarity) in orders.items():
        yield Rearrangement(f"{words} {where}", picking(order, axis), rarity)
    for shift in (sign * n for n in shifts if n < length for sign in (1, -1)):
        words = f"{abs(shift)} too {'far' if shift > 0 else 'early'} {where}"
        yield Rearrangement(words, _shifted(axis, shift, math.nan), 4.5, reads_unknown_memory=True)
        yield Rearrangement(f"{words}, with 0 past the end", _shifted(axis, shift, 0), 3.5)
        for ending, order in (
            ("wrapping around", (index + shift) % length),
            ("stopping at the end", np.clip(index + shift, 0, length - 1)),
        ):
            yield Rearrangement(f"{words}, {ending}", picking(order, axis), 3.5)


def _shifted(axis: int, shift: int, fill: float) -> Edit:
    return lambda x: build.pad(x, axis, -shift, shift, fill)


def across_axes(shape: tuple[int, ...]) -> Iterator[Rearrangement]:
    long = [axis - len(shape) for axis, length in enumerate(shape) if length > 1]
    for i, j in itertools.combinations(long, 2):
        words, rarity = f"with axes {i} and {j} swapped", 2.5 if shape[i] == shape[j] else 4
        yield Rearrangement(words, _stored_swapped(i, j), rarity)
        if shape[i] != shape[j]:
            yield Rearrangement(words, _read_swapped(i, j), rarity)
    if len(long) > 2:
        flipped = f"backwards along axes {long[-2]} and {long[-1]}"
        yield Rearrangement(flipped, lambda x: _backwards(_backwards(x, long[-2]), long[-1]), 3.5)
    if len(shape) > 3:
        last = [0, *range(2, len(shape)), 1]
        yield Rearrangement("as if its channels came last", lambda x: _read_in(x, last), 4)
        yield Rearrangement("from memory with channels last", lambda x: _stored_in(x, last), 4)
    if len(long) > 1:
        yield Rearrangement("at its first element throughout", _first_element, 3)
    for turned in (False, True) if len(shape) == 2 else ():
        rows, columns = shape[:: -1 if turned else 1]
        if rows % 128 == 0 and columns % 4 == 0:
            plain = np.arange(rows * columns).reshape(rows // 128, 4, 32, columns // 4, 4)
            swizzled = plain.transpose(0, 3, 2, 1, 4).reshape(-1)
            yield Rearrangement("in the 128×4 swizzle, as if plain", _flat(swizzled, turned), 3)
            yield Rearrangement("as if swizzled 128×4", _flat(np.argsort(swizzled), turned), 3)


def _backwards(x: Node, axis: int) -> Node:
    return build.sliced(x, axis, slice(None, None, -1))


def _swap(ndim: int, i: int, j: int) -> list[int]:
    order = list(range(ndim))
    order[i], order[j] = order[j], order[i]
    return order


def _stored_in(x: Node, order: list[int]) -> Node:
    return build.reshape(permute(x, order), x.shape)


def _read_in(x: Node, order: list[int]) -> Node:
    return permute(build.reshape(x, [x.shape[a] for a in order]), np.argsort(order).tolist())


def _stored_swapped(i: int, j: int) -> Edit:
    return lambda x: _stored_in(x, _swap(x.ndim, i, j))


def _read_swapped(i: int, j: int) -> Edit:
    return lambda x: _read_in(x, _swap(x.ndim, i, j))


def _first_element(x: Node) -> Node:
    return build.take(build.reshape(x, (x.size,)), np.array(0), 0)


def _flat(order: np.ndarray, turned: bool) -> Edit:
    def edit(x: Node) -> Node:
        x = build.transpose(x) if turned else x
        moved = build.reshape(build.take(build.reshape(x, (x.size,)), order, 0), x.shape)
        return build.transpose(moved) if turned else moved

    return edit
