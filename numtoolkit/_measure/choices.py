"""Where a function has several right answers, take the kernel's if it is one of them."""

import numpy as np

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import evaluated
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import same_value
from numtoolkit._graph.build import positions, reshape
from numtoolkit._graph.nodes import Node, broadcast, constant, substitute, walk
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import unviewed
from numtoolkit._interpreters.variance import DEVIATIONS, SETTLED, Level
from numtoolkit._measure.alternatives import choices_in
from numtoolkit._measure.choice_search import Problems, rewritten, with_the_kernels_choices


def following_orders(problems: Problems, program: Program) -> Problems:
    """Return the problems with the kernel's choices, wherever they are valid and can be found."""
    ours = with_our_choices(problems, program)
    is_open = any(n.name == SETTLED for problem in ours.values() for n in problem.nodes)
    return {**ours, **with_the_kernels_choices(_choosing(ours))} if is_open else ours


def with_our_choices(problems: Problems, program: Program) -> Problems:
    """Return the problems with no choice in doubt. What passes them is right; what fails may be."""
    if not (given := dict(_choosing(problems))):
        return problems
    sibling = next(iter(given.values()))
    for name, one in problems.items():
        if one.rows and one.gives_positions and one.actual:  # others share its order as written
            root = program.outputs[name]
            actual = reshape(one.actual, root.shape)
            given[name] = sibling.but(
                root=root, inputs=one.inputs, actual=actual, store=one.store, rows=None
            )
    ours = _with_given_orders(given)
    if choices := choices_in([problem.root for problem in ours.values()]):
        ours = rewritten(ours, lambda old, new: new.but(name=SETTLED) if old in choices else new)
    return {**problems, **ours}


def _choosing(problems: Problems) -> Problems:
    """Return those that may have choices. Only a variance can say which are in doubt."""
    return {
        name: problem.but(is_bounded=False) if problem.is_bounded else problem
        for name, problem in problems.items()
        if problem.rows is None or any(n.rounds for n in walk(choices_in([problem.root])))
    }


def _with_given_orders(problems: Problems) -> Problems:
    """Return them with each order that is an output fixed, so later nodes follow its ties."""
    for output in list(problems):
        problem = problems[output]
        order = problem.root
        while _keeps_order(order):
            order = order.args[0]
        rank = order
        while _is_slice(rank) and rank.args[0].axes == rank.axes:  # as in `argsort(x)[..., -k:]`
            rank = rank.args[0]
        if rank.kind == "argsort" and order.size and problem.store.format.is_integer:
            given = native(problem.inputs[ACTUAL]).astype(np.int64).reshape(order.shape)
            chosen = constant(_valid_or_ours(problem, rank, _places_in(rank, order), given))
            problems = rewritten(problems, lambda old, new: chosen if old is order else new)  # noqa: B023
    return problems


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
    problem: Problem, order: Node, places: np.ndarray, given: np.ndarray
) -> np.ndarray:
    keys, axis = order.args[0], order.axis
    spread = evaluated(problem, keys, problem.but(level=Level.DECLARED).budget())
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
