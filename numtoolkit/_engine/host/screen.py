"""The screen in NumPy tiles."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.evaluation import HOST, Evaluator, Host, Tile
from numtoolkit._engine.host import threaded
from numtoolkit._engine.host.tile_errors import TileErrors, is_sparse, picker, picking, sum_of
from numtoolkit._engine.passes import sweep
from numtoolkit._engine.plans import Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.screening import (
    LEANING,
    Bias,
    Screening,
    most_doubtful_rows,
    nearest_allowed,
    screened,
    takes_lower_bound,
)
from numtoolkit._engine.verdicts import judge
from numtoolkit._floats.arrays import Array, Shape, same_value
from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._floats.store import Store
from numtoolkit._interpreters.interpreter import Estimate, Interpreter
from numtoolkit._interpreters.lazy_bound import GUARD, STEEP, LowerBound, Pending, resolved

_LEAST = -(1 << 31)


class _Findings(NamedTuple):
    doubtful: np.ndarray  # flat indices
    lean: Array  # of each row, which may go on in the next tile
    bias: Bias  # less the rows


def soonest_host(tile: int) -> Host:
    """Return the host for a short pass: on PyTorch's threads, with larger tiles, if it has any."""
    return Host(Room(tile, 1 << 21), is_threaded=True) if threaded.has_threads() else HOST


def screen_on_host(problem: Problem, by_row: bool) -> Screening | None:
    """Return None if the first row has no budget. `by_row` counts the leans."""
    problem = problem.on_host
    output, frame, store = problem.actual, problem.rows, problem.store
    assert output is not None
    assert frame is not None
    budget, axes = problem.budget(lower=takes_lower_bound(problem)), frame.axes if by_row else None
    rows, most, bias = np.zeros(0, np.intp), most_doubtful_rows(problem), Bias()

    def visit(tile: Tile) -> tuple[list[boxes.Span], _Findings]:
        (estimate,), stored, (box,) = tile.results(), tile.stored(output), tile.parts
        if not problem.rounds_plainly:
            found = _any_tile(problem, estimate, stored, axes)
        elif (places := _few_misrounded(store.format, stored, estimate.value)) is not None:
            found = _sparse_tile(store, estimate, stored, places, axes)
        else:
            found = _plain_tile(store, budget, estimate, stored, axes)
        if found.doubtful.size and rows.size <= most and box:
            index = np.unravel_index(found.doubtful, stored.shape)
            placed = [at + span[0] for at, span in zip(index, box, strict=True)]
            flat = np.ravel_multi_index(placed, frame.reduced_shape, mode="clip")
            found = found._replace(doubtful=np.unique(flat))
        return [box[axis] for axis in frame.kept_axes], found

    is_large = math.prod(frame.shape) >= threaded.LARGE
    visited = sweep(problem, budget, visit, backend=soonest_host(1 << 20) if is_large else HOST)
    for _, panel in itertools.groupby(visited, lambda pair: pair[0]):
        lean: Array = 0
        for _, tile in panel:
            if tile.doubtful.size and rows.size <= most:
                rows = np.union1d(rows, tile.doubtful)
            bias += tile.bias
            lean = lean + tile.lean
        if leaning := np.count_nonzero(lean):
            bias += Bias(int(leaning), int(2 * np.count_nonzero(lean > 0) - leaning))
    return Screening(rows, bias, rows.size <= most) if first_row_is_judged(problem) else None


def _by_row(lean: np.ndarray, axes: Shape | None) -> Array:
    return 0 if axes is None else (lean.sum(axes, np.int32) if axes else lean).ravel()


def _any_tile(
    problem: Problem, estimate: Pending | Estimate, stored: np.ndarray, axes: Shape | None
) -> _Findings:
    value, bound, also = resolved(estimate)
    if bound is not None and takes_lower_bound(problem):
        bound = GUARD * bound
    doubtful, lean, ulps = screened(judge(problem, Estimate(value, bound, also), stored))
    sums = Bias(0, 0, float(abs(ulps).sum()), float(ulps.sum()))
    return _Findings(np.flatnonzero(doubtful), _by_row(lean, axes), sums)


