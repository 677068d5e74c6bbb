"""The choices in a program that rounding or a tie leaves open, and the ways to make each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, broadcast, walk
from numtoolkit._graph.primitives import COMPARISONS, ELEMENTWISE
from numtoolkit._graph.structure import (
    integer_nodes,
    is_exact_where_whole,
    masks_of,
    number_in,
    ranked_by,
    sources_of,
    unviewed,
)
from numtoolkit._interpreters.values import is_surely_whole, value_of
from numtoolkit._interpreters.variance import Spread

LEAST_MASK = 2.0**13  # the size of a number that stands for infinity
_LONGEST_LISTED = 32  # of an order whose every form may be tried


def choices_in(roots: Sequence[Node]) -> list[Node]:
    """Return the nodes whose other results no variance can stand for, operands first.

    They are orders, and the jumps that pick an index, set a mask, switch a whole row or cut at
    one of the values.
    """
    nodes = walk(roots)
    jumps = [node for node in nodes if _jumps(node)]
    if not jumps:
        return []
    whole = integer_nodes(nodes)
    picks = [root for root in roots if root in whole and _has_order(root)]
    for node in nodes:
        if node.kind in ("gather", "scatter") and not _only_sorts(node):
            picks.append(node.args[1])
        elif node.is_map("where") and any(map(_is_mask, node.args[1:])):
            picks.append(node.args[0])
        elif node.is_map("less", "less_equal") and _compares_its_own(node) and _has_order(node):
            picks.append(node)
        elif node.kind != "gather":
            picks += [arg for arg in node.args if arg.kind == "argsort"]
        if node.is_map("where", "mul"):
            gates = node.args[: 1 if node.op == "where" else 2]
            picks += [gate for gate in gates if gate.size < node.size and _is_test(gate)]
    behind = set(walk(picks, stop=lambda node: not whole.issuperset(node.args)))
    return [
        node
        for node in jumps
        if node in behind and node.size and (node.kind == "argsort" or not whole >= {*node.args})
    ]


def _jumps(node: Node) -> bool:
    if node.kind == "map":
        return ELEMENTWISE[node.op].jumps and not ELEMENTWISE[node.op].derivatives
    is_integer = node.format is not None and node.format.is_integer
    return node.kind == "argsort" or (node.kind == "convert" and is_integer)


def _has_order(node: Node) -> bool:
    return any(one.kind == "argsort" for one in walk([node]))


def _is_test(node: Node) -> bool:
    return any(source.is_map(*COMPARISONS, "not", "and", "or") for source in sources_of(node))


def _is_mask(node: Node) -> bool:
    return not abs(number_in(node) or 0) < LEAST_MASK


def _only_sorts(node: Node) -> bool:
    """Return whether this takes an order's own keys, which are the same however ties fall."""
    x, order = node.args
    if node.kind != "gather" or order.kind != "argsort":
        return False
    keys = ranked_by(order)
    return x in (keys, *(keys.args if keys.is_map("neg") else ()))


def _compares_its_own(node: Node) -> bool:
    return node.is_map(*COMPARISONS) and bool(
        {*sources_of(node.args[0])} & {*sources_of(node.args[1])}
    )


def dependence(roots: Sequence[Node], choice: Node, labels: Node) -> list[Node]:
    """Return, for each element of the roots, the largest label in `choice` that reaches it."""
    found = {choice: labels}
    for node in walk(roots):
        if node is choice or not any(arg in found for arg in node.args):
            continue
        parts = [found.get(arg) or broadcast(0, arg.shape) for arg in node.args]
        if node.kind in ("permute", "reshape", "concatenate"):
            parts = [node.but(args=tuple(parts))]
        elif node.kind in ("gather", "scatter"):
            is_gather = node.kind == "gather"
            parts[0] = node.but(args=(parts[0], node.args[1]), op="" if is_gather else "max")
            parts[1] = parts[1] if is_gather else build.reduce("max", parts[1], node.axes)
        elif node.axes:
            parts = [build.reduce("max", part, node.axes) for part in parts]
        found[node] = broadcast(reduce(partial(apply, "maximum"), parts), node.shape)
    return [found.get(root) or broadcast(0, root.shape) for root in roots]


