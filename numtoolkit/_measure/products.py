"""Find the matrix unit and the schedule that give the output of a graph's matrix products."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.views import read
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT32, TF32, Format
from numtoolkit._floats.rounding import Store, round_to, spacing
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, broadcast, substitute, walk
from numtoolkit._graph.rows import in_rows
from numtoolkit._graph.structure import quantised_source
from numtoolkit._interpreters.block_sums import Schedule, load, schedules, usual_schedule
from numtoolkit._interpreters.bound import narrow_error
from numtoolkit._interpreters.emulation import Emulation
from numtoolkit._interpreters.matrix_units import Unit, operand_format, units_for
from numtoolkit._interpreters.values import Estimate, Values
from numtoolkit._results.check import UnitMatch
from numtoolkit._results.comparison import Comparison

_BATCHES = 4
_LINES = 128  # rows, and columns
_OPERAND_ELEMENTS = 1 << 20
_LONGEST_SUM = 1 << 17
_COMPARED_PRODUCTS = 1 << 22
_FEWEST_COMPARED = 32
_SCREENED = 12  # cells on which every schedule is tried
# A search's effort is counted in products, so that its result does not depend on the clock.
_EFFORT = 1 << 26
_EFFORT_OF_A_BLOCK = 3000  # NumPy's overhead for one iteration of the model's loop
_BEYOND_CHANCE = 16  # bits of error reproduced, beyond the log2 of the schedules tried
_NEARER = 4  # times nearer to an element than the true result is, to account for its error
_MOST = 0.9


def _single(values: np.ndarray) -> np.ndarray:
    return np.asarray(round_to(values, FLOAT32))


# A kernel applies its operands' scales in turn or as one, and may fuse that with what follows.
_ROUNDED_SCALINGS = (
    lambda totals, a, b: _single(_single(totals * a) * b),
    lambda totals, a, b: _single(_single(totals * b) * a),
    lambda totals, a, b: _single(totals * _single(a * b)),
)
_FUSED_SCALINGS = (
    lambda totals, a, b: totals * (a * b),
    lambda totals, a, b: totals * _single(a * b),
)


class _Block(NamedTuple):
    """Some whole rows and columns, and the kernel's output where they meet."""

    a: np.ndarray  # (product, batch, rows, K)
    b: np.ndarray  # (product, batch, K, columns)
    actual: np.ndarray  # (batch, rows, columns)
    # The ways in which a kernel could take the products' float32 totals to what it stores.
    epilogues: Sequence[Callable[[np.ndarray], np.ndarray]]


