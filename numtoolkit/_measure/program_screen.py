"""Whether a function's outputs are sure to pass, with no level found and nothing kept whole.

Each level's budget includes those before it. So `outputs.py` passes an output at some level if it
is inside the widest, no row of it is ruined, and the widest is not too wide to reject zeros.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.programs.choices import with_our_choices
from numtoolkit._engine.programs.grid import Tile
from numtoolkit._engine.programs.problem import ProgramProblem, bound_of
from numtoolkit._engine.programs.sweep import Sweep
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._floats.store import Store
from numtoolkit._graph.nodes import walk
from numtoolkit._graph.products import operand_format, scaled_products
from numtoolkit._interpreters.floor import GUARD
from numtoolkit._interpreters.variance import Level, Spread, Variances
from numtoolkit._interpreters.variance_floor import VarianceFloor
from numtoolkit._measure.plausibility import FEW_TELLING, RUINED

# A row cannot be ruined if each squared error is within half of `RUINED`² times the sum of its
# value's square and the typical one.
_UNRUINED = GUARD * RUINED**2 / 2
_TELLING = 0.92  # the share of a tile at which an ordinary budget rejects zeros
_TRIAL = 3  # tiles, on which a floor must show that it is of use


class _Tally(NamedTuple):
    doubtful: Array  # elements that may be outside the budget, or are not finite
    zeros: Array  # elements whose true value is zero
    telling: Array  # those at which the budget is sure to reject a zero
    squares: Array  # the sum of the values' squares
    excess: Array  # the largest squared error, less what its own value excuses


def surely_passes(problem: ProgramProblem) -> bool:
    """If so, a check would pass and name no cause. If not, it still may."""
    types = (operand_format(s) for s in problem.program.nodes if s.kind == "contract")
    if (
        any(fmt and fmt.dtype.itemsize == 1 for fmt in types)  # a replay may name a cause
        or problem.working is FLOAT64  # and so no finer than our own sums
        or problem.printed_inputs
        or problem.printed_outputs
        or not all(tensor.size for tensor in problem.actual.values())
    ):
        return False
    problem = with_our_choices(problem if problem.is_on_gpu else problem.on_host)
    return all(map(_passes, _sweeps(problem)))


def _sweeps(problem: ProgramProblem) -> Iterator[Sweep]:
    """One for all the outputs, if their tiles fit and one arithmetic gives each its own budget."""
    sweep_of = partial(Sweep, problem, tally=_tally, width=len(_Tally._fields))
    joint = sweep_of(list(problem.actual))
    each = {root: walk([root]) for root in map(problem.node_of, joint.outputs)}
    scaled = scaled_products(walk(each))
    is_alike = len({problem.levels(root)[-1] for root in each}) == 1 and all(
        scaled.intersection(nodes) == scaled_products(nodes) for nodes in each.values()
    )
    if len(joint.outputs) == 1 or (is_alike and {tile.fits for tile in joint.tiles} == {True}):
        yield joint
    else:
        yield from (sweep_of([output]) for output in joint.outputs)


def _passes(sweep: Sweep) -> bool:
    """Some tiles get the whole budget, to show that it is narrow. A floor will do for the rest."""
    problem = sweep.problem
    levels = sorted({level for n in sweep.outputs for level in problem.levels(problem.node_of(n))})
    sizes = np.array([problem.actual[output].size for output in sweep.outputs])
    pending, tallies = sweep.tiles, np.zeros((0, len(sizes), sweep.width))

    def settle(tiles: Sequence[Tile], kind: type[Variances], level: Level) -> list[Tile]:
        """Those that stay in doubt."""
        nonlocal tallies
        if not tiles:
            return []
        found = sweep.over(tiles, kind, level)
        is_sure = ~_Tally(*found.T).doubtful.any(0)
        tallies = np.concatenate([tallies, found[is_sure]])
        return [tile for tile, sure in zip(tiles, is_sure, strict=True) if not sure]

    def shortfall() -> float:
        """The share of an output that has yet to reject zeros."""
        total = _Tally(*tallies.sum(0).T)
        return float(((FEW_TELLING * (sizes - total.zeros) + 0.5 - total.telling) / sizes).max())

    while (share := shortfall()) > 0:
        count = math.ceil(share / _TELLING * len(sweep.tiles))
        if not pending or settle(pending[:count], Variances, levels[-1]):
            return False
        pending = pending[count:]
    for level in levels[1:]:
        doubtful, rest = settle(pending[:_TRIAL], VarianceFloor, level), pending[_TRIAL:]
        if len(doubtful) < _TRIAL:
            rest = settle(rest, VarianceFloor, level)
        pending = doubtful + rest
    if settle(pending, Variances, levels[-1]):
        return False
    typical = _Tally(*tallies.sum(0).T).squares / sizes
    return bool((_Tally(*tallies.max(0).T).excess <= _UNRUINED * typical).all())


def _tally(fmt: Format, actual: Array, truth: Spread) -> Array:
    xp, value, bound = namespace(actual), truth.value, bound_of(truth, fmt)
    store = Store(fmt, "toward_zero" if fmt.is_integer else "nearest_even")
    reach, size, square = GUARD * bound, abs(value), value * value
    error = (actual - value) ** 2
    is_inside = store.round(xp.clip(actual, value - reach, value + reach)) == actual
    # Twice the bound, since errors that are shared may partly cancel at the widest level.
    is_telling = size > 2 * bound + fmt.smallest_subnormal
    if (is_unjudged := store.has_no_answer(value, 2 * bound)) is not None:
        is_telling &= ~is_unjudged
    tally = _Tally(
        xp.count_nonzero(~(is_inside & (error + square + bound < np.inf))),
        xp.count_nonzero(value == 0),
        xp.count_nonzero(is_telling),
        xp.minimum(square, actual * actual).sum(),
        (error - _UNRUINED * square).max(),
    )
    return xp.asarray(tally, float)
