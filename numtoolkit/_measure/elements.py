"""Every element's verdict, indexed as the user's tensor is, and where the failing ones lie.

A measure gives NaN where exactly one side is NaN, and infinity for any other non-finite mismatch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box, lengths, slices, whole
from numtoolkit._engine.passes import downloaded, over_verdicts, replay
from numtoolkit._engine.placement import is_diagnosed_on_gpu
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import native
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, Shape, namespace, same_value
from numtoolkit._floats.rounding import Store, spacing, ulp_error
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit._wording import listing

_LONGEST_LISTED = 1 << 22  # an axis longer than this is described by its flat indices alone
MOST_HELD = 1 << 25
_MOST_SURVEYED = 1 << 28
_TILE = 1 << 17
_HOLDERS: "WeakSet[Elements]" = WeakSet()
_LARGEST = np.finfo(np.float64).max
_JUST_OVER = np.nextafter(1.0, 2.0)


@dataclass(frozen=True)
class FailurePattern:
    shape: tuple[int, ...]  # as the user has it
    count: int
    first: int  # flat indices
    last: int
    period: int  # the largest that all failing flat indices agree in; 0 for a single one
    hit: dict[int, np.ndarray]  # for each axis, the coordinates at which something fails

    @property
    def is_solid(self) -> bool:
        """Whether the failing elements fill a run, every n-th place, or whole rows and columns."""
        spaced = (self.last - self.first) // max(self.period, 1) + 1
        # Any failures at all fill their own coordinates on a lone axis.
        hits = [len(hit) for axis, hit in self.hit.items() if self.shape[axis] > 1]
        crossed = math.prod(hits) if len(hits) > 1 else spaced
        return self.count >= 0.9 * min(spaced, crossed)

    def words(self) -> str:
        """Return a clause that completes "the failing elements ..."."""
        if self.count == math.prod(self.shape):
            return "are the whole output"
        places = [
            f"{_coordinates(hit, self.shape[axis])} on axis {axis}"
            for axis, hit in self.hit.items()
            if len(hit) < self.shape[axis] and _has_structure(hit, self.shape[axis], self.count)
        ]
        if self.period > 1 and self.count > 3 and len(self.shape) > 1:
            places.append(f"flat indices {self.first % self.period} modulo {self.period}")
        if self.last - self.first + 1 == self.count > 1 and len(places) != 1:
            places = [f"flat indices {self.first:,} to {self.last:,}"]
        return f"lie only at {listing(places)}" if places else "show no pattern along any axis"


def _has_structure(hit: np.ndarray, size: int, count: int) -> bool:
    """Return whether `count` failures scattered at random would be unlikely to hit just these."""
    return len(hit) <= 3 or _period(hit) > 1 or count >= 4 * len(hit) or hit[-1] - hit[0] < size / 2


def _period(hit: np.ndarray) -> int:
    return int(np.gcd.reduce(np.diff(hit))) if len(hit) > 3 else 0


def _coordinates(hit: np.ndarray, size: int) -> str:
    if len(hit) == 1:
        return f"index {hit[0]:,}"
    if (period := _period(hit)) > 1:
        return f"indices {hit[0] % period} modulo {period} (a period of {period})"
    runs = np.split(hit, np.flatnonzero(np.diff(hit) > 1) + 1)
    if len(runs) > 3 and (period := _period(np.array([run[0] for run in runs]))) > 1:
        residues = np.unique(hit % period)
        if len(residues) <= period // 2:
            return f"{_coordinates(residues, period)} modulo {period} (a period of {period})"
    if len(runs) > 6:
        return f"{len(hit):,} indices from {hit[0]:,} to {hit[-1]:,}"
    spans = [f"{run[0]:,} to {run[-1]:,}" if len(run) > 1 else f"{run[0]:,}" for run in runs]
    return f"indices {listing(spans)}"


def same_axes(own: Shape, users: Shape) -> dict[int, int]:
    """Return the user's axis for each long one of ours; none if they differ but in those of 1."""
    ours, theirs = ([a for a, n in enumerate(shape) if n != 1] for shape in (own, users))
    is_alike = [own[a] for a in ours] == [users[a] for a in theirs]
    return dict(zip(ours, theirs, strict=True)) if is_alike else {}


