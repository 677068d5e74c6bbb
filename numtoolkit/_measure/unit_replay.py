"""Find the matrix unit and the schedule that give a product's output, from plain arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT32, TF32, Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._floats.store import Store
from numtoolkit._interpreters.block_sums import load
from numtoolkit._interpreters.matrix_units import Unit, operand_format, units_for
from numtoolkit._interpreters.schedules import Schedule, schedules, usual_schedule
from numtoolkit._results.unit_match import UnitMatch

Epilogue: TypeAlias = Callable[[np.ndarray], np.ndarray]

LONGEST_SUM = 1 << 17
_COMPARED_PRODUCTS = 1 << 22
_FEWEST_COMPARED = 32
_SCREENED = 12  # cells on which every schedule is tried
# A search's effort is counted in products, so that its result does not depend on the clock.
_EFFORT = 1 << 26
_EFFORT_OF_A_BLOCK = 3000  # NumPy's overhead for one turn of the model's loop
_BEYOND_CHANCE = 16  # bits of error reproduced, beyond the log2 of the schedules tried
_NEARER = 4  # times nearer to an element than the true result is, to account for its error
_MOST = 0.9


def replay_on_units(
    a: np.ndarray,
    b: np.ndarray,
    formats: tuple[Format, Format],
    actual: np.ndarray,
    store: Store,
    *epilogues: Epilogue,
) -> UnitMatch | None:
    """Return the schedule nearest to `actual`, or None if no unit can compute this product.

    `a` is (..., R, K), some whole rows, and `b` is (..., K, C), some whole columns. Their values
    are numbers of `formats`, in any dtype. `actual` is (..., R, C), the kernel's output where they
    meet. Some 128 of each are plenty: the cells that tell most are picked from them.

    An epilogue takes all the float32 totals, shaped as `a @ b` and carried in float64, to the
    values that are then rounded by `store`. It may join leading axes, but not mix rows or columns.
    Give several where a kernel could round its scales and bias in several ways.
    """
    formats, depth = (operand_format(formats[0]), operand_format(formats[1])), a.shape[-1]
    if not (units_for(*formats) and actual.size and 0 < depth <= LONGEST_SUM):
        return None
    with np.errstate(all="ignore"):
        sample = _Sample(a, b, actual, store, epilogues or [lambda totals: totals])
        schedule, outputs, tried = _nearest(sample, schedules(formats, depth))
        cells = sample.compared
        matched = same_value(outputs, sample.actual[:, cells])
        cut = (~same_value(load(x, TF32), x) for x in (sample.left, sample.right))
        usual, healthy = usual_schedule(formats), sample.plain[:, cells]
        if usual is not None:
            healthy = outputs if usual == schedule else sample.outputs(usual, cells)
        return UnitMatch(
            schedule,
            (schedule.unit, *(_equals(sample, schedule) if matched.all() else ())),
            depth,
            matched.size,
            float(matched.mean()),
            float(same_value(healthy, sample.actual[:, cells]).mean()),
            fits=bool(matched.all()) or sample.is_accounted_for(outputs),
            is_telling=sample.bits_reproduced(outputs) >= _BEYOND_CHANCE + math.log2(tried),
            cuts_operands=TF32 in formats and any(lost.any() for lost in cut),
            errors=None if usual is None else _beside(sample, healthy),
        )


class _Sample:
    """A cell is a row and a column. Outputs are held as (leading axes, cells)."""

    def __init__(
        self,
        a: np.ndarray,
        b: np.ndarray,
        actual: np.ndarray,
        store: Store,
        epilogues: Sequence[Epilogue],
    ) -> None:
        a, b = a.astype(np.float64), b.astype(np.float64)
        self.store, self.epilogues, self.shape = store, epilogues, actual.shape
        self.true_totals = round_to(a @ b, FLOAT32)
        leading = self.true_totals.shape[:-2]
        self.left, self.right = (
            np.moveaxis(np.broadcast_to(x, (*leading, *x.shape[-2:])), axis, 0)
            for x, axis in ((a, -1), (b, -2))
        )
        self.actual = self._by_cell(actual.astype(np.float64))
        everywhere = np.arange(self.actual.shape[1])
        self.plain = self._stored(self.true_totals, everywhere)

        # A 16-bit output hides how most elements were summed, so seek out those that show it.
        shuffled = np.random.default_rng(0).permutation(everywhere)
        is_off = ~same_value(self.actual, self.plain).all(0)[shuffled]
        self.products_in_a_cell = len(self.left) * math.prod(leading)
        room = max(_COMPARED_PRODUCTS // self.products_in_a_cell, _FEWEST_COMPARED)
        self.unbiased = min(room, len(shuffled))  # how many of the compared cells, from the first
        rest = shuffled[room:][is_off[room:]]
        self.compared = np.concatenate([shuffled[:room], rest[: room // 4]])
        is_shown = np.isin(self.compared, shuffled[is_off])
        self.screened = self.compared[np.argsort(~is_shown, kind="stable")[:_SCREENED]]

    def _by_cell(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self.shape).reshape(-1, math.prod(self.shape[-2:]))

    def _stored(self, totals: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the outputs at these cells, by the epilogue that suits them best."""
        finals = (np.asarray(epilogue(totals), np.float64) for epilogue in self.epilogues)
        outputs = [self.store.round(self._by_cell(final)[:, cells]) for final in finals]
        return np.asarray(min(outputs, key=lambda stored: self.bits_off(stored, cells).sum()))

    def outputs(self, schedule: Schedule, cells: np.ndarray) -> np.ndarray:
        rows, columns = np.divmod(cells, self.shape[-1])
        totals = self.true_totals.copy()
        totals[..., rows, columns] = schedule.totals(self.left[..., rows], self.right[..., columns])
        return self._stored(totals, cells)

    def distance(self, outputs: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the ULPs from the kernel's outputs. NaN is as far from a number as can be."""
        actual, fmt = self.actual[:, cells], self.store.format
        apart = abs(actual - outputs) / spacing(np.maximum(abs(actual), abs(outputs)), fmt)
        return np.where(same_value(actual, outputs), 0.0, np.fmin(apart, 2.0**fmt.precision))

    def bits_off(self, outputs: np.ndarray, cells: np.ndarray) -> np.ndarray:
        apart = self.distance(outputs, cells)
        return np.asarray((apart > 0) + np.log2(1 + apart))

    def is_accounted_for(self, outputs: np.ndarray) -> bool:
        cells = self.compared
        error, left = self.distance(self.plain[:, cells], cells), self.distance(outputs, cells)
        is_off = (error > 0) | (left > 0)
        return bool(np.mean(_NEARER * left[is_off] <= error[is_off]) >= _MOST)

    def bits_reproduced(self, outputs: np.ndarray) -> float:
        """Return the bits of error explained. Repeated sums, NaN and infinity are no evidence."""
        cells, plain = self.compared, self.plain[:, self.compared]
        gains = self.bits_off(plain, cells) - self.bits_off(outputs, cells)
        gains[~np.isfinite(plain + outputs)] = 0
        totals = self.true_totals.reshape(-1, self.actual.shape[1])[:, cells]
        distinct = np.unique(totals, axis=1, return_index=True)[1]
        return float(gains[:, distinct].sum())


def _nearest(sample: _Sample, candidates: Iterator[Schedule]) -> tuple[Schedule, np.ndarray, int]:
    """Return the best schedule, its outputs at the compared cells, and how many were tried."""
    screened, effort, depth = sample.screened, 0, len(sample.left)
    costs: dict[Schedule, float] = {}
    for schedule in candidates:
        off = sample.bits_off(sample.outputs(schedule, screened), screened)
        costs[schedule] = float(off[:, :_SCREENED].sum())
        effort += _EFFORT_OF_A_BLOCK * schedule.run(depth) // schedule.unit.block
        effort += len(screened) * sample.products_in_a_cell
        if not off.any():
            outputs = sample.outputs(schedule, sample.compared)
            missed = sample.compared[sample.distance(outputs, sample.compared).any(0)]
            if not len(missed):
                return schedule, outputs, len(costs)
            # What refutes one near miss will refute most of the others.
            screened = np.concatenate([screened, missed[:4]])
            effort += len(sample.compared) * sample.products_in_a_cell
        if effort > _EFFORT:
            break
    best = min(costs, key=costs.__getitem__)
    return best, sample.outputs(best, sample.compared), len(costs)


def _equals(sample: _Sample, schedule: Schedule) -> Iterator[Unit]:
    """Yield the other units that give every bit. A recorded one is not confused with the rest."""
    for unit in units_for(*schedule.formats):
        other = replace(schedule, unit=unit)
        is_rival = unit is not schedule.unit and unit.confirmed == schedule.unit.confirmed
        if is_rival and schedule.accumulator in unit.accumulators(schedule.formats[0]):
            rounds = sample.screened, sample.compared
            if not any(sample.distance(sample.outputs(other, c), c).any() for c in rounds):
                yield unit


def _beside(sample: _Sample, usual: np.ndarray) -> Literal["smaller", "alike", "larger"] | None:
    """Return the kernel's errors beside the usual, compared by element so that no outlier sways."""
    cells, model = sample.compared[: sample.unbiased], usual[:, : sample.unbiased]
    own, other = (abs(x - sample.plain[:, cells]) for x in (sample.actual[:, cells], model))
    parts = own / (own + other)
    parts = parts[np.isfinite(parts)]
    if not len(parts):
        return None
    doubt = 1.5 / math.sqrt(len(parts))  # three deviations, at the most
    if parts.mean() - doubt > 0.55:  # a half is level, and this is about a third larger
        return "larger"
    return "smaller" if parts.mean() < 0.05 else "alike"