def _few_misrounded(fmt: Format, stored: np.ndarray, value: np.ndarray) -> np.ndarray | None:
    """Flat places that cover all the elements that are not correctly rounded, if they are few.

    Every other is less than half an ULP from its value, counted in float32 numbers.
    """
    if fmt is FLOAT32 or not stored.shape:
        return None
    half = 1 << (FLOAT32.precision - fmt.precision - 1)
    apart = stored.astype(np.float32, order="C").view(np.int32)
    apart -= value.astype(np.float32).view(np.int32)
    apart += _LEAST + half - 1  # which wraps, so that one comparison looks both ways
    far = apart.ravel() >= _LEAST + 2 * half - 1
    return far.nonzero()[0] if is_sparse(far) else None


def _sparse_tile(
    store: Store,
    estimate: Pending | Estimate,
    stored: np.ndarray,
    places: np.ndarray,
    axes: Shape | None,
) -> _Findings:
    if not places.size:
        return _Findings(places, 0, Bias())
    pick = picker(places, stored.shape)
    actual, picked = pick(stored).astype(np.float64), resolved(estimate, pick)
    ulps = (actual - picked.value) / spacing(picked.value, store.format)
    ulps[~np.isfinite(ulps)] = 0
    size = abs(ulps)
    lean: Array = 0
    if axes is not None:
        rows = [1 if axis in axes else length for axis, length in enumerate(stored.shape)]
        numbers = np.arange(math.prod(rows)).reshape(rows)
        outward = np.sign(ulps) * np.copysign(size > LEANING, picked.value)
        lean = np.bincount(pick(numbers), outward, numbers.size)
    sums = Bias(0, 0, float(size.sum()), float(ulps.sum()))
    return _Findings(places[_in_doubt(store, actual, picked)], lean, sums)


def _plain_tile(
    store: Store,
    budget: Interpreter[Any],
    estimate: Pending | Estimate,
    stored: np.ndarray,
    axes: Shape | None,
) -> _Findings:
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
    bias, lean = Bias(0, 0, sum_of(share) / ulp, signed / ulp), 0
    if axes is not None:
        leans = share > LEANING * ulp
        outward = leans & (np.signbit(errors.error) == np.signbit(errors.reference))
        lean = _by_row((2 * outward.view(np.int8) - leans.view(np.int8)).reshape(shape), axes)

    rough = [budget.rough_bound] if isinstance(budget, LowerBound) else []
    for bound_of in (*rough, lambda result: resolved(result).bound):
        if not is_sparse(unsettled) and (bound := bound_of(estimate)) is not None:
            size = np.multiply(np.abs(errors.error, out=share), 1 / GUARD, out=share)
            unsettled &= ~(size.reshape(shape) < bound).ravel()
    if not unsettled.any():
        return _Findings(np.zeros(0, np.intp), lean, bias)
    places, pick = picking(unsettled, shape)
    doubtful = _in_doubt(store, errors.at(places)[0], resolved(estimate, pick))
    found = np.flatnonzero(doubtful & unsettled[places])
    return _Findings(found if isinstance(places, slice) else places[found], lean, bias)


def _in_doubt(store: Store, actual: np.ndarray, lower: Estimate) -> np.ndarray:
    sure = store.matches(actual, nearest_allowed(actual, lower.value, lower.bound))
    for other in lower.also:
        sure |= store.matches(actual, other)
    return np.asarray(~sure)


def first_row_is_judged(problem: Problem) -> bool:
    """A lower bound cannot show that a budget is finite, and without one nothing is proved."""
    steep = (
        n for n in problem.nodes if n.op == "prod" or (n.op in STEEP and not n.args[-1].is_stored)
    )
    if takes_lower_bound(problem) and not any(steep):
        return True
    row = boxes.whole([1] * len(problem.shape))
    value, bound, _ = Evaluator(problem.inputs, problem.but(outlook="likely").budget())(
        problem.root, row
    )
    return bound is None or bool(((bound < np.inf) | ~np.isfinite(value)).any())
