"""What correct and faulty kernels give on a part of an output, for a tolerance to be tried on."""

from functools import cached_property

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._faults import FAULTS
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import SERIAL, TREE, Order
from numtoolkit._graph.rows import Rows, resized
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._hypotheses.choosing import LONGEST_WHOLE_ROW, portion
from numtoolkit._hypotheses.hypothesis import rounded_to
from numtoolkit._hypotheses.variants import is_matrix_product
from numtoolkit._interpreters.variance import Level

_PLANTED_IN_ROWS = 1 << 18  # elements, or eight times as many where a row gives one output
_PLANTED_OUTPUTS = 1 << 14  # of any other graph
_LARGEST_KEPT = 1 << 22  # outputs, for each planted fault
_LONGEST_SERIAL = 4096


def correct_kernel(problem: Problem, level: Level, order: Order | None = None) -> Problem:
    """Return a model that rounds every node as a kernel of this level does, and sums in `order`.

    A matrix product is summed exactly, and rounded once.
    """
    integers, storage, working = integer_nodes(problem.nodes), problem.storage, problem.working

    def change(node: Node) -> Node:
        if node.kind == "contract" and storage and level >= Level.OPERANDS:
            node = node.but(args=tuple(map(rounded_to(storage), node.args)))
        if node.kind in ("reduce", "contract") and not is_matrix_product(node):
            is_quick = node.length <= (_LONGEST_SERIAL if order == SERIAL else LONGEST_WHOLE_ROW)
            node = node.using(order=order if is_quick else None, accumulator=working)
        return node if problem.rows else node.using(format=working)

    root = rewrites.each(problem.root, lambda node: node.rounds and node not in integers, change)
    return problem.but(root=rewrites.as_declared(root) if level is Level.DECLARED else root)


class Models:
    """Each gives the `box` of the output of `whole`, as values of the output's type."""

    def __init__(self, whole: Problem) -> None:
        rows, self._problem = whole.rows, whole
        room = _PLANTED_IN_ROWS if rows and rows.shape == whole.shape else 8 * _PLANTED_IN_ROWS
        self.box = self._own_box = portion(whole, room if rows else _PLANTED_OUTPUTS)
        if rows and boxes.volume(self.box) > _LARGEST_KEPT:  # one huge row, so take its start
            self.box = boxes.around(whole.shape, [span[0] for span in self.box], LONGEST_WHOLE_ROW)
            start = Rows(boxes.lengths(self.box), rows.axes)
            self._problem = whole.but(root=resized(whole.root, start, self._cropped), rows=start)
            self._own_box = boxes.whole(start.shape)
        budget = self._problem.budget()
        result = Evaluator(whole.inputs, budget)(self._problem.root, self._own_box)
        self._estimate = budget.estimate(result)

    def _cropped(self, stored: Node) -> Node:
        for axis, part in enumerate(boxes.slices(self.box)):
            stored = stored if stored.shape[axis] == 1 else build.sliced(stored, axis, part)
        return stored

    def judged(self, output: np.ndarray) -> Judged:
        return judge(self._problem, self._estimate, output)

    def _output_of(self, model: Problem) -> np.ndarray:
        value = Evaluator(model.inputs, model.emulation())(model.root, self._own_box).value
        values = np.broadcast_to(np.asarray(value, model.carrier), boxes.lengths(self.box))
        return np.asarray(model.store.round(values))

    @cached_property
    @np.errstate(all="ignore")
    def faulty(self) -> dict[str, np.ndarray]:
        """The output under each everyday fault that takes it outside the budget, by its name."""
        typical = (one for fault in FAULTS.values() for one in fault.typical(self._problem))
        outputs = ((one.detail, self._output_of(one.applied_to(self._problem))) for one in typical)
        return {name: output for name, output in outputs if self.judged(output).outside.any()}

    @cached_property
    @np.errstate(all="ignore")
    def correct(self) -> list[np.ndarray]:
        """An output for each level of the budget, and in rows for each usual order of adding."""
        problem = self._problem
        orders = (None, TREE, Order(32), SERIAL) if problem.rows else (None,)
        models = (correct_kernel(problem, level, o) for level in problem.levels for o in orders)
        outputs = map(self._output_of, {model.root.key: model for model in models}.values())
        return [output for output in outputs if not self.judged(output).outside.any()]
