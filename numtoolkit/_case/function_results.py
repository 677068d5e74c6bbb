"""What a function case's outputs truly are."""

import numpy as np

from numtoolkit._arithmetic.tensor_values import converted
from numtoolkit._arithmetic.variance import Level
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._floats.formats import Format


def true_outputs(case: FunctionCase) -> dict[str, np.ndarray]:
    """In float64, but for those that the function returns as integers or truth values."""
    return {
        name: _stored(value, fmt) if (fmt := case._returned_format(name)).is_integer else value
        for name, value in _values(case).items()
    }


def rounded_outputs(case: FunctionCase) -> dict[str, np.ndarray]:
    """Rounded once, to the types that the function returns."""
    return {name: _stored(v, case._returned_format(name)) for name, v in _values(case).items()}


def _values(case: FunctionCase) -> dict[str, np.ndarray]:
    problem, outputs = case._problem, case._program.outputs
    if problem.is_on_gpu:
        return {n: np.array(problem.spread(s, Level.WORKING).value) for n, s in outputs.items()}
    problem = problem.on_host
    evaluate = Evaluator(problem.inputs)
    return {name: np.array(evaluate(s).value) for name, s in problem.program.outputs.items()}


def _stored(value: np.ndarray, fmt: Format) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(converted(value, fmt)).astype(fmt.dtype)
