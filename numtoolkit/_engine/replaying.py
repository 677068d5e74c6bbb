"""Hold an output to a model of a faulty kernel: to its very bits, or else to within rounding."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import HOST, Backend, Evaluator, Reducer, Tile
from numtoolkit._engine.passes import sweep
from numtoolkit._engine.placement import is_diagnosed_on_gpu
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.arrays import Array, namespace, total, widen
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node

_COUNTEREXAMPLES = 6
_FUSED = 1 << 26  # elements of a tile on a GPU, of which XLA may hold a few float64 copies
_MOST_TURNS = 1 << 13
_WIDTH = 1.5  # bounds around a model's output: one for the kernel, and some for the model


@dataclass(frozen=True)
class Tally:
    size: int = 0  # of the part of the output that was covered
    matched: int = 0
    unknown: int = 0  # the elements that depend on memory outside the dump, or have no answer
    unexplained: int = 0
    counterexamples: tuple[int, ...] = ()  # a few flat indices of the unexplained

    @property
    def replay(self) -> float:
        return self.matched / (self.size - self.unknown) if self.size > self.unknown else 1.0


class Sorted(NamedTuple):
    """Flags for each element of a tile."""

    matched: Array
    unknown: Array
    unexplained: Array


@dataclass(frozen=True, eq=False)
class Replay:
    model: Problem
    original: Problem  # a faulty kernel may still round whatever this allows
    has_unknowns: bool = False  # whether the model's NaNs stand for values that no dump holds

    @cached_property
    def structure(self) -> Problem:
        """The model, with the budget that is left once its own roundings are known."""
        model = self.model
        strip = (
            rewrites.at_working_precision if model.is_bounded else rewrites.with_roundings_as_nodes
        )
        # An edit may bring new operands to round, unless the output was held to a tighter level.
        structure = model.but(root=strip(model.root))
        is_widest = model.level >= self.original.levels[-1]
        return structure.but(level=max(model.level, *structure.levels)) if is_widest else structure

    @cached_property
    def _evaluators(self) -> dict[Problem, Evaluator[Any]]:
        return {one: Evaluator(one.inputs, one.budget()) for one in (self.structure, self.original)}

    def _bound(self, tile: Tile, problem: Problem) -> Array | None:
        """Return the bound of the structure or of the original, on a tile of the model."""
        if (xp := tile.evaluator.backend.xp) is np:
            evaluator = self._evaluators[problem]
            return evaluator.interpreter.estimate(evaluator(problem.root, *tile.parts)).bound
        there = replace(tile, roots=(problem.root,)).but(interpreter=problem.budget(xp), known={})
        return there.estimate().bound

    def reaches(self, actual: Array, value: Array, bound: Array | None) -> Array:
        """Return where the output is within rounding of the model's values."""
        model = self.model
        printed, scale = model.printed.get(ACTUAL), _WIDTH if model.is_bounded else 1.0
        width = total(None if bound is None else scale * bound, printed and printed.around(actual))
        reached = model.store.matches(actual, value)
        return reached if width is None else reached | model.store.admits(actual, value, width)

    @cached_property
    def _is_emulated(self) -> bool:
        """Outside rows, a budget gives the same values as an emulation, and so saves a pass."""
        has_sums = any(n.numerics.accumulator or n.numerics.products for n in self.model.nodes)
        return self.model.is_bounded or self.model.rows is not None or has_sums

    def sorted(self, tile: Tile, negligible: float = 0.0) -> Sorted:
        """No budget is computed if the share of mismatches is `negligible`."""
        model, estimate = self.model, tile.estimate()
        actual = widen(tile.stored(model.output), model.carrier)
        xp, value = namespace(actual), estimate.value.astype(model.carrier)
        predicted = model.store.round(value)
        matched = _same_bits(actual, predicted)
        unknown = (
            ~matched & xp.isnan(predicted) & (self.has_unknowns or not model.store.format.has_nan)
        )
        left = ~(matched | unknown)
        for problem in (self.structure, self.original):
            if xp is not np or np.count_nonzero(left) > negligible * left.size:
                is_known = problem is self.structure and not self._is_emulated
                bound = estimate.bound if is_known else self._bound(tile, problem)
                left = left & ~self.reaches(actual, value, bound)
        return Sorted(matched, unknown, left)

    def _sweep(self, reduce: Any, box: Box | None, backend: Backend = HOST) -> Iterator[Any]:
        if self._is_emulated:
            return sweep(self.model, self.model.emulation(backend.xp), reduce, box, backend)
        return sweep(self.structure, self.structure.budget(backend.xp), reduce, box, backend)

    def over(self, reduce: Any, box: Box | None = None) -> Iterator[Any]:
        """Yield what `reduce` makes of each tile of the model's output."""
        return (result for _, result in self._sweep(reduce, box))

    @cached_property
    def _stays_on_gpu(self) -> bool:
        """Each addition that follows another in a lane is a launch there."""
        model, inputs = self.model, self.original.inputs
        ordered = (node for node in model.nodes if node.numerics.order or node.numerics.accumulator)
        return (
            all(model.inputs.get(name) is tensor for name, tensor in inputs.items())
            and is_diagnosed_on_gpu(model)
            and all(_is_short(node) for node in ordered)
        )

    def _counts_on_gpu(self) -> Iterator[Any]:
        from numtoolkit._engine.gpu.backend import Device
        from numtoolkit._engine.gpu.verdicts import counted

        model, budgets = self.model, self._evaluators
        keys = (budget.interpreter.key(problem.nodes) for problem, budget in budgets.items())
        key = Sorted, model.store, model.is_bounded, self._is_emulated, self.has_unknowns, *keys
        others = (model.output, 0), *((problem.root, 0) for problem in budgets)
        count = Reducer(lambda tile: counted(self.sorted(tile)), key, others)
        return self._sweep(count, None, Device.of(model, _FUSED))

    def tally(
        self,
        box: Box | None = None,
        negligible: float = 0.0,
        most: float = math.inf,
        deadline: float = math.inf,
    ) -> Tally:
        """Return the counts. The pass ends early past `most` unexplained, or past the deadline."""

        def count(tile: Tile) -> tuple[list[int], np.ndarray]:
            flags = self.sorted(tile, negligible)
            places = np.flatnonzero(flags.unexplained)
            examples = places[:: max(len(places) // _COUNTEREXAMPLES, 1)]
            return list(map(np.count_nonzero, flags)), examples

        is_on_gpu = box is None and self._stays_on_gpu
        tiles = self._counts_on_gpu() if is_on_gpu else self._sweep(count, box)
        totals, examples = np.zeros(4, int), list[int]()
        for part, (counts, local) in tiles:
            totals += boxes.volume(part), *counts
            examples += boxes.flat_indices(part, local[local >= 0], self.model.shape).tolist()
            if totals[-1] > most or time.monotonic() > deadline:
                break
        size, matched, unknown, unexplained = totals.tolist()
        return Tally(size, matched, unknown, unexplained, tuple(examples[:_COUNTEREXAMPLES]))


def _is_short(node: Node) -> bool:
    order = node.numerics.order
    is_plain = node.kind == "reduce" or (node.kind == "contract" and order is None)
    return is_plain and (order is None or order.turns(node.length) <= _MOST_TURNS)


def _same_bits(actual: Array, predicted: Array) -> Array:
    """Return equality that tells the zeros apart, and takes any NaN for any other."""
    xp = namespace(actual, predicted)
    same_sign = xp.signbit(actual) == xp.signbit(predicted)
    return ((actual == predicted) & same_sign) | (xp.isnan(actual) & xp.isnan(predicted))
