"""The terms of a sum, a product of matrices or a softmax, and ways to take only some of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numtoolkit._hypotheses.programs.change import Edit, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._program import build
from numtoolkit._program.stages import Origin, Stage, apply, broadcast
from numtoolkit._program.steps import IDENTITY
from numtoolkit._program.structure import steadied, undeclared

TILES = (64, 32, 128, 16, 256, 8, 512, 1024, 4, 2048, 4096)  # commonest first
Count = Callable[..., Stage]  # from a term's position, how many times it counts


@dataclass(frozen=True)
class Terms:
    """Stages that combine terms along axes of one length, and that a kernel walks in one loop."""

    axes: dict[Stage, int]
    length: int
    words: str
    origin: Origin | None

    def counted(self, count: Count) -> dict[Stage, Edit]:
        return {stage: _counted(axis, count) for stage, axis in self.axes.items()}


def _counted(axis: int, count: Count) -> Edit:
    def edit(stage: Stage) -> Stage:
        if stage.is_map("exp"):
            return stage * count(build.positions(stage.shape[axis], axis, stage.ndim))
        place = min(range(1 + (stage.kind == "contract")), key=lambda p: stage.args[p].size)
        terms = stage.args[place]
        times = count(build.positions(terms.shape[axis], axis, terms.ndim))
        kept = terms * times if stage.step in ("sum", "dot") else terms
        return with_operand(stage, place, apply("where", times, kept, IDENTITY[stage.step]))

    return edit


def terms_of_sums(sampled: SampledOutput) -> Iterator[Terms]:
    singles = []
    kinds = ("reduce", "contract", "scatter")
    for group in sampled.sites(lambda s: s.kind in kinds and s in sampled.carries_data):
        first = group[0]
        if any(steadied(reader) for reader in sampled.readers[first]):
            continue
        for place, axis in enumerate(first.axes):
            length = first.args[0].shape[axis]
            axes = {s: s.axes[place] for s in group if len(s.axes) == len(first.axes)}
            axes = {s: own for s, own in axes.items() if s.args[0].shape[own] == length}
            if length == 1 or len(axes) == 1 < len(group):
                continue
            which = f", along its axis of {length:,}," * (len(first.axes) > 1)
            words = (
                f"{as_written(first)}{', like the others of its line,' * (len(axes) > 1)}{which}"
            )
            terms = Terms(axes, length, words, first.origin)
            singles += [terms] * (len(group) == 1 and first.kind == "reduce")
            yield terms
    for length in {terms.length for terms in singles}:
        together = [terms for terms in singles if terms.length == length]
        if len(together) > 1:
            axes = {stage: axis for terms in together for stage, axis in terms.axes.items()}
            yield Terms(axes, length, "each sum", together[0].origin)
    for total, weights, _ in exponential_sums(sampled):
        length = weights.shape[total.axis]
        yield Terms({weights: total.axis}, length, "the softmax", total.origin)


def exponential_sums(sampled: SampledOutput) -> Iterator[tuple[Stage, Stage, Stage]]:
    """Each `sum(exp(x - max(x)))`, with its `exp` and its subtraction."""
    for total in sampled.stages:
        if total.kind == "reduce" and total.step == "sum" and len(total.axes) == 1:
            weights = undeclared(total.args[0])
            if weights.is_map("exp") and steadied(shifted := undeclared(weights.args[0])):
                yield total, weights, shifted


def tiles_within(length: int) -> list[int]:
    return [tile for tile in TILES if tile < length]


def in_tiles(x: Stage, axis: int, tile: int, fill: float, change: Edit) -> Stage:
    """`change` gets `x` with `axis` split in two: the tile, and the place within it."""
    length = x.shape[axis]
    count = math.ceil(length / tile)
    padded = build.pad(x, axis, 0, count * tile - length, fill)
    split = build.reshape(padded, (*x.shape[:axis], count, tile, *x.shape[axis + 1 :]))
    merged = build.reshape(broadcast(change(split), split.shape), padded.shape)
    return build.sliced(merged, axis, slice(length))


def tile_maxima(scores: Stage, axis: int, tile: int, running: Callable[[Stage], Stage]) -> Stage:
    """For each score, what `running` makes of the maxima of the tiles, at that score's tile."""
    return in_tiles(
        scores, axis, tile, -math.inf, lambda split: running(build.reduce("max", split, axis + 1))
    )
