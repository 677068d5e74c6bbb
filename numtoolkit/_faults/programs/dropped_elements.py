"""A sum, a product or a scan leaves out some of its terms."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import Count, in_tiles, sums_of, tiles_within
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply, number, walk
from numtoolkit._program.steps import IDENTITY

_FEW_TERMS = 16  # up to which a single term may be all that is kept


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for terms in sums_of(sampled):
        for words, (count, rarity) in _subsets(terms.length).items():
            yield Change(f"{terms.words} {words}", terms.counted(count), rarity, terms.origin)
        for tile in (tile for tile in tiles_within(terms.length) if terms.length % tile):
            edits = terms.counted(lambda p, stop=terms.length // tile * tile: p < stop)
            habit = next(iter(terms.axes)).step, len(terms.axes), tile
            detail = f"{terms.words} leaves out what does not fill a tile of {tile}"
            yield Change(detail, edits, 1.5, terms.origin, habits=(habit,))
    for group in sampled.sites(lambda s: s.kind == "scan"):
        yield from _scans(group)
    for group in sampled.sites(lambda s: s.kind == "scatter" and s.step == "sum"):
        fix = "Add with atomics, or sort by index and sum each run."
        for step, which in (("max", "last"), ("min", "first")):
            detail = f"terms with one index overwrite each other, and the {which} stays"
            yield at(group, partial(_overwriting, step), detail, 2, fix=fix)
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


def _scans(group: list[Stage]) -> Iterator[Change]:
    first = group[0]
    name, axis, identity = formula(first), first.axis, IDENTITY[first.step]
    detail, fix = f"{name} leaves out each element's own term", "Make the scan inclusive."
    yield at(group, lambda s: build.pad(s, axis, 1, -1, identity), detail, 1.5, fix=fix)
    fix = "Start each tile from the total of all those before it."
    for tile in tiles_within(first.shape[axis]):
        for carries, words in enumerate(("carries nothing", "carries only one tile's total")):
            edit = partial(_scanned_in_tiles, tile, bool(carries))
            yield at(group, edit, f"{name} {words} between tiles of {tile}", 1.5 + carries, fix=fix)


def _scanned_in_tiles(tile: int, carries_one: bool, scan: Stage) -> Stage:
    axis, identity = scan.axis, IDENTITY[scan.step]
    join = {"sum": "add", "prod": "mul"}.get(scan.step, f"{scan.step}imum")

    def within(split: Stage) -> Stage:
        own = scan.but(args=(split,), shape=split.shape, axes=(axis + 1,))
        totals = build.sliced(own, axis + 1, slice(-1, None))
        return apply(join, own, build.pad(totals, axis, 1, -1, identity)) if carries_one else own

    return in_tiles(scan.args[0], axis, tile, identity, within)


def _overwriting(step: Any, scatter: Stage) -> Stage:
    (values, index), axis = scatter.args, scatter.axis
    order = build.positions(index.shape[axis], axis, index.ndim)
    writer = build.scatter(step, order, index, axis, scatter.shape[axis])
    return with_operand(
        scatter, 0, values * apply("same", build.gather(writer, index, axis), order)
    )


def _loops(turns: list[Stage]) -> Iterator[Change]:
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


def _forgetting(state: Stage, turn: Stage) -> dict[Stage, Edit]:
    """Zeros in place of a state, for the steps that make the next one from it."""
    steps = walk([turn], stop=lambda stage: stage is state)
    places = {step: step.args.index(state) for step in steps if state in step.args}
    return {step: partial(with_operand, place=p, operand=number(0)) for step, p in places.items()}


FAULT = ProgramFault(
    "dropped_elements",
    "wrong",
    "Loop to the end: round the number of tiles up, mask the last one, and add each part to the "
    "total.",
    _propose,
)
