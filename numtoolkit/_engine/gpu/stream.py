"""Feed a problem to the device in tiles, with the next ones on their way while one is judged."""

import functools
import math
from collections import deque
from collections.abc import Iterator
from itertools import islice, starmap

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._arithmetic.budget import Partial
from numtoolkit._engine.device import own_jax_settings
from numtoolkit._engine.gpu.compiled import Piece, TileSpec, fold, summarise
from numtoolkit._engine.gpu.record import read_record
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, Placed, Source, read
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.tensors import download, is_resident, native
from numtoolkit._engine.threads import in_order
from numtoolkit._engine.tiles import Tiling, box_shape, relocated
from numtoolkit._floats.arrays import Array, Shape

TILE_ELEMENTS = 1 << 22  # XLA may hold a few float64 copies of a tile
_UPLOADERS = 4
_IN_FLIGHT = 4  # tiles that the device may be behind


def summarise_on_device(problem: Problem) -> Summary:
    """The problem's carrier must be float64, and no axis empty."""
    with own_jax_settings():
        return _Stream(Tiling.of(problem, TILE_ELEMENTS)).summary()


class _Stream:
    """Tiles are padded to one shape, which problems with other row counts share."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        problem, shape = self.problem, list(tiling.tile)
        padded = [a for a, side in enumerate(shape) if problem.shape[a] % side]
        outermost = next((axis for axis, side in enumerate(shape) if side > 1), None)
        if outermost in problem.kept_axes:
            shape[outermost] = 1 << (shape[outermost] - 1).bit_length()
            padded.append(outermost)
        self.sources = problem.sources
        every = tuple(range(len(shape)))
        self.spec = TileSpec(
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
        )

    def summary(self) -> Summary:
        pending: deque[tuple[Box, TileSpec, Array]] = deque()
        summaries: list[Summary] = []
        with self.tiling.progress:
            for judged in self._records(self._pieces()):
                pending.append(judged)
                if len(pending) > _IN_FLIGHT:
                    summaries = [Summary.of([*summaries, self._read(*pending.popleft())])]
        return Summary.of([*summaries, *starmap(self._read, pending)])

    def _read(self, box: Box, spec: TileSpec, record: Array) -> Summary:
        box = self.tiling.in_output(box)
        summary = read_record(download(record), math.prod(box_shape(box)))
        if box_shape(box) == spec.problem.output_shape == self.problem.output_shape:
            return summary
        corner = zip(box, spec.problem.output_shape, strict=True)
        padded = tuple(slice(part.start, part.start + side) for part, side in corner)
        return relocated(summary, padded, self.problem.output_shape)

    def _records(
        self, pieces: Iterator[tuple[Box, TileSpec, Piece]]
    ) -> Iterator[tuple[Box, TileSpec, Array]]:
        formula, per_panel = self.problem.formula, self.tiling.tiles_per_panel
        for _ in self.tiling.panels():
            partials: list[list[Partial]] = []
            for _ in range(formula.depth if per_panel > 1 else 0):
                carries: list[Partial] = []
                for number in range(per_panel):
                    box, spec, piece = next(pieces)
                    carries = fold(spec, piece, partials, carries)
                    if number % _IN_FLIGHT == 0:
                        jax.block_until_ready(carries)
                partials.append(carries)
            # An output with one value a row needs no more than the piece in hand.
            rest = (
                [(box, spec, piece)]
                if partials and not formula.varies
                else islice(pieces, per_panel)
            )
            for box, spec, piece in rest:
                yield box, spec, summarise(spec, piece, partials)

    def _pieces(self) -> Iterator[tuple[Box, TileSpec, Piece]]:
        """In the order in which `_records` takes them."""
        tiling = self.tiling
        boxes = (b for p in tiling.panels() for _ in range(tiling.passes) for b in tiling.tiles(p))
        uploaders = 1 if self.problem.is_resident else _UPLOADERS
        for box, spec, piece in in_order(self._piece, boxes, uploaders):
            tiling.progress.advance(math.prod(box_shape(box)))
            yield box, spec, piece

    def _piece(self, box: Box) -> tuple[Box, TileSpec, Piece]:
        spec, extent = self.spec, box_shape(box)
        with jax.enable_x64(True):  # it is set for each thread
            tensors = {name: _cut(source, box, spec.shape) for name, source in self.sources.items()}
        start = self.tiling.start_of(box)
        matters = spec.padded_axes or self.tiling.tiles_per_panel > 1
        return box, spec, Piece(tensors, np.array([start, *extent], np.int64) if matters else None)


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