def find_pattern(problem: Problem, shape: tuple[int, ...]) -> FailurePattern:
    """Return where a problem's failing elements lie in the user's `shape`, from one more pass."""
    seen = {axis: np.zeros(n, bool) for axis, n in enumerate(shape) if n <= _LONGEST_LISTED}
    count, first, last, period = 0, math.prod(shape), 0, 0
    tiles = over_verdicts(problem.reshaped(shape), lambda box, j: (box, np.asarray(j.outside)))
    for box, marks in tiles:
        if not (found := int(np.count_nonzero(marks))):
            continue
        for axis, hits in seen.items():
            hits[slices(box)[axis]] |= marks.any(tuple(a for a in range(marks.ndim) if a != axis))
        flat = marks.ravel()
        ends = np.array([flat.argmax(), flat.tobytes().rindex(1)])
        low, high = boxes.flat_indices(box, ends, shape).tolist()
        # Once the period is 1, only those two can matter.
        for start in range(0, flat.size, _TILE):
            if period != 1:
                failing = boxes.flat_indices(box, start + flat[start:][:_TILE].nonzero()[0], shape)
                period = math.gcd(period, np.gcd.reduce(failing - (first if count else low)))
        count, first, last = count + found, min(first, low), max(last, high)
    hit = {axis: np.flatnonzero(marks) for axis, marks in seen.items()}
    return FailurePattern(shape, count, first, last, period, hit)


