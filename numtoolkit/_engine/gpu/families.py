"""Rewrite a problem to a frame that many shapes share, so that a new one is seldom compiled."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine import passes, placement
from numtoolkit._engine.boxes import Box, lengths, slices, whole
from numtoolkit._engine.evaluation import Evaluator, Tile
from numtoolkit._engine.gpu.backend import Device, reducer, settings_of
from numtoolkit._engine.memo import Memo
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import Borrowed, is_resident, lent, native, own_jax_settings
from numtoolkit._engine.threads import Progress, in_order
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._graph.nodes import LENGTH, NEW, REDUCTIONS, Node, broadcast, compact, permute, walk
from numtoolkit._graph.rows import Rows, resized

# Elements in a tile.
UPLOADED = 1 << 22
SHARED = 1 << 24  # an H100 takes less time over these than Python takes to ask
FUSED = 1 << 28

_MOST_WASTE = 4
_PRODUCT_SIDES = (64, 256, 1024, 2048, 4096)
_UPLOADERS = 4
_recall = Memo(1024)


class Found(NamedTuple):
    """`shape` and `rows` have the problem's flat indices, and `box` may overhang them."""

    box: Box
    shape: Shape
    rows: Rows | None
    result: Any


def sweep(
    problem: Problem, reduce: Callable[[Problem, Tile], Any], lower: bool = False
) -> Iterator[Found]:
    """Yield what `reduce` makes of each tile of the budget, or of its `lower` bound."""
    room = SHARED if problem.is_resident else UPLOADED
    graph = problem.root.key, problem.output.key, problem.rows, problem.working, problem.outlook
    key = graph, settings_of(problem), problem.is_resident, room
    family = _recall(key, lambda: _family(problem, room)) if problem.is_bounded else None
    if family is None:
        budget, device = problem.budget(jnp, lower=lower), Device.of(problem, FUSED)
        for box, result in passes.sweep(problem, budget, reducer(reduce, problem), backend=device):
            yield Found(box, problem.shape, problem.rows, result)
        return
    padded, frame, leaves = family
    tensors = dict(zip((leaf.key for leaf in problem.leaves), problem.tensors, strict=True))
    wholes = {leaf: _reshaped(tensors[one.key], one.shape) for leaf, one in leaves.items()}
    budget, each = padded.budget(jnp, lower=lower), reducer(reduce, padded)
    shape = frame.shape if padded.shape == padded.frame.shape else frame.reduced_shape

    def of_panel(panel: Box) -> Found:
        parts = {n: _cut(wholes[n], tuple(panel[a] for a in one.axes)) for n, one in leaves.items()}
        extent = [min(len(span), n - span[0]) for span, n in zip(panel, frame.shape, strict=True)]
        device = Device(tensors=parts, extent=extent)
        tile = Tile(Evaluator({}, budget, device), (padded.root,), (whole(padded.shape),))
        (result,) = device.map(each, [tile])
        box = tuple(span[:n] for span, n in zip(panel, padded.shape, strict=True))
        return Found(box, shape, frame, result)

    sides = zip(frame.shape, padded.frame.shape, strict=True)
    panels = list(itertools.product(*([range(i, i + s) for i in range(0, n, s)] for n, s in sides)))
    with Progress() as progress:
        for found in in_order(of_panel, panels, 1 if problem.is_resident else _UPLOADERS):
            progress.advance(1 / len(panels))
            yield found


def _reshaped(tensor: Array, shape: Shape) -> Array:
    if tensor.shape == shape:
        return tensor
    with own_jax_settings():
        return lent(tensor).reshape(shape)


def _cut(tensor: Array, box: Box) -> Array:
    """Return a box that may overhang the tensor, padded with anything."""
    shape, index = lengths(box), slices(box)
    if isinstance(tensor, jax.Array) and shape == tensor.shape:
        return tensor
    if isinstance(tensor := lent(tensor), Borrowed):
        return tensor.cut(index, shape)
    if is_resident(tensor):
        with own_jax_settings():
            return _cut_on_device(tensor, box)
    if (part := native(tensor[index])).shape == shape:
        return part
    padded = np.zeros(shape, part.dtype)
    padded[slices(whole(part.shape))] = part
    return padded


@partial(jax.jit, static_argnums=1)
def _cut_on_device(tensor: Array, box: Box) -> Array:
    part = tensor[slices(box)]
    return jnp.pad(part, [(0, len(span) - n) for span, n in zip(box, part.shape, strict=True)])


class _Tensor(NamedTuple):
    key: int  # of the problem's leaf
    axes: Shape  # of the frame, in the order that the tensor has them
    shape: Shape


class _Family(NamedTuple):
    padded: Problem  # of one tile, and with no tensor
    frame: Rows  # the problem's, with neighbouring axes merged
    leaves: dict[Node, _Tensor]


