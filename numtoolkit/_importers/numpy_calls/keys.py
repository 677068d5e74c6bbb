"""What NumPy's brackets read and write. A key holds integers, slices, None, ... and nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numtoolkit._graph import build, indexing
from numtoolkit._graph.nodes import Node, as_node, broadcast, constant

Key = Sequence[Any]


def read(x: Node, key: Key) -> Node:
    basic, indices = _split(x, key)
    shown = _shown(x, basic)
    return indexing.indexed(shown, indices) if indices else shown


def written(x: Node, key: Key, values: Node, step: str | None = None) -> Node:
    basic, indices = _split(x, key)
    shown = _shown(x, basic)
    shape = (indexing.indexed(shown, indices) if indices else shown).shape
    values = broadcast(build.squeeze(values, range(max(values.ndim - len(shape), 0))), shape)
    part = indexing.assigned(shown, indices, values, step) if indices else values
    return _merged(x, basic, part, 0)


def _split(x: Node, key: Key) -> tuple[list[Any], list[Node | None]]:
    """A key that makes a view, and the indices to take from that view, if there are any."""
    key = list(key)
    spare = x.ndim - sum(item is not None and item is not ... for item in key)
    if spare < 0:
        raise IndexError(f"too many indices for an array of {x.ndim} dimensions")
    if ... in key:
        key[key.index(...) : key.index(...) + 1] = [slice(None)] * spare
    if not any(isinstance(item, Node) for item in key):
        return key, []
    indices = [as_node(item) if isinstance(item, Node | int) else None for item in key]
    return [slice(None) if i else item for item, i in zip(key, indices, strict=True)], indices


def _shown(x: Node, key: Key, axis: int = 0) -> Node:
    for item in key:
        if item is None:
            x = build.unsqueeze(x, axis)
        else:
            x = (build.sliced if isinstance(item, slice) else build.selected)(x, axis, item)  # type: ignore[operator]
        axis += not isinstance(item, int)
    return x


def _merged(x: Node, key: Key, part: Node, axis: int) -> Node:
    if not key:
        return part
    item, is_dropped = key[0], isinstance(key[0], int)
    part = _merged(_shown(x, [item], axis), key[1:], part, axis + (not is_dropped))
    if item is None:
        return build.squeeze(part, axis)
    picked: Any = range(x.shape[axis])[item]
    if is_dropped:
        return indexing.spliced(x, build.unsqueeze(part, axis), axis, picked)
    if picked.step == 1:
        return indexing.spliced(x, part, axis, picked.start)
    return indexing.assigned(x, [*[None] * axis, constant(np.array(picked, np.int64))], part)
