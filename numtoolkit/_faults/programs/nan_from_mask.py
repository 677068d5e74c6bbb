"""A tile that is masked throughout gives (-inf) - (-inf)."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums, tile_maxima, tiles_within
from numtoolkit._program import build
from numtoolkit._program.stages import Stage
from numtoolkit._program.structure import (
    number_in,
)


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    if not np.isnan(sampled.part.actual[sampled.part.failing]).any():
        return
    for total, weights, shifted in exponential_sums(sampled):
        axis, scores = total.axis, shifted.args[0]
        length = scores.shape[axis]
        for tile in (length, *tiles_within(length)):
            last = (length - 1) // tile * tile
            parts = {"first": slice(tile), "last": slice(last, None)}
            tops = {
                w: build.reduce("max", build.sliced(scores, axis, p), axis)
                for w, p in parts.items()
            }
            tops["any"] = build.reduce("min", tile_maxima(scores, axis, tile, lambda m: m), axis)
            for which, top in tops.items():
                place = "a row" if tile == length else f"{which} tile of {tile}"
                detail = f"{'the ' * (place[0] != 'a')}{place} gives NaN if it is masked throughout"
                edits: dict[Stage, Edit] = {weights: lambda s, top=top: s + top * 0}
                yield Change(detail, edits, 1 + (tile < length), total.origin)
    for stage in (s for s in sampled.stages if s.is_map("where") and s in sampled.carries_data):
        for kept, filled in ((1, 2), (2, 1)):
            if number_in(stage.args[filled]) == 0:
                detail = "the mask multiplies by 0, which keeps NaN and makes it of infinity"
                yield at([stage], lambda s, p=kept: s + s.args[p] * 0, detail, 3)


FAULT = ProgramFault(
    "nan_from_mask",
    "wrong",
    "Guard (-inf) - (-inf) and 0 * inf: while the running maximum is -inf, subtract 0 instead.",
    _propose,
    leaves_blanks=True,
)
