"""A sum takes in padding or the next row, or counts some terms twice."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import TILES, Terms, sums_of, tiles_within
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply, broadcast, number, walk


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for terms in sums_of(sampled):
        for (start, stop), (words, rarity) in _overlaps(terms.length).items():
            detail = f"{terms.words} counts terms {start:,} to {stop - 1:,} twice, {words}"
            edits = terms.counted(lambda p, a=start, b=stop: 1 + (p >= a) * (p < b))
            yield Change(detail, edits, rarity, terms.origin)
        for parts, width in itertools.product((3, 4, 8), (1, 8, 16, 32, 64)):
            if width < (size := math.ceil(terms.length / parts)):
                detail = f"{terms.words} is split in {parts} parts that overlap by {width}"
                edits = terms.counted(partial(_at_each_seam, size, width))
                yield Change(detail, edits, 5, terms.origin)
        if all(stage.kind == "reduce" and stage.step == "sum" for stage in terms.axes):
            yield from _past_the_end(terms)


def _overlaps(length: int) -> dict[tuple[int, int], tuple[str, float]]:
    found = {}
    for tile in (1, *tiles_within(length // 2)):
        for seam in {length // 2, math.ceil(length / 2 / tile) * tile}:
            for span in ((seam, seam + tile), (seam - tile, seam)):
                found[span] = "where two parts overlap", 4.0
        found[0, tile] = "its first tile", 5.0
        found[length - tile, length] = "its last tile", 5.0
    for tile in (tile for tile in tiles_within(length) if length % tile):
        found[length - tile, length // tile * tile] = "as when the last tile is moved back", 3.5
        found[0, -length % tile] = "as when the last tile wraps around", 4.5
    return found


def _at_each_seam(size: int, width: int, position: Stage) -> Stage:
    count: Stage = 1 + (position >= size) * (apply("mod", position, size) < width)
    return count


def _past_the_end(terms: Terms) -> Iterator[Change]:
    paddings = {-terms.length % tile: tile for tile in sorted(TILES, reverse=True)}
    for extra, tile in paddings.items():
        if not 0 < extra < max(terms.length, 128):
            continue
        what = f"{terms.words} also counts the {extra:,}"
        edits = {s: partial(_with_padding, axis, extra) for s, axis in terms.axes.items()}
        detail = f"{what} zeros that would pad it to a multiple of {tile}"
        tiles = tuple((len(terms.axes), one) for one in TILES if -terms.length % one == extra)
        yield Change(detail, edits, 1.5, terms.origin, habits=tiles)
        edits = {s: partial(_with_next_row, axis, extra) for s, axis in terms.axes.items()}
        detail = f"{what} elements after the row, to a multiple of {tile}"
        yield Change(detail, edits, 4, terms.origin, reads_unknown_memory=True)


def _elementwise_in(total: Stage, axis: int, loaded: Edit) -> Stage:
    """The terms, with something else in place of each tensor that they read along the axis."""
    done: dict[Stage, Stage] = {}

    def is_read(stage: Stage) -> bool:
        return stage.kind not in ("map", "declare") or stage.shape[axis] == 1

    for stage in walk([total.args[0]], stop=is_read):
        if is_read(stage):
            done[stage] = stage if stage.shape[axis] == 1 else loaded(stage)
        else:
            args = [done[arg] for arg in stage.args]
            done[stage] = apply(stage.step, *args) if stage.kind == "map" else args[0]
    return done[total.args[0]]


def _with_padding(axis: int, extra: int, total: Stage) -> Stage:
    zero = _elementwise_in(total, axis, lambda x: number(0, x.ndim))
    others = [other for other in total.axes if other != axis]
    lane = broadcast(zero, build.with_length(total.args[0].shape, axis, 1))
    result: Stage = total + build.reduce("sum", lane, others) * extra
    return result


def _with_next_row(axis: int, extra: int, total: Stage) -> Stage:
    def following(x: Stage) -> Stage:
        flat = build.pad(build.reshape(x, (x.size,)), 0, -x.shape[-1], x.shape[-1], math.nan)
        return build.sliced(build.reshape(flat, x.shape), axis, slice(extra))

    result: Stage = total + build.reduce("sum", _elementwise_in(total, axis, following), total.axes)
    return result


FAULT = ProgramFault(
    "extra_elements",
    "wrong",
    "Mask the terms themselves at the end of each row or part, and not only the loads.",
    _propose,
)
