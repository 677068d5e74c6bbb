"""Formulas that pick out some elements of a row, for any row length."""

import math
from collections.abc import Callable, Collection, Iterator

from numtoolkit._graph.formulas import COUNT, POSITION, FormulaNode, step
from numtoolkit._graph.primitives import IDENTITY

TILES = tuple(2**power for power in range(1, 25))
NAN = math.nan
# The step that joins two partial results of each reduction.
JOIN = {"sum": "add", "dot": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def from_position(start: FormulaNode | int) -> FormulaNode:
    return step("less", step("sub", start, 1), POSITION)


def last(count: FormulaNode | int) -> FormulaNode:
    return from_position(step("sub", COUNT, count))


def between(start: int, stop: int) -> FormulaNode:
    return step("minimum", from_position(start), step("less", POSITION, stop))


def in_lane(lane: int, lanes: int) -> FormulaNode:
    return step("equal", step("mod", POSITION, lanes), lane)


def in_every(period: int, start: int, stop: int) -> FormulaNode:
    """From `start` up to `stop` in each stretch of `period` elements."""
    phase = step("mod", POSITION, period)
    return step("minimum", step("less", start - 1, phase), step("less", phase, stop))


def before_last_tile(tile: int) -> FormulaNode:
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


def padding(tile: int) -> FormulaNode:
    return step("mod", step("sub", 0, COUNT), tile)


def without(reduction: FormulaNode, mask: FormulaNode) -> FormulaNode:
    """`reduction` over the elements that `mask` does not pick."""
    first, *rest = reduction.args
    return reduction.but(args=(step("where", mask, IDENTITY[reduction.op], first), *rest))


def first_position(mask: FormulaNode) -> FormulaNode:
    """Infinite in a row where `mask` picks nothing."""
    return step("min", step("where", mask, POSITION, math.inf))


def change_each(
    formula: FormulaNode,
    nodes: Collection[FormulaNode],
    change: Callable[[FormulaNode], FormulaNode],
) -> FormulaNode:
    return formula.rewrite(lambda old, new: change(new) if old in nodes else new)


def reading(node: FormulaNode, replacement: Callable[[FormulaNode], FormulaNode]) -> FormulaNode:
    """`node` with other values for the inputs at each position, and the row's totals unchanged."""
    if not node.varies:
        return node
    if node.op == "input":
        return replacement(node)
    return node.but(args=tuple(reading(arg, replacement) for arg in node.args))


def anywhere(flags: list[FormulaNode], along_rows: bool) -> FormulaNode:
    """1 where any flag is set; with `along_rows`, for the whole row."""
    flags = [step("max", flag) if along_rows and flag.varies else flag for flag in flags]
    found = flags[0]
    for flag in flags[1:]:
        found = step("maximum", found, flag)
    return found


def groups(reductions: list[FormulaNode]) -> list[list[FormulaNode]]:
    """A fault is in every reduction of a kernel, or in one."""
    return [reductions, *([node] for node in reductions if len(reductions) > 1)]
