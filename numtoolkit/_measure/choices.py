"""Where a function has several right answers, take the kernel's if it is one of them."""

from weakref import WeakKeyDictionary

import numpy as np

from numtoolkit._engine.programs.alternatives import choices_in
from numtoolkit._engine.programs.choice_search import with_the_kernels_choices
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import same_value
from numtoolkit._graph import composites
from numtoolkit._graph.build import positions
from numtoolkit._graph.nodes import Node, broadcast, constant, substitute, walk, written_at
from numtoolkit._graph.structure import softmaxes, unviewed
from numtoolkit._interpreters.variance import DEVIATIONS, SETTLED, Level

_FOLLOWED: WeakKeyDictionary[ProgramProblem, ProgramProblem] = WeakKeyDictionary()


def following_orders(problem: ProgramProblem) -> ProgramProblem:
    """Return the problem with the kernel's choices, wherever they are valid and can be found."""
    if problem not in _FOLLOWED:
        ours = with_our_choices(problem)
        if not any(node.name == SETTLED for node in ours.program.nodes):
            return ours
        _FOLLOWED[problem] = with_the_kernels_choices(ours)
    return _FOLLOWED[problem]


def with_our_choices(problem: ProgramProblem) -> ProgramProblem:
    """Return the problem with no choice in doubt. What passes it is right; what fails may be."""
    problem = _with_given_orders(problem)
    choices = choices_in([problem.program.outputs[output] for output in problem.actual])
    if not choices:
        return problem
    settled = problem.program.rewritten(
        lambda old, new: new.but(name=SETTLED) if old in choices else new
    )
    return problem.but(program=settled)


def _with_given_orders(problem: ProgramProblem) -> ProgramProblem:
    """With each order that is an output fixed, so that later steps follow the kernel's ties."""
    for output, actual in problem.actual.items():
        order = problem.program.outputs[output]
        while _keeps_order(order):
            order = order.args[0]
        rank = order
        while _is_slice(rank) and rank.args[0].axes == rank.axes:  # as in `argsort(x)[..., -k:]`
            rank = rank.args[0]
        if rank.kind == "argsort" and order.size and problem.format_of(output).is_integer:
            given = native(actual).astype(np.int64).reshape(order.shape)
            chosen = constant(_valid_or_ours(problem, rank, _places_in(rank, order), given))
            program = problem.program.rewritten(lambda old, new: chosen if old is order else new)  # noqa: B023
            problem = problem.but(program=program)
    return problem


def _is_slice(node: Node) -> bool:
    is_fixed = node.kind == "gather" and unviewed(node.args[1]).kind in ("positions", "constant")
    return is_fixed and node.args[1].size == node.shape[node.axis]


def _keeps_order(node: Node) -> bool:
    if node.kind == "permute":
        kept = [axis for axis in node.axes if axis >= 0]
        return kept == sorted(kept) and node.size == node.args[0].size
    return node.kind in ("reshape", "convert")


def _places_in(rank: Node, part: Node) -> np.ndarray:
    places = broadcast(positions(rank.shape[rank.axis], rank.axis, rank.ndim), rank.shape)
    return np.asarray(Evaluator({})(substitute([part], {rank: places})[0]).value, np.int64)


def _valid_or_ours(
    problem: ProgramProblem, order: Node, places: np.ndarray, given: np.ndarray
) -> np.ndarray:
    keys, axis = order.args[0], order.axis
    spread = problem.spread(keys, Level.DECLARED).each(np.asarray)
    ours = np.take_along_axis(np.argsort(spread.value, axis, stable=True), places, axis)
    if order.op == "first" and spread.variance is None:
        return ours
    theirs = np.clip(given, 0, keys.shape[axis] - 1)
    is_distinct = (np.diff(np.sort(theirs, axis), axis=axis) > 0).all(axis, keepdims=True)
    picked = theirs
    if order.op == "unordered":
        rising = np.argsort(np.take_along_axis(spread.value, theirs, axis), axis)
        picked = np.take_along_axis(theirs, rising, axis)
    a, b = (spread.each(lambda x, at=at: np.take_along_axis(x, at, axis)) for at in (ours, picked))  # type: ignore[misc]
    reach = 0 if a.variance is None else DEVIATIONS * np.sqrt(a.variance + b.variance)
    with np.errstate(invalid="ignore"):
        is_tied = same_value(a.value, b.value) | (abs(a.value - b.value) <= reach)
    is_valid = is_distinct & (is_tied & (theirs == given)).all(axis, keepdims=True)
    return np.where(is_valid, theirs, ours)


def with_empty_rows_as_zeros(node: Node) -> Node:
    """A softmax of a row that is masked throughout is NaN as written, and 0 in most kernels."""
    guarded = {}
    for found in softmaxes(walk([node])):
        with written_at(found.result.origin):
            guarded[found.result] = composites.softmax(found.scores, found.total.axes, guarded=True)
    return substitute([node], guarded)[0]
