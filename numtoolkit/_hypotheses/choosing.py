"""Choose the box of an output on which models are tried."""

from collections.abc import Sequence

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box, Span
from numtoolkit._engine.plans import work_of
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import rows_wanted

LONGEST_WHOLE_ROW = 1 << 18
QUICK = 1 << 19  # elements over all nodes, beyond which a smaller sample is worth having
_WINDOW = 1 << 13  # of a longer row
_SIZES = (2048, 1024, 512, 256, 128)  # of a sample that is not of rows


def spread(count: int, wanted: int) -> np.ndarray:
    """Return up to `wanted` of range(count), evenly over it, and in step with no period."""
    if count <= wanted:
        return np.arange(count)
    edges = np.arange(wanted + 1) * count // max(wanted, 1)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def sample_box(
    problem: Problem, suspects: Sequence[int], extra: Sequence[int] = (), within: Box | None = None
) -> Box:
    """Return a box that holds some of the suspects and, if it is of rows, all of `extra`.

    Rows stand alone, so they are taken from all over. Any other graph is cheapest in one run.
    """
    within = within or boxes.whole(problem.shape)
    if problem.rows is None:
        return _run_around(problem, extra[0] if len(extra) else _typical(suspects))
    if problem.rows.length <= LONGEST_WHOLE_ROW:
        return _grid(problem, within, rows_wanted(problem), suspects, extra)
    index = [int(i) for i in np.unravel_index(suspects[0] if len(suspects) else 0, problem.shape)]
    row = [n if axis in problem.rows.axes else 1 for axis, n in enumerate(problem.shape)]
    window = boxes.around(tuple(row), [i % n for i, n in zip(index, row, strict=True)], _WINDOW)
    return tuple(window[a] if row[a] > 1 else range(i, i + 1) for a, i in enumerate(index))


def _grid(
    problem: Problem, within: Box, count: int, suspects: Sequence[int], extra: Sequence[int] = ()
) -> Box:
    """Return about `count` whole rows. Up to half of each axis goes to the suspects."""

    def along(axis: int, flat: Sequence[int]) -> list[int]:
        return list(np.unravel_index(np.array(flat, np.intp), problem.shape)[axis].tolist())

    spans: list[Span] = list(within)
    shortest_first = sorted(problem.frame.kept_axes, key=lambda axis: len(within[axis]))
    for done, axis in enumerate(shortest_first):
        own, share = within[axis], round(count ** (1 / (len(shortest_first) - done)))
        if len(own) > share:
            first = list(dict.fromkeys(along(axis, suspects)))[: (share + 1) // 2]
            others = [own[place] for place in spread(len(own), share - len(first)).tolist()]
            spans[axis] = boxes.span_of([*first, *along(axis, extra), *others])
        count = max(count // min(len(own), share), 1)
    return tuple(spans)


def _typical(suspects: Sequence[int]) -> int:
    """Return the suspect with the most others nearby."""
    places = np.array(sorted(suspects) or [0])
    return int(places[(abs(places[:, None] - places) < _SIZES[1]).sum(1).argmax()])


def _run_around(problem: Problem, place: int) -> Box:
    index = [int(i) for i in np.unravel_index(place, problem.shape)]
    runs = [boxes.around(problem.shape, index, size) for size in _SIZES]
    works = {run: work_of(problem.root, run) for run in runs}
    return next(run for run in runs if works[run] <= max(QUICK, 1.3 * min(works.values())))


def portion(problem: Problem, elements: int, suspects: Sequence[int] = ()) -> Box:
    """Return the whole output, or if more than about `elements` go into it, a part."""
    rows, everything = problem.rows, boxes.whole(problem.shape)
    if rows is None:
        middle = np.unravel_index(_typical(suspects), problem.shape)
        return boxes.around(problem.shape, list(map(int, middle)), elements)
    count = max(elements // max(rows.length, 1), 1)
    return everything if rows.count <= count else _grid(problem, everything, count, suspects)
