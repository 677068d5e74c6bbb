"""The screen in NumPy tiles. Cheap tests settle most elements, and only the rest are judged."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.evaluation import HOST, Backend, Evaluator, Tile
from numtoolkit._engine.host import threaded
from numtoolkit._engine.host.summary import Errors, Picker, is_sparse, sum_of
from numtoolkit._engine.passes import sweep
from numtoolkit._engine.plans import Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import LEANING, Bias, Screening, screened, takes_lower_bound
from numtoolkit._floats.arrays import Array, Shape, same_value
from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._interpreters.lazy_bound import GUARD, STEEP, LowerBound, Pending, resolved
from numtoolkit._interpreters.values import Estimate

_MOST_REJUDGED = 1 << 22  # elements of doubtful rows; beyond that a full check is as quick
_LEAST = -(1 << 31)


class _Findings(NamedTuple):
    doubtful: np.ndarray = np.zeros(0, np.intp)  # flat indices
    lean: Array = 0  # of each row, which may go on in the next tile
    bias: Bias = Bias()  # less the rows


def soonest_host(tile: int) -> Backend:
    """Return the host for a short pass: on PyTorch's threads, with larger tiles, if it has any."""
    return Backend(Room(tile, 1 << 21), is_threaded=True) if threaded.has_threads() else HOST


def screen_on_host(problem: Problem, by_row: bool) -> Screening | None:
    """Return None if the first row has no budget. `by_row` counts the leans."""
    problem, frame = problem.on_host, problem.frame
    budget, axes = problem.budget(lower=takes_lower_bound(problem)), frame.axes if by_row else None
    rows, most, bias = np.zeros(0, np.intp), _MOST_REJUDGED // max(frame.length, 1), Bias()
    backend = soonest_host(1 << 20) if math.prod(frame.shape) >= threaded.LARGE else HOST
    tiles = sweep(problem, budget, lambda tile: _screen(problem, tile, axes), backend=backend)
    for _, panel in itertools.groupby(tiles, lambda pair: [pair[0][a] for a in frame.kept_axes]):
        lean: Array = 0
        for box, found in panel:
            if found.doubtful.size and rows.size <= most:
                doubtful = boxes.flat_indices(box, found.doubtful, frame.reduced_shape)
                rows = np.union1d(rows, doubtful)
            bias, lean = bias + found.bias, lean + found.lean
        if leaning := np.count_nonzero(lean):
            bias += Bias(int(leaning), int(2 * np.count_nonzero(lean > 0) - leaning))
    return Screening(rows, bias, rows.size <= most) if first_row_is_judged(problem) else None


def _screen(problem: Problem, tile: Tile, axes: Shape | None) -> _Findings:
    (lower,), stored, fmt = tile.results(), tile.stored(problem.output), problem.store.format
    if not problem.rounds_plainly:
        return _judged(problem, lower, stored, Picker(stored.shape), axes)
    if fmt is not FLOAT32:
        pick = Picker(stored.shape, _may_be_misrounded(fmt, stored, lower.value))
        if pick.is_sparse:
            return _judged(problem, lower, stored, pick, axes)
    errors, budget = Errors(fmt, stored, lower.value, rough=True), tile.evaluator.interpreter
    unsettled, lean, bias = _in_bulk(errors, axes)
    rough = [budget.rough_bound] if isinstance(budget, LowerBound) else []
    for bound_of in (*rough, lambda result: resolved(result).bound):
        if not is_sparse(unsettled) and (bound := bound_of(lower)) is not None:
            size = np.multiply(np.abs(errors.error, out=errors.share), 1 / GUARD, out=errors.share)
            unsettled &= ~(size.reshape(stored.shape) < bound).ravel()
    left = _judged(problem, lower, stored, Picker(stored.shape, unsettled), None)
    return _Findings(left.doubtful, lean, bias)


def _judged(
    problem: Problem, lower: Pending | Estimate, stored: Array, pick: Picker, axes: Shape | None
) -> _Findings:
    """Return the findings of the picked elements, each under the whole of the screen's budget."""
    if not (actual := pick(stored)).size:
        return _Findings()
    doubtful, lean, ulps = screened(problem, resolved(lower, pick), actual)
    if pick.is_sparse and axes is not None:
        rows = [1 if axis in axes else length for axis, length in enumerate(stored.shape)]
        numbers = np.arange(math.prod(rows)).reshape(rows)
        lean = np.bincount(pick(numbers), lean, numbers.size)
    else:
        lean = _by_row(lean, stored.shape, axes)
    places = pick.places[doubtful] if pick.is_sparse else np.flatnonzero(doubtful)
    return _Findings(places, lean, Bias(0, 0, float(abs(ulps).sum()), float(ulps.sum())))


def _by_row(lean: np.ndarray, shape: Shape, axes: Shape | None) -> Array:
    return (
        0 if axes is None else (lean.reshape(shape).sum(axes, np.int32) if axes else lean).ravel()
    )


def _may_be_misrounded(fmt: Format, stored: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return a flat mask. Every other element is less than half an ULP off, counted in float32."""
    half = 1 << (FLOAT32.precision - fmt.precision - 1)
    apart = stored.astype(np.float32, order="C").view(np.int32)
    apart -= value.astype(np.float32).view(np.int32)
    apart += _LEAST + half - 1  # which wraps, so that one comparison looks both ways
    return apart.ravel() >= _LEAST + 2 * half - 1


def _in_bulk(errors: Errors, axes: Shape | None) -> tuple[np.ndarray, Array, Bias]:
    """Return where an error may reach half an ULP, each row's lean, and the sums."""
    share, ulp = errors.share, errors.fmt.epsilon
    if math.isfinite(signed := sum_of(share)):
        unsettled = np.abs(share, out=share) >= ulp / 2
    else:
        is_finite = np.isfinite(share)
        share[~is_finite] = 0
        signed = sum_of(share)
        unsettled = np.where(is_finite, np.abs(share, out=share) >= ulp / 2, True)
        unsettled &= ~same_value(*errors.at(slice(None)))
    bias = Bias(0, 0, sum_of(share) / ulp, signed / ulp)
    if axes is None:
        return unsettled, 0, bias
    leans = share > LEANING * ulp
    outward = leans & (np.signbit(errors.error) == np.signbit(errors.reference))
    lean = 2 * outward.view(np.int8) - leans.view(np.int8)
    return unsettled, _by_row(lean, errors.shape, axes), bias


def first_row_is_judged(problem: Problem) -> bool:
    """A lower bound cannot show that a budget is finite, and without one nothing is proved."""
    steep = (
        n for n in problem.nodes if n.op == "prod" or (n.op in STEEP and not n.args[-1].is_stored)
    )
    if takes_lower_bound(problem) and not any(steep):
        return True
    evaluator = Evaluator(problem.inputs, problem.but(outlook="likely").budget())
    value, bound, _ = evaluator(problem.root, boxes.whole([1] * len(problem.shape)))
    return bound is None or bool(((bound < np.inf) | ~np.isfinite(value)).any())
