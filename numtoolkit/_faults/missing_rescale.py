"""An online softmax does not bring its earlier tiles to the new maximum."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._hypotheses.hypothesis import Edit, Fault, Hypothesis, with_operand
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.terms import exponential_sums, tile_maxima, tiles_within

Running = Callable[[int, Node], Node]  # from the tiles' maxima, the one that each tile is left at


def _from_the_end(axis: int, maxima: Node) -> Node:
    return composites.flipped(build.scan("max", composites.flipped(maxima, axis), axis), axis)


def _beside_first(axis: int, maxima: Node) -> Node:
    return apply("maximum", maxima, build.sliced(maxima, axis, slice(1)))


_MAXIMA: dict[str, tuple[Running, float]] = {
    "as the maximum rises": (lambda axis, maxima: build.scan("max", maxima, axis), 3.5),
    "as the maximum rises, from the last tile": (_from_the_end, 5.5),
    "from its own maximum to the row's": (lambda _, maxima: maxima, 5),
    "while the first tile's maximum is kept": (_beside_first, 6.5),
}


def _propose(sample: Sample) -> Iterator[Hypothesis]:
    for total, weights, shifted in exponential_sums(sample):
        for rank, tile in enumerate(tiles_within(total.length) if len(total.axes) == 1 else ()):
            for words, (running, prior) in _MAXIMA.items():
                stale = partial(_stale_weights, shifted.args[0], total.axis, tile, running)
                in_total: Edit = lambda node, stale=stale: with_operand(node, 0, stale(node))  # noqa: E731
                parts: list[tuple[str, dict[Node, Edit], float]] = [
                    ("total", {total: in_total}, 0),
                    ("output", {weights: stale, total: lambda _, true=total: true}, 0),
                    ("output, like the total,", {weights: stale}, 1.5),
                ]
                for part, edits, more in parts:
                    detail = f"the running {part} is not rescaled {words}, in tiles of {tile}"
                    bits = prior + more + math.log2(1 + rank)
                    yield Hypothesis(detail, edits, bits, total.origin, habits=(detail,))


def _stale_weights(scores: Node, axis: int, tile: int, running: Running, _: Node) -> Node:
    """Return weights that keep the factor which should have been taken out of their tile."""
    top = tile_maxima(scores, axis, tile, partial(running, axis))
    return apply("exp", scores - apply("finite", top))


FAULT = Fault(
    "missing_rescale",
    "wrong",
    "Whenever the maximum changes, multiply both the total and the output by exp(old - new), and "
    "take each tile's weights against the maximum that is kept.",
    _propose,
)
