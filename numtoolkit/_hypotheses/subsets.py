"""Some of a row's elements, and which of them a sum is short of or has too many of."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from numtoolkit._graph.nodes import Node, apply
from numtoolkit._hypotheses.recovery import best_matches
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.tiles import powers_of_two

# Picks terms by their position and their number, so that a model also suits a shorter row.
Mask: TypeAlias = Callable[[Node, Node], Node]
_READ_OFF = 3  # bits; the least that a subset costs which was chosen to suit the output
_MOST_PARTS = 16  # that a row is split into evenly, as for a second pass or split-K
_WARPS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)


class Subset(NamedTuple):
    words: str  # with the verb that follows
    mask: Mask
    prior: float = 0.0
    reason: str = ""  # a clause that says what would pick these
    tiles: Sequence[int] = ()  # whose last, partial one it is
    fitted: float = 0.0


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


def lane(index: int, lanes: int, prior: float = 0.0) -> Subset:
    words = f"the elements of lane {index} of {lanes} (index % {lanes} == {index}) are"
    return Subset(words, run(index, index + 1, period=lanes).mask, prior)


def seams(size: int, width: int, prior: float = 0.0) -> Subset:
    """Return the first `width` elements of each block but the first."""

    def mask(position: Node, _: Node) -> Node:
        return apply("minimum", position >= size, apply("mod", position, size) < width)

    some = "the elements" if width == 1 else f"the {width} elements"
    return Subset(f"{some} where blocks of {size:,} meet are", mask, prior)


def matching(sample: Sample, total: Node, sign: int) -> Iterator[Subset]:
    """Yield the subsets that a sum is off by `sign` times, each with the bits of that choice."""
    terms = sign * np.prod([sample.exact(arg) for arg in total.args], axis=0).astype(float)
    length, matches = total.length, partial(best_matches, sample, total)

    def chosen(subset: Subset, choices: int = length) -> Subset:
        return subset._replace(fitted=math.log2(choices) + _READ_OFF)

    yield from (chosen(last(found + 1, length)) for found in matches(terms[:, ::-1].cumsum(1)))
    yield from (chosen(run(0, found + 1)) for found in matches(terms.cumsum(1)))
    parts = (-(-length // count) for count in range(2, _MOST_PARTS + 1))
    for size in dict.fromkeys((*powers_of_two(1, length), *parts)):
        blocks = _in_groups(terms, size)
        for found in matches(blocks.sum(2)):
            yield chosen(run(found * size, min(length, (found + 1) * size)))
        if size > 2 and matches(blocks[:, 1:, :1].sum(1)):
            yield seams(size, 1)._replace(fitted=8)
        if size in powers_of_two(2, 2048):
            yield from (chosen(lane(found, size), size) for found in matches(blocks.sum(1)))
    if warps := list(_warps(terms)):
        subsets, sums = zip(*warps, strict=True)
        yield from (chosen(subsets[found], len(warps)) for found in matches(np.stack(sums, 1)))


def _in_groups(terms: np.ndarray, size: int) -> np.ndarray:
    return np.pad(terms, ((0, 0), (0, -terms.shape[1] % size))).reshape(len(terms), -1, size)


def _warps(terms: np.ndarray) -> Iterator[tuple[Subset, np.ndarray]]:
    """Yield the sums of one warp of a block, or of all from one on, with loads of any width."""
    for warp in powers_of_two(32, min(1024, terms.shape[1])):
        by_warp = _in_groups(terms, warp).sum(2)
        for count in (count for count in _WARPS if count < by_warp.shape[1]):
            each = _in_groups(by_warp, count).sum(1)
            for first in range(count):
                for stop in {first + 1, count} if first else {1}:
                    subset = run(first * warp, stop * warp, period=count * warp)
                    yield subset, each[:, first:stop].sum(1)
