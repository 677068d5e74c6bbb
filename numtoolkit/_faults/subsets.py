"""Find which elements a sum is short of, or has too many of, from the totals its outputs imply."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._arithmetic.nodes import Node
from numtoolkit._faults import masks
from numtoolkit._faults.recovery import best_matches, terms_of
from numtoolkit._faults.scene import Scene


class Subset(NamedTuple):
    words: str
    mask: Node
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


def matching_subsets(scene: Scene, total: Node, sign: int) -> Iterator[Subset]:
    """The subsets whose terms, times `sign`, are what `total` is off by in every sampled row."""
    if not scene.sample.has_whole_rows or scene.length < 2:
        return
    length, terms = scene.length, sign * terms_of(scene, total)
    choice = math.log2(length) + 3
    for found in best_matches(scene, total, terms[:, ::-1].cumsum(1)):
        yield last_elements(found + 1, length, choice)
    for found in best_matches(scene, total, terms.cumsum(1)):
        yield run_of_elements(0, found + 1, choice)
    for size in (size for size in (1, *masks.TILES) if size < length):
        padded = np.pad(terms, ((0, 0), (0, -length % size))).reshape(len(terms), -1, size)
        for found in best_matches(scene, total, padded.sum(2)):
            yield run_of_elements(found * size, min(length, (found + 1) * size), choice)
        for found in best_matches(scene, total, padded.sum(1)) if 1 < size <= 1024 else ():
            yield lane_of_elements(found, size, math.log2(size) + 3)
