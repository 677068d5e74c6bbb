"""The kernel leaves terms out of a reduction, a product or a scan."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import LENGTH, Node, apply, broadcast, walk
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.rows import Rows, resized
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import Edit, Site, on_operand, with_operand
from numtoolkit._hypotheses.paths import lone_selection, means_in, position_of
from numtoolkit._hypotheses.recovery import Mask, Subset, lane, last, run
from numtoolkit._hypotheses.terms import Terms, joined, picked, read_off, terms_in, without
from numtoolkit._hypotheses.tiles import TILES, in_tiles, powers_of_two, remainders, tiles_within
from numtoolkit._hypotheses.variants import distinct

_PRIOR = 2.25
_FEW_TERMS = 16  # up to which a single term may be all that is kept
_AGREEMENT = 6  # bits


def _typical(problem: Problem) -> Proposals:
    if reductions := problem.reductions:
        length, axes = reductions[0].length, reductions[0].axes
        counts = {1: "the last element left out"}
        if length > 128 and (rest := length % 128) > 1:
            counts[rest] = f"the last partial tile ({rest} elements) left out"
        for count, detail in counts.items():
            edit = partial(without, last(count, length).mask, axes=axes)
            yield at(reductions, edit, detail, _PRIOR)


@fault(
    "wrong",
    "Loop to the end: round the number of tiles up, mask the last one, and add each part to the "
    "total.",
    typical=_typical,
    can_hide=True,
)
def dropped_elements(sample: Sample) -> Proposals:
    for terms in terms_in(sample):
        yield from _left_out(sample, terms, _tails(terms.length))
        yield Family(_PRIOR + 2, _left_out(sample, terms, _slips(sample, terms.length)))
    if sample.rows is not None and sample.reductions and sample.rows.length:
        yield Family(5, _counted_short(sample, sample.rows))
        yield Family(5, _tile_by_tile(sample.root, sample.rows))
        yield Family(_PRIOR + 4, _read_off(sample))
    for site in sample.sites(lambda node: node.kind == "scan"):
        yield from _scans(site)
    for site in sample.sites(lambda node: node.kind == "scatter" and node.op == "sum"):
        fix = "Add with atomics, or sort by index and sum each run."
        for end, which in (("max", "last"), ("min", "first")):
            detail = f"terms with one index overwrite each other, and the {which} stays"
            yield at(site, partial(_overwriting, end), detail, 5, fix=fix)
    for iterations in sample.sites(lambda node: node.is_map("add") and sample.computes(node)):
        if len(iterations) > 2:
            yield Family(5, _recurrence(iterations))


def _short_of(terms: Terms, subset: Subset, also: str = "") -> Hypothesis:
    detail = f"{subset.words} left out of {terms.words}{also}{subset.reason}"
    edit = partial(without, subset.mask)
    return terms.edited(edit, detail, _PRIOR + subset.prior, subset.tiles, fitted=subset.fitted)


def _left_out(sample: Sample, terms: Terms, subsets: Iterable[Subset]) -> Proposals:
    rows, root = sample.rows, sample.root
    is_everywhere = rows and terms.axes == dict.fromkeys(sample.reductions, rows.axes)
    has_zeros = not sample.actual[sample.failing].all()
    for subset in subsets:
        yield (found := _short_of(terms, subset))
        if rows and is_everywhere and rows.varies(root) and has_zeros:
            unwritten = partial(apply, "where", picked(subset.mask, root, rows.axes), 0)
            detail = f"{found.detail}, and out of the output"
            yield found.also({root: unwritten}, detail=detail, prior=4 + subset.prior)


def _tails(length: int) -> Iterator[Subset]:
    """Yield what a loop's bound most often misses."""
    if length > 1:
        yield last(1, length, 1)
    for rest, tiles in remainders(length, powers_of_two(2, length)).items():
        tail = last(rest, length, 2, f", as a tile of {tiles[0]} would leave them")
        yield tail._replace(mask=lambda p, n, t=tiles[0]: p >= n - apply("mod", n, t), tiles=tiles)  # type: ignore[misc]


