"""The screen on a device: one program for a tile, and one small download."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.gpu.compiled import Piece, TileSpec
from numtoolkit._engine.gpu.families import tiling_for_device
from numtoolkit._engine.gpu.groups import Statistics, in_groups, tally
from numtoolkit._engine.gpu.stream import Stream
from numtoolkit._engine.gpu.verdicts import Outputs
from numtoolkit._engine.gpu.windows import XlaBudget, XlaFloor
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.screening import Bias, Screening, takes_floor
from numtoolkit._engine.tiles import Tiling, flat_indices
from numtoolkit._floats.arrays import Array
from numtoolkit._interpreters.budget import Estimate, Partial
from numtoolkit._interpreters.floor import GUARD

_GROUPS = 256  # of a tile's rows; each names its last doubtful one


def screen_on_device(problem: Problem) -> Screening | None:
    """None if the first row has no budget."""
    tiling, padded = tiling_for_device(problem)
    problem = tiling.problem
    arithmetic = XlaFloor if takes_floor(problem) else XlaBudget
    stream = Stream(tiling, TileSpec.of(tiling, padded, arithmetic=arithmetic))
    bias, rows, is_complete, is_judged = Bias(), set(), True, None
    leans: dict[tuple[int, ...], np.ndarray] = {}  # of the rows that span tiles
    for box, (table, *lean) in stream.over_outputs(_screen):
        leaning, net, absolute, signed, doubtful = table[:5].sum(1).tolist()
        if lean:
            panel = tuple(box[axis].start for axis in problem.kept_axes)
            leans[panel], leaning, net = leans.get(panel, 0) + lean[0], 0, 0
        bias += Bias(int(leaning), int(net), absolute, signed)
        is_judged = table[6, 0] if is_judged is None else is_judged
        if doubtful:
            named = table[5][table[5] > 0].astype(np.intp) - 1
            firsts = tuple(slice(0, 1) if a in problem.axes else part for a, part in enumerate(box))
            outputs = flat_indices(firsts, named, problem.output_shape)
            rows.update(problem.rows_of(outputs).tolist())
            is_complete &= len(named) == doubtful
    for net in map(np.sign, leans.values()):
        bias += Bias(int(np.count_nonzero(net)), int(net.sum()))
    if stream.spec.splits_rows:
        is_judged = _first_of_long_rows_is_judged(stream)
    return Screening(np.array(sorted(rows), np.intp), bias, is_complete) if is_judged else None


def _screen(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> tuple[Array, ...]:
    """A table with a column for each group of rows; and each row's lean, if it may go on."""
    outputs = Outputs.of(spec.estimate(piece, partials), spec.stored(piece), spec.in_output(piece))

    def of_element(element: Outputs) -> Statistics:
        doubtful, lean, ulps = element.screened(spec.problem, GUARD if is_floor else 1.0)
        return [lean.astype(np.int32), abs(ulps), ulps, doubtful.astype(np.int32)], []

    def of_row(row: tuple[Any, Array]) -> Statistics:
        (lean, absolute, signed, doubts), _ = row[0] if axes else of_element(row[0])
        sums = [abs(jnp.sign(lean)), jnp.sign(lean), absolute, signed, jnp.sign(doubts)]
        return sums, [jnp.where(doubts > 0, row[1], 0)]

    is_floor, axes = spec.arithmetic is XlaFloor, spec.axes * spec.formula.varies
    rows = tally(of_element, outputs, axes) if axes else outputs
    count = spec.problem.row_count
    numbered = rows, jnp.arange(1, count + 1, dtype=np.int32)
    groups = jax.tree.map(lambda array: in_groups(array, -(-count // _GROUPS)), numbered)
    sums, last = tally(of_row, groups, (1,))
    is_judged = False if spec.splits_rows else _bounds_any(*spec.first_row(piece), [])
    table = jnp.stack(jnp.broadcast_arrays(*sums, *last, is_judged), dtype=np.float64)
    return (table, rows[0][0]) if spec.splits_rows and axes else (table,)


def _bounds_any(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> Array:
    """A floor cannot show that a budget is finite, and an output with none is inconclusive."""
    spec = spec.but(arithmetic=XlaBudget, outlook="likely")
    value, bound, _ = spec.estimate(piece, partials)
    bound = None if bound is None else jnp.where(spec.in_output(piece), bound, np.inf)
    return jnp.asarray(Estimate(jnp.where(spec.in_output(piece), value, 0), bound).bounds_any)


def _first_of_long_rows_is_judged(stream: Stream) -> bool:
    problem, spec = stream.tiling.problem, stream.spec.of_one_row
    row = problem.but(shape=tuple(n if a in spec.axes else 1 for a, n in enumerate(problem.shape)))
    first = Stream(Tiling(row, spec.shape), spec.but(arithmetic=XlaBudget, outlook="likely"))
    return any(found for _, found in first.over_outputs(_bounds_any))
