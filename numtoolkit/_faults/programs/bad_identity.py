"""A maximum starts from a finite number, or padding holds the wrong value."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program import build, composites
from numtoolkit._program.stages import Stage, apply, broadcast, walk
from numtoolkit._program.structure import (
    number_in,
)

_FLOORS = (0.0, -1e4, -5e4, -65504.0, -1e5, -1e6, -1e9)
_UNDERFLOW = (-87.0, -104.0)  # exponents between which a float32 `exp` may or may not be zero
_PADDINGS = {"edge": "the edge's values", "reflect": "a mirror image", "wrap": "the other end"}


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for group in sampled.sites(lambda s: s.kind == "reduce" and s.step in ("max", "min")):
        detail = f"{formula(group[0])} starts from 0"
        yield at(group, lambda s: apply(f"{s.step}imum", s, 0), detail, 2)
    yield from _floors(sampled)
    for group in sampled.sites(_is_padded):
        fills = {number_in(arg) for stage in group for arg in stage.args} - {None}
        for mode, words in _PADDINGS.items():
            yield at(group, partial(_padded_as, mode), f"the padding holds {words}", 3)
        if fills != {0}:
            yield at(group, _padded_with_zeros, "the padding holds 0", 2)


def _floors(sampled: SampledOutput) -> Iterator[Change]:
    for total, weights, shifted in exponential_sums(sampled):
        top, scores = shifted.args[1], walk([shifted.args[0]])
        factors = (number_in(arg) for s in scores if s.is_map("mul") for arg in s.args)
        scales = {1.0, *(factor for factor in factors if factor and factor > 0)}
        lowest = sampled.value(top).min(initial=math.inf)
        for floor, scale, edge in itertools.product(_FLOORS, scales, _UNDERFLOW):
            if lowest < (limit := floor * scale + edge):
                detail = f"the running maximum starts at {floor:g}, so lower rows underflow"
                is_lost = top < limit
                zeros: dict[Stage, Edit] = {
                    weights: lambda s, lost=is_lost: apply("where", lost, 0, s),
                    total: composites.nonzero,
                }
                yield Change(detail, zeros, 3, total.origin)
                yield Change(detail, {weights: zeros[weights]}, 3, total.origin)
                nans: Edit = lambda s, lost=is_lost: apply("where", lost, math.nan, s)  # noqa: E731
                yield Change(detail, {weights: nans}, 3, total.origin)


def _is_padded(stage: Stage) -> bool:
    is_data = [number_in(arg) is None for arg in stage.args]
    return stage.kind == "concatenate" and sum(is_data) == 1


def _padded_as(mode: str, stage: Stage) -> Stage:
    lengths = [arg.shape[stage.axis] for arg in stage.args]
    place = [number_in(arg) for arg in stage.args].index(None)
    ends = sum(lengths[:place]), sum(lengths[place + 1 :])
    order = np.pad(np.arange(lengths[place]), ends, mode)  # type: ignore[call-overload]
    return build.take(stage.args[place], order, stage.axis)


def _padded_with_zeros(stage: Stage) -> Stage:
    return stage.but(
        args=tuple(a if number_in(a) is None else broadcast(0, a.shape) for a in stage.args)
    )


FAULT = ProgramFault(
    "bad_identity",
    "wrong",
    "Start and pad with what changes nothing: -inf for a maximum, and 0 for a sum.",
    _propose,
    leaves_blanks=True,
)
