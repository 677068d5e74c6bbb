"""Every element's verdict, a tile at a time, indexed as the user's tensor is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import numpy as np

from numtoolkit._engine import boxes, plans
from numtoolkit._engine.boxes import Box, lengths, slices, whole
from numtoolkit._engine.passes import downloaded, over_verdicts
from numtoolkit._engine.placement import is_diagnosed_on_gpu
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import native
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.store import Store
from numtoolkit._floats.ulps import ulp_error
from numtoolkit._results.comparison import Comparison

MOST_HELD = 1 << 25
_MOST_SURVEYED = 1 << 28
_TILE = 1 << 17
_HOLDERS: "WeakSet[Elements]" = WeakSet()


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
        self.errors = errors
        problem = errors._problem
        self.shape = errors.shape or (1,)
        self.has_budget = not problem.is_comparison
        self._expected = None if expected is None else np.asarray(expected).reshape(self.shape)
        self._held: list[np.ndarray] = []
        self.long_axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        own = [axis for axis, size in enumerate(problem.shape) if size != 1]
        is_alike = [self.shape[a] for a in self.long_axes] == [problem.shape[a] for a in own]
        along = problem.rows.axes if problem.rows and is_alike else ()
        self.row_axes = [a for a, place in zip(self.long_axes, own, strict=False) if place in along]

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
        problem = self.errors._problem
        is_one_tile = all(
            node.size <= _MOST_SURVEYED and node.kind != "contract" for node in problem.nodes
        )
        may_stay = self._expected is None and is_one_tile and is_diagnosed_on_gpu(problem)
        if not (may_stay and self._surveyed_on_gpu(problem, visitors)):
            self.visit(*visitors)

    def _surveyed_on_gpu(self, problem: Problem, visitors: tuple[Visitor, ...]) -> bool:
        from numtoolkit._engine.gpu.diagnosing import survey_on_device

        def offer(judged: Judged) -> None:
            bound = 0 * judged.outside if judged.bound is None else judged.bound
            fields = judged.actual, judged.reference, bound, judged.outside, judged.ulps
            tile = Verdicts(
                whole(self.shape), problem.store, None, *(x.reshape(self.shape) for x in fields)
            )
            for visitor in visitors:
                visitor(tile)

        return survey_on_device(problem, offer)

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
