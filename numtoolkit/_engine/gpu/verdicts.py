"""Judge, screen and tally elements on a device, reading each once. Instructions set its pace."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine import boxes, passes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import AWAITED, Tile
from numtoolkit._engine.gpu.backend import Device, device_of, for_xla, reducer, unpadded
from numtoolkit._engine.gpu.families import sweep
from numtoolkit._engine.host.screen import first_row_is_judged
from numtoolkit._engine.plans import Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import own_jax_settings
from numtoolkit._engine.verdicts import Bias, Judged, Screening, judge, screened, takes_lower_bound
from numtoolkit._floats.arrays import Array, Shape, widen
from numtoolkit._floats.rounding import binade
from numtoolkit._interpreters.values import FLOAT64_CARRIER, Estimate

# Lists of terms to add, and of sizes of which to keep the largest. No size is negative or NaN.
Statistics = tuple[list[Array], list[Any]]
_GROUPS = 256  # of a tile's rows; each names its last doubtful one
_EXAMPLES = 8  # from each tile


class Outputs(NamedTuple):
    """Elements and their estimates, in arrays of one shape that are zero in the padding."""

    actual: Array
    value: Array  # with any bound as its imaginary part, so that XLA computes the two together
    also: tuple[Array, ...]

    @classmethod
    def of(cls, estimate: Estimate, stored: Array, is_inside: Array) -> "Outputs":
        value, bound, also = estimate
        if bound is not None:
            value = jax.lax.complex(*jnp.broadcast_arrays(value, bound))
        whole = cls(widen(stored, FLOAT64_CARRIER), value, also)
        return jax.tree.map(lambda array: jnp.where(is_inside, array, 0), whole)  # type: ignore[no-any-return]

    @classmethod
    def on(cls, problem: Problem, tile: Tile) -> "Outputs":
        return cls.of(tile.estimate(), tile.stored(problem.output), unpadded(tile))

    @property
    def estimate(self) -> Estimate:
        bound = self.value.imag if jnp.iscomplexobj(self.value) else None
        return Estimate(self.value.real, bound, self.also)

    def judged(self, problem: Problem) -> Judged:
        return judge(problem, self.estimate, self.actual)


class Entry(NamedTuple):
    """A size of which the earliest wins a tie."""

    error: Array
    earliness: Array

    def is_ahead(self, other: "Entry") -> Array:
        wins_tie = (self.error == other.error) & (self.earliness > other.earliness)
        return (self.error > other.error) | wins_tie


class Ratio(NamedTuple):
    """A size that is zero if `bottom` is. Dividing would put a branch in the reduction's loop."""

    top: Array
    bottom: Array

    @classmethod
    def of(cls, top: Array, bottom: Array) -> "Ratio":
        """Both are scaled by about `1 / bottom`, so that their products stay in range."""
        scale = ((0x7FE << 52) - binade(bottom).view(np.int64)).view(np.float64)
        return cls(top * scale, bottom * scale)

    def is_ahead(self, other: "Ratio") -> Array:
        is_larger = self.top * other.bottom > other.top * self.bottom
        return (is_larger & (self.bottom > 0)) | (other.bottom == 0)

    @property
    def value(self) -> Array:
        return jnp.where(self.bottom > 0, self.top / self.bottom, 0)


def in_groups(values: Array, length: int, padding: Array = 0) -> Array:
    flat = values.ravel()
    filler = np.asarray(padding, flat.dtype)
    return jnp.pad(flat, (0, -flat.size % length), constant_values=filler).reshape(-1, length)


def tally(measure: Callable[[Any], Statistics], elements: Any, axes: Shape) -> Statistics:
    """Reduce what `measure` makes of a tree of arrays. It must make zeros of zeros.

    XLA counts a step once for each result that needs it, and would rather store it than pay that
    price. So `measure` is hidden inside the reduction: an operand holds an element, some totals,
    and a flag that says which of the two it is. The compiler always knows, and drops the other.
    """
    shape = jax.tree.leaves(elements)[0].shape
    if all(shape[axis] == 1 for axis in axes):
        return measure(jax.tree.map(lambda array: array.squeeze(axes), elements))

    def settled(element: Any, totals: Statistics, is_element: Array) -> Statistics:
        return _either(is_element, measure(element), totals)  # type: ignore[no-any-return]

    def merge(*operands: Any) -> Any:
        (sums, sizes), (more, others) = (settled(*operand) for operand in operands)
        joined = list(map(jnp.add, sums, more)), list(map(_larger, sizes, others))
        return nothing[0], joined, nothing[2]

    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, elements))
    operands = elements, totals, jnp.ones(shape, bool)
    nothing = jax.tree.map(lambda array: array.dtype.type(0), operands)
    return jax.lax.reduce(operands, nothing, merge, axes)[1]  # type: ignore[no-any-return]


def _larger(a: Any, b: Any) -> Any:
    return _either(a.is_ahead(b) if isinstance(a, Entry | Ratio) else a > b, a, b)


def _either(is_first: Array, first: Any, second: Any) -> Any:
    return jax.tree.map(partial(jax.lax.select, is_first), first, second)


def verdicts_on_device(problem: Problem, visit: Callable[[Box, Judged], Any]) -> Iterator[Any]:
    """Yield `visit(box, judged)` for each tile. Only what that turns to NumPy is downloaded."""
    judging = reducer(_judged, problem, is_small=False)
    for box, judged in passes.sweep(problem, problem.budget(jnp), judging, backend=Device()):
        with own_jax_settings(), np.errstate(all="ignore"):
            found = visit(box, judged)
        yield found


def _judged(problem: Problem, tile: Tile) -> Judged:
    return Outputs.on(problem, tile).judged(problem)


def survey_on_device(problem: Problem, visit: Callable[[Judged], object]) -> bool:
    """Trace `visit` on the whole output as one tile. It must `deliver` what it finds.

    Return False, with nothing delivered, if the device lacks about 30 bytes for each element.
    """

    def survey(problem: Problem, tile: Tile) -> list[Array]:
        visit(_judged(problem, tile))
        return [array for _, array in AWAITED.get()]

    surveyor, device = reducer(survey, problem, object()), Device(Room(sys.maxsize, sys.maxsize))
    token = AWAITED.set([])
    try:
        ((_, arrays),) = passes.sweep(problem, problem.budget(jnp), surveyor, backend=device)
        for (take, _), array in zip(AWAITED.get(), arrays, strict=True):
            take(array)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return False
        raise
    finally:
        AWAITED.reset(token)
    return True


def counted(flags: Sequence[Array]) -> tuple[Array, Array]:
    """Return the count of each flag, and some places that have the last one, padded with -1."""
    places = jnp.where(flags[-1].ravel(), jnp.arange(flags[-1].size, dtype=np.int32), -1)
    examples = in_groups(places, -(-places.size // _EXAMPLES), -1).max(1)
    return jnp.stack([flag.sum(dtype=np.int32) for flag in flags]), examples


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
