"""Nodes never change, but arrays do, and their views with them.

A library says what any of its views is by the strides that it gives it, so none needs a rule.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build, indexing
from numtoolkit._graph.composites import flattened
from numtoolkit._graph.nodes import NEW, Node, broadcast, constant, permute, written_at
from numtoolkit._importers.tracing import refusal


class Aliasing(NamedTuple):
    show: Callable[[Node], Node]  # gives the view of an array
    merge: Callable[[Node, Node], Node]  # gives the array, after a write to the view
    overlaps: bool = False  # whether it may show an element twice


@dataclass(eq=False)
class Slot:
    """What an array holds now. A view reads and writes through its `parent`."""

    node: Node
    parent: "Slot | None" = None
    view: Aliasing | None = None
    seen: Node | None = None  # the parent's node that `node` was made from

    @property
    def root(self) -> "Slot":
        return self.parent.root if self.parent else self

    def through(self, view: Aliasing) -> "Slot":
        if self.view and (inner := self.view).overlaps:
            # A write goes around it, since an element's other copies would undo the write.
            around = any_view(lambda whole: view.show(inner.show(whole)))
            return Slot(view.show(self.node), self.parent, around, self.seen)
        return Slot(view.show(self.node), self, view, self.node)

    def bits(self, read_as: Callable[[Node, Any, Any], Node], own: Any, other: Any) -> "Slot":
        """Return the slot of a view in another dtype. It has no positions by which to go around."""
        view = Aliasing(lambda x: read_as(x, own, other), lambda _, part: read_as(part, other, own))
        if self.parent and self.view and self.view.overlaps:
            if own.itemsize == other.itemsize:
                return self.parent.through(view).through(self.view)
            view = Aliasing(view.show, refuse_write)
        return Slot(view.show(self.node), self, view, self.node)

    def read(self) -> Node:
        if self.parent and self.view and (current := self.parent.read()) is not self.seen:
            with written_at(self.node.origin):
                self.node, self.seen = self.view.show(current), current
        return self.node

    def write(self, node: Node) -> None:
        self.node = node
        if self.parent and self.view:
            self.parent.write(self.view.merge(self.parent.read(), node))
            self.seen = self.parent.read()


def refuse_write(*_: Node) -> Node:
    advice = "Copy that view, or make it by slicing."
    raise refusal("writes to memory that has a view with no rule", advice)


def any_view(show: Callable[[Node], Node]) -> Aliasing:
    """Return a view whose writes go to the positions that it shows."""

    def merge(whole: Node, part: Node) -> Node:
        places = show(build.flat_positions(whole.shape))
        return build.reshape(indexing.assigned(flattened(whole), [places], part), whole.shape)

    return Aliasing(show, merge, overlaps=True)


def picked(picks: np.ndarray) -> Aliasing:
    """Return the view of the elements with these numbers, counted from 1. 0 gives a zero."""
    return any_view(lambda x: indexing.moved(x, picks))


def offsets(shape: Shape, strides: Shape, start: int) -> np.ndarray:
    """Return where each element of a strided array lies in memory."""
    grids = zip(np.indices(shape, sparse=True), strides, strict=True)
    return np.asarray(sum((grid * stride for grid, stride in grids), start))


@functools.lru_cache(4096)
def strided(base: Shape, shape: Shape, strides: Shape, start: int) -> Aliasing:
    """Return a view of a row-major array of shape `base`, by the plainest nodes that give it."""
    if 0 in shape:
        return Aliasing(lambda _: broadcast(0, shape), lambda whole, _: whole)
    long = [place for place, length in enumerate(shape) if length > 1]
    is_in_order = all(strides[place] == math.prod(shape[place + 1 :]) for place in long)
    if is_in_order and shape != base and math.prod(shape) == math.prod(base):
        return Aliasing(
            lambda x: build.reshape(x, shape), lambda _, part: build.reshape(part, base)
        )

    # Each axis of the view, but for one that is broadcast, should run along one of the base's.
    pending, order, cuts = [place for place in long if strides[place]], [], []
    for axis, length in enumerate(base):
        unit = math.prod(base[axis + 1 :])
        places = [place for place in pending if abs(strides[place]) >= unit]
        lengths, steps = tuple(shape[p] for p in places), tuple(strides[p] // unit for p in places)
        first = start // unit % length
        ends = itertools.product(*((0, (shape[p] - 1) * strides[p] // unit) for p in places))
        is_inside = all(0 <= first + sum(corner) < length for corner in ends)
        if not is_inside or any(strides[place] % unit for place in places):  # as for a diagonal
            return any_view(lambda x: strided((x.size,), shape, strides, start).show(flattened(x)))
        pending = [place for place in pending if place not in places]
        cuts.append((lengths or (1,), steps or (1,), first))
        order += places or [NEW]

    def show(x: Node) -> Node:
        for axis, cut in enumerate(cuts, -len(base)):  # from the end, as windows add axes
            x = _cut(x, axis, *cut)
        return permute(x, [order.index(p) if p in order else NEW for p in range(len(shape))], shape)

    def merge(whole: Node, part: Node, axis: int = 0) -> Node:
        if axis == len(base):
            return permute(part, order)
        inner = _cut(whole, axis, *cuts[axis])
        part, (_, steps, first) = merge(inner, part, axis + 1), cuts[axis]
        if steps == (1,):
            return part if inner is whole else indexing.spliced(whole, part, axis, first)
        return indexing.assigned(whole, [*[None] * axis, constant(offsets(*cuts[axis]))], part)

    overlaps = len(order) > len(base) or any(not strides[place] for place in long)
    return any_view(show) if overlaps else Aliasing(show, merge)


def _cut(x: Node, axis: int, lengths: Shape, steps: Shape, first: int) -> Node:
    """Return a slice along an axis, or windows if there are several lengths."""
    if steps == (1,):
        return build.sliced(x, axis, slice(first, first + lengths[0]))
    return build.take(x, offsets(lengths, steps, first), axis)
