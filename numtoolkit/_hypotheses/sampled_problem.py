"""What a fault may look at when it proposes hypotheses."""

import math
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine.main_pass import where_diagnosed
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Placed, Source
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.tensors import lent
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph.formulas import COUNT, POSITION, FormulaNode
from numtoolkit._hypotheses.distance import description_bits, steps_apart
from numtoolkit._hypotheses.sampled_rows import SampledRows
from numtoolkit._interpreters.budget import Budget, Estimate, Outlook
from numtoolkit._measure.pattern import Pattern, find_pattern
from numtoolkit._ops.definition import Form
from numtoolkit._results.hypothesis import OBSERVED


class OutOfTime(Exception):
    """The search's time is up."""


class SampledProblem:
    """A problem, and a sample of its rows. Arrays here are (rows, outputs a row)."""

    def __init__(
        self,
        problem: Problem,
        formula: FormulaNode,
        forms: Mapping[Form, FormulaNode],
        shape: tuple[int, ...],
        summary: Summary,
        before: Source | None,
        extra: Iterable[int] = (),
    ) -> None:
        self.problem = problem
        self.formula = formula  # as a healthy kernel runs it
        self.forms = forms
        self.shape = shape  # of the output, as the user has it
        self.summary = summary
        self.before = before  # what the output's buffer held before the kernel ran, if known
        self.deadline = math.inf
        self.extra = np.array(list(extra), np.intp)  # outputs that the sample must include
        worst = [element.flat_index for element in summary.worst]
        self.suspects = np.array(
            [*summary.suspects[:1], *worst[:1], *summary.suspects[1:], *worst[1:]], np.intp
        )
        self.rows = self.rows_of(problem)
        self.actual = self.rows.actual
        self.judged = self.judge(problem.outlook)
        self.failing = self.judged.outside  # the search may widen this, inside the budget
        self.recovered: dict[FormulaNode, Any] = {}  # what `recovery` has worked out so far
        self._estimates: dict[FormulaNode, Estimate] = {}
        self._costs: dict[FormulaNode, float] = {}

    def including(self, outputs: Iterable[int]) -> "SampledProblem":
        """The same, with the rows of these outputs sampled too."""
        rest = self.formula, self.forms, self.shape, self.summary, self.before
        return SampledProblem(where_diagnosed(self.problem), *rest, [*self.extra, *outputs])

    def rows_of(self, problem: Problem) -> SampledRows:
        return SampledRows(problem, self.suspects, self.extra)

    def keep_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def judge(self, outlook: Outlook) -> Judged:
        estimate = self.rows.run(
            self.problem.but(outlook=outlook).budget(), self.problem.formula, {}
        )
        return judge(self.problem, estimate, self.rows.stored)

    def tensor(self, name: str = OBSERVED) -> np.ndarray:
        """A whole input, or the whole output. One that is on a GPU is downloaded."""
        source = self.rows.problem.inputs[name]
        source = source.on_host() if isinstance(source, Placed) else source
        assert isinstance(source, np.ndarray)
        return source

    def in_tiles(self, tile: int, name: str = OBSERVED) -> Source:
        """The same, with its last axis cut into tiles. It stays on its GPU if it can."""
        source = self.rows.problem.inputs[name]
        *outer, last = source.shape
        shape = (*outer, max(last // tile, 1), min(tile, last))
        if isinstance(source, Placed) and source.is_as_stored:
            return Placed(lent(source.tensor).reshape(shape), tuple(range(len(shape))), shape)
        return self.tensor(name).reshape(shape)

    @cached_property
    def truth(self) -> np.ndarray:
        """The reference, as a correct kernel would store it."""
        return np.asarray(self.problem.store.round(self.judged.reference))

    @cached_property
    def unusual(self) -> np.ndarray:
        """The elements that are further off than rounding makes them on unsorted terms."""
        return np.asarray(self.judge("typical").outside)

    @property
    def working(self) -> Format:
        return self.problem.working

    @property
    def output(self) -> Format:
        return self.problem.store.format

    @property
    def length(self) -> int:
        return self.problem.row_length

    @property
    def observed(self) -> FormulaNode:
        """The kernel's output, as an input to a formula."""
        return FormulaNode("input", name=OBSERVED, per_row=not self.formula.varies)

    def with_input(self, name: str, source: Source) -> tuple[FormulaNode, dict[str, Any]]:
        """A further input shaped like the output: its node, and the changes that supply it."""
        inputs = {**self.problem.inputs, f"@{name}": source}
        return self.observed.but(name=f"@{name}"), {"inputs": inputs}

    @cached_property
    def inputs(self) -> dict[FormulaNode, Format]:
        sources = self.problem.inputs
        return {node: format_of(sources[node.name].dtype) for node in self.formula.find("input")}

    @cached_property
    def reductions(self) -> list[FormulaNode]:
        return data_reductions(self.formula)

    @cached_property
    def healthy_forms(self) -> list[FormulaNode]:
        """Each way to write the op, the usual one first."""
        others = (node for form, node in self.forms.items() if form.fix is None)
        return list(dict.fromkeys([self.formula, *others]))

    @cached_property
    def pattern(self) -> Pattern:
        return find_pattern(self.problem, self.shape)

    @cached_property
    def _budget(self) -> Budget:
        return self.problem.budget()

    def estimate(self, node: FormulaNode) -> Estimate:
        self.keep_time()
        return Estimate(*self.rows.run(self._budget, node, self._estimates))

    def exact(self, node: FormulaNode) -> np.ndarray:
        return np.asarray(self.estimate(node).value)

    def exact_given(
        self, values: Mapping[FormulaNode, np.ndarray], frozen: Iterable[FormulaNode] = ()
    ) -> Any:
        """The exact output if some nodes had other values, and the `frozen` ones kept theirs."""
        changed = {node: Estimate(value) for node, value in values.items()}
        same = [n for n in self.formula.nodes if not any(m in changed for m in n.nodes)]
        known = {node: Estimate(self.exact(node)) for node in (*same, *frozen)} | changed
        return self.rows.run(self._budget, self.formula, known).value

    def predict(self, formula: FormulaNode) -> np.ndarray:
        """The stored output of the kernel that `formula` describes."""
        self.keep_time()
        value = self.rows.replay(self.rows.problem.but(formula=formula))
        return np.asarray(self.problem.store.round(value))

    def cost(self, formula: FormulaNode) -> float:
        """Zero for a model that reproduces the sample."""
        if formula not in self._costs:
            apart = steps_apart(self.actual, self.predict(formula), self.output)
            if self.judged.unjudged is not None:
                apart[self.judged.unjudged] = 0
            self._costs[formula] = description_bits(apart)
        return self._costs[formula]

    def is_reproduced_by(self, formula: FormulaNode) -> bool:
        """Whether so little is left that searching on is pointless."""
        return self.cost(formula) <= 0.01 * self.failures

    @property
    def failures(self) -> int:
        """How many of the sampled elements are to be explained."""
        return int(np.count_nonzero(self.failing))

    @property
    def variety(self) -> int:
        """How many different values they have. Many faults give all zeros, or all NaN."""
        return len(np.unique(self.actual[self.failing]))

    @cached_property
    def distinct_share(self) -> float:
        """Of the sampled rows. One that repeats another, inputs and all, is no further evidence."""
        tensors = self.rows.frame.inputs.values()
        rows = {tuple(hash(t[row].tobytes()) for t in tensors) for row in range(len(self.actual))}
        return len(rows) / len(self.actual)

    @property
    def models_tried(self) -> int:
        return len(self._costs)

    @cached_property
    def resolution(self) -> np.ndarray:
        """How far a healthy kernel's stored output may be from the reference."""
        gap = spacing(self.judged.reference, self.output) / 2
        return np.asarray(gap if self.judged.bound is None else gap + self.judged.bound)

    def _bits_lost(self, output: np.ndarray) -> np.ndarray:
        """How many bits worse than healthy each element of an output is."""
        apart = steps_apart(output, self.truth, self.output)
        healthy = np.fmax(self.resolution / spacing(self.judged.reference, self.output), 0.5)
        return np.asarray(np.log2(1 + apart / healthy), float)

    def error_profile(self, output: np.ndarray) -> np.ndarray:
        """The bits lost: the mean, the median, and the worst."""
        bits = self._bits_lost(output)
        usual = bits[self.rows.unbiased]
        return np.array([usual.mean(), np.median(usual), np.quantile(bits, 0.98)])

    def errs_like(self, *formulas: FormulaNode, margin: float = 2.5) -> bool:
        """Whether the output's errors are about as large as, or between, those of some models."""
        seen = self.error_profile(self.actual)
        models = np.array([self.error_profile(self.predict(formula)) for formula in formulas])
        low, high = models.min(0), models.max(0)
        is_as_common = low[0] / (1 + margin) <= seen[0] <= high[0] * (1 + margin)
        return bool(is_as_common and ((low - margin <= seen) & (seen <= high + margin)).all())

    def _errs_in_part_like(self, *formulas: FormulaNode) -> bool:
        """Whether a fair share of the errors have those models' size, whatever wrecked the rest."""
        usual = self.rows.unbiased
        seen = self._bits_lost(self.actual)[usual]
        sizes = [np.median(self._bits_lost(self.predict(f))[usual]) for f in formulas]
        return bool(np.mean((seen > max(min(sizes) - 3, 2)) & (seen < max(sizes) + 1)) > 0.1)

    def might_err_like(self, *formulas: FormulaNode, margin: float) -> bool:
        """Whether the errors' size leaves a search among such models any hope."""
        return (
            self.actual.size < 8
            or self.errs_like(*formulas, margin=margin)
            or self._errs_in_part_like(*formulas)
        )


def data_reductions(formula: FormulaNode) -> list[FormulaNode]:
    """The reductions over data, as against those that look for a position."""
    return [n for n in formula.nodes if n.reduces and POSITION not in n.args[0].args[1:]]


def divisions_by_length(formula: FormulaNode) -> list[FormulaNode]:
    def is_length(node: FormulaNode) -> bool:
        return COUNT in node.nodes and not any(node.find("input"))

    return [node for node in formula.find("div") if is_length(node.args[1])]
