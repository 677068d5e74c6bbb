"""What a case of an op that gives indices needs beyond any other's."""

from numtoolkit._engine.problem import Problem
from numtoolkit._errors import InputError
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._ops.selections import accepting

_CHOSEN = "@chosen"  # not an identifier, so no op has an input of this name


def accepting_any_tie(problem: Problem) -> Problem:
    if problem.actual is None:
        return problem
    formula = accepting(problem.formula, FormulaNode("input", name=_CHOSEN, per_row=True))
    return problem.but(formula=formula, inputs={**problem.inputs, _CHOSEN: problem.actual})


def check_indices(op: str, problem: Problem, name: str) -> None:
    """`name` is the output's."""
    fmt = problem.store.format
    if not fmt.is_integer:
        raise InputError(
            f"{op} gives indices, but `{name}` is {fmt}. "
            f"Pass integers, or use {op.removeprefix('arg')!r} for the values."
        )
    if problem.row_length == 0 and problem.row_count:
        raise InputError(
            f"{op} over axes {problem.axes} of shape {problem.shape} has no element "
            "to point at. Reduce over axes that are not empty."
        )
    if problem.row_length - 1 > fmt.largest:
        raise InputError(
            f"{fmt} cannot hold indices up to {problem.row_length - 1}. "
            "Pass them in the type that the kernel wrote."
        )
