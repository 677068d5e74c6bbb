"""A graph's matrix products as plain arrays, for replaying them on matrix units."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.views import read
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import NEW, Node, broadcast, permute, substitute, walk
from numtoolkit._graph.products import quantised_source
from numtoolkit._graph.rows import in_rows
from numtoolkit._interpreters.bound import narrow_error
from numtoolkit._interpreters.emulation import Emulation
from numtoolkit._interpreters.interpreter import Estimate
from numtoolkit._interpreters.matrix_units import operand_format, units_for
from numtoolkit._interpreters.schedules import Schedule, usual_schedule
from numtoolkit._interpreters.values import Values
from numtoolkit._measure.unit_replay import Epilogue, replay_on_units
from numtoolkit._results.unit_match import UnitMatch

_BATCHES = 4
_LINES = 128  # rows, and columns
_OPERAND_ELEMENTS = 1 << 20


class _Arrays(NamedTuple):
    a: np.ndarray  # (product, batch, rows, K)
    b: np.ndarray  # (product, batch, K, columns)
    actual: np.ndarray  # (batch, rows, columns)
    epilogues: list[Epilogue]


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

    @property
    def multiplications(self) -> int:
        return self.problem.root.size * self.nodes[0].length

    def replay(self) -> UnitMatch | None:
        """Return the best match on rows and columns from all over. Only those leave a GPU."""
        if (found := self._at(self._lines(_LINES))) is None:
            return None
        a, b, actual, epilogues = found
        return replay_on_units(a, b, self.formats, actual, self.problem.store, *epilogues)

    def narrow_share(self) -> float:
        """Return the most of its budget that a healthy narrow unit uses, on a sample."""
        found, usual = self._at(self._lines(_LINES // 4)), usual_schedule(self.formats)
        assert found is not None
        assert usual is not None
        a, b = found[:2]
        with np.errstate(all="ignore"):
            exact = a @ b
            allowed = narrow_error(usual.run(a.shape[-1]), exact, abs(a) @ abs(b))
            shares = abs(_totals(usual, a, b) - exact) / allowed
        return float(shares.max(initial=0, where=np.isfinite(shares)))

    def gives_the_worst(self, schedule: Schedule, summary: Summary) -> bool:
        """Return whether it gives the largest errors, and a fair sample of those that fail."""
        places = [*summary.suspects, *(element.flat_index for element in summary.worst)] or [0]
        cells = zip(*np.unravel_index(places, self.problem.shape), strict=True)
        found = [self._at(tuple(range(i, i + 1) for i in cell)) for cell in cells]
        if self.is_transposed or None in found:
            return False
        parts = list(filter(None, found))
        with np.errstate(all="ignore"):
            operands = (np.concatenate([part[side] for part in parts], 1) for side in (0, 1))
            totals = np.split(_totals(schedule, *operands), len(parts), 1)

            def gives_all(way: int) -> bool:
                values = (p.epilogues[way](t) for p, t in zip(parts, totals, strict=True))
                actual = np.concatenate([part.actual for part in parts]).astype(float)
                stored = self.problem.store.round(np.concatenate(list(values)))
                return bool(same_value(stored, actual).all())

            return any(map(gives_all, range(min(len(part.epilogues) for part in parts))))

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

    def _at(self, box: Box) -> _Arrays | None:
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

        def rest(root: Node, is_rounded: bool, scale: "_Scaling", totals: np.ndarray) -> np.ndarray:
            sums = (scale(placed(total), *pair) for total, pair in zip(totals, scales, strict=True))
            known = {n: (box, Estimate(x)) for n, x in zip(self.nodes, sums, strict=True)}
            interpreter = Emulation(FLOAT32) if is_rounded else Values()
            value = Evaluator(problem.inputs, interpreter, known=known)(root, box).value
            return grouped(np.broadcast_to(value, boxes.lengths(box)), batch, rows, columns)

        # Kernels round each later op or fuse some, and apply two scales in turn or as one.
        fused = rewrites.fused(problem.root, in_sums=False)
        roots = {problem.root} | ({fused} if set(self.nodes) <= set(walk([fused])) else set())
        is_scaled = any((a != 1).any() or (b != 1).any() for a, b in scales)
        ways = [
            (root, True, way)
            for root in sorted(roots, key=lambda r: r is fused)
            for way in _SCALINGS[: 3 if is_scaled else 1]
        ]
        if problem.last not in self.nodes or is_scaled:
            ways += [(problem.root, False, way) for way in (_exactly, _as_one)]
        assert problem.actual is not None
        return _Arrays(
            np.stack([grouped(a[0], batch, rows, depth) for a in left]),
            np.stack([grouped(b[0], batch, columns, depth).swapaxes(1, 2) for b in right]),
            grouped(read(problem.actual, box, problem.inputs), batch, rows, columns),
            [partial(rest, *way) for way in ways],
        )


def _single(values: np.ndarray) -> np.ndarray:
    return np.asarray(round_to(values, FLOAT32))


def _exactly(totals: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return totals * (a * b)


def _as_one(totals: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return totals * _single(a * b)


_Scaling = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
_SCALINGS: tuple[_Scaling, ...] = (
    lambda totals, a, b: _single(_single(totals * a) * b),
    lambda totals, a, b: _single(_single(totals * b) * a),
    lambda totals, a, b: _single(_as_one(totals, a, b)),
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
    evaluate = Evaluator(problem.inputs)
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
    if root.kind != "permute" or root.size != root.args[0].size or problem.actual is None:
        return problem
    back = [
        root.axes.index(axis) if axis in root.axes else NEW for axis in range(root.args[0].ndim)
    ]
    return problem.but(root=root.args[0], actual=permute(problem.actual, back))


def _in_frame(problem: Problem, products: list[Node]) -> Problem | None:
    """Return the problem with all that follows its products in normal form, whatever precedes."""
    operands = list(dict.fromkeys(arg for product in products for arg in product.args))
    holes = {x: Node("input", (), x.shape, name=f"@{place}") for place, x in enumerate(operands)}
    if not set(products).isdisjoint(walk(operands)) or problem.actual is None:
        return None
    if (found := in_rows(substitute([problem.root], holes)[0])) is None:
        return None
    (root,) = substitute([found[0]], {hole: operand for operand, hole in holes.items()})
    sides = {tuple(arg.shape for arg in n.args) for n in walk([root]) if n.kind == "contract"}
    if root.shape != found[1].reduced_shape or len(sides) != 1:
        return None
    return problem.but(root=root, actual=build.reshape(problem.actual, root.shape))


def _totals(schedule: Schedule, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return schedule.totals(np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :])
