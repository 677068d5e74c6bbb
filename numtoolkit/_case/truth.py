"""What a case's outputs truly are."""

from collections.abc import Mapping

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.host.passes import reference_of
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._graph.program import SINGLE
from numtoolkit._interpreters.tensor_values import converted
from numtoolkit._interpreters.variance import Level


def true_outputs(case: Case) -> dict[str, np.ndarray]:
    """In float64, but for indices, casts between integers, and a function's integers."""
    if case._plans:
        formula = case._plan.strict
        from_integers = all(format_of(tensor.dtype).is_integer for tensor in case.inputs.values())
        is_whole = formula.gives_positions or (formula.stands_alone and from_integers)
        return _of_formula(case, is_whole and case._type_of(SINGLE)[1].is_integer)
    return {
        name: stored(value, fmt) if (fmt := case._returned_format(name)).is_integer else value
        for name, value in _values(case).items()
    }


def rounded_outputs(case: Case, formats: Mapping[str, Format]) -> dict[str, np.ndarray]:
    """Some outputs, rounded once. A formula's are stored as its case says."""
    if case._plans:
        return _of_formula(case, is_stored=True)
    return {name: stored(v, formats[name]) for name, v in _values(case).items() if name in formats}


def _of_formula(case: Case, is_stored: bool) -> dict[str, np.ndarray]:
    plan = case._plan
    reference = reference_of(plan.problem.but(formula=plan.strict), is_stored)
    return {SINGLE: reference.reshape(plan.shape)}


def _values(case: Case) -> dict[str, np.ndarray]:
    problem, outputs = case._problem, case._program.outputs
    if problem.is_on_gpu:
        return {n: np.array(problem.spread(s, Level.WORKING).value) for n, s in outputs.items()}
    problem = problem.on_host
    evaluate = Evaluator(problem.inputs)
    return {name: np.array(evaluate(s).value) for name, s in problem.program.outputs.items()}


def stored(value: Array, fmt: Format) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(converted(value, fmt)).astype(fmt.dtype)
