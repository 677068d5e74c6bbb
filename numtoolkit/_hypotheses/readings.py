"""The wrong orders in which kernels read a tensor, each as a view of it."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Shape, row_major_strides
from numtoolkit._graph import build
from numtoolkit._graph.composites import flipped
from numtoolkit._graph.nodes import Node, apply, broadcast, constant, permute
from numtoolkit._graph.structure import clamped
from numtoolkit._hypotheses.hypothesis import Edit
from numtoolkit._hypotheses.tiles import powers_of_two

LARGEST_COPIED = 1 << 24  # elements
_WIDEST_PITCH = 1024  # the multiple to which an allocator may pad a row


class Reading(NamedTuple):
    words: str  # to follow "is read"
    edit: Edit
    prior: float
    reads_unknown_memory: bool = False


def in_shape(shape: Sequence[int], edit: Edit) -> Edit:
    """Return the edit that is `edit` on the same elements in another shape."""

    def edited(x: Node) -> Node:
        seen = build.reshape(x, shape)
        found = edit(seen)
        whole = found if found.size == x.size else broadcast(found, seen.shape)
        return build.reshape(whole, x.shape)

    return edited


def picking(order: Callable[..., np.ndarray], axis: int) -> Edit:
    """Return the edit that reads at `order(index)` along an axis."""
    return lambda x: build.take(x, order(np.arange(x.shape[axis])), axis)


def dealt(hands: int, index: np.ndarray) -> np.ndarray:
    """Return 0, 2, 4, ... and then 1, 3, 5, ..., for two hands."""
    return index.reshape(-1, hands).T.reshape(-1)


def along_axes(shape: Shape, shifts: Collection[int]) -> Iterator[Reading]:
    """Yield the slips in the index of each one axis."""
    for axis in (axis for axis in range(-len(shape), 0) if 1 < shape[axis] <= LARGEST_COPIED):
        length, where = shape[axis], f"along axis {axis}"
        for words, order, prior in _slips(length, is_vector=length == math.prod(shape)):
            yield Reading(f"{words} {where}", picking(order, axis), prior)
        for shift in (sign * n for n in shifts if n < length for sign in (1, -1)):
            words = f"{abs(shift)} too {'far' if shift > 0 else 'early'} {where}"
            shifted = partial(build.pad, axis=axis, before=-shift, after=shift)
            wrapped = picking(partial(np.roll, shift=-shift), axis)
            stopped = picking(lambda i, n=shift: (i + n).clip(0, len(i) - 1), axis)
            yield Reading(words, partial(shifted, fill=math.nan), 8.5, reads_unknown_memory=True)
            yield Reading(f"{words}, with 0 past the end", shifted, 7)
            yield Reading(f"{words}, wrapping around", wrapped, 7)
            yield Reading(f"{words}, stopping at the end", stopped, 7)


def _slips(length: int, is_vector: bool) -> Iterator[tuple[str, Callable[..., np.ndarray], float]]:
    yield "at index 0 for every index", np.zeros_like, 5.5
    yield "at its last index for every index", lambda i: 0 * i + length - 1, 9
    yield "backwards", np.flip, 6.5
    for parts in (parts for parts in (2, 4, 8) if length % parts == 0 and length > parts):
        yield f"from 0 again in each of {parts} parts", lambda i, n=length // parts: i % n, 8
        yield f"once for every {parts} indices", lambda i, n=parts: i // n, 9
    for tile in powers_of_two(32, length if is_vector else min(length // 2, 256) + 1):
        words = f"from its first tile of {tile} for every tile"
        yield words, lambda i, n=tile: i % n, 5 if is_vector else 10
    if length % 2 == 0 and length > 2:
        yield "with neighbours swapped", lambda i: i ^ 1, 8
        yield "with its halves swapped", partial(np.roll, shift=length // 2), 8
        yield "with neighbours in place of halves", partial(dealt, 2), 7
        yield "with halves in place of neighbours", partial(dealt, length // 2), 7


def axis_orders(shape: Shape) -> Iterator[tuple[Shape, str, float]]:
    """Yield each other order of the axes in memory, slowest first, with its name and prior."""
    every = tuple(range(len(shape)))
    pairs = itertools.combinations(every, 2)
    swaps = (tuple({i: j, j: i}.get(axis, axis) for axis in every) for i, j in pairs)
    usual = every[::-1], (*every[:-2], *every[:-3:-1]), (*every[:1], *every[2:], *every[1:2])
    seen = {tuple(axis for axis in every if shape[axis] > 1)}
    rest = itertools.permutations(every) if len(shape) <= 4 else ()
    for orders, prior in ((usual, 3.0), (swaps, 5.5), (rest, 7.0)):
        for order in orders:
            if (effect := tuple(axis for axis in order if shape[axis] > 1)) not in seen:
                seen.add(effect)
                yield order, _order_words(order), prior


def _order_words(order: Shape) -> str:
    moved = [place - len(order) for place, axis in enumerate(order) if axis != place]
    if list(order) == sorted(order, reverse=True):
        return "column-major"
    first, second, *others = moved
    return f"in axis order {order}" if others else f"transposed in axes {first} and {second}"


def read_in(order: Shape, x: Node) -> Node:
    """Return what a kernel finds that takes the axes of `x` to lie in `order`."""
    return permute(build.reshape(x, [x.shape[a] for a in order]), np.argsort(order).tolist())


def stored_in(order: Shape, x: Node) -> Node:
    """Return what a row-major kernel finds if they do lie so. It undoes `read_in`."""
    return build.reshape(permute(x, order), x.shape)


def transposed(shape: Shape) -> Iterator[Reading]:
    """Yield the disagreements on the order of the axes."""
    for order, words, prior in axis_orders(shape):
        yield Reading(f"as if it were {words}", partial(read_in, order), prior)
        if any(shape[a] != shape[p] or order[a] != p for p, a in enumerate(order)):
            yield Reading(f"as if packed, but lies {words}", partial(stored_in, order), prior + 1)


def across_axes(shape: Shape) -> Iterator[Reading]:
    """Yield the slips that concern several axes at once."""
    long = [axis - len(shape) for axis, length in enumerate(shape) if length > 1]
    if len(long) > 2:
        words = f"backwards along axes {long[-2]} and {long[-1]}"
        yield Reading(words, partial(flipped, axes=long[-2:]), 7)
    if len(long) > 1:
        first = partial(build.sliced, axis=0, part=slice(1))
        yield Reading("at its first element throughout", in_shape((-1,), first), 6.5)
    for order in ((0, 1), (1, 0)) if len(shape) == 2 else ():
        rows, columns = (shape[axis] for axis in order)
        if rows % 128 == 0 and columns % 4 == 0:
            for words, tiles in {
                "in the 128×4 swizzle, as if plain": (rows // 128, 4, 32, columns // 4, 4),
                "as if swizzled 128×4": (rows // 128, columns // 4, 32, 4, 4),
            }.items():
                swizzle = in_shape(tiles, partial(build.transpose, first=1, second=3))
                yield Reading(words, _in_order(order, swizzle), 6.5)


def _in_order(order: Sequence[int], edit: Edit) -> Edit:
    return lambda x: permute(edit(permute(x, order)), np.argsort(order).tolist())


def addresses(shape: Shape, strides: Sequence[int], offset: int = 0) -> Node:
    """Return each element's place in a buffer."""
    steps = (build.positions(n, axis, len(shape)) * strides[axis] for axis, n in enumerate(shape))
    return sum(steps, apply("add", 0, offset))


