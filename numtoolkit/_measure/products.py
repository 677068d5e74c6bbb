"""A formula's matrix products as plain arrays, for replaying them on matrix units."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.sources import gather
from numtoolkit._engine.summary import Summary
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT32, Format, format_of
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.rewrites import fused
from numtoolkit._interpreters.budget import narrow_error
from numtoolkit._interpreters.evaluate import Frame, evaluate
from numtoolkit._interpreters.matrix_units import operand_format, units_for
from numtoolkit._interpreters.schedules import Schedule, usual_schedule
from numtoolkit._measure.unit_replay import Epilogue, replay_on_units
from numtoolkit._results.unit_match import UnitMatch

_BATCHES = 4
_LINES = 128  # rows, and columns
_OPERAND_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Products:
    problem: Problem
    formats: tuple[Format, Format]  # of every product's operands

    @classmethod
    def of(cls, problem: Problem) -> "Products | None":
        """None unless one matrix unit could compute them all."""
        if not (problem.is_contraction and problem.working is FLOAT32 and all(problem.shape)):
            return None

        def held(operand: FormulaNode) -> Format:
            stored = problem.inputs[operand.name].dtype if operand.op == "input" else FLOAT32
            return operand_format(operand.held_in or format_of(stored))

        pair, *others = {(held(d.args[0]), held(d.args[1])) for d in problem.formula.find("dot")}
        return cls(problem, pair) if units_for(*pair) and not others else None

    @property
    def may_be_narrow(self) -> bool:
        """Whether some unit would sum them in fewer bits than float32 has."""
        return usual_schedule(self.formats) is not None

    def replay(self) -> UnitMatch | None:
        """On rows and columns from all over the output. Only those leave a GPU."""
        a, b, actual, epilogues = self._at(*self._lines(_LINES))
        return replay_on_units(a, b, self.formats, actual, self.problem.store, *epilogues)

    def narrow_share(self) -> float:
        """The most of its budget that a healthy narrow unit uses, on a sample of the inputs."""
        a, b, _, _ = self._at(*self._lines(_LINES // 4))
        usual = usual_schedule(self.formats)
        assert usual is not None
        with np.errstate(all="ignore"):
            exact = a @ b
            allowed = narrow_error(usual.run(a.shape[-1]), exact, abs(a) @ abs(b))
            shares = abs(_totals(usual, a, b) - exact) / allowed
        return float(shares.max(initial=0, where=np.isfinite(shares)))

    def gives_the_worst(self, schedule: Schedule, summary: Summary) -> bool:
        """Whether it gives the largest errors, and a fair sample of those outside the budget."""
        places = [*summary.suspects, *(element.flat_index for element in summary.worst)]
        *batch, height, width, _ = self.problem.shape
        flat = np.array(places or [0], np.intp).reshape(-1, 1, 1)
        a, b, actual, epilogues = self._at(
            *np.unravel_index(flat, (math.prod(batch), height, width))
        )
        with np.errstate(all="ignore"):
            totals = _totals(schedule, a, b)
            outputs = (self.problem.store.round(epilogue(totals)) for epilogue in epilogues)
            return any(same_value(output, actual.astype(float)).all() for output in outputs)

    def _lines(self, most: int) -> tuple[np.ndarray, ...]:
        """A grid of batches, rows and columns."""
        *batch, height, width, depth = self.problem.shape
        batches = _some(math.prod(batch), _BATCHES)
        affordable = _OPERAND_ELEMENTS // (depth * len(batches))
        lines = max(min(affordable, most // math.isqrt(len(batches))), 2)
        return np.ix_(batches, _some(height, lines), _some(width, lines))

    def _at(
        self, batches: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Epilogue]]:
        """Operands as (product, batch, rows, K) and (product, batch, K, columns), the output, and
        the rest of the formula with and without fused multiply-adds.
        """
        problem, model = self.problem, self.problem.model()
        *batch, _, _, depth = problem.shape
        places = (*(np.unravel_index(batches, batch) if batch else ()), rows, columns)
        grid = (*(place[..., None] for place in places), np.arange(depth).reshape(1, 1, 1, -1))
        tensors = {name: gather(source, grid) for name, source in problem.sources.items()}
        count, height, width = np.broadcast_shapes(batches.shape, rows.shape, columns.shape)
        frame = Frame(tensors, (count, height, width, depth), (3,), depth)

        def operands(side: int, shape: tuple[int, ...]) -> np.ndarray:
            dots = problem.formula.find("dot")
            with np.errstate(all="ignore"):
                values = [evaluate(dot.args[side], model, frame, {}) for dot in dots]
            return np.stack([np.broadcast_to(value, shape) for value in values])

        def rest(formula: FormulaNode, totals: np.ndarray) -> np.ndarray:
            known = {
                dot: model.finish(dot, total[..., None], frame)
                for dot, total in zip(problem.formula.find("dot"), totals, strict=True)
            }
            return np.asarray(evaluate(formula, model, frame, known)[..., 0])

        ways = dict.fromkeys([problem.formula, fused(problem.formula, in_sums=False)])
        dots = set(problem.formula.find("dot"))
        return (
            operands(0, (count, height, 1, depth))[..., 0, :],
            operands(1, (count, 1, width, depth))[:, :, 0].swapaxes(-1, -2),
            np.broadcast_to(tensors[ACTUAL][..., 0], (count, height, width)),
            [partial(rest, way) for way in ways if set(way.find("dot")) == dots],
        )


def _totals(schedule: Schedule, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return schedule.totals(np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :])


def _some(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
