"""What a case's outputs truly are."""

from collections.abc import Mapping

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.passes import reference_of
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.store import Store
from numtoolkit._graph.program import SINGLE
from numtoolkit._interpreters.values import converted


def true_outputs(case: Case) -> dict[str, np.ndarray]:
    """Return them in float64, but for indices, casts between integers and a function's integers."""
    if case._is_function:
        formats = {name: case._returned_format(name) for name in case._program.outputs}
        return rounded_outputs(
            case, {n: f if f.is_integer else FLOAT64 for n, f in formats.items()}
        )
    problem = case._bound(SINGLE)
    from_integers = all(format_of(tensor.dtype).is_integer for tensor in case.inputs.values())
    is_integer = problem.gives_positions or (problem.stands_alone and from_integers)
    values = reference_of(problem, is_integer and problem.store.format.is_integer)
    return {SINGLE: values.reshape(case._type_of(SINGLE)[0])}


def rounded_outputs(case: Case, formats: Mapping[str, Format]) -> dict[str, np.ndarray]:
    """Return some outputs, rounded once. A formula's is stored as its case says."""
    if not case._is_function:
        return {SINGLE: reference_of(case._bound(SINGLE), True).reshape(case._type_of(SINGLE)[0])}
    rest = case._plain_inputs, None, Store(FLOAT64), FLOAT64
    roots = case._program.outputs
    return {n: stored(reference_of(Problem(roots[n], *rest)), fmt) for n, fmt in formats.items()}


def stored(value: Array, fmt: Format) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(converted(value, fmt)).astype(fmt.dtype)
