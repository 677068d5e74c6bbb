"""XLA's gathers, scatters and slices at a computed place, as nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.extents import clamped, is_within
from numtoolkit._graph.indexing import spliced
from numtoolkit._graph.nodes import NEW, Node, apply, as_node, broadcast, compact, permute
from numtoolkit._graph.structure import number_in


@dataclass(frozen=True)
class _Picks:
    """Where each element of a gather's result, or of a scatter's updates, lies in the operand."""

    kept: dict[int, int]  # the operand's axes that appear whole, and their places
    picked: list[int]  # its other axes
    flat: Node  # the position over those as one axis, clamped
    is_inside: Node | None  # None if every window is sure to be

    def rows(self, x: Node) -> Node:
        """The operand with its kept axes first, and then the picked ones as one."""
        moved, count = permute(x, [*self.kept, *self.picked]), len(self.kept)
        return build.reshape(moved, (*moved.shape[:count], math.prod(moved.shape[count:])))


def _picks(x: Node, indices: Node, sizes: Sequence[int], numbers: Sequence[Any]) -> _Picks:
    windows, collapsed, mapped, batched, batches = numbers
    ndim = len(windows) + indices.ndim - 1
    outer = [place for place in range(ndim) if place not in windows]
    shown = [axis for axis in range(x.ndim) if axis not in (*collapsed, *batched)]
    places = dict(zip(shown, windows, strict=True))
    kept = {axis: outer[batch] for axis, batch in zip(batched, batches, strict=True)}
    kept |= {a: p for a, p in places.items() if a not in mapped and sizes[a] == x.shape[a]}
    picked = [axis for axis in range(x.ndim) if axis not in kept]
    flat, tests = None, []
    for axis in picked:
        index, last = as_node(0), x.shape[axis] - sizes[axis]
        if axis in mapped:
            index = build.selected(indices, -1, mapped.index(axis))
            index = permute(index, [outer.index(p) if p in outer else NEW for p in range(ndim)])
            tests += [] if is_within(index, 0, last) else [index >= 0, index <= last]
            index = clamped(index, 0, last)
        if sizes[axis] != 1:
            index = index + build.positions(sizes[axis], places[axis], ndim)
        flat = index if flat is None else flat * x.shape[axis] + index
    is_inside = reduce(partial(apply, "and"), tests) if tests else None
    return _Picks(kept, picked, compact(flat or as_node(0), ndim), is_inside)


def _gather(
    x: Node, indices: Node, dimension_numbers: Any, slice_sizes: Any, mode: Any, **params: Any
) -> Node:
    picks = _picks(x, indices, slice_sizes, dimension_numbers)
    places, ndim = list(picks.kept.values()), picks.flat.ndim
    # It picks along an axis that only the indices have, or else along one more.
    free = [place for place in range(ndim) if place not in places]
    places.append(max(free, key=lambda place: picks.flat.shape[place], default=ndim))
    index = picks.flat if free else build.unsqueeze(picks.flat, -1)
    rows = permute(
        picks.rows(x), [places.index(p) if p in places else NEW for p in range(index.ndim)]
    )
    result = build.gather(rows, index, places[-1])
    result = result if free else build.squeeze(result, -1)
    if picks.is_inside is None or mode.name != "FILL_OR_DROP":
        return result
    return apply("where", picks.is_inside, result, float(params["fill_value"]))


def _scatter(
    op: str | None, x: Node, indices: Node, updates: Node, dimension_numbers: Any, **params: Any
) -> Any:
    if op is None and params.get("update_jaxpr") is not None:  # `.at[...].apply`
        return NotImplemented
    windows, inserted, _, batched, _ = dimension_numbers
    lengths = (updates.shape[place] for place in windows)
    sizes = [1 if axis in (*inserted, *batched) else next(lengths) for axis in range(x.ndim)]
    picks = _picks(x, indices, sizes, dimension_numbers)
    rows, flat = picks.rows(x), picks.flat
    # Updates that are out of range go to one more place, which is then cut off.
    spare = int(picks.is_inside is not None and params["mode"].name != "CLIP")
    if picks.is_inside is not None and spare:
        flat = apply("where", picks.is_inside, flat, rows.shape[-1])
    places = list(picks.kept.values())
    order = [*places, *(place for place in range(updates.ndim) if place not in places)]

    def joined(part: Node) -> Node:
        moved = permute(part, order)
        ends = moved.shape[: len(places)], moved.shape[len(places) :]
        return build.reshape(moved, (*ends[0], math.prod(ends[1])))

    index = joined(compact(broadcast(flat, updates.shape), keep=order[len(places) :]))
    changed = composites.put_along(build.pad(rows, -1, 0, spare), index, joined(updates), -1, op)
    axes = [*picks.kept, *picks.picked]
    apart = build.reshape(build.pad(changed, -1, 0, -spare), [x.shape[axis] for axis in axes])
    return permute(apart, np.argsort(axes).tolist())


def _dynamic_slice(x: Node, *starts: Node, slice_sizes: Sequence[int], **_: Any) -> Node:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        last = x.shape[axis] - size
        if (first := _known(start, last)) is None:
            x = build.take(x, clamped(start, 0, last) + build.positions(size), axis)
        else:
            x = build.sliced(x, axis, slice(first, first + size))
    return x


def _dynamic_update_slice(x: Node, update: Node, *starts: Node, **_: Any) -> Node:
    axis = next((a for a in range(x.ndim) if x.shape[a] != update.shape[a]), None)
    if axis is None:
        return update
    start, size, length = starts[axis], update.shape[axis], x.shape[axis]
    band = _dynamic_slice(x, *starts, slice_sizes=build.with_length(x.shape, axis, size))
    band = _dynamic_update_slice(band, update, *starts)
    if (first := _known(start, length - size)) is not None:
        return spliced(x, band, axis, first)
    offset = build.positions(length) - clamped(start, 0, length - size)
    is_new = build.along(apply("and", offset >= 0, offset < size), axis, x.ndim)
    return apply("where", is_new, build.take(band, clamped(offset, 0, size - 1), axis), x)


def _known(start: Node, last: int) -> int | None:
    found = number_in(start) if last else 0
    return None if found is None else min(max(int(found), 0), last)


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": partial(_scatter, None),
    "scatter-add": partial(_scatter, "sum"),
    "scatter-sub": lambda x, at, updates, **params: _scatter("sum", x, at, -updates, **params),
    "scatter-mul": partial(_scatter, "prod"),
    "scatter-max": partial(_scatter, "max"),
    "scatter-min": partial(_scatter, "min"),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
