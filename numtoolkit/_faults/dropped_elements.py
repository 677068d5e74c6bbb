"""The kernel leaves elements out of a reduction."""

import itertools
from collections.abc import Iterator
from functools import partial

from numtoolkit._engine.problem import Problem
from numtoolkit._hypotheses import masks, selections, subsets
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.recovery import sums_of
from numtoolkit._hypotheses.sampled_problem import (
    SampledProblem,
    data_reductions,
    divisions_by_length,
)
from numtoolkit._hypotheses.subsets import Subset
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._program.nodes import COUNT, POSITION, Node, step
from numtoolkit._results.hypothesis import Hypothesis


def _without(formula: Node, reductions: list[Node], mask: Node) -> Node:
    return masks.change_each(formula, reductions, lambda node: masks.without(node, mask))


def _tails(length: int) -> Iterator[tuple[Subset, str]]:
    yield subsets.last_elements(1, length, guessed=1), ""
    for rest, tile in masks.partial_tiles(length):
        tail = subsets.last_elements(rest, length, guessed=2)
        mask = masks.last(step("mod", COUNT, tile))
        yield tail._replace(mask=mask), f", as a tile of {tile} would leave them"


def _usual(length: int) -> Iterator[tuple[Subset, str]]:
    """The slips that loop bounds make, each with what would explain it."""
    yield from _tails(length)
    yield subsets.run_of_elements(0, 1, guessed=2), ""
    for tile in (tile for tile in masks.TILES if tile < length):
        if length % tile == 0:
            yield subsets.last_elements(tile, length, guessed=4), ", which is one whole tile"
        if 32 <= tile <= length // 2:
            words = f"all but the first {tile:,} of {length:,} elements"
            yield Subset(words, masks.from_position(tile), length - tile, guessed=4), ""
        if tile >= 16 and (lost := (length - 1) // tile * tile) > tile:
            words = f"the first {lost:,} of {length:,} elements"
            reason = f", as when each tile of {tile} overwrites the running result"
            yield Subset(words, masks.before_last_tile(tile), lost, guessed=4), reason


def _lost_warps(length: int) -> Iterator[tuple[Subset, str]]:
    for lanes in (lanes for lanes in (64, 128, 256, 512, 1024) if lanes < length):
        for kept in sorted({32, lanes // 2, lanes - 32}):
            mask = step("less", kept - 1, step("mod", POSITION, lanes))
            words = f"the elements of lanes {kept} to {lanes - 1} of {lanes}"
            yield Subset(words, mask, 2, guessed=6), ", as when some warps are never combined"
    for odd, width in itertools.product((3, 5), (1, *masks.TILES[:9])):
        if odd * width < length:
            odd_one_out = subsets.part_of_every(odd * width, (odd - 1) * width, odd * width, 7)
            yield odd_one_out, ", as when a tree halves a block whose size is no power of two"


def _counted_short(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """A kernel that counts what it has read, as Welford's update does, divides by less."""
    divisions = divisions_by_length(sampled.formula)
    inner = [d for d in divisions if any(d in node.nodes for node in sampled.reductions)]
    for subset, reason in _tails(sampled.length) if divisions else ():
        shortened = partial(_shortened, mask=subset.mask)
        for group in dict.fromkeys([tuple(divisions), tuple(inner or divisions)]):
            yield Hypothesis(
                f"{_left_out(subset, sampled.reductions)} and of the count{reason}",
                masks.change_each(sampled.formula, (*sampled.reductions, *group), shortened),
                rarity=4,
                guessed=subset.guessed,
            )


def _shortened(node: Node, mask: Node) -> Node:
    """A reduction, or a division by the length, without the masked elements."""
    if node.reduces:
        return masks.without(node, mask)
    kept = step("sum", step("equal", mask, 0))
    return node.but(args=(node.args[0], node.args[1].substitute({COUNT: kept})))


def _left_out(subset: Subset, reductions: list[Node]) -> str:
    verb = "is" if subset.size == 1 else "are"
    return f"{subset.words} {verb} left out of {reduction_words(reductions)}"


def _tile_by_tile(sampled: SampledProblem) -> Iterator[Hypothesis]:
    problem, length = sampled.problem, sampled.length
    if not sampled.formula.varies or problem.axes != (len(problem.shape) - 1,):
        return
    for tile in (tile for tile in masks.TILES if 16 <= tile < length and length % tile == 0):
        actual = sampled.in_tiles(tile)
        inputs = {node.name: sampled.in_tiles(tile, node.name) for node in sampled.inputs}
        yield Hypothesis(
            f"each tile of {tile} is reduced alone, and the tiles are never combined",
            sampled.formula,
            rarity=5,
            fix="Combine the tiles' totals across the row before using them.",
            changes={
                "shape": actual.shape,
                "axes": (len(actual.shape) - 1,),
                "inputs": inputs,
                "actual": actual,
            },
        )


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if not sampled.reductions or sampled.length == 0:
        return
    yield from _tile_by_tile(sampled)
    yield from _counted_short(sampled)
    candidates = [*_usual(sampled.length), *_lost_warps(sampled.length)]
    for total in sums_of(sampled):
        candidates += [(subset, "") for subset in subsets.matching_subsets(sampled, total, -1)]
    candidates += [(subset, "") for subset in selections.holding_the_missed_extremes(sampled)]
    for subset, reason in candidates:
        for rank, group in enumerate(masks.groups(sampled.reductions)):
            formula = _without(sampled.formula, group, subset.mask)
            detail = _left_out(subset, group) + reason
            yield Hypothesis(detail, formula, 2.25 + (len(group) > 1) / 4, subset.guessed)
            if rank == 0 and formula.varies and (sampled.actual[sampled.failing] == 0).any():
                unwritten = step("where", subset.mask, 0, formula)
                yield Hypothesis(f"{detail}, and out of the output", unwritten, 4, subset.guessed)


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    reductions = data_reductions(problem.formula)
    yield Hypothesis(
        "the last element left out", _without(problem.formula, reductions, masks.last(1))
    )
    if problem.row_length > 128 and (rest := problem.row_length % 128) > 1:
        formula = _without(problem.formula, reductions, masks.last(rest))
        yield Hypothesis(f"the last partial tile ({rest} elements) left out", formula)


FAULT = Fault(
    "dropped_elements",
    "wrong",
    "Loop to the row's end: round the number of tiles up, and mask the last one.",
    _propose,
    _typical,
    can_hide=True,
)
