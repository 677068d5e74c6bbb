"""What correct and faulty kernels give for one output of a program."""

import functools
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.choices import following_orders, with_empty_rows_as_zeros
from numtoolkit._engine.programs.problem import VALUE, ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Format
from numtoolkit._floats.store import Store
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, number, rewrite, walk
from numtoolkit._graph.primitives import ACCUMULATIONS, ELEMENTWISE
from numtoolkit._graph.structure import inputs_of, integer_nodes
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.outputs import compare_at
from numtoolkit._tolerance.formula_models import EXPECTED

_PLANTED_ELEMENTS = 1 << 14  # of the output
_BLOCK = 16  # terms that are added exactly before they join a narrow total
_MOST_BLOCKS = 128


class ProgramModels:
    """As `FormulaModels`. The budget is the widest that a correct kernel may use."""

    takes_any_tie, is_one_step = False, False

    def __init__(self, case: Case, output: str) -> None:
        given = case._problem
        self._problem = following_orders(given.on_host).but(printed_inputs={}, printed_outputs={})
        self._output, self._root = output, self._problem.node_of(output)
        self.expected = case._expected.get(output)
        self.whole = self._judging(self._problem)
        blurred = self._problem.but(printed_inputs=given.printed_inputs)
        self.blurred = self._judging(blurred) if given.printed_inputs else None
        self.printed_actual = given.printed_outputs.get(output)
        shape = self._root.shape
        self._box = boxes.whole(shape)
        self.some = self.whole
        if self._root.size > _PLANTED_ELEMENTS:
            self._box = boxes.around(shape, [length // 2 for length in shape], _PLANTED_ELEMENTS)
            self.some = self.whole.within(boxes.slices(self._box))
        if not np.isnan(np.asarray(self.some.inputs[VALUE])).any():
            self._root = with_empty_rows_as_zeros(self._root)
        nodes = walk([self._root])
        whole = integer_nodes(nodes)
        self._steps = [node for node in nodes if node not in whole and _rounds(node)]
        self._products = [node for node in self._steps if node.kind == "contract"]
        self._nodes, self.computes = nodes, bool(self._steps)

    def _judging(self, problem: ProgramProblem) -> Problem:
        level = problem.levels(self._root)[-1]
        found = compare_at(problem, self._output, self._root, level)._problem.on_host()
        if self.expected is None:
            return found
        return found.but(inputs={**found.inputs, EXPECTED: np.asarray(self.expected)})

    def _values(self, root: Node) -> np.ndarray:
        return np.asarray(Evaluator(self._problem.inputs)(root, self._box).value)

    def _changed(self, sites: Collection[Node], edit: Callable[[Node], Node]) -> np.ndarray:
        """The stored output, with the same edit at each of some nodes."""
        chosen = set(sites)
        (root,) = rewrite([self._root], lambda old, new: edit(new) if old in chosen else new)
        return np.asarray(self.some.store.round(self._values(root)))

    def faulty(self) -> Iterator[tuple[str, np.ndarray]]:
        store, truth = self.some.store, np.asarray(self.some.inputs[VALUE])
        yield "an all-zero output", np.zeros_like(truth)
        if not store.format.is_integer:
            yield "every output 1% too large", store.round(truth * 1.01)
            yield "a truncating store", Store(store.format, "toward_zero").round(truth)
        sums = [s for s in self._steps if s.kind in ("reduce", "contract") and s.op != "prod"]
        storage = self._problem.storage
        for fmt in (FLOAT16, BFLOAT16) if storage is None else (storage,):
            every = functools.partial(_rounded, fmt)
            yield f"every step rounded to {fmt}", self._changed(self._steps, every)
            if sums:
                narrow = functools.partial(_accumulated, fmt)
                yield f"a {fmt} accumulator", self._changed([max(sums, key=_length)], narrow)
        if self._products and storage is None and self._problem.working is FLOAT32:
            yield "TF32 inputs", self._changed(self._products, _on_operands(TF32))
        if sums and _length(longest := max(sums, key=_length)) > 1:
            shorter = self._changed([longest], lambda total: _part(total, slice(-1)))
            yield "the last term of a sum left out", shorter
        masks = [s for s in self._nodes if s.is_map("less", "less_equal") and not inputs_of(s)]
        if masks:
            other = {"less": "less_equal", "less_equal": "less"}
            yield "a mask off by one", self._changed(masks[:1], lambda s: s.but(op=other[s.op]))

    def correct(self) -> Iterator[np.ndarray]:
        """One for each level of the budget."""
        problem, levels = self._problem, self._problem.levels(self._root)
        yield self._changed(self._steps, functools.partial(_rounded, problem.working))
        if Level.OPERANDS in levels and problem.storage is not None:
            yield self._changed(self._products, _on_operands(problem.storage))
        if Level.DECLARED in levels:
            declared = [node for node in self._nodes if node.kind == "cast"]
            yield self._changed(declared, lambda node: node.but(kind="convert", op=""))


def _rounds(node: Node) -> bool:
    return ELEMENTWISE[node.op].rounds if node.kind == "map" else node.op in ACCUMULATIONS


def _rounded(fmt: Format, node: Node) -> Node:
    return Node("convert", (node,), node.shape, format=fmt)


def _on_operands(fmt: Format) -> Callable[[Node], Node]:
    return lambda product: product.but(args=tuple(_rounded(fmt, x) for x in product.args))


def _longest_axis(total: Node) -> int:
    return max(total.axes, key=lambda axis: total.args[0].shape[axis])


def _length(total: Node) -> int:
    return total.args[0].shape[_longest_axis(total)] if total.axes else 0


def _part(total: Node, terms: slice) -> Node:
    return total.but(args=tuple(build.sliced(x, _longest_axis(total), terms) for x in total.args))


def _accumulated(fmt: Format, total: Node) -> Node:
    running, block = number(0), max(_BLOCK, math.ceil(_length(total) / _MOST_BLOCKS))
    for start in range(0, _length(total), block):
        running = _rounded(fmt, running + _part(total, slice(start, start + block)))
    return running if _length(total) else total