def _slips(sample: Sample, length: int) -> Iterator[Subset]:
    rarer = [*_wrong_bounds(length), *(_lost_warps(length) if sample.rows else ())]
    rarer.sort(key=lambda subset: subset.prior)
    tails = {subset.words for subset in _tails(length)}
    yield from (one for one in distinct(rarer, lambda one: one.words) if one.words not in tails)


def _wrong_bounds(length: int) -> Iterator[Subset]:
    def first(count: int, prior: float, reason: str = "") -> Subset:
        words = f"the first {count:,} of {length:,} elements are"
        return run(0, count, prior, reason)._replace(words=words)

    def after(count: int, prior: float) -> Subset:
        words = f"all but the first {count:,} of {length:,} elements are"
        return Subset(words, lambda p, _: p >= count, prior)

    yield run(0, 1, 2)
    if length < 3:
        return
    overwrites = ", as when each part overwrites the one before"
    if length <= _FEW_TERMS:
        yield from (after(1, 3.5), first(length - 1, 3.5, overwrites))
    yield from (after(length // 2, 5.5), first(length // 2, 5.5, overwrites))
    yield Subset("every second element is", lambda p, _: apply("mod", p, 2), 7)
    for tile in powers_of_two(2, length):
        if length % tile == 0:
            prior = 2 if tile in TILES[:5] else 4  # a loop that stops one iteration early
            yield last(tile, length, prior, ", which is one whole tile")
        if 4 <= tile <= length // 2:
            yield from (after(tile, 4 if tile >= 32 else 5), first(tile, 6))
        if tile >= 4:
            reason = f", as when each tile of {tile} overwrites the running result"
            lost = first((length - 1) // tile * tile, 4 if tile >= 16 else 5, reason)
            yield lost._replace(mask=lambda p, n, t=tile: p < n - 1 - apply("mod", n - 1, t))  # type: ignore[misc]
    for parts, tile in itertools.product((2, 3, 4, 8), (1, 16, 32, 64)):
        if 0 < (rest := length % (parts * tile)) < length:
            yield last(rest, length, 6, f", as when {parts} parts are each rounded down")


def _lost_warps(length: int) -> Iterator[Subset]:
    for lanes in powers_of_two(64, min(2048, length)):
        for kept in sorted({32, lanes // 2, lanes - 32}):
            lost = run(kept, lanes, 6, ", as when some warps are never combined", lanes)
            yield lost._replace(words=f"the elements of lanes {kept} to {lanes - 1} of {lanes} are")
    reason = ", as when a tree halves a block whose size is no power of two"
    for odd, width in itertools.product((3, 5), powers_of_two(1, 1024)):
        if odd * width < length:
            yield run((odd - 1) * width, odd * width, 7, reason, odd * width)


def _read_off(sample: Sample) -> Proposals:
    yield from _left_out(sample, terms_in(sample)[0], _with_missed_extremes(sample))
    for terms, subset in read_off(sample, -1):
        yield from _left_out(sample, terms, [subset])


def _with_missed_extremes(sample: Sample) -> Iterator[Subset]:
    """Any subset that covers the missed positions replays, so only their agreement is evidence."""
    if (extreme := lone_selection(sample.problem)) is None:
        return
    missed = position_of(sample, extreme)[sample.failing.any(1)]
    missed = missed[np.isfinite(missed)].astype(int)
    if (others := len(missed) - 1) < 1:
        return
    for lanes in powers_of_two(2, min(2048, extreme.length)):
        if len(set(missed % lanes)) == 1 and others * math.log2(lanes) >= _AGREEMENT:
            yield lane(missed[0] % lanes, lanes, 4)
    start, stop = int(missed.min()), int(missed.max()) + 1
    if others * math.log2(extreme.length / (stop - start)) >= _AGREEMENT:
        yield run(start, stop, 6)


def _counted_short(sample: Sample, rows: Rows) -> Proposals:
    """A kernel that counts what it has read, as Welford's update does, divides by less."""

    def by_fewer(mask: Mask, division: Node) -> Node:
        kept = rows.reduce("sum", apply("not", mask(rows.positions(), rows.counted())))
        divisor = rewrites.each(division.args[1], lambda n: n.name == LENGTH, lambda _: kept)
        return with_operand(division, 1, divisor)

    divisions, terms = means_in(sample.nodes), terms_in(sample)[0]
    inner = [node for node in walk(sample.reductions) if node in divisions]
    for subset in _tails(rows.length) if divisions else ():
        found, fewer = _short_of(terms, subset, " and of the count"), partial(by_fewer, subset.mask)
        for site in dict.fromkeys([tuple(divisions), tuple(inner or divisions)]):
            yield found.also(dict.fromkeys(site, fewer), prior=4 + subset.prior + terms.prior)


def _tile_by_tile(root: Node, rows: Rows) -> Proposals:
    def alone(tile: int, _: Node) -> Node:
        def split(x: Node) -> Node:
            return build.reshape(x, (*x.shape[:-1], -1, min(tile, x.shape[-1])))

        tiles = Rows((*rows.shape[:-1], rows.length // tile, tile), (root.ndim,))
        return build.reshape(broadcast(resized(root, tiles, split), tiles.shape), root.shape)

    if rows.varies(root) and rows.axes == (root.ndim - 1,):
        for tile in (tile for tile in powers_of_two(16, rows.length) if rows.length % tile == 0):
            detail = f"each tile of {tile} is reduced alone, and the tiles are never combined"
            fix = "Combine the tiles' totals across the row before using them."
            yield at([root], partial(alone, tile), detail, 5, fix=fix)


def _scans(site: Site) -> Proposals:
    axis, identity = site[0].axis, IDENTITY[site[0].op]
    detail, fix = f"{site} leaves out each element's own term", "Make the scan inclusive."
    yield at(site, lambda scan: build.pad(scan, axis, 1, -1, identity), detail, 4, fix=fix)
    fix = "Start each tile from the total of all those before it."
    for tile in tiles_within(site[0].shape[axis]):
        for carries, words in enumerate(("carries nothing", "carries only one tile's total")):
            edit = partial(_scanned_in_tiles, tile, bool(carries))
            detail = f"{site} {words} between tiles of {tile}"
            yield at(site, edit, detail, 5.5 if carries else 4, fix=fix)


def _scanned_in_tiles(tile: int, carries_one: bool, scan: Node) -> Node:
    axis, identity = scan.axis, IDENTITY[scan.op]

    def within(split: Node) -> Node:
        own = scan.but(args=(split,), shape=split.shape, axes=(axis + 1,))
        totals = build.sliced(own, axis + 1, slice(-1, None))
        return joined(own, build.pad(totals, axis, 1, -1, identity)) if carries_one else own

    return in_tiles(scan.args[0], axis, tile, identity, within)


def _overwriting(end: Any, scatter: Node) -> Node:
    (values, index), axis = scatter.args, scatter.axis
    order = build.positions(index.shape[axis], axis, index.ndim)
    writer = build.gather(build.scatter(end, order, index, axis, scatter.shape[axis]), index, axis)
    return with_operand(scatter, 0, values * apply("same", writer, order))


def _recurrence(states: Site) -> Proposals:
    """Yield the slips of a recurrence that the function writes as a loop."""
    restarts = [_forgetting(before, state) for before, state in itertools.pairwise(states)]
    fix, origin = "Start each tile from the state that the one before ends with.", states[0].origin
    for tile in (2, *tiles_within(len(states) + 1)):
        for skipped in (0, 1):  # the first iteration may have had nothing to add to
            starts = restarts[tile - 1 - skipped :: tile]
            if edits := {node: edit for start in starts for node, edit in start.items()}:
                yield Hypothesis(f"the state is lost every {tile} steps", edits, 5, origin, fix=fix)
    if states[-2].shape == states[-1].shape:
        yield at(states[-1:], states[-2], "the loop's last iteration is left out", 6.5)


def _forgetting(state: Node, following: Node) -> dict[Node, Edit]:
    """Return zeros in place of a state, for the nodes that make the next one from it."""
    nodes = walk([following], stop=lambda node: node is state)
    return {node: on_operand(node.args.index(state), 0) for node in nodes if state in node.args}
