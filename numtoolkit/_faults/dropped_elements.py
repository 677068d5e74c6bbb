"""The kernel leaves terms out of a reduction, a product or a scan."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from numtoolkit._engine.problem import Problem
from numtoolkit._graph import build
from numtoolkit._graph.formulas import COUNT, POSITION, FormulaNode, step
from numtoolkit._graph.nodes import Node, apply, number, walk
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._hypotheses import masks, selections, subsets
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import Count, in_tiles, terms_of_sums, tiles_within
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.recovery import sums_of
from numtoolkit._hypotheses.sampled_problem import (
    SampledProblem,
    data_reductions,
    divisions_by_length,
)
from numtoolkit._hypotheses.subsets import Subset
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis

_FEW_TERMS = 16  # up to which a single term may be all that is kept


def _without(formula: FormulaNode, reductions: list[FormulaNode], mask: FormulaNode) -> FormulaNode:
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


def _shortened(node: FormulaNode, mask: FormulaNode) -> FormulaNode:
    """A reduction, or a division by the length, without the masked elements."""
    if node.reduces:
        return masks.without(node, mask)
    kept = step("sum", step("equal", mask, 0))
    return node.but(args=(node.args[0], node.args[1].substitute({COUNT: kept})))


def _left_out(subset: Subset, reductions: list[FormulaNode]) -> str:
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


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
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


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for terms in terms_of_sums(sampled):
        for words, (count, rarity) in _subsets(terms.length).items():
            yield Change(f"{terms.words} {words}", terms.counted(count), rarity, terms.origin)
        for tile in (tile for tile in tiles_within(terms.length) if terms.length % tile):
            edits = terms.counted(lambda p, stop=terms.length // tile * tile: p < stop)
            habit = next(iter(terms.axes)).op, len(terms.axes), tile
            detail = f"{terms.words} leaves out what does not fill a tile of {tile}"
            yield Change(detail, edits, 1.5, terms.origin, habits=(habit,))
    for group in sampled.sites(lambda s: s.kind == "scan"):
        yield from _scans(group)
    for group in sampled.sites(lambda s: s.kind == "scatter" and s.op == "sum"):
        fix = "Add with atomics, or sort by index and sum each run."
        for end, which in (("max", "last"), ("min", "first")):
            detail = f"terms with one index overwrite each other, and the {which} stays"
            yield at(group, partial(_overwriting, end), detail, 2, fix=fix)
    for turns in sampled.sites(lambda s: s.is_map("add") and sampled.computes(s)):
        yield from _loops(turns) if len(turns) > 2 else ()


def _subsets(length: int) -> dict[str, tuple[Count, float]]:
    stops = {length - 1: ("", 3.0), length // 2: ("", 4.0)}
    for tile in reversed(tiles_within(length)):
        stops[(length - 1) // tile * tile] = (
            f", as whole tiles of {tile} would",
            1 + 2 * (length % tile == 0),
        )
        stops.setdefault(tile, (", as if it stopped after one tile", 3.5))
    for parts in (2, 3, 4, 8):  # split-K that rounds each part's length down
        for tile in (1, 16, 32, 64):
            stops.setdefault(length // (parts * tile) * parts * tile, ("", 4.5))
    if length <= _FEW_TERMS:
        stops[1] = ", all but the first", 2.5
    found: dict[str, tuple[Count, float]] = {}
    for stop, (words, rarity) in stops.items():
        if 0 < stop < length:
            dropped = f"leaves out the last {length - stop:,} of {length:,} terms{words}"
            found[dropped] = lambda p, stop=stop: p < stop, rarity
    starts = {1: 4.0, length // 2: 4.0} | ({length - 1: 2.5} if length <= _FEW_TERMS else {})
    for tile in tiles_within(length):
        starts |= {tile: 4.5, (length - 1) // tile * tile: 3.5}
    for start, rarity in starts.items():
        words = f"leaves out the first {start:,} of {length:,} terms"
        overwrites = ", as when each part overwrites the one before" * (2 * start >= length)
        found[words + overwrites] = lambda p, start=start: p >= start, rarity
    found["takes only every second term"] = lambda p: 1 - apply("mod", p, 2), 5
    return found


def _scans(group: list[Node]) -> Iterator[Change]:
    first = group[0]
    name, axis, identity = as_written(first), first.axis, IDENTITY[first.op]
    detail, fix = f"{name} leaves out each element's own term", "Make the scan inclusive."
    yield at(group, lambda s: build.pad(s, axis, 1, -1, identity), detail, 1.5, fix=fix)
    fix = "Start each tile from the total of all those before it."
    for tile in tiles_within(first.shape[axis]):
        for carries, words in enumerate(("carries nothing", "carries only one tile's total")):
            edit = partial(_scanned_in_tiles, tile, bool(carries))
            yield at(group, edit, f"{name} {words} between tiles of {tile}", 1.5 + carries, fix=fix)


def _scanned_in_tiles(tile: int, carries_one: bool, scan: Node) -> Node:
    axis, identity = scan.axis, IDENTITY[scan.op]
    join = {"sum": "add", "prod": "mul"}.get(scan.op, f"{scan.op}imum")

    def within(split: Node) -> Node:
        own = scan.but(args=(split,), shape=split.shape, axes=(axis + 1,))
        totals = build.sliced(own, axis + 1, slice(-1, None))
        return apply(join, own, build.pad(totals, axis, 1, -1, identity)) if carries_one else own

    return in_tiles(scan.args[0], axis, tile, identity, within)


def _overwriting(step: Any, scatter: Node) -> Node:
    (values, index), axis = scatter.args, scatter.axis
    order = build.positions(index.shape[axis], axis, index.ndim)
    writer = build.scatter(step, order, index, axis, scatter.shape[axis])
    return with_operand(
        scatter, 0, values * apply("same", build.gather(writer, index, axis), order)
    )


def _loops(turns: list[Node]) -> Iterator[Change]:
    """A recurrence that the function writes as a loop."""
    restarts = [_forgetting(before, turn) for before, turn in itertools.pairwise(turns)]
    fix, origin = "Start each tile from the state that the one before ends with.", turns[0].origin
    for tile in (2, *tiles_within(len(turns) + 1)):
        for skipped in (0, 1):  # the first turn may have had nothing to add to
            starts = restarts[tile - 1 - skipped :: tile]
            if edits := {stage: edit for start in starts for stage, edit in start.items()}:
                yield Change(f"the state is lost every {tile} steps", edits, 2, origin, fix)
    if turns[-2].shape == turns[-1].shape:
        yield at(turns[-1:], lambda _: turns[-2], "the loop's last turn is left out", 3)


def _forgetting(state: Node, turn: Node) -> dict[Node, Edit]:
    """Zeros in place of a state, for the steps that make the next one from it."""
    steps = walk([turn], stop=lambda stage: stage is state)
    places = {step: step.args.index(state) for step in steps if state in step.args}
    return {step: partial(with_operand, place=p, operand=number(0)) for step, p in places.items()}


FAULT = Fault(
    "dropped_elements",
    "wrong",
    "Loop to the end: round the number of tiles up, mask the last one, and add each part to the "
    "total.",
    changes=_changes,
    replays=_replays,
    typical=_typical,
    can_hide=True,
)
