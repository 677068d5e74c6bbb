"""Every element's verdict, a tile at a time and indexed as the user's tensor is, and its error.

A measure gives NaN where exactly one side is NaN, and infinity for any other non-finite mismatch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import numpy as np

from numtoolkit._engine import boxes, plans
from numtoolkit._engine.boxes import Box, lengths, slices, whole
from numtoolkit._engine.passes import downloaded, over_verdicts, replay
from numtoolkit._engine.placement import is_diagnosed_on_gpu
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import native
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, namespace, same_value
from numtoolkit._floats.rounding import spacing
from numtoolkit._floats.store import Store
from numtoolkit._floats.ulps import ulp_error
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._measure.pattern import same_axes
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

MOST_HELD = 1 << 25
_MOST_SURVEYED = 1 << 28
_TILE = 1 << 17
_HOLDERS: "WeakSet[Elements]" = WeakSet()
_LARGEST = np.finfo(np.float64).max
_JUST_OVER = np.nextafter(1.0, 2.0)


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
    steps = lengths(boxes.around(lengths(box), [0] * len(box), size))
    counts = [-(-len(span) // max(step, 1)) for span, step in zip(box, steps, strict=True)]
    list(in_order(work, (part for (part,) in plans.tiles_of([box], counts)), host_workers()))


class Elements:
    """Verdicts are computed afresh on each visit, unless they are `held`. A scalar has rank 1."""

    def __init__(self, errors: Comparison, expected: Array | None = None) -> None:
        self.errors, problem = errors, errors._problem
        self.shape, self.has_budget = errors.shape or (1,), not problem.is_comparison
        self._expected = None if expected is None else np.asarray(expected).reshape(self.shape)
        self._held: list[np.ndarray] = []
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
            in_parts(box, lambda part: offer(part, *(array[slices(part)] for array in held)))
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
            from numtoolkit._engine.gpu.diagnosing import survey_on_device

            if survey_on_device(problem, offer):
                return
        self.visit(*visitors)

    def at(self, box: Box) -> Verdicts:
        """Return a small box as one tile."""
        return self._tile(box, *self._gather(box))

    def held(self) -> "Elements":
        """Keep the verdicts in memory, if they are few enough: 17 bytes an element, or 25.

        A notebook never frees a widget, so earlier holders go back to computing when room is short.
        """
        if self.is_small:
            if sum(holder.errors.size for holder in (self, *_HOLDERS)) > MOST_HELD:
                while _HOLDERS:
                    _HOLDERS.pop()._held = []
            self._held = self._gather(whole(self.shape))
            _HOLDERS.add(self)
        return self

    def _gather(self, box: Box) -> list[np.ndarray]:
        arrays = [np.empty(lengths(box), kind) for kind in (self.problem.carrier, float, bool)]

        def keep(tile: Verdicts) -> None:
            for array, part in zip(arrays, (tile.reference, tile.bound, tile.outside), strict=True):
                array[slices(tile.box, box)] = part

        self.visit(keep, box=box)
        return arrays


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
