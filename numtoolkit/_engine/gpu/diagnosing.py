"""The passes of a diagnosis over a whole tensor that is on a device."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.delivery import Delivery, awaiting
from numtoolkit._engine.gpu.compiled import Piece, TileSpec
from numtoolkit._engine.gpu.families import with_overhang
from numtoolkit._engine.gpu.groups import in_groups
from numtoolkit._engine.gpu.stream import Stream
from numtoolkit._engine.gpu.verdicts import Outputs
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box
from numtoolkit._engine.tiles import Tiling, flat_indices
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, widen
from numtoolkit._graph.rewrites import at_working_precision
from numtoolkit._interpreters.budget import Partial
from numtoolkit._interpreters.evaluate import Frame, evaluate
from numtoolkit._interpreters.modelled import Modelled

TILE_ELEMENTS = 1 << 26  # XLA may hold a few float64 copies of a tile
_EXAMPLES = 8  # from each tile

# From the problem, its output, a model's output and the budget around that, to some flags.
Sorter = Callable[[Problem, Array, Array, Array | None], tuple[Array, ...]]


def marks_on_device(
    problem: Problem, test: Callable[[Problem, Judged], Array]
) -> Iterator[tuple[Box, np.ndarray]]:
    tiling, padded = with_overhang(Tiling.of(problem, TILE_ELEMENTS))
    stream = Stream(tiling, TileSpec.of(tiling, padded, extra=test))
    for box, marks in stream.over_outputs(_marks):
        ends = zip(box, problem.output_shape, strict=True)
        inside = tuple(slice(part.start, min(part.stop, size)) for part, size in ends)
        yield inside, marks[tuple(slice(part.stop - part.start) for part in inside)]


def _marks(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> Array:
    return spec.extra(spec.problem, _judged(spec, piece, partials))


def _judged(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> Judged:
    outputs = Outputs.of(spec.estimate(piece, partials), spec.stored(piece), spec.in_output(piece))
    return outputs.judged(spec.problem)


def survey_on_device(problem: Problem, visit: Callable[[Judged], object]) -> bool:
    """`visit` is traced on the whole output as one tile, and must `deliver` what it finds.

    False, with nothing delivered, if the device lacks the memory: about 30 bytes an element.
    """
    deliveries: list[Delivery] = []

    def survey(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> list[Array]:
        with awaiting(deliveries):
            visit(_judged(spec, piece, partials))
        return [array for _, array in deliveries]

    tiling = Tiling(problem, problem.shape)
    try:
        ((_, arrays),) = Stream(tiling, TileSpec.of(tiling, ())).over_outputs(survey)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return False
        raise
    for (take, _), array in zip(deliveries, arrays, strict=True):
        take(array)
    deliveries.clear()  # the compiled program outlives them
    return True


def replayed_on_device(problem: Problem, sorter: Sorter) -> Iterator[tuple[list[int], np.ndarray]]:
    """For each tile: its size and the count of each flag, and some outputs that have the last.

    The formula is a model of a kernel, whose running totals need whole rows.
    """
    tile = [size if axis in problem.axes else 1 for axis, size in enumerate(problem.shape)]
    for axis in reversed(problem.kept_axes):
        tile[axis] = max(1, min(problem.shape[axis], TILE_ELEMENTS // math.prod(tile)))
    tiling, padded = with_overhang(Tiling(problem, tuple(tile)))
    extra = problem.formula, sorter
    spec = TileSpec.of(tiling, padded, extra=extra).but(
        formula=at_working_precision(problem.formula)
    )
    for box, (counts, examples) in Stream(tiling, spec).over_outputs(_replayed):
        yield counts.tolist(), flat_indices(box, examples[examples >= 0], problem.output_shape)


def _replayed(spec: TileSpec, piece: Piece, partials: list[list[Partial]]) -> tuple[Array, Array]:
    (formula, sorter), carrier = spec.extra, np.dtype(np.float64)
    window, shape = spec.window(piece), spec.output_shape
    runtime_zero = jax.lax.optimization_barrier(jnp.zeros((), np.int64))
    model = Modelled(formula, spec.working, carrier, jnp, runtime_zero)
    frame = Frame(window.inputs, spec.shape, spec.axes, window.length)
    value = jnp.broadcast_to(evaluate(formula, model, frame, {}), shape)
    actual, bound = widen(spec.stored(piece), carrier), spec.estimate(piece, partials).bound
    inside = spec.in_output(piece)
    flags = [inside & flag for flag in (True, *sorter(spec.problem, actual, value, bound))]
    places = jnp.where(flags[-1].ravel(), jnp.arange(actual.size, dtype=np.int32), -1)
    examples = in_groups(places, -(-places.size // _EXAMPLES), -1).max(1)
    return jnp.stack([flag.sum(dtype=np.int32) for flag in flags]), examples
