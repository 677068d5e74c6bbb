"""Feed a problem to the device in tiles, with the next ones on their way while one is judged."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.borrowed import Borrowed
from numtoolkit._engine.device import own_jax_settings
from numtoolkit._engine.gpu import executables
from numtoolkit._engine.gpu.compiled import Piece, TileSpec, fold
from numtoolkit._engine.sources import Box, Placed, Source, read
from numtoolkit._engine.tensors import download, is_resident, lent, native
from numtoolkit._engine.threads import in_order
from numtoolkit._engine.tiles import Tiling, box_shape
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._interpreters.budget import Partial

_UPLOADERS = 4
_IN_FLIGHT = 4  # tiles that the device may be behind

# From a spec, a piece and the reductions that were made beforehand, to a tree of small arrays.
Program = Callable[[TileSpec, Piece, list[list[Partial]]], Any]


@dataclass(frozen=True)
class Stream:
    """No axis of the problem may be empty."""

    tiling: Tiling
    spec: TileSpec
    _glimpsed: list[Borrowed] = field(default_factory=list, init=False)

    def over_outputs(self, program: Program) -> Iterator[tuple[Box, Any]]:
        """Each box of the output with its padding, and what the program makes of it."""
        pending: deque[tuple[Box, Any]] = deque()
        with self.tiling.progress:
            for launched in self._launched(program):
                pending.append(launched)
                if len(pending) > _IN_FLIGHT:
                    yield self._fetched(*pending.popleft())
        while pending:
            yield self._fetched(*pending.popleft())

    def _fetched(self, box: Box, result: Any) -> tuple[Box, Any]:
        corner = zip(self.tiling.in_output(box), self.spec.output_shape, strict=True)
        padded = tuple(slice(part.start, part.start + side) for part, side in corner)
        return padded, jax.tree.map(download, result)

    def _run(self, program: Callable[..., Any], *args: Any) -> Any:
        with own_jax_settings():
            return executables.run(program, self.spec, *args)

    def _launched(self, program: Program) -> Iterator[tuple[Box, Any]]:
        formula, per_panel = self.spec.formula, self.tiling.tiles_per_panel
        pieces = self._pieces()
        for _ in self.tiling.panels():
            partials: list[list[Partial]] = []
            for _ in range(formula.depth if per_panel > 1 else 0):
                carries: list[Partial] = []
                for number in range(per_panel):
                    box, piece = next(pieces)
                    carries = self._run(fold, piece, partials, carries)
                    if number % _IN_FLIGHT == _IN_FLIGHT - 1:
                        jax.block_until_ready(carries)
                partials.append(carries)
            # An output with one value a row needs no more than the piece in hand.
            rest = [(box, piece)] if partials and not formula.varies else islice(pieces, per_panel)
            for box, piece in rest:
                yield box, self._run(program, piece, partials)

    def _pieces(self) -> Iterator[tuple[Box, Piece]]:
        """In the order in which `_launched` takes them."""
        tiling = self.tiling
        boxes = (b for p in tiling.panels() for _ in range(tiling.passes) for b in tiling.tiles(p))
        uploaders = 1 if tiling.problem.is_resident else _UPLOADERS
        for box, piece in in_order(self._piece, boxes, uploaders):
            tiling.progress.advance(math.prod(box_shape(box)))
            yield box, piece

    def _piece(self, box: Box) -> tuple[Box, Piece]:
        spec, problem = self.spec, self.tiling.problem
        with jax.enable_x64(True):  # it is set for each thread
            parts = {n: self._for_jax(_cut(s, box, spec.shape)) for n, s in problem.sources.items()}
            device = next((part.device for part in parts.values() if is_resident(part)), None)
            tensors = {
                name: part
                if is_resident(part)
                else jax.device_put(part, device).block_until_ready()
                for name, part in parts.items()
            }
        if spec.shape == problem.shape and not spec.padded_axes:
            return box, Piece(tensors, None)
        where = self.tiling.start_of(box), problem.row_length, *box_shape(box)
        return box, Piece(tensors, _uploaded(where, device))

    def _for_jax(self, part: Array) -> Array:
        if not isinstance(part, Borrowed):
            return part
        if any(map(operator.gt, self.tiling.problem.shape, self.spec.shape)):
            return part.for_jax()
        self._glimpsed.append(part)  # the only tile, so nothing is gained by freeing it sooner
        return part.glimpse()


@functools.lru_cache(maxsize=1024)
def _uploaded(numbers: tuple[int, ...], device: Any) -> Array:
    with jax.enable_x64(True):
        return jax.device_put(np.array(numbers, np.int64), device)


def _cut(source: Source, box: Box, shape: Shape) -> Array:
    """The part of a source in `box`, padded to `shape`."""
    if isinstance(source, Placed):
        tensor, axes, sizes = source.tensor, source.axes, source.tensor.shape
    else:
        tensor, axes, sizes = None, tuple(range(len(shape))), source.shape
    own = tuple(box[a] if n > 1 else slice(0, 1) for a, n in zip(axes, sizes, strict=True))
    wanted = tuple(shape[a] if n > 1 else 1 for a, n in zip(axes, sizes, strict=True))
    if isinstance(tensor, jax.Array) and wanted == sizes == box_shape(own):
        return tensor
    if isinstance(tensor := lent(tensor), Borrowed):
        return tensor.cut(own, wanted)
    if is_resident(tensor):
        corner = np.array([part.start for part in own], np.int64)
        return _cut_on_device(tensor, corner, box_shape(own), wanted)
    part = read(source, box) if tensor is None else native(tensor[own])
    if part.shape == wanted:
        return part
    padded = np.zeros(wanted, part.dtype)
    padded[tuple(map(slice, part.shape))] = part
    return padded


@functools.partial(jax.jit, static_argnums=(2, 3))
def _cut_on_device(tensor: Array, corner: Array, extent: Shape, wanted: Shape) -> Array:
    part = jax.lax.dynamic_slice(tensor, list(corner), extent)
    return jnp.pad(part, [(0, whole - size) for whole, size in zip(wanted, extent, strict=True)])
