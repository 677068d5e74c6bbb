"""What lies behind and beside one element."""

from typing import NamedTuple

import numpy as np

from numtoolkit._engine.programs.boxes import demands, slices
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.sources import read
from numtoolkit._floats.arrays import Array
from numtoolkit._measure.elements import Elements, around, whole
from numtoolkit._measure.measures import MEASURES, ULPS, Measure
from numtoolkit._measure.pooling import Pool, View, to_keys

_POINTS = (1, 360)
_LONGEST_ROW = 1 << 17  # of errors, around the element
_MOST_TERMS = 1 << 20
_OVER_BUDGET = Measure(
    "error ÷ budget", lambda tile: np.copysign(MEASURES["budget"].of(tile), tile.ulps), True
)


class Row(NamedTuple):
    errors: Pool
    position: int  # of the element, and
    error: float  # its own error


def inputs_at(elements: Elements, index: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Each input's value at the element; or all its terms, where the op reduces them to one."""
    problem = elements.problem
    box = elements.in_problem(around(index), whole_rows=not problem.formula.varies)
    names = [name for name in problem.inputs if name.isidentifier() and elements.has_budget]
    return {name: read(problem.inputs[name], box) for name in names}


def inputs_read(problem: ProgramProblem, output: str, index: tuple[int, ...]) -> dict[str, Array]:
    """The part of each of a function's inputs that one element may read, named as in `k[2, :]`."""
    node = problem.program.outputs[output]
    box = tuple(range(i, i + 1) for i in index[: node.ndim])
    asked, found = demands(node, box, lambda *_: False), {}
    for name, tensor in problem.inputs.items():
        for part in (asked[one] for one in asked if one.kind == "input" and one.name == name):
            spans = (
                p.start if len(p) == 1 else ":" if len(p) == n else f"{p.start}:{p.stop}"
                for p, n in zip(part, tensor.shape, strict=True)
            )
            where = ", ".join(map(str, spans))
            found[f"{name}[{where}]" if where else name] = tensor[(*slices(part), ...)]
    return found


def terms_pooled(terms: np.ndarray) -> tuple[Pool, int]:
    """The largest of each run of the first terms, and how many terms there are in all."""
    first = terms.flat[:_MOST_TERMS].astype(np.float64)
    pool = Pool(View(whole(first.shape), None, 0), ULPS, _POINTS)
    if first.size:
        pool.add(pool.view.box, to_keys(first))
    return pool, terms.size


def errors_along(elements: Elements, index: tuple[int, ...], axis: int) -> Row:
    """Along the op's own last axis if it has one, and else along `axis`."""
    axis = max(elements.row_axes, default=axis)
    start = max(0, min(index[axis] - _LONGEST_ROW // 2, elements.shape[axis] - _LONGEST_ROW))
    part = slice(start, min(start + _LONGEST_ROW, elements.shape[axis]))
    view = View(around(index), None, axis).along(axis, part)
    pool = Pool(view, _OVER_BUDGET if elements.has_budget else ULPS, _POINTS)
    errors = pool.measure.of(elements.at(view.box))
    pool.add(view.box, to_keys(errors))
    return Row(pool, index[axis], float(errors.flat[index[axis] - start]))
