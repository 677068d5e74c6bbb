"""An online softmax does not bring its earlier tiles to the new maximum."""

import math
from functools import partial

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._hypotheses import Hypothesis, Proposals, Sample, fault
from numtoolkit._hypotheses.hypothesis import Edit, on_operand
from numtoolkit._hypotheses.tiles import ExpSum, exp_sums, so_far, tiles_within


def _from_the_end(axis: int, maxima: Node) -> Node:
    return composites.flipped(so_far(axis, composites.flipped(maxima, axis)), axis)


def _beside_first(axis: int, maxima: Node) -> Node:
    return apply("maximum", maxima, build.sliced(maxima, axis, slice(1)))


# From the tiles' maxima, the one that each tile is left at.
_MAXIMA: dict[str, tuple[Edit, float]] = {
    "as the maximum rises": (so_far, 3.5),
    "as the maximum rises, from the last tile": (_from_the_end, 5.5),
    "from its own maximum to the row's": (lambda _, maxima: maxima, 5),
    "while the first tile's maximum is kept": (_beside_first, 6.5),
}


@fault(
    "wrong",
    "Whenever the maximum changes, multiply both the total and the output by exp(old - new), and "
    "take each tile's weights against the maximum that is kept.",
)
def missing_rescale(sample: Sample) -> Proposals:
    for found in (found for found in exp_sums(sample.nodes) if len(found.total.axes) == 1):
        total, weights = found.total, found.weights
        for rank, tile in enumerate(tiles_within(total.length)):
            for words, (running, prior) in _MAXIMA.items():
                stale = partial(_stale_weights, found, tile, running)
                parts: list[tuple[str, dict[Node, Edit | Node], float]] = [
                    ("total", {total: on_operand(0, stale)}, 0),
                    ("output", {weights: stale, total: total}, 0),
                    ("output, like the total,", {weights: stale}, 1.5),
                ]
                for part, edits, more in parts:
                    detail = f"the running {part} is not rescaled {words}, in tiles of {tile}"
                    bits = prior + more + math.log2(1 + rank)
                    yield Hypothesis(detail, edits, bits, total.origin, habits=(detail,))


def _stale_weights(found: ExpSum, tile: int, running: Edit, _: Node) -> Node:
    """Return weights that keep the factor which should have been taken out of their tile."""
    return apply("exp", found.scores - apply("finite", found.maxima(tile, running)))
