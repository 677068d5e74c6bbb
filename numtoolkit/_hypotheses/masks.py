"""Formulas that pick out some elements of a row, for any row length."""

import math
from collections.abc import Callable, Collection, Iterator

from numtoolkit._program.nodes import COUNT, POSITION, Node, step
from numtoolkit._program.steps import IDENTITY

TILES = tuple(2**power for power in range(1, 25))
NAN = math.nan
# The step that joins two partial results of each reduction.
JOIN = {"sum": "add", "dot": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def from_position(start: Node | int) -> Node:
    return step("less", step("sub", start, 1), POSITION)


def last(count: Node | int) -> Node:
    return from_position(step("sub", COUNT, count))


def between(start: int, stop: int) -> Node:
    return step("minimum", from_position(start), step("less", POSITION, stop))


def in_lane(lane: int, lanes: int) -> Node:
    return step("equal", step("mod", POSITION, lanes), lane)


def in_every(period: int, start: int, stop: int) -> Node:
    """From `start` up to `stop` in each stretch of `period` elements."""
    phase = step("mod", POSITION, period)
    return step("minimum", step("less", start - 1, phase), step("less", phase, stop))


def before_last_tile(tile: int) -> Node:
    end = step("sub", COUNT, 1)
    return step("less", POSITION, step("sub", end, step("mod", end, tile)))


def partial_tiles(length: int) -> Iterator[tuple[int, int]]:
    """Each different remainder that tiles leave of a row, with the smallest tile that does."""
    remainders = {length % tile: tile for tile in reversed(TILES) if tile < length}
    yield from ((rest, tile) for rest, tile in sorted(remainders.items()) if rest)


def paddings(length: int) -> Iterator[tuple[int, int]]:
    """Each different number of elements that fills the last tile, with the smallest such tile."""
    fillers = {-length % tile: tile for tile in reversed(TILES) if tile < max(2 * length, 2048)}
    yield from ((extra, tile) for extra, tile in sorted(fillers.items()) if extra)


def padding(tile: int) -> Node:
    return step("mod", step("sub", 0, COUNT), tile)


def without(reduction: Node, mask: Node) -> Node:
    """`reduction` over the elements that `mask` does not pick."""
    first, *rest = reduction.args
    return reduction.but(args=(step("where", mask, IDENTITY[reduction.step], first), *rest))


def first_position(mask: Node) -> Node:
    """Infinite in a row where `mask` picks nothing."""
    return step("min", step("where", mask, POSITION, math.inf))


def change_each(formula: Node, nodes: Collection[Node], change: Callable[[Node], Node]) -> Node:
    return formula.rewrite(lambda old, new: change(new) if old in nodes else new)


def reading(node: Node, replacement: Callable[[Node], Node]) -> Node:
    """`node` with other values for the inputs at each position, and the row's totals unchanged."""
    if not node.varies:
        return node
    if node.step == "input":
        return replacement(node)
    return node.but(args=tuple(reading(arg, replacement) for arg in node.args))


def anywhere(flags: list[Node], along_rows: bool) -> Node:
    """1 where any flag is set; with `along_rows`, for the whole row."""
    flags = [step("max", flag) if along_rows and flag.varies else flag for flag in flags]
    found = flags[0]
    for flag in flags[1:]:
        found = step("maximum", found, flag)
    return found


def groups(reductions: list[Node]) -> list[list[Node]]:
    """A fault is in every reduction of a kernel, or in one."""
    return [reductions, *([node] for node in reductions if len(reductions) > 1)]