@dataclass(frozen=True, eq=False)
class Verdicts:
    """Arrays of the shape of `box`."""

    box: Box
    store: Store
    given: np.ndarray | None  # the test's expected values, in their own dtype
    stored: np.ndarray  # the output, in its own dtype
    reference: np.ndarray
    bound: np.ndarray
    outside: np.ndarray
    known_ulps: np.ndarray | None = None

    @cached_property
    def actual(self) -> np.ndarray:
        return self.stored.astype(self.reference.dtype)

    @cached_property
    def expected(self) -> np.ndarray:
        """What a test compares with: its own values, or else the correctly rounded reference."""
        if self.given is None:
            return np.asarray(self.store.round(self.reference))
        return native(self.given).astype(self.reference.dtype)

    @cached_property
    def ulps(self) -> np.ndarray:
        known = self.known_ulps
        return self.ulps_of(self.actual) if known is None else known.astype(np.float64, copy=False)

    def ulps_of(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(ulp_error(values, self.reference, self.store), np.float64)


Visitor = Callable[[Verdicts], object]


def around(index: tuple[int, ...]) -> tuple[range, ...]:
    return tuple(range(i, i + 1) for i in index)


def in_parts(box: Box, work: Callable[[Box], object], size: int = _TILE) -> None:
    """Cut `box` up, and work on the parts in several threads."""
    list(in_order(work, boxes.pieces(box, size), host_workers()))


class Elements:
    """Verdicts are computed afresh on each visit, unless they are `held`. A scalar has rank 1."""

    def __init__(self, errors: Comparison, expected: Array | None = None) -> None:
        self.errors, problem = errors, errors._problem
        self.shape, self.has_budget = errors.shape or (1,), not problem.is_comparison
        self._expected = None if expected is None else np.asarray(expected).reshape(self.shape)
        self._held: Verdicts | None = None
        self.long_axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        axes = same_axes(problem.shape, self.shape).items()
        self.row_axes = [user for own, user in axes if problem.rows and own in problem.rows.axes]

    @cached_property
    def problem(self) -> Problem:
        """On the host, and in the user's shape."""
        return downloaded(self.errors._problem).reshaped(self.shape)

    @cached_property
    def actual(self) -> np.ndarray:
        return native(self.problem.inputs[ACTUAL]).reshape(self.shape)

    @property
    def is_small(self) -> bool:
        """Whether something may be kept for every element."""
        return self.errors.size <= MOST_HELD

    def visit(self, *visitors: Visitor, box: Box | None = None) -> None:
        """Give every tile to each visitor, in one pass. They are called from several threads."""
        box = box or whole(self.shape)

        def offer(part: Box, *verdicts: np.ndarray) -> None:
            tile = self._tile(part, *verdicts)
            for visitor in visitors:
                visitor(tile)

        def compute(part: Box, judged: Judged) -> None:
            bound = np.broadcast_to(0.0 if judged.bound is None else judged.bound, lengths(part))
            offer(part, judged.reference, bound, judged.outside, judged.ulps)

        if held := self._held:
            arrays = held.reference, held.bound, held.outside
            in_parts(box, lambda part: offer(part, *(array[slices(part)] for array in arrays)))
        else:
            list(over_verdicts(self.problem, compute, box))

    def _tile(self, box: Box, *verdicts: np.ndarray) -> Verdicts:
        given = None if self._expected is None else self._expected[slices(box)]
        return Verdicts(box, self.problem.store, given, self.actual[slices(box)], *verdicts)

    def survey(self, *visitors: Visitor) -> None:
        """Visit everything, on the GPU if it is there. The visitors must run under JAX too."""
        problem, box = self.errors._problem, whole(self.shape)

        def offer(judged: Judged) -> None:
            bound = 0 * judged.outside if judged.bound is None else judged.bound
            fields = judged.actual, judged.reference, bound, judged.outside, judged.ulps
            tile = Verdicts(box, problem.store, None, *(x.reshape(self.shape) for x in fields))
            for visitor in visitors:
                visitor(tile)

        is_one_tile = all(n.size <= _MOST_SURVEYED and n.kind != "contract" for n in problem.nodes)
        if self._expected is None and is_one_tile and is_diagnosed_on_gpu(problem):
            from numtoolkit._engine.gpu.verdicts import survey_on_device

            if survey_on_device(problem, offer):
                return
        self.visit(*visitors)

    def at(self, box: Box) -> Verdicts:
        """Return a box as one tile."""
        arrays = [np.empty(lengths(box), kind) for kind in (self.problem.carrier, float, bool)]

        def keep(tile: Verdicts) -> None:
            for array, part in zip(arrays, (tile.reference, tile.bound, tile.outside), strict=True):
                array[slices(tile.box, box)] = part

        self.visit(keep, box=box)
        return self._tile(box, *arrays)

    def held(self) -> "Elements":
        """Keep the verdicts in memory, if they are few enough: 17 bytes an element, or 25.

        A notebook never frees a widget, so earlier holders go back to computing when room is short.
        """
        if self.is_small:
            if sum(holder.errors.size for holder in (self, *_HOLDERS)) > MOST_HELD:
                while _HOLDERS:
                    _HOLDERS.pop()._held = None
            self._held = self.at(whole(self.shape))
            _HOLDERS.add(self)
        return self


@dataclass(frozen=True)
class Measure:
    label: str
    of: Callable[[Verdicts], np.ndarray]
    is_signed: bool = False
    harmless: float | None = None  # the size up to which there is nothing to see


def _marked(values: Array, tile: Verdicts) -> Array:
    """Return `values`, with the marks of the elements where either side is not finite."""
    xp = namespace(values)
    finite = xp.isfinite(tile.actual) & xp.isfinite(tile.reference)
    values = xp.clip(values, -_LARGEST, _LARGEST).astype(np.float64, copy=False)
    if xp is np and finite.all():
        return values
    is_nan = (xp.isnan(tile.actual) | xp.isnan(tile.reference)) & (tile.ulps != 0)
    return xp.where(finite, values, xp.where(is_nan, np.nan, tile.ulps))


def _absolute(tile: Verdicts) -> Array:
    return abs(_marked(tile.actual - tile.reference, tile))


def _relative(tile: Verdicts) -> Array:
    # Against a reference of zero, the smallest step of the format stands in.
    scale = namespace(tile.reference).where(tile.reference == 0, _spacing(tile), tile.reference)
    return abs(_marked((tile.actual - tile.reference) / scale, tile))


def _spacing(tile: Verdicts) -> Array:
    return spacing(tile.reference, tile.store.format)


def budget_in_ulps(tile: Verdicts) -> Array:
    """Return the error allowed: the bound on the arithmetic, and the last rounding."""
    last_rounding = 0.5 if tile.store.rounding_mode.startswith("nearest") else 1.0
    return (tile.bound / _spacing(tile) + last_rounding).astype(np.float64, copy=False)


def _over_budget(tile: Verdicts) -> Array:
    # The verdict rounds both ends of the budget, so near 1 it overrules this ratio.
    xp, ratio = namespace(tile.ulps), abs(_marked(tile.ulps / budget_in_ulps(tile), tile))
    return xp.where(tile.outside, xp.maximum(ratio, _JUST_OVER), xp.fmin(ratio, 1))


def over_tolerance(rtol: float, atol: float) -> Measure:
    """Return what is above 1 where |actual - expected| > atol + rtol |expected|. NaNs are equal."""

    def of(tile: Verdicts) -> np.ndarray:
        actual, expected = tile.actual, tile.expected
        error = np.abs(actual - expected)
        ratio = np.fmin(error / (atol + rtol * np.abs(expected)), _LARGEST)
        ratio = np.where(np.isfinite(error), ratio, error)
        return np.where(same_value(actual, expected), 0.0, ratio).astype(np.float64, copy=False)

    return Measure("error ÷ tolerance", of, harmless=1.0)


ULPS = Measure("error (ULP)", lambda tile: _marked(tile.ulps, tile), True, 0.5)
MEASURES = {
    "ulps": ULPS,
    "absolute": Measure("absolute error", _absolute),
    "relative": Measure("relative error", _relative),
    "budget": Measure("error ÷ budget", _over_budget, harmless=1.0),
    "residual": Measure("left after replay (ULP)", ULPS.of, True, 0.5),
}


def telling(errors: Comparison) -> Measure:
    """Return the measure in which a fault shows best.

    A long graph's sums cancel, so even a correct kernel is many ULPs off wherever they give little.
    """
    problem = errors._problem
    may_cancel = not (problem.is_bounded or problem.store.format.is_integer)
    return MEASURES["budget"] if may_cancel else ULPS


def after_replay(finding: Investigation) -> Elements:
    """Return the output against that of the finding's model, which it must have."""
    assert finding._model is not None
    output, shape = Elements(finding.comparison), finding.comparison.shape
    modelled = replay(finding._model.on_host).view(output.problem.store.format.dtype)
    return Elements(compare_tensors(output.actual.reshape(shape), modelled.reshape(shape)))
