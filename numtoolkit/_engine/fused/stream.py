"""Feed a problem to the device in slabs, with the next ones on their way while one is judged."""

import functools
import logging
import math
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, starmap

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Partial
from numtoolkit._engine.fused.blocks import Shape, power_of_two
from numtoolkit._engine.fused.record import read_record
from numtoolkit._engine.fused.slab import Method, Piece, Slab, fold, summarise
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, Placed, Source, read
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.tensors import download, is_resident, native
from numtoolkit._engine.threads import in_order
from numtoolkit._engine.tiles import Tiling, box_shape, relocated
from numtoolkit._engine.verdicts import rounds_plainly
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, format_of

# Sizes in elements. XLA may hold a few float64 copies of a slab, and Pallas holds none.
SLAB_ELEMENTS = 1 << 22
_IN_PLACE_ELEMENTS = 2**31 - 2**24  # indices are 32-bit
_IN_PLACE_TOTALS = 1 << 24  # float64 values of a reduction or a matrix product's operand
_PALLAS_SLAB_ELEMENTS = 1 << 26
_UPLOADERS = 4
_IN_FLIGHT = 4  # slabs that the device may be behind

_log = logging.getLogger("numtoolkit")
_refused_by_pallas: set[Slab] = set()


def summarise_on_device(problem: Problem) -> Summary:
    """The problem's carrier must be float64, and no axis empty."""
    with (
        jax.enable_x64(True),
        jax.debug_nans(False),  # the user's own strictness is not meant for this code
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        summary = _by_pallas(problem) if _suits_pallas(problem) else None
        return summary or _Stream(Tiling.of(problem, SLAB_ELEMENTS), "xla").summary()


def _by_pallas(problem: Problem) -> Summary | None:
    """None where Pallas cannot run."""
    tiling = _pallas_tiling(problem)
    hopeful = _Stream(tiling, "pallas, finite")
    if hopeful.slab in _refused_by_pallas:
        return None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
            summary = hopeful.summary()
            finite = math.isfinite(summary.error_norm)
            return summary if finite else _Stream(tiling, "pallas").summary()
    except Exception:  # an old GPU, a JAX without Triton, a full memory: each fails its own way
        _log.info("Pallas failed on %s, so XLA takes over.", problem.formula, exc_info=True)
        _refused_by_pallas.add(hopeful.slab)
        return None


def _is_on_device(problem: Problem) -> bool:
    """Host tensors arrive more slowly than XLA judges them, so Pallas would gain nothing."""
    return problem.is_resident


def _suits_pallas(problem: Problem) -> bool:
    def triton_reads(source: Source) -> bool:
        fmt = format_of(source.dtype)
        return fmt.is_integer or fmt in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)

    return (
        _is_on_device(problem)
        and rounds_plainly(problem)
        and all(map(triton_reads, problem.sources.values()))
        and not any(problem.formula.find("mod", "prod"))
    )


