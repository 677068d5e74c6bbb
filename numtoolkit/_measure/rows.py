"""What lies behind and beside one element."""

from typing import NamedTuple

import numpy as np

from numtoolkit._engine.boxes import hull, slices
from numtoolkit._engine.plans import Plan
from numtoolkit._floats.arrays import Array
from numtoolkit._graph.nodes import REDUCTIONS
from numtoolkit._measure.elements import Elements, around
from numtoolkit._measure.measures import MEASURES, ULPS, Measure
from numtoolkit._measure.pooling import Pool, View, to_keys

_POINTS = (1, 360)
_LONGEST_ROW = 1 << 17  # of errors, around the element
_MOST_TERMS = 1 << 20
_OVER_BUDGET = Measure(
    "error ÷ budget", lambda tile: np.copysign(MEASURES["budget"].of(tile), tile.ulps), True
)


class RowErrors(NamedTuple):
    errors: Pool
    position: int  # of the element, and
    error: float  # its own error


def inputs_read(elements: Elements, index: tuple[int, ...]) -> dict[str, Array]:
    """Return the part of each input behind one element, named as in `k[2, :]`.

    Where each element of a row has an output, that is its own, and not what its row's sums read.
    """
    problem, own = elements.problem, elements.errors._problem
    varies = own.rows is not None and own.rows.varies(own.root)
    plan = Plan.of({problem.root: around(index)}, lambda n, _: varies and n.kind in REDUCTIONS)
    asked, found = plan.boxes, {}
    for name, tensor in problem.inputs.items() if elements.has_budget else ():
        for part in (asked[one] for one in asked if one.kind == "input" and one.name == name):
            spans = (
                p.start if len(p) == 1 else ":" if len(p) == n else f"{p.start}:{p.stop}"
                for p, n in zip(map(hull, part), tensor.shape, strict=True)
            )
            where = ", ".join(map(str, spans))
            found[f"{name}[{where}]" if where else name] = tensor[(*slices(part), ...)]
    return found


def terms_pooled(terms: np.ndarray) -> tuple[Pool, int]:
    """Return the largest of each run of the first terms, and how many there are in all."""
    first = terms.flat[:_MOST_TERMS].astype(np.float64)
    pool = Pool(View.over(first.shape, None, 0), ULPS, _POINTS)
    if first.size:
        pool.add(pool.view.box, to_keys(first))
    return pool, terms.size


def errors_along(elements: Elements, index: tuple[int, ...], axis: int) -> RowErrors:
    """Return the errors along the op's own last axis if it has one, and else along `axis`."""
    axis = max(elements.row_axes, default=axis)
    start = max(0, min(index[axis] - _LONGEST_ROW // 2, elements.shape[axis] - _LONGEST_ROW))
    part = range(start, min(start + _LONGEST_ROW, elements.shape[axis]))
    view = View(around(index), None, axis).along(axis, part)
    pool = Pool(view, _OVER_BUDGET if elements.has_budget else ULPS, _POINTS)
    errors = pool.measure.of(elements.at(view.box))
    pool.add(view.box, to_keys(errors))
    return RowErrors(pool, index[axis], float(errors.flat[index[axis] - start]))