def strided(words: str, strides: Sequence[int], offset: int, prior: float) -> Reading:
    """Return the reading of a packed tensor with other strides. Outside it lies NaN."""

    def edit(x: Node) -> Node:
        memory = build.pad(build.reshape(x, (x.size,)), 0, 1, 1, math.nan)
        index = clamped(addresses(x.shape, strides, offset + 1), 0, x.size + 1)
        return build.gather(build.along(memory, -1, x.ndim), index, -1)

    return Reading(words, edit, prior, reads_unknown_memory=True)


def with_other_strides(shape: Shape) -> Iterator[Reading]:
    """Yield the usual slips in an offset, and in the stride of one axis."""
    packed = row_major_strides(shape)
    long = [axis for axis, length in enumerate(shape) if length > 1]
    for size in dict.fromkeys([*range(1, 17), 32, 64, *(packed[axis] for axis in long)]):
        for offset in (size, -size) if size < math.prod(shape) else ():
            yield strided(f"with its offset off by {offset:+}", packed, offset, 6.5)
    for axis in long:
        stride, outer = packed[axis], row_major_strides(shape[: axis + 1])
        padded = _pitches(stride, 256) if stride > 1 else []
        for other in dict.fromkeys([0, stride + 1, stride - 1, 2 * stride, 3 * stride, *padded]):
            strides = (*(other * step for step in outer), *packed[axis + 1 :])
            words = f"with stride {other} on axis {axis}, where it is {stride}"
            yield strided(words, strides, 0, 7)


def _pitches(length: int, widest: int) -> list[int]:
    return sorted({length + -length % tile for tile in powers_of_two(2, 2 * widest)} - {length})


def without_gaps(tensor: np.ndarray) -> Iterator[Reading]:
    """Yield what a kernel finds if it takes a view, or a dump of one, for a packed tensor."""
    long = [axis for axis, length in enumerate(tensor.shape) if length > 1]
    if not long or min(tensor.strides[axis] for axis in long) <= 0:
        return
    order = np.argsort([-stride for stride in tensor.strides], kind="stable").tolist()
    reach = sum((tensor.shape[axis] - 1) * tensor.strides[axis] for axis in long)
    # The gaps lie between the view's own elements, so they are memory of the same buffer.
    if not tensor.flags.c_contiguous and reach >= tensor.nbytes - tensor.itemsize:
        bits = tensor.view(f"u{tensor.itemsize}")
        memory = np.lib.stride_tricks.as_strided(bits, (tensor.size,), (tensor.itemsize,))

        def packed(x: Node) -> Node:
            return build.reshape(constant(memory.view(tensor.dtype)), x.shape)

        words = "as if contiguous, and not as the strided view that it is"
        yield Reading(words, packed, 3)
        if order != sorted(order) and reach >= tensor.nbytes:
            yield Reading(f"in its own axis order, but {words}", _in_order(order, packed), 5)
    if len(long) > 1 and reach < tensor.nbytes:  # a dump has lost what the gaps held
        width = tensor.shape[min(long, key=tensor.strides.__getitem__)]
        for pitch in (pitch for pitch in _pitches(width, _WIDEST_PITCH) if pitch < 2 * width):
            edit = _in_order(order, in_shape((-1, width), partial(_from_padded_rows, pitch)))
            words = f"as if contiguous, from rows that lie {pitch:,} apart"
            yield Reading(words, edit, 5, reads_unknown_memory=True)


def _from_padded_rows(pitch: int, rows: Node) -> Node:
    padded = build.pad(rows, 1, 0, pitch - rows.shape[1], math.nan)
    return build.sliced(build.reshape(padded, (padded.size,)), 0, slice(rows.size))
