"""Ways to put an output back in order, if the kernel stored the right values elsewhere."""

import itertools
from collections.abc import Iterator

import numpy as np

_LARGEST_COPIED = 1 << 24  # elements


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


def ranked_like(output: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The output's values, moved so that each has the rank of the true value in its place."""
    values, moved = output.ravel(), np.empty(output.size, output.dtype)
    moved[np.argsort(truth, axis=None)] = values[np.argsort(values.astype(float))]
    return moved.reshape(output.shape)
