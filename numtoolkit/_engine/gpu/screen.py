"""The screen on a device: one program for a tile, and one small download."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.evaluation import Tile
from numtoolkit._engine.gpu.backend import device_of, for_xla, unpadded
from numtoolkit._engine.gpu.families import sweep
from numtoolkit._engine.gpu.verdicts import Outputs, Statistics, in_groups, tally
from numtoolkit._engine.host.screen import first_row_is_judged
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.screening import Bias, Screening, screened, takes_lower_bound
from numtoolkit._floats.arrays import Array

_GROUPS = 256  # of a tile's rows; each names its last doubtful one


def screen_on_device(problem: Problem) -> Screening | None:
    """Return None if the first row has no budget. Rows that span tiles are too few to lean."""
    bias, rows, is_complete = Bias(), [np.zeros(0, np.intp)], True
    lower = takes_lower_bound(problem)
    for box, _, frame, table in sweep(problem, _screen, lower):
        is_first, is_judged = not any(span[0] for span in box), table[6, 0]
        if is_first and not (first_row_is_judged(problem) if np.isnan(is_judged) else is_judged):
            return None
        leaning, net, absolute, signed, doubtful = table[:5].sum(1).tolist()
        bias += Bias(int(leaning), int(net), absolute, signed)
        if doubtful:
            assert frame is not None
            named = table[5][table[5] > 0].astype(np.intp) - 1
            firsts = tuple(range(1) if a in frame.axes else span for a, span in enumerate(box))
            rows.append(boxes.flat_indices(firsts, named, frame.reduced_shape))
            is_complete &= len(named) == doubtful
    return Screening(np.unique(np.concatenate(rows)), bias, is_complete)


def _screen(problem: Problem, tile: Tile) -> Array:
    """Return a table with a column for each group of rows."""
    shape = boxes.lengths(tile.parts[0])
    axes = tuple(axis for axis in problem.frame.axes if problem.shape[axis] > 1)

    def of_element(element: Outputs) -> Statistics:
        doubtful, lean, ulps = screened(problem, element.estimate, element.actual)
        return [lean.astype(np.int32), abs(ulps), ulps, doubtful.astype(np.int32)], []

    def of_row(row: tuple[Any, Array]) -> Statistics:
        (lean, absolute, signed, doubts), _ = row[0] if axes else of_element(row[0])
        sums = [abs(jnp.sign(lean)), jnp.sign(lean), absolute, signed, jnp.sign(doubts)]
        return sums, [jnp.where(doubts > 0, row[1], 0)]

    outputs = Outputs.on(problem, tile)
    rows = tally(of_element, outputs, axes) if axes else outputs
    count = math.prod(n for axis, n in enumerate(shape) if axis not in axes)
    numbered = rows, jnp.arange(1, count + 1, dtype=np.int32)
    groups = jax.tree.map(lambda array: in_groups(array, -(-count // _GROUPS)), numbered)
    sums, last = tally(of_row, groups, (1,))
    row = tuple(span if axis in axes else span[:1] for axis, span in enumerate(tile.parts[0]))
    first_row = replace(tile, parts=(row,))
    is_judged = np.nan if device_of(tile).has_folded else _is_judged(problem, first_row)
    return jnp.stack(jnp.broadcast_arrays(*sums, *last, is_judged), dtype=np.float64)


def _is_judged(problem: Problem, row: Tile) -> Array:
    """A lower bound cannot show that a budget is finite, and without one nothing has passed."""
    row = for_xla(row.but(interpreter=problem.but(outlook="likely").budget(jnp), known={}))
    value, bound, _ = row.results()[0]
    is_free = False if bound is None else ~(bound < np.inf) & (abs(value) < np.inf)
    return (unpadded(row) & ~jnp.asarray(is_free)).any()
