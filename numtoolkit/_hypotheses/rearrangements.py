"""Other places in which a kernel may have read its inputs, or stored the right values."""

import itertools
from collections.abc import Iterator

import numpy as np

from numtoolkit._hypotheses import masks

_LARGEST_COPIED = 1 << 24  # elements
_WIDEST_PITCH = 1024  # the multiple to which an allocator may pad a row


def axis_orders(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Other orders in which the axes could lie in memory, slowest first."""
    every = tuple(range(len(shape)))
    swapped = (*every[:-2], *every[:-3:-1])
    orders = itertools.permutations(every) if len(shape) <= 4 else ()
    seen = {tuple(axis for axis in every if shape[axis] > 1)}
    for order in (every[::-1], swapped, *orders):
        if (effect := tuple(axis for axis in order if shape[axis] > 1)) not in seen:
            seen.add(effect)
            yield order


def order_words(order: tuple[int, ...]) -> str:
    return "column-major" if list(order) == sorted(order)[::-1] else f"in axis order {order}"


def usual(output: np.ndarray) -> Iterator[tuple[str, np.ndarray, float]]:
    """What the kernel would have done, the output with that undone, and how rare it is."""
    shape = output.shape
    for order in axis_orders(shape):
        written = np.reshape(output, [shape[axis] for axis in order])
        yield f"the output is written {order_words(order)}", written.transpose(np.argsort(order)), 4
    if output.size > _LARGEST_COPIED:
        return
    for width in (width for width in (2, 4, 8, 16) if output.size % width == 0):
        words = f"each {width} neighbours, as packed in one word, are stored in reverse"
        yield words, output.reshape(-1, width)[:, ::-1].reshape(shape), 6
    rows, columns = (1, 1, *(size for size in shape if size > 1))[-2:]
    for side in (side for side in (8, 16, 32, 64, 128) if rows % side == columns % side == 0):
        tiles = output.reshape(-1, side, columns // side, side)
        words = f"each {side}×{side} tile of the output is transposed"
        yield words, tiles.swapaxes(1, 3).reshape(shape), 7


def without_gaps(tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """What a kernel finds if it takes a view with gaps for a packed tensor."""
    long = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    if not long or tensor.size > _LARGEST_COPIED or min(tensor.strides[a] for a in long) <= 0:
        return
    order = np.argsort([-stride for stride in tensor.strides], kind="stable")
    view, back = tensor.transpose(order), np.argsort(order)
    reach = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    if reach >= view.nbytes:
        # The gaps lie between the view's own elements, so they are memory of the same buffer.
        bits = view.view(f"u{view.itemsize}")
        packed = np.lib.stride_tricks.as_strided(bits, (view.size,), (view.itemsize,))
        found = packed.view(view.dtype).reshape(view.shape).transpose(back)
        yield "read as if contiguous, and not as the view with gaps that it is", found
    elif len(long) > 1:  # a dump is packed, and has lost what the gaps held
        rows = view.reshape(-1, next(size for size in reversed(view.shape) if size > 1))
        for extra, tile in masks.paddings(rows.shape[1]):
            if extra < rows.shape[1] and tile <= _WIDEST_PITCH:
                padded = np.pad(rows.astype(float), [(0, 0), (0, extra)], constant_values=np.nan)
                words = f"read as if contiguous, from rows that lie {padded.shape[1]:,} apart"
                yield words, padded.flat[: view.size].reshape(view.shape).transpose(back)


def ranked_like(output: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The output's values, moved so that each has the rank of the true value in its place."""
    values, moved = output.ravel(), np.empty(output.size, output.dtype)
    moved[np.argsort(truth, axis=None)] = values[np.argsort(values.astype(float))]
    return moved.reshape(output.shape)
