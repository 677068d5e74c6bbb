"""Some of a row's elements, and which of them a sum is short of or has too many of."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._graph.nodes import Node, apply
from numtoolkit._hypotheses.recovery import best_matches, sums_of
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.terms import POWERS_OF_TWO, Mask

_READ_OFF = 3  # bits; the least that a subset costs which was chosen to suit the output
_MOST_PARTS = 16  # that a row is split into evenly, as for a second pass or split-K
_WARPS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)


class Subset(NamedTuple):
    words: str  # with the verb that follows
    mask: Mask
    prior: float = 0.0
    reason: str = ""  # a clause that says what would pick these


def last(count: int, length: int, prior: float = 0.0, reason: str = "") -> Subset:
    some = f"the last {count:,} of {length:,} elements are" if count > 1 else "the last element is"
    return Subset(some, lambda p, n: p >= n - count, prior, reason)


def run(start: int, stop: int, prior: float = 0.0, reason: str = "", period: int = 0) -> Subset:
    """Return neighbouring elements of each row, or of each stretch of `period` elements."""

    def mask(position: Node, _: Node) -> Node:
        phase = apply("mod", position, period) if period else position
        return apply("minimum", phase >= start, phase < stop)

    is_one = stop == start + 1
    which = f"element {start:,}" if is_one else f"elements {start:,} to {stop - 1:,}"
    where = f"every {period:,}" if period else "each row"
    return Subset(f"{which} of {where} {'is' if is_one else 'are'}", mask, prior, reason)


def lane(index: int, lanes: int) -> Subset:
    words = f"the elements of lane {index} of {lanes} (index % {lanes} == {index}) are"
    return Subset(words, run(index, index + 1, period=lanes).mask)


def seams(size: int, width: int, prior: float = 0.0) -> Subset:
    """Return the first `width` elements of each block but the first."""

    def mask(position: Node, _: Node) -> Node:
        return apply("minimum", position >= size, apply("mod", position, size) < width)

    some = "the elements" if width == 1 else f"the {width} elements"
    return Subset(f"{some} where blocks of {size:,} meet are", mask, prior)


def matching(sample: Sample, sign: int) -> Iterator[tuple[Node, Subset, float]]:
    """Yield each sum, a subset that it is off by `sign` times, and the bits of that choice."""
    for total in sums_of(sample) if sample.has_whole_rows else ():
        if total.length > 1:
            yield from ((total, *found) for found in _matching(sample, total, sign))


def _matching(sample: Sample, total: Node, sign: int) -> Iterator[tuple[Subset, float]]:
    terms = sign * np.prod([sample.exact(arg) for arg in total.args], axis=0).astype(float)
    length, choice = total.length, math.log2(total.length) + _READ_OFF
    for found in best_matches(sample, total, terms[:, ::-1].cumsum(1)):
        yield last(found + 1, length), choice
    for found in best_matches(sample, total, terms.cumsum(1)):
        yield run(0, found + 1), choice
    parts = (-(-length // count) for count in range(2, _MOST_PARTS + 1))
    for size in (size for size in dict.fromkeys((1, *POWERS_OF_TWO, *parts)) if size < length):
        blocks = _in_groups(terms, size)
        for found in best_matches(sample, total, blocks.sum(2)):
            yield run(found * size, min(length, (found + 1) * size)), choice
        if size > 2 and best_matches(sample, total, blocks[:, 1:, :1].sum(1)):
            yield seams(size, 1), 8
        if size in POWERS_OF_TWO and size <= 1024:
            for found in best_matches(sample, total, blocks.sum(1)):
                yield lane(found, size), math.log2(size) + _READ_OFF
    if warps := dict(_warps(terms)):
        for found in best_matches(sample, total, np.stack(list(warps.values()), 1)):
            start, stop, period = list(warps)[found]
            yield run(start, stop, period=period), math.log2(len(warps)) + _READ_OFF


def _in_groups(terms: np.ndarray, size: int) -> np.ndarray:
    return np.pad(terms, ((0, 0), (0, -terms.shape[1] % size))).reshape(len(terms), -1, size)


def _warps(terms: np.ndarray) -> Iterator[tuple[tuple[int, int, int], np.ndarray]]:
    """Yield the sums of one warp of a block, or of all from one on, with loads of any width."""
    for warp in (warp for warp in (32, 64, 128, 256, 512) if warp < terms.shape[1]):
        by_warp = _in_groups(terms, warp).sum(2)
        for count in (count for count in _WARPS if count < by_warp.shape[1]):
            each = _in_groups(by_warp, count).sum(1)
            for first in range(count):
                for stop in {first + 1, count} if first else {1}:
                    yield (first * warp, stop * warp, count * warp), each[:, first:stop].sum(1)
