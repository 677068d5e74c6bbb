"""Every element's verdict, a tile at a time, indexed as the user's tensor is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import numpy as np

from numtoolkit._engine.host.passes import over_verdicts
from numtoolkit._engine.main_pass import is_diagnosed_on_gpu
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, read
from numtoolkit._engine.tensors import native
from numtoolkit._engine.tiles import Tiling, box_shape
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.store import Store
from numtoolkit._floats.ulps import ulp_error
from numtoolkit._results.comparison import Comparison

MOST_HELD = 1 << 25
_MOST_SURVEYED = 1 << 28
_HOLDERS: "WeakSet[Elements]" = WeakSet()


@dataclass(frozen=True, eq=False)
class Tile:
    """Arrays of the shape of `box`."""

    box: Box
    store: Store
    stored: np.ndarray  # the output, in its own dtype
    reference: np.ndarray
    bound: np.ndarray
    outside: np.ndarray
    given: np.ndarray | None  # the test's expected values, in their own dtype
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


Visitor = Callable[[Tile], object]


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def relative_to(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def overlap(one: Box, other: Box) -> Box | None:
    pairs = zip(one, other, strict=True)
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(part.start < part.stop for part in box) else None


def around(index: tuple[int, ...]) -> Box:
    return tuple(slice(i, i + 1) for i in index)


class Elements:
    """Verdicts are computed afresh on each visit, unless they are `held`. A scalar has rank 1."""

    def __init__(self, errors: Comparison, expected: Array | None = None) -> None:
        self.errors = errors
        problem = errors._problem
        self.shape = errors.shape or (1,)
        self.has_budget = not problem.is_comparison
        self._expected = None if expected is None else np.asarray(expected).reshape(self.shape)
        self._held: list[np.ndarray] = []
        # The two shapes differ only in axes of length 1.
        mine, theirs = (
            [axis for axis, size in enumerate(shape) if size != 1]
            for shape in (self.shape, problem.output_shape)
        )
        self.long_axes = mine
        self._places = dict(zip(mine, theirs, strict=True))
        self.row_axes = [a for a, place in self._places.items() if place in problem.axes]

    @cached_property
    def problem(self) -> Problem:
        """On the host."""
        return self.errors._problem.on_host()

    @cached_property
    def actual(self) -> np.ndarray:
        assert isinstance(self.problem.actual, np.ndarray)
        return self.problem.actual.reshape(self.shape)

    @property
    def is_small(self) -> bool:
        """Whether something may be kept for every element."""
        return self.errors.size <= MOST_HELD

    def in_problem(self, box: Box, whole_rows: bool = True) -> Box:
        """Where in the problem the elements in `box` lie, or the rows that they come from."""
        pairs = self._places.items()
        parts = {p: box[a] for a, p in pairs if not (whole_rows and a in self.row_axes)}
        return tuple(parts.get(place, part) for place, part in enumerate(self.problem.everything))

    def visit(self, *visitors: Visitor, box: Box | None = None) -> None:
        """One pass, in which each visitor gets every tile. They are called from several threads."""
        box = box or whole(self.shape)

        def offer(part: Box, verdicts: list[np.ndarray]) -> None:
            given = None if self._expected is None else self._expected[part]
            reference, bound, outside, *ulps = verdicts
            stored = read(self.actual, part)
            tile = Tile(part, self.problem.store, stored, reference, bound, outside, given, *ulps)
            for visitor in visitors:
                visitor(tile)

        if self._held:
            self.over_tiles(box, lambda part: offer(part, [array[part] for array in self._held]))
        elif self.errors.size:
            self._compute(box, offer)

    def survey(self, *visitors: Visitor) -> None:
        """Visit everything, on the GPU if it is there. The visitors must run under JAX too."""
        problem = self.errors._problem
        is_one_tile = problem.elements_held <= _MOST_SURVEYED and not problem.is_contraction
        may_stay = self._expected is None and is_one_tile and is_diagnosed_on_gpu(problem)
        if not (may_stay and self._surveyed_on_gpu(problem, visitors)):
            self.visit(*visitors)

    def _surveyed_on_gpu(self, problem: Problem, visitors: tuple[Visitor, ...]) -> bool:
        from numtoolkit._engine.gpu.diagnosing import survey_on_device

        def offer(judged: Judged) -> None:
            bound = 0 * judged.outside if judged.bound is None else judged.bound
            fields = judged.actual, judged.reference, bound, judged.outside, judged.ulps
            *verdicts, ulps = (field.reshape(self.shape) for field in fields)
            tile = Tile(whole(self.shape), problem.store, *verdicts, None, ulps)  # type: ignore[call-arg]
            for visitor in visitors:
                visitor(tile)

        return survey_on_device(problem, offer)

    def at(self, box: Box) -> Tile:
        """A small box as one tile."""
        reference, bound, outside = self._gather(box)
        given = None if self._expected is None else self._expected[box]
        stored = read(self.actual, box)
        return Tile(box, self.problem.store, stored, reference, bound, outside, given)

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

    def over_tiles(self, box: Box, work: Callable[[Box], object], size: int | None = None) -> None:
        """Cut `box` up, and work on the parts in several threads."""

        def place(local: Box) -> None:
            pairs = zip(box, local, strict=True)
            work(tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs))

        pointwise = self.problem.but(shape=box_shape(box), axes=())
        for _ in Tiling.of(pointwise, size).map(place):
            pass

    def _gather(self, box: Box) -> list[np.ndarray]:
        arrays = [np.empty(box_shape(box), kind) for kind in (self.problem.carrier, float, bool)]

        def keep(tile: Tile) -> None:
            for array, part in zip(arrays, (tile.reference, tile.bound, tile.outside), strict=True):
                array[relative_to(tile.box, box)] = part

        self.visit(keep, box=box)
        return arrays

    def _compute(self, box: Box, offer: Callable[[Box, list[np.ndarray]], None]) -> None:
        rows = self.in_problem(box)

        def visit(local: Box, judged: Judged) -> None:
            found = list(whole(self.shape))
            for axis, place in self._places.items():
                start = rows[place].start
                found[axis] = slice(start + local[place].start, start + local[place].stop)
            if wanted := overlap(tuple(found), box):
                shape, crop = box_shape(tuple(found)), relative_to(wanted, tuple(found))
                bound = 0.0 if judged.bound is None else judged.bound
                verdicts = (judged.reference, bound, judged.outside, judged.ulps)
                tiled = (np.broadcast_to(array, box_shape(local)) for array in verdicts)
                offer(wanted, [array.reshape(shape)[crop] for array in tiled])

        for _ in over_verdicts(self.problem.within(rows), visit):
            pass