def _family(problem: Problem, room: int) -> _Family | None:
    """Return None if the problem is better off with a program of its own."""
    rows, actual = problem.rows, problem.output
    nodes = walk([problem.root, actual], stop=lambda node: node.is_stored)
    views = [compact(node) for node in nodes if node.is_stored]
    if rows is None or not all(_is_in_frame(node, rows) for node in nodes):
        return None
    orders = {view.key: _own_axes(view) for view in views if _source(view).kind != "number"}

    def role(axis: int) -> tuple[object, ...]:
        """Axes can be merged if they are as far apart in each tensor as they are in the frame."""
        places = (axis in own and (own.index(axis) - long.index(axis),) for own in orders.values())
        return axis in rows.axes, *places

    long = [axis for axis, length in enumerate(rows.shape) if length > 1]
    runs = [list(run) for _, run in itertools.groupby(long, role)]
    shape = tuple(math.prod(rows.shape[axis] for axis in run) for run in runs)
    frame = Rows(shape, tuple(place for place, run in enumerate(runs) if run[0] in rows.axes))
    firsts = [run[0] for run in runs]
    axes = {key: tuple(firsts.index(a) for a in own if a in firsts) for key, own in orders.items()}
    # Padding between the parts of a row would move its positions.
    if len(frame.axes) != bool(rows.axes) or not runs:
        return None
    is_product = all(len(own) < len(runs) for own in axes.values()) and any(
        node.kind == "contract" for node in nodes
    )
    if is_product:
        tile = _product_tile(frame, list(axes.values()), room)
    else:
        is_large = problem.is_resident and math.prod(shape) >= placement.IN_PLACE
        tile = None if is_large else _row_tile(frame, room)
    if tile is None:
        return None
    placed: dict[int, Node] = {}
    leaves: dict[Node, _Tensor] = {}

    def place(view: Node) -> Node:
        if view.key not in placed:
            own, source = axes[view.key], _source(view)
            leaf = source.but(kind="input", value=0, shape=tuple(tile[a] for a in own))
            leaves[leaf] = _Tensor(source.key, own, tuple(shape[a] for a in own))
            order = [own.index(a) if a in own else NEW for a in range(len(tile))]
            placed[view.key] = permute(leaf, order)
        return placed[view.key]

    padded = Rows(tile, frame.axes)
    output = tile if problem.shape == rows.shape else padded.reduced_shape
    root, stored = (broadcast(resized(n, padded, place), output) for n in (problem.root, actual))
    return _Family(problem.but(root=root, actual=stored, rows=padded, inputs={}), frame, leaves)


def _source(view: Node) -> Node:
    view = view.args[0] if view.kind == "permute" else view
    return view.args[0] if view.kind == "reshape" else view


def _own_axes(view: Node) -> list[int]:
    """Return the frame's axes that a tensor lies along, in the tensor's order."""
    long = [axis for axis, length in enumerate(view.shape) if length > 1]
    return sorted(long, key=view.axes.__getitem__) if view.kind == "permute" else long


def _is_in_frame(node: Node, rows: Rows) -> bool:
    """Return whether it can be resized. A hypothesis may have left the normal form."""
    if node.is_stored:
        along = [axis for axis in rows.axes if rows.shape[axis] > 1]
        if (source := _source(compact(node))).kind == "positions":
            return _own_axes(compact(node)) == along != []
        is_count = (source.kind, source.name) == ("number", LENGTH)
        if is_count and source.value != rows.length:
            return False
        return not source.args and node.ndim == len(rows.shape)
    if node.kind == "permute":
        return all(axis in (NEW, place) for place, axis in enumerate(node.axes))
    return node.axes == rows.axes if node.kind in REDUCTIONS else node.kind in ("map", "convert")


def _power_of_four(size: int) -> int:
    return 1 << ((size - 1).bit_length() + 1) // 2 * 2


def _row_tile(frame: Rows, room: int) -> Shape | None:
    """The first axis takes the room that the others leave, however short it is."""
    tile = [_power_of_four(n) if axis in frame.axes else 1 for axis, n in enumerate(frame.shape)]
    for axis in reversed(frame.kept_axes):
        most = max(room // math.prod(tile), 1)
        tile[axis] = min(_power_of_four(frame.shape[axis]), most) if axis else most
    padded = math.prod(-(-n // side) * side for n, side in zip(frame.shape, tile, strict=True))
    is_worth = math.prod(tile) <= room and padded <= room + _MOST_WASTE * math.prod(frame.shape)
    return tuple(tile) if is_worth else None


def _product_tile(frame: Rows, tensors: list[Shape], room: int) -> Shape | None:
    """Rows and columns are given room before the batch, which every tensor has."""

    def side(size: int) -> int:
        longest = _PRODUCT_SIDES[-1]
        return next((n for n in _PRODUCT_SIDES if n >= size), -(-size // longest) * longest)

    tile = [side(n) if axis in frame.axes else 1 for axis, n in enumerate(frame.shape)]
    if math.prod(tile) > max(room // _PRODUCT_SIDES[1], math.isqrt(room)):
        return None
    spans = [own for own in (*tensors, frame.kept_axes) if len(own) > 1]
    is_batch = {axis: all(axis in own for own in spans) for axis in frame.kept_axes}
    for axis in sorted(frame.kept_axes, key=is_batch.__getitem__):
        held = max(math.prod(tile[a] for a in own) for own in (*spans, (axis,)) if axis in own)
        wanted = (_power_of_four if is_batch[axis] else side)(frame.shape[axis])
        tile[axis] = max(min(wanted, room // held, math.isqrt(room)), 1)
    return tuple(tile)
