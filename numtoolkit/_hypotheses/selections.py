"""What faults ask of a graph in rows that picks an element, or that meets NaN or infinity."""

import functools

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._graph.nodes import Node, Operand, apply, compact, number, walk
from numtoolkit._graph.primitives import SELECTIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import unviewed
from numtoolkit._hypotheses.sample import Sample


def lone_selection(problem: Problem) -> Node | None:
    """Return the one reduction along the rows, if it is a maximum or a minimum."""
    reductions = problem.reductions
    return reductions[0] if len(reductions) == 1 and reductions[0].op in SELECTIONS else None


def is_extreme(selection: Node) -> Node:
    return apply("equal", selection.args[0], selection)


def position_of(sample: Sample, extreme: Node) -> np.ndarray:
    """Return where the extreme lies in each sampled row; infinite if nowhere."""
    return sample.exact(Rows.of(extreme).first(is_extreme(extreme)))[:, 0]


def or_else(index: Node, other: Operand) -> Node:
    """Return an argmax that gives `other` where no element of the row equals the extreme."""
    return apply("where", apply("equal", apply("finite", index), index), index, other)


def holding(sample: Sample, value: float, *, in_the_row: bool) -> Node:
    """Return 1 where any input holds `value`, or where its row does. The graph must be in rows."""
    assert sample.rows is not None
    stored = (n for n in walk([sample.root], stop=lambda n: n.is_stored) if n.is_stored)
    tensors = (n for n in stored if unviewed(n).format and unviewed(n).name != ACTUAL)
    flags = [apply("equal", compact(tensor), value) for tensor in tensors]
    if in_the_row and sample.reductions:
        flags = [sample.rows.reduce("max", flag) for flag in flags]
    return functools.reduce(functools.partial(apply, "maximum"), flags, number(0, sample.root.ndim))
