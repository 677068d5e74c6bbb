"""Which axes of a program's nodes are the same, found by following each from the inputs.

An axis is a product of factors, the outermost first. So heads in groups are two factors, of which
the keys have only one, and the halves of a rotary embedding are a fixed 2 and a free factor.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from numtoolkit._engine.boxes import axis_groups
from numtoolkit._graph.nodes import NEW, Node, compact, walk
from numtoolkit._graph.structure import number_in, passed_on, unviewed

Axis: TypeAlias = tuple[int, ...]  # factors; an axis of length 1 has none


@dataclass(frozen=True)
class Pointer:
    """What the values of an integer input mean: positions along an axis, or how many of them."""

    axis: Axis
    is_count: bool = False


class Ties:
    """Nodes that depend on no input tie nothing, since a function builds them to fit."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.inputs: dict[str, list[Axis]] = {}
        self.outputs: dict[str, list[Axis]] = {}
        self.nodes: dict[Node, list[Axis]] = {}
        self.pointers: dict[str, Pointer] = {}
        self.fixed: list[int] = []
        # The factors along which a node combines, moves or tells apart its elements.
        self.mixed: dict[Node, list[int]] = defaultdict(list)
        self._parts: dict[int, Axis] = {}

    def new(self, length: int) -> Axis:
        if length == 1:
            return ()
        self.lengths.append(length)
        return (len(self.lengths) - 1,)

    def factors(self, axis: Iterable[int]) -> Axis:
        """Return the factors of an axis, as far as they have been split and joined by now."""
        found, pending = [], list(axis)[::-1]
        while pending:
            if (factor := pending.pop()) in self._parts:
                pending += self._parts[factor][::-1]
            else:
                found.append(factor)
        return tuple(found)

    def join(self, a: Iterable[int], b: Iterable[int]) -> Axis:
        """Make two axes of one length the same, and return the factors that do not line up."""
        a, b = self.factors(a), self.factors(b)
        for end in (0, -1):
            while a and b:
                small, large = sorted((a[end], b[end]), key=lambda f: (self.lengths[f], f))
                if small == large:
                    a, b = (a[:-1], b[:-1]) if end else (a[1:], b[1:])
                    continue
                if not self.lengths[small] or self.lengths[large] % self.lengths[small]:
                    break
                rest = self.new(self.lengths[large] // self.lengths[small])
                self._parts[large] = (*rest, small) if end else (small, *rest)
                a, b = self.factors(a), self.factors(b)
        return (*a, *b)

    def of_input(self, name: str, shape: Sequence[int]) -> list[Axis]:
        if name not in self.inputs:
            self.inputs[name] = [self.new(length) for length in shape]
        return self.inputs[name]

    def follow(self, roots: Iterable[Node]) -> None:
        for node in walk(roots):
            if node.kind == "input":
                self.nodes[node] = self.of_input(node.name, node.shape)
            elif node not in self.nodes and any(arg in self.nodes for arg in node.args):
                self.nodes[node] = self._axes_of(node)

    def _axes_of(self, node: Node) -> list[Axis]:
        if node.kind == "permute":
            pairs = zip(node.axes, node.shape, strict=True)
            return [self.new(n) if a == NEW else self.nodes[node.args[0]][a] for a, n in pairs]
        axes = [self.new(length) for length in node.shape]
        if node.kind == "reshape":
            given = self.nodes[node.args[0]]
            for old, new in axis_groups(node.args[0].shape, node.shape):
                self._tie(node, sum(given[old], ()), sum(axes[new], ()))
            return axes
        for place, axis in enumerate(axes):
            if place in node.axes:
                self._along(node, place, axis)
                continue
            for arg in node.args:
                if arg in self.nodes:
                    self._tie(node, self.nodes[arg][place], axis)
                elif compact(arg).shape[place] > 1:
                    self.mixed[node] += axis
        if node.is_map("less", "less_equal", "equal"):
            self._compared(node, axes)
        return axes

    def _tie(self, node: Node, *axes: Axis) -> None:
        for axis in axes[1:]:
            self.mixed[node] += self.join(axes[0], axis) if axes[0] and axis else ()

    def _along(self, node: Node, place: int, axis: Axis) -> None:
        """Tie the axis that a node sums, scans, sorts, picks or joins along."""
        given = [self.nodes[arg][place] if arg in self.nodes else () for arg in node.args]
        if node.kind == "gather":
            self._tie(node, axis, given[1])
            self._gathered(node, given[0], axis)
            self.mixed[node] += given[0] + (() if given[1] else axis)
            return
        self.mixed[node] += sum(given, axis)
        given, lengths = list(filter(None, given)), {arg.shape[place] for arg in node.args}
        if node.kind != "concatenate":
            is_kept = node.kind in ("scan", "argsort") and lengths == {node.shape[place]}
            self._tie(node, *given, *[axis] * is_kept)
        elif given and len(lengths) == 1:
            self._tie(node, *given)
            self._tie(node, axis, self._fixed(len(node.args)) + given[0])
        if node.kind == "scatter":
            self._point(node.args[1], axis)

    def _gathered(self, node: Node, source: Axis, axis: Axis) -> None:
        """Tie one of several equal chunks, every n-th element, or what an input picks."""
        index, length = unviewed(node.args[1]), node.args[0].shape[node.axis]
        count = node.shape[node.axis]
        if node.args[1] in self.nodes:
            self._point(node.args[1], source)
        elif count > 1 and index.shape == (count,) and not length % count:
            stride = length // count
            if index.kind == "positions" and not index.value % count:
                self._tie(node, source, self._fixed(stride) + axis)
            elif index.kind == "constant" and (np.diff(index.value) == stride).all():
                self._tie(node, source, axis + self._fixed(stride))

    def _fixed(self, length: int) -> Axis:
        self.fixed += (axis := self.new(length))
        return axis

    def _point(self, index: Node, axis: Axis) -> None:
        """Note the inputs that point at an axis. `row * width + column` splits it in two."""
        terms = list(_terms(index))
        strides = sorted({stride for _, stride in terms} | {1}, reverse=True)
        length = math.prod(self.lengths[factor] for factor in axis)
        spans = list(zip([length, *strides], strides, strict=False))
        if length > 1 and not any(outer % stride for outer, stride in spans):
            parts = {stride: self.new(outer // stride) for outer, stride in spans}
            self.join(axis, sum(parts.values(), ()))
            for term, stride in terms:
                if term.kind == "input":
                    self.pointers.setdefault(term.name, Pointer(parts[stride]))

    def _compared(self, node: Node, axes: list[Axis]) -> None:
        """Note an input that is compared with positions: lengths that mask, or a one-hot target."""
        for side, (positions, other) in enumerate((node.args, node.args[::-1])):
            long = [place for place, length in enumerate(positions.shape) if length > 1]
            if len(long) == 1 and [_counts_up(term) for term, _ in _terms(positions)] == [True]:
                is_count = node.op == ("less", "less_equal")[side]
                for term, stride in _terms(other):
                    if term.kind == "input" and stride == 1:
                        self.pointers.setdefault(term.name, Pointer(axes[long[0]], is_count))


def _terms(index: Node) -> Iterator[tuple[Node, int]]:
    """Yield the integer leaves that an index adds up, each with its multiplier."""
    pending, seen = [(index, 1)], set()
    while pending:
        if (term := pending.pop()) in seen:
            continue
        seen.add(term)
        node, stride = term
        fmt = None if node.args else node.format
        numbers = [number_in(arg) or 0.0 for arg in node.args] if node.is_map("mul") else [0.0]
        if (times := max(numbers)) >= 1 and times.is_integer():
            pending.append((node.args[1 - numbers.index(times)], stride * int(times)))
        elif node.kind == "convert" or node.is_map("add"):
            pending += [(arg, stride) for arg in node.args]
        elif node.kind == "positions" or (fmt and fmt.is_integer and not fmt.is_bool):
            yield node, stride
        else:
            pending += [(arg, stride) for arg in passed_on(node)]


def _counts_up(term: Node) -> bool:
    is_range = term.kind == "constant" and np.array_equal(np.ravel(term.value), range(term.size))
    return is_range or term.kind == "positions"
