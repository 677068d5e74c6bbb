"""Where in the output the failing elements lie."""

import math
from dataclasses import dataclass

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.passes import over_marks
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Shape
from numtoolkit._wording import listing

_LONGEST_LISTED = 1 << 22  # an axis longer than this is described by its flat indices alone
_AT_A_TIME = 1 << 17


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
    count, first, last, period, anchor = 0, math.prod(shape), 0, 0, None
    for box, marks in over_marks(problem.reshaped(shape), lambda _, judged: judged.outside):
        if not (found := int(np.count_nonzero(marks))):
            continue
        for axis, hits in seen.items():
            others = tuple(other for other in range(marks.ndim) if other != axis)
            hits[boxes.slices(box)[axis]] |= marks.any(others)
        flat = marks.ravel()
        # Once the period is 1, only the first and the last failure of a box can matter.
        for start in range(0, flat.size, _AT_A_TIME):
            if period != 1 and (local := np.flatnonzero(flat[start : start + _AT_A_TIME])).size:
                failing = boxes.flat_indices(box, start + local, shape)
                anchor = int(failing[0]) if anchor is None else anchor
                period = math.gcd(period, int(np.gcd.reduce(failing - anchor)))
        ends = np.array([flat.argmax(), flat.tobytes().rindex(1)])
        low, high = boxes.flat_indices(box, ends, shape).tolist()
        count, first, last = count + found, min(first, low), max(last, high)
    hit = {axis: np.flatnonzero(marks) for axis, marks in seen.items()}
    return FailurePattern(shape, count, first, last, period, hit)
