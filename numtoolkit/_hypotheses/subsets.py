"""Find which elements a sum is short of, or has too many of, from the totals its outputs imply."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._graph.formulas import FormulaNode, step
from numtoolkit._hypotheses import masks
from numtoolkit._hypotheses.recovery import best_matches, terms_of
from numtoolkit._hypotheses.sampled_problem import SampledProblem

_MOST_PARTS = 16  # that a row is split into evenly, as for a second node or split-K
_WARPS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)


class Subset(NamedTuple):
    words: str
    mask: FormulaNode
    size: int
    guessed: float = 0.0


def last_elements(count: int, length: int, guessed: float = 0.0) -> Subset:
    some = f"the last {count:,} of {length:,} elements" if count > 1 else "the last element"
    return Subset(some, masks.last(count), count, guessed)


def run_of_elements(start: int, stop: int, guessed: float = 0.0) -> Subset:
    words = f"element {start:,}" if stop == start + 1 else f"elements {start:,} to {stop - 1:,}"
    return Subset(f"{words} of each row", masks.between(start, stop), stop - start, guessed)


def lane_of_elements(lane: int, lanes: int, guessed: float) -> Subset:
    words = f"the elements of lane {lane} of {lanes} (index % {lanes} == {lane})"
    return Subset(words, masks.in_lane(lane, lanes), 2, guessed)


def part_of_every(period: int, start: int, stop: int, guessed: float) -> Subset:
    words = f"element {start:,}" if stop == start + 1 else f"elements {start:,} to {stop - 1:,}"
    return Subset(f"{words} of every {period:,}", masks.in_every(period, start, stop), 2, guessed)


def matching_subsets(sampled: SampledProblem, total: FormulaNode, sign: int) -> Iterator[Subset]:
    """The subsets whose terms, times `sign`, are what `total` is off by in every sampled row."""
    if not sampled.rows.has_whole_rows or sampled.length < 2:
        return
    length, terms = sampled.length, sign * terms_of(sampled, total)
    choice = math.log2(length) + 3
    for found in best_matches(sampled, total, terms[:, ::-1].cumsum(1)):
        yield last_elements(found + 1, length, choice)
    for found in best_matches(sampled, total, terms.cumsum(1)):
        yield run_of_elements(0, found + 1, choice)
    parts = (-(-length // count) for count in range(2, _MOST_PARTS + 1))
    for size in (size for size in dict.fromkeys((1, *masks.TILES, *parts)) if size < length):
        blocks = _in_groups(terms, size)
        for found in best_matches(sampled, total, blocks.sum(2)):
            yield run_of_elements(found * size, min(length, (found + 1) * size), choice)
        if size > 2 and best_matches(sampled, total, blocks[:, 1:, :1].sum(1)):
            seams = step("minimum", masks.in_lane(0, size), masks.from_position(1))
            yield Subset(f"the elements where blocks of {size:,} meet", seams, 2, guessed=8)
        if size in masks.TILES and size <= 1024:
            for found in best_matches(sampled, total, blocks.sum(1)):
                yield lane_of_elements(found, size, math.log2(size) + 3)
    yield from _matching_warps(sampled, total, terms)


def _in_groups(terms: np.ndarray, size: int) -> np.ndarray:
    return np.pad(terms, ((0, 0), (0, -terms.shape[1] % size))).reshape(len(terms), -1, size)


def _matching_warps(
    sampled: SampledProblem, total: FormulaNode, terms: np.ndarray
) -> Iterator[Subset]:
    """One warp of a block, or all from one on, however many elements a thread loads at once."""
    places: list[tuple[int, int, int]] = []
    sums: list[np.ndarray] = []
    for warp in (warp for warp in (32, 64, 128, 256, 512) if warp < sampled.length):
        by_warp = _in_groups(terms, warp).sum(2)
        for count in (count for count in _WARPS if count < by_warp.shape[1]):
            each = _in_groups(by_warp, count).sum(1)
            for first in range(count):
                for stop in {first + 1, count} if first else {1}:
                    places.append((count * warp, first * warp, stop * warp))
                    sums.append(each[:, first:stop].sum(1))
    for found in best_matches(sampled, total, np.stack(sums, 1)) if sums else ():
        yield part_of_every(*places[found], guessed=math.log2(len(places)) + 3)