@dataclass(frozen=True, eq=False)
class Products:
    """An output that is elementwise ops on matrix products of one shape, and has no other sum."""

    problem: Problem  # with the products' own shape
    nodes: tuple[Node, ...]
    formats: tuple[Format, Format]  # of every product's operands
    is_transposed: bool = False  # whether the user's output has the elements in another order

    @classmethod
    def of(cls, problem: Problem) -> "Products | None":
        """Return None unless one matrix unit could compute them all."""
        sums = list(filter(rewrites.accumulates, problem.nodes))
        is_product = sums and all(node.kind == "contract" for node in sums)
        if not (is_product and problem.working is FLOAT32 and all(n.args[0].size for n in sums)):
            return None
        pair, *others = {(_format_of(n.args[0]), _format_of(n.args[1])) for n in sums}
        if others or not units_for(*pair) or not problem.root.size:
            return None
        for is_transposed, candidate in enumerate((problem, _untransposed(problem))):
            if (placed := _in_frame(candidate, sums)) is not None:
                nodes = tuple(filter(rewrites.accumulates, placed.nodes))
                return cls(placed, nodes, pair, bool(is_transposed))
        return None

    @property
    def may_be_narrow(self) -> bool:
        """Whether some unit would sum them in fewer bits than float32 has."""
        return usual_schedule(self.formats) is not None

    @np.errstate(all="ignore")
    def replay(self) -> UnitMatch | None:
        """Return the best match on rows and columns from all over. Only those leave a GPU."""
        block = self._at(self._lines(_LINES)) if self.nodes[0].length <= _LONGEST_SUM else None
        return _Cells(block, self.problem.store).match(self.formats) if block else None

    @np.errstate(all="ignore")
    def narrow_share(self) -> float:
        """Return the most of its budget that a healthy narrow unit uses, on a sample."""
        block, usual = self._at(self._lines(_LINES // 4)), usual_schedule(self.formats)
        assert block is not None
        assert usual is not None
        a, b, exact = block.a, block.b, block.a @ block.b
        allowed = narrow_error(usual.run(a.shape[-1]), exact, abs(a) @ abs(b))
        shares = abs(_totals(usual, a, b) - exact) / allowed
        return float(shares.max(initial=0, where=np.isfinite(shares)))

    @np.errstate(all="ignore")
    def gives_the_worst(self, match: UnitMatch, errors: Comparison) -> bool:
        """Return whether it gives the largest errors, and a fair sample of those that fail."""
        summary = errors._summary
        places = [*summary.suspects, *(element.flat_index for element in summary.worst)] or [0]
        cells = zip(*np.unravel_index(places, self.problem.shape), strict=True)
        found = [self._at(tuple(range(i, i + 1) for i in cell)) for cell in cells]
        if self.is_transposed or None in found:
            return False
        a, b, actual, epilogues = zip(*filter(None, found), strict=True)
        totals = _totals(match.schedule, np.concatenate(a, 1), np.concatenate(b, 1))
        for ways in zip(*epilogues, strict=False):
            finals = np.array([way(totals[:, [cell]]) for cell, way in enumerate(ways)])
            if same_value(self.problem.store.round(finals), np.array(actual, float)).all():
                return True
        return False

    @property
    def _axes(self) -> tuple[list[int], list[int], list[int]]:
        """Of the batch, the rows and the columns."""
        product = self.nodes[0]
        a, b = (arg.shape for arg in product.args)
        kept = [axis for axis in range(product.ndim) if axis not in product.axes]
        rows = [axis for axis in kept if b[axis] == 1 != a[axis]]
        columns = [axis for axis in kept if a[axis] == 1 != b[axis]]
        return [axis for axis in kept if axis not in rows + columns], rows, columns

    def _lines(self, most: int) -> Box:
        shape, spans = self.problem.shape, list(boxes.whole(self.problem.shape))
        batch, rows, columns = self._axes
        batches = min(math.prod(shape[axis] for axis in batch), _BATCHES)
        affordable = _OPERAND_ELEMENTS // (self.nodes[0].length * batches)
        lines = max(min(affordable, most // math.isqrt(batches)), 2)
        for axes, count in ((batch, batches), (rows, lines), (columns, lines)):
            for axis in reversed(axes):
                some = np.random.default_rng(0).choice(shape[axis], min(shape[axis], count), False)
                spans[axis], count = boxes.span_of(some), max(count // len(some), 1)
        return tuple(spans)

    def _at(self, box: Box) -> _Block | None:
        """Return None if an operand has scales that vary along K."""
        problem, (batch, rows, columns), depth = self.problem, self._axes, self.nodes[0].axes
        order = [*batch, *rows, *columns, *depth]

        def grouped(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
            lengths = [math.prod(array.shape[axis] for axis in group) for group in groups]
            return array.transpose(order).reshape(lengths)

        def placed(array: np.ndarray) -> np.ndarray:
            return array.reshape([len(box[axis]) for axis in order]).transpose(np.argsort(order))

        found = [
            [_unscaled(problem, *operand, depth) for operand in boxes.operand_boxes(node, box)]
            for node in self.nodes
        ]
        if any(part is None for pair in found for part in pair):
            return None
        left, right = (list(filter(None, side)) for side in zip(*found, strict=True))
        scales = [(a[1], b[1]) for a, b in zip(left, right, strict=True)]

        def epilogue(root: Node, how: Any, scale: Any, totals: np.ndarray) -> np.ndarray:
            sums = (scale(placed(total), *pair) for total, pair in zip(totals, scales, strict=True))
            known = {n: (box, Estimate(x)) for n, x in zip(self.nodes, sums, strict=True)}
            value = Evaluator(problem.inputs, how, known=known)(root, box).value
            return grouped(np.broadcast_to(value, boxes.lengths(box)), batch, rows, columns)

        # Kernels round each later op, or fuse some, or fuse all.
        fused, roots = rewrites.fused(problem.root, in_sums=False), [problem.root]
        if fused is not problem.root and set(self.nodes) <= set(walk([fused])):
            roots.append(fused)
        is_scaled = any((a != 1).any() or (b != 1).any() for a, b in scales)
        scalings = _ROUNDED_SCALINGS if is_scaled else _ROUNDED_SCALINGS[:1]
        ways = [partial(epilogue, root, Emulation(FLOAT32), s) for root in roots for s in scalings]
        if problem.last not in self.nodes or is_scaled:
            ways += [partial(epilogue, problem.root, Values(), s) for s in _FUSED_SCALINGS]
        return _Block(
            np.stack([grouped(a[0], batch, rows, depth) for a in left]),
            np.stack([grouped(b[0], batch, columns, depth).swapaxes(1, 2) for b in right]),
            grouped(read(problem.output, box, problem.inputs), batch, rows, columns),
            ways,
        )


def _format_of(operand: Node) -> Format:
    """Return the type in which a unit would take an operand: its tensor's, or else TF32."""
    source = quantised_source(operand)
    return operand_format(operand.numerics.format or (source and source.format) or FLOAT32)


def _unscaled(
    problem: Problem, operand: Node, box: Box, depth: Sequence[int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return an operand as it is stored, and its scale for each line; None if it has no such."""
    source = quantised_source(operand)
    if operand.is_stored or source is None or source.format is None or source.format is FLOAT32:
        return Evaluator(problem.inputs, Emulation(FLOAT32))(operand, box).value, np.ones(())
    evaluate: Evaluator[Estimate] = Evaluator(problem.inputs)
    (ones,) = substitute([operand], {source: broadcast(1, source.shape)})
    scales = evaluate(ones, box).value
    first = scales[tuple(slice(1 if axis in depth else None) for axis in range(scales.ndim))]
    if (scales != first).any():
        return None
    with np.errstate(all="ignore"):
        stored = np.where(first == 0, 0, evaluate(operand, box).value / first)
    return round_to(stored, source.format), first


def _untransposed(problem: Problem) -> Problem:
    root = problem.root
    if root.kind != "permute" or root.size != root.args[0].size:
        return problem
    back = build.arranged(problem.output, root.axes, range(root.args[0].ndim))
    return problem.but(root=root.args[0], actual=back)


def _in_frame(problem: Problem, products: list[Node]) -> Problem | None:
    """Return the problem with all that follows its products in normal form, whatever precedes."""
    operands = list(dict.fromkeys(arg for product in products for arg in product.args))
    holes = {x: Node("input", (), x.shape, name=f"@{place}") for place, x in enumerate(operands)}
    if not set(products).isdisjoint(walk(operands)):
        return None
    if (found := in_rows(substitute([problem.root], holes)[0])) is None:
        return None
    (root,) = substitute([found[0]], {hole: operand for operand, hole in holes.items()})
    sides = {tuple(arg.shape for arg in n.args) for n in walk([root]) if n.kind == "contract"}
    if root.shape != found[1].reduced_shape or len(sides) != 1:
        return None
    return problem.but(root=root, actual=build.reshape(problem.output, root.shape))


def _totals(schedule: Schedule, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return schedule.totals(np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :])


class _Cells:
    """A cell is a row and a column of a block. Outputs are held as (batch, cells)."""

    def __init__(self, block: _Block, store: Store) -> None:
        self.epilogues, self.store = block.epilogues, store
        self.left, self.right = np.moveaxis(block.a, -1, 0), np.moveaxis(block.b, -2, 0)
        self.true_totals = _single(block.a @ block.b)
        self.actual = block.actual.astype(float).reshape(len(block.actual), -1)
        everywhere = np.arange(self.actual.shape[1])
        self.plain = self._stored(self.true_totals, everywhere)

        # A 16-bit output hides how most elements were summed, so seek out those that show it.
        shuffled = np.random.default_rng(0).permutation(everywhere)
        is_off = ~same_value(self.actual, self.plain).all(0)
        self.products_in_a_cell = self.left[..., 0].size
        room = max(_COMPARED_PRODUCTS // self.products_in_a_cell, _FEWEST_COMPARED)
        self.unbiased, rest = shuffled[:room], shuffled[room:]
        self.compared = np.concatenate([self.unbiased, rest[is_off[rest]][: room // 4]])
        self.screened = self.compared[np.argsort(~is_off[self.compared], stable=True)[:_SCREENED]]

    def match(self, formats: tuple[Format, Format]) -> UnitMatch:
        """Return the schedule that comes nearest, and what it shows."""
        cells, depth, usual = self.compared, len(self.left), usual_schedule(formats)
        schedule, outputs, tried = self._nearest(schedules(formats, depth))
        actual, plain = self.actual[:, cells], self.plain[:, cells]
        healthy = outputs if usual == schedule else self._outputs(usual, cells) if usual else plain
        matched = same_value(outputs, actual)
        error, left = self._distance(plain, cells), self._distance(outputs, cells)
        is_nearer = (_NEARER * left <= error)[(error > 0) | (left > 0)]
        is_cut = (~same_value(load(x, TF32), x).all() for x in (self.left, self.right))
        return UnitMatch(
            schedule,
            (schedule.unit, *(self._equals(schedule) if matched.all() else ())),
            depth,
            matched.size,
            float(matched.mean()),
            float(same_value(healthy, actual).mean()),
            fits=bool(matched.all() or is_nearer.mean() >= _MOST),
            is_telling=self._bits_reproduced(outputs) >= _BEYOND_CHANCE + math.log2(tried),
            cuts_operands=TF32 in formats and any(is_cut),
            errors=None if usual is None else self._beside(healthy),
        )

    def _stored(self, totals: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the outputs at these cells, by the epilogue that suits them best."""
        finals = (way(totals).reshape(self.actual.shape)[:, cells] for way in self.epilogues)
        outputs = (np.asarray(self.store.round(final)) for final in finals)
        return min(outputs, key=lambda stored: self._bits_off(stored, cells).sum())

    def _outputs(self, schedule: Schedule, cells: np.ndarray) -> np.ndarray:
        rows, columns = np.divmod(cells, self.right.shape[-1])
        totals = self.true_totals.copy()
        totals[..., rows, columns] = schedule.totals(self.left[..., rows], self.right[..., columns])
        return self._stored(totals, cells)

    def _distance(self, outputs: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the ULPs from the kernel's outputs. NaN is as far from a number as can be."""
        actual, fmt = self.actual[:, cells], self.store.format
        apart = abs(actual - outputs) / spacing(np.maximum(abs(actual), abs(outputs)), fmt)
        return np.where(same_value(actual, outputs), 0.0, np.fmin(apart, 2.0**fmt.precision))

    def _bits_off(self, outputs: np.ndarray, cells: np.ndarray) -> np.ndarray:
        apart = self._distance(outputs, cells)
        return np.asarray((apart > 0) + np.log2(1 + apart))

    def _bits_reproduced(self, outputs: np.ndarray) -> float:
        """Return the bits of error explained. Repeated sums, NaN and infinity are no evidence."""
        cells, plain = self.compared, self.plain[:, self.compared]
        gains = self._bits_off(plain, cells) - self._bits_off(outputs, cells)
        gains[~np.isfinite(plain + outputs)] = 0
        totals = self.true_totals.reshape(-1, self.actual.shape[1])[:, cells]
        distinct = np.unique(totals, axis=1, return_index=True)[1]
        return float(gains[:, distinct].sum())

    def _nearest(self, candidates: Iterator[Schedule]) -> tuple[Schedule, np.ndarray, int]:
        """Return the best schedule, its outputs at the compared cells, and how many were tried."""
        screened, compared, effort = self.screened, self.compared, 0
        costs: dict[Schedule, float] = {}
        for schedule in candidates:
            off = self._bits_off(self._outputs(schedule, screened), screened)
            costs[schedule] = float(off[:, :_SCREENED].sum())
            effort += _EFFORT_OF_A_BLOCK * schedule.run(len(self.left)) // schedule.unit.block
            effort += len(screened) * self.products_in_a_cell
            if not off.any():
                outputs = self._outputs(schedule, compared)
                if not len(missed := compared[self._distance(outputs, compared).any(0)]):
                    return schedule, outputs, len(costs)
                # What refutes one near miss will refute most of the others.
                screened = np.concatenate([screened, missed[:4]])
                effort += len(compared) * self.products_in_a_cell
            if effort > _EFFORT:
                break
        best = min(costs, key=costs.__getitem__)
        return best, self._outputs(best, compared), len(costs)

    def _equals(self, schedule: Schedule) -> Iterator[Unit]:
        """Yield the other units that give every bit. A recorded one is not mixed with the rest."""
        for unit in units_for(*schedule.formats):
            other, rounds = replace(schedule, unit=unit), (self.screened, self.compared)
            is_rival = unit is not schedule.unit and unit.confirmed == schedule.unit.confirmed
            is_rival &= schedule.accumulator in unit.accumulators(schedule.formats[0])
            misses = (self._distance(self._outputs(other, cells), cells).any() for cells in rounds)
            if is_rival and not any(misses):
                yield unit

    def _beside(self, usual: np.ndarray) -> Literal["smaller", "alike", "larger"] | None:
        """Return the kernel's errors beside the usual, by element so that no outlier sways."""
        cells, model = self.unbiased, usual[:, : len(self.unbiased)]
        own, other = (abs(x - self.plain[:, cells]) for x in (self.actual[:, cells], model))
        parts = own / (own + other)
        if not len(parts := parts[np.isfinite(parts)]):
            return None
        doubt = 1.5 / math.sqrt(len(parts))  # three deviations, at the most
        if parts.mean() - doubt > 0.55:  # a half is level, and this is about a third larger
            return "larger"
        return "smaller" if parts.mean() < 0.05 else "alike"