def _pallas_tiling(problem: Problem) -> Tiling:
    """One slab if it can be, since cutting a tensor on the device copies it."""
    if problem.is_matrix_product:
        return Tiling.of(problem, _IN_PLACE_TOTALS // 2)
    few_totals = problem.formula.depth == 0 or problem.row_count <= _IN_PLACE_TOTALS
    if few_totals and math.prod(problem.shape) <= _IN_PLACE_ELEMENTS:
        return Tiling(problem, problem.shape)
    return Tiling.of(problem, min(_PALLAS_SLAB_ELEMENTS, _IN_PLACE_TOTALS * problem.row_length))


class _Stream:
    """Under XLA, slabs are padded to one shape, which problems with other row counts share."""

    def __init__(self, tiling: Tiling, method: Method) -> None:
        by_pallas = method != "xla"
        self.tiling, self.problem = tiling, tiling.problem
        problem, shape = self.problem, list(tiling.tile)
        padded = [a for a, side in enumerate(shape) if problem.shape[a] % side and not by_pallas]
        outermost = next((axis for axis, side in enumerate(shape) if side > 1), None)
        if not by_pallas and outermost in problem.kept_axes:
            shape[outermost] = power_of_two(shape[outermost])
            padded.append(outermost)
        self.sources = problem.sources
        every = tuple(range(len(shape)))
        self.slab = Slab(
            problem.formula,
            problem.working,
            problem.store,
            tuple(problem.uncertainty.items()),
            problem.is_comparison,
            problem.returns_indices,
            tuple(shape),
            problem.axes,
            problem.row_length,
            tuple((n, s.axes if isinstance(s, Placed) else every) for n, s in self.sources.items()),
            tuple(sorted(set(padded))),
            method,
        )

    def summary(self) -> Summary:
        pending: deque[tuple[Box, Slab, Array]] = deque()
        summaries: list[Summary] = []
        with self.tiling.progress:
            for judged in self._records(self._pieces()):
                pending.append(judged)
                if len(pending) > _IN_FLIGHT:
                    summaries = [Summary.of([*summaries, self._read(*pending.popleft())])]
        return Summary.of([*summaries, *starmap(self._read, pending)])

    def _read(self, box: Box, slab: Slab, record: Array) -> Summary:
        box = self.tiling.in_output(box)
        summary = read_record(download(record), math.prod(box_shape(box)))
        if box_shape(box) == slab.problem.output_shape == self.problem.output_shape:
            return summary
        corner = zip(box, slab.problem.output_shape, strict=True)
        padded = tuple(slice(part.start, part.start + side) for part, side in corner)
        return relocated(summary, padded, self.problem.output_shape)

    def _records(
        self, pieces: Iterator[tuple[Box, Slab, Piece]]
    ) -> Iterator[tuple[Box, Slab, Array]]:
        formula, per_panel = self.problem.formula, self.tiling.tiles_per_panel
        for _ in self.tiling.panels():
            partials: list[list[Partial]] = []
            for _ in range(formula.depth if per_panel > 1 else 0):
                carries: list[Partial] = []
                for number in range(per_panel):
                    box, slab, piece = next(pieces)
                    carries = fold(slab, piece, partials, carries)
                    if number % _IN_FLIGHT == 0:
                        jax.block_until_ready(carries)
                partials.append(carries)
            # An output with one value a row needs no more than the piece in hand.
            rest = (
                [(box, slab, piece)]
                if partials and not formula.varies
                else islice(pieces, per_panel)
            )
            for box, slab, piece in rest:
                yield box, slab, summarise(slab, piece, partials)

    def _pieces(self) -> Iterator[tuple[Box, Slab, Piece]]:
        """In the order in which `_records` takes them."""
        tiling = self.tiling
        boxes = (b for p in tiling.panels() for _ in range(tiling.passes) for b in tiling.tiles(p))
        uploaders = 1 if self.problem.is_resident else _UPLOADERS
        for box, slab, piece in in_order(self._piece, boxes, uploaders):
            tiling.progress.advance(math.prod(box_shape(box)))
            yield box, slab, piece

    def _piece(self, box: Box) -> tuple[Box, Slab, Piece]:
        slab, extent = self.slab, box_shape(box)
        if slab.method != "xla" and extent != slab.shape:
            slab = replace(slab, shape=extent)
        with jax.enable_x64(True):  # it is set for each thread
            tensors = {name: _cut(source, box, slab.shape) for name, source in self.sources.items()}
        start = self.tiling.start_of(box)
        matters = slab.padded_axes or self.tiling.tiles_per_panel > 1
        return box, slab, Piece(tensors, np.array([start, *extent], np.int64) if matters else None)


def _cut(source: Source, box: Box, shape: Shape) -> Array:
    """The part of a source in `box`, on the device, padded with zeros to `shape`."""
    if isinstance(source, Placed):
        tensor, axes, sizes = source.tensor, source.axes, source.tensor.shape
    else:
        tensor, axes, sizes = None, tuple(range(len(shape))), source.shape
    own = tuple(box[a] if n > 1 else slice(0, 1) for a, n in zip(axes, sizes, strict=True))
    wanted = tuple(shape[a] if n > 1 else 1 for a, n in zip(axes, sizes, strict=True))
    if is_resident(tensor):
        if wanted == sizes == box_shape(own):
            return tensor
        corner = np.array([part.start for part in own], np.int64)
        return _cut_on_device(tensor, corner, box_shape(own), wanted)
    part = read(source, box) if tensor is None else native(tensor[own])
    if part.shape != wanted:
        padded = np.zeros(wanted, part.dtype)
        padded[tuple(map(slice, part.shape))] = part
        part = padded
    return jax.device_put(part).block_until_ready()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _cut_on_device(tensor: Array, corner: Array, extent: Shape, wanted: Shape) -> Array:
    part = jax.lax.dynamic_slice(tensor, list(corner), extent)
    return jnp.pad(part, [(0, whole - size) for whole, size in zip(wanted, extent, strict=True)])
