"""The screen in NumPy tiles."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from numtoolkit._arithmetic.budget import Budget, Estimate
from numtoolkit._arithmetic.deferred import Pending, resolved
from numtoolkit._arithmetic.floor import GUARD, Floor
from numtoolkit._engine.host.tile_errors import TileErrors, is_sparse, picking, sum_of
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.screening import (
    LEANING,
    Bias,
    Screening,
    most_doubtful_rows,
    nearest_allowed,
    screened,
    takes_floor,
)
from numtoolkit._engine.sources import Box, read
from numtoolkit._engine.tiles import Tiling, flat_indices
from numtoolkit._engine.verdicts import judge, rounds_plainly
from numtoolkit._floats.arrays import Array, same_value
from numtoolkit._floats.store import Store


class _Tile(NamedTuple):
    doubtful: np.ndarray  # flat indices
    lean: np.ndarray | None  # flat
    bias: Bias  # less the rows, which may go on in the next tile


def screen_on_host(problem: Problem, by_row: bool) -> Screening | None:
    """None if the first row has no budget. `by_row` counts the leans."""
    problem = problem.on_host().but(outlook="typical")
    output, budget, axes = problem.actual, problem.budget(), problem.axes
    assert output is not None
    if takes_floor(problem):
        budget = Floor.of(budget)

    rows, most, bias = np.zeros(0, np.intp), most_doubtful_rows(problem), Bias()

    def visit(box: Box, estimate: Pending | Estimate) -> tuple[list[slice], _Tile]:
        stored = read(output, box)
        if rounds_plainly(problem):
            doubtful, lean, bias = _plain_tile(problem.store, budget, estimate, stored, by_row)
        else:
            doubtful, lean, bias = _any_tile(problem, estimate, stored)
        if doubtful.size and rows.size <= most:
            doubtful = np.unique(problem.rows_of(flat_indices(box, doubtful, problem.output_shape)))
        if by_row and lean is not None:
            lean = lean.reshape(stored.shape).sum(axes, np.int32) if axes else lean
        return [box[axis] for axis in problem.kept_axes], _Tile(doubtful, lean, bias)

    visited = Tiling.of(problem).estimates(visit, budget)
    for _, panel in itertools.groupby(visited, lambda pair: pair[0]):
        lean: Array = 0
        for _, tile in panel:
            if tile.doubtful.size and rows.size <= most:
                rows = np.union1d(rows, tile.doubtful)
            bias += tile.bias
            lean = lean + tile.lean if by_row else 0
        leaning = np.count_nonzero(lean)
        bias += Bias(int(leaning), int(2 * np.count_nonzero(lean > 0) - leaning))
    return Screening(rows, bias, rows.size <= most) if _first_row_is_judged(problem) else None


def _any_tile(problem: Problem, estimate: Pending | Estimate, stored: np.ndarray) -> _Tile:
    value, bound, also = resolved(estimate)
    if bound is not None and takes_floor(problem):
        bound = GUARD * bound
    doubtful, lean, ulps = screened(judge(problem, Estimate(value, bound, also), stored))
    sums = Bias(0, 0, float(abs(ulps).sum()), float(ulps.sum()))
    return _Tile(np.flatnonzero(doubtful), np.ravel(lean), sums)


def _plain_tile(
    store: Store, budget: Budget, estimate: Pending | Estimate, stored: np.ndarray, by_row: bool
) -> _Tile:
    """Most elements are settled by half an ULP or by a rough bound, and few need the whole one."""
    ulp, shape = store.format.epsilon, stored.shape
    errors = TileErrors.of(store.format, stored, estimate.value, rough=True)
    share = errors.share
    if math.isfinite(signed := sum_of(share)):
        unsettled = np.abs(share, out=share) >= ulp / 2
    else:
        is_finite = np.isfinite(share)
        share[~is_finite] = 0
        signed = sum_of(share)
        unsettled = np.where(is_finite, np.abs(share, out=share) >= ulp / 2, True)
        unsettled &= ~same_value(*errors.at(slice(None)))
    bias = Bias(0, 0, sum_of(share) / ulp, signed / ulp)
    lean = None
    if by_row:
        leans = share > LEANING * ulp
        outward = leans & (np.signbit(errors.error) == np.signbit(errors.reference))
        lean = 2 * outward.view(np.int8) - leans.view(np.int8)

    rough = [budget.rough_bound] if isinstance(budget, Floor) else []
    for bound_of in (*rough, lambda result: resolved(result).bound):
        if not is_sparse(unsettled) and (bound := bound_of(estimate)) is not None:
            size = np.multiply(np.abs(errors.error, out=share), 1 / GUARD, out=share)
            unsettled &= ~(size.reshape(shape) < bound).ravel()
    if not unsettled.any():
        return _Tile(np.zeros(0, np.intp), lean, bias)
    places, pick = picking(unsettled, shape)
    _, bound, also = resolved(estimate, pick)
    (actual, value), doubtful = errors.at(places), unsettled[places]
    for answer in (nearest_allowed(actual, value, bound), *also):
        doubtful &= ~store.matches(actual, answer)
    found = np.flatnonzero(doubtful)
    return _Tile(found if isinstance(places, slice) else places[found], lean, bias)


def _first_row_is_judged(problem: Problem) -> bool:
    """A floor cannot show that a budget is finite, and an output with none is inconclusive."""
    row = problem.within(tuple(slice(0, 1) for _ in problem.shape)).but(outlook="likely")
    return any(Tiling.of(row).estimates(lambda _, estimate: bool(estimate.bounds_any)))
