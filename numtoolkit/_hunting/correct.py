"""What a correct kernel gives for a case."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.truth import stored
from numtoolkit._engine.host.passes import replay
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import TREE
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._interpreters.tensor_values import value_of
from numtoolkit._interpreters.variance import Level, Spread, Values


def correct_output(case: Case, output: str, level: Level) -> np.ndarray:
    """Every step rounded, as a kernel of this level does. Sums go by a tree, or as NumPy's do."""
    if (plan := case._plans.get(output)) is not None:
        order = TREE if plan.problem.is_quick_in_order else None
        formula = rewrites.accumulated(plan.strict, order, None)
        return replay(plan.problem.but(formula=formula)).reshape(plan.shape)
    _, fmt = case._type_of(output)
    problem = case._problem.on_host
    arithmetic = _Rounding(problem=problem, level=level, whole=integer_nodes(problem.program.nodes))
    return stored(Evaluator(problem.inputs, arithmetic)(problem.program.outputs[output]).value, fmt)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Rounding(Values):
    problem: ProgramProblem
    level: Level
    whole: Collection[Node]

    def compute(self, node: Node, args: list[Spread]) -> Spread:
        values, working, storage = (
            [x.value for x in args],
            self.problem.working,
            self.problem.storage,
        )
        if node in self.whole:
            return super().compute(node, args)
        if node.kind == "contract" and storage is not None and self.level >= Level.OPERANDS:
            values = [round_to(value, storage) for value in values]
        if node.kind in ("contract", "reduce", "scan") and working is not FLOAT64:
            values = [value.astype(np.float32) for value in values]
        value = np.asarray(value_of(np, node, values), float)
        if node.kind == "cast" and node.format is not None and self.level is Level.DECLARED:
            value = round_to(value, node.format)
        return Spread(round_to(value, working))