@dataclass(frozen=True, eq=False)
class Orders:
    """Each line of an order is a permutation of its keys, of which the first `count` are used."""

    ours: np.ndarray  # (lines, length)
    as_written: np.ndarray  # with every rounding that the function has
    count: int
    keys: np.ndarray
    reach: np.ndarray  # how far a kernel's key may be from ours
    is_stable: bool

    def in_doubt(self) -> np.ndarray:
        keys, reach = (np.take_along_axis(x, self.ours, 1) for x in (self.keys, self.reach))
        is_close = (keys + reach)[:, :-1] >= (keys - reach)[:, 1:]
        if self.is_stable:
            is_close &= reach[:, 1:] + reach[:, :-1] > 0
        return np.asarray(is_close[:, : self.count].any(1))

    def is_valid(self, line: int, order: np.ndarray) -> bool:
        keys, reach = self.keys[line, order], self.reach[line, order]
        is_same = (keys[1:] == keys[:-1]) & (reach[1:] == reach[:-1])  # in a kernel too, as a rule
        if self.is_stable and (is_same & (order[1:] < order[:-1])).any():
            return False
        return bool((np.maximum.accumulate(keys - reach) <= keys + reach).all())

    def guided(self, line: int, hint: np.ndarray) -> np.ndarray:
        """Return the order in which keys with a lower hint go first wherever they may."""
        return np.lexsort((hint, self.keys[line] + np.sign(hint) * self.reach[line]))

    def near(self, line: int, order: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the orders one swap away, from the last place used, as that decides the most."""
        keys, reach = self.keys[line], self.reach[line]
        for place in reversed(range(self.count)):
            later = order[place + 1 :]
            is_close = (keys - reach)[later] <= keys[order[place]] + reach[order[place]]
            for other in np.roll(np.flatnonzero(is_close), line) + place + 1:
                swapped = order.copy()
                swapped[place], swapped[other] = order[other], order[place]
                yield swapped

    def every(self, line: int) -> Iterator[np.ndarray] | None:
        keys, reach = self.keys[line], self.reach[line]

        def after(first: list[int], rest: np.ndarray) -> Iterator[np.ndarray]:
            if len(first) == self.count:
                yield np.concatenate([first, rest])
                return
            for one in rest[(keys - reach)[rest] <= (keys + reach)[rest].min()]:
                yield from after([*first, one], rest[rest != one])

        return after([], self.ours[line]) if self.count <= _LONGEST_LISTED else None


@dataclass(frozen=True, eq=False)
class Jumps:
    """Each element of a line is a whole number from `low` to `high`."""

    ours: np.ndarray  # (lines, length)
    as_written: np.ndarray
    count: int
    low: np.ndarray
    high: np.ndarray

    def in_doubt(self) -> np.ndarray:
        return np.asarray((self.low < self.high).any(1))

    def is_valid(self, line: int, values: np.ndarray) -> bool:
        return bool(((self.low[line] <= values) & (values <= self.high[line])).all())

    def guided(self, line: int, hint: np.ndarray) -> np.ndarray:
        return np.where(hint > 0, self.high[line], self.low[line])

    def near(self, line: int, values: np.ndarray) -> Iterator[np.ndarray]:
        for place in np.flatnonzero(self.low[line] < self.high[line]):
            for step in (-1, 1):
                yield values + step * (np.arange(self.count) == place)

    def every(self, line: int) -> Iterator[np.ndarray] | None:
        low, high = self.low[line], self.high[line]
        if not (high - low).sum() <= _LONGEST_LISTED:
            return None
        return map(np.array, itertools.product(*map(np.arange, low, high + 1)))


def as_lines(choice: Node, x: np.ndarray) -> np.ndarray:
    """Return `x` as a matrix, with the axis of an order last."""
    x = np.moveaxis(x, choice.axis, -1) if choice.kind == "argsort" else np.atleast_1d(x)
    return x.reshape(-1, x.shape[-1])


def from_lines(choice: Node, lines: np.ndarray) -> np.ndarray:
    places = as_lines(choice, np.arange(choice.size).reshape(choice.shape))
    result = np.empty(choice.size)
    result[places] = lines[:, : places.shape[1]]
    return result.reshape(choice.shape)


def alternatives(choice: Node, args: Sequence[Spread], rounded: list[np.ndarray]) -> Orders | Jumps:
    """Return the ways to make a choice, from its operands, both exact and rounded as written."""
    values = [arg.value for arg in args]
    reaches = [0 * arg.value if (reach := arg.reach) is None else reach for arg in args]
    reaches = [np.where(np.isfinite(x), r, 0) for x, r in zip(values, reaches, strict=True)]
    for place, mask in enumerate(masks_of(choice)):
        # A stored tensor has no error, unless it was printed.
        if unviewed(mask).args and is_exact_where_whole(mask, integer_nodes(walk([mask]))):
            is_sure = is_surely_whole(values[place], reaches[place])
            reaches[place] = np.where(is_sure, 0, reaches[place])
    lines = partial(as_lines, choice)
    if choice.kind == "argsort":
        keys = lines(np.nan_to_num(values[0], nan=np.inf, neginf=-np.inf))
        orders = keys.argsort(stable=True), lines(rounded[0]).argsort(stable=True)
        reach = lines(reaches[0]) / 2**0.5  # the errors of two keys add in squares
        return Orders(*orders, choice.shape[choice.axis], keys, reach, choice.op == "first")
    ends = [(x - reach, x, x + reach) for x, reach in zip(values, reaches, strict=True)]
    results = [value_of(np, choice, list(corner)) for corner in itertools.product(*ends)]
    ours, low, high = value_of(np, choice, values), np.min(results, 0), np.max(results, 0)
    if _compares_its_own(choice):  # a value equals itself, unless a neighbour may take its place
        is_own = values[0] == values[1]
        across = tuple(np.flatnonzero(np.not_equal(values[0].shape, values[1].shape)))
        is_own &= ~((low < high) & ~is_own).any(across, keepdims=True)
        low, high = np.where(is_own, ours, low), np.where(is_own, ours, high)
    ours, as_written = lines(ours), lines(value_of(np, choice, rounded))
    return Jumps(ours, as_written, ours.shape[1], lines(low), lines(high))
