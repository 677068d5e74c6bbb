"""An online softmax does not bring its earlier tiles to the new maximum."""

from collections.abc import Iterator
from functools import partial

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums, tile_maxima, tiles_within


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for total, weights, shifted in exponential_sums(sampled):
        axis = total.axis
        maxima: dict[str, tuple[Edit, float]] = {
            "as the maximum rises": (lambda m, a=axis: build.scan("max", m, a), 1),
            "as the maximum rises, from the last tile": (partial(_from_the_end, axis), 2.5),
            "from its own maximum to the row's": (lambda m: m, 2),
            "while the first tile's maximum is kept": (partial(_beside_first, axis), 3),
        }
        for tile in tiles_within(weights.shape[axis]):
            for words, (running, rarity) in maxima.items():
                # Each tile's weights keep the factor that should have been taken out of them.
                stale = tile_maxima(shifted.args[0], axis, tile, running)
                unscaled = apply("exp", shifted.args[0] - apply("finite", stale))
                parts: dict[str, dict[Node, Edit]] = {
                    "running total": {total: lambda s, x=unscaled: with_operand(s, 0, x)},
                    "running output": {
                        weights: lambda _, x=unscaled: x,
                        total: lambda _, t=total: t,
                    },
                    "running output, like the total,": {weights: lambda _, x=unscaled: x},
                }
                for part, edits in parts.items():
                    detail = f"the {part} is not rescaled {words}, in tiles of {tile}"
                    yield Change(
                        detail, edits, rarity + ("," in part), total.origin, habits=(detail,)
                    )


def _from_the_end(axis: int, maxima: Node) -> Node:
    return composites.flipped(build.scan("max", composites.flipped(maxima, axis), axis), axis)


def _beside_first(axis: int, maxima: Node) -> Node:
    return apply("maximum", maxima, build.sliced(maxima, axis, slice(1)))


FAULT = Fault(
    "missing_rescale",
    "wrong",
    "Whenever the maximum changes, multiply both the total and the output by exp(old - new), and "
    "take each tile's weights against the maximum that is kept.",
    changes=_changes,
)
