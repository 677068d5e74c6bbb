"""What NumPy's brackets read and write. A key holds integers, slices, None, ... and stages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numtoolkit._program import build, indexing
from numtoolkit._program.stages import Stage, as_stage, broadcast, table

Key = Sequence[Any]


def read(x: Stage, key: Key) -> Stage:
    basic, indices = _split(x, key)
    shown = _shown(x, basic)
    return indexing.indexed(shown, indices) if indices else shown


def written(x: Stage, key: Key, values: Stage, step: str | None = None) -> Stage:
    basic, indices = _split(x, key)
    shown = _shown(x, basic)
    shape = (indexing.indexed(shown, indices) if indices else shown).shape
    values = broadcast(build.squeeze(values, range(max(values.ndim - len(shape), 0))), shape)
    part = indexing.assigned(shown, indices, values, step) if indices else values
    return _merged(x, basic, part, 0)


def _split(x: Stage, key: Key) -> tuple[list[Any], list[Stage | None]]:
    """A key that makes a view, and the indices to take from that view, if there are any."""
    key = list(key)
    spare = x.ndim - sum(item is not None and item is not ... for item in key)
    if spare < 0:
        raise IndexError(f"too many indices for an array of {x.ndim} dimensions")
    if ... in key:
        key[key.index(...) : key.index(...) + 1] = [slice(None)] * spare
    if not any(isinstance(item, Stage) for item in key):
        return key, []
    indices = [as_stage(item) if isinstance(item, Stage | int) else None for item in key]
    return [slice(None) if i else item for item, i in zip(key, indices, strict=True)], indices


def _shown(x: Stage, key: Key, axis: int = 0) -> Stage:
    for item in key:
        if item is None:
            x = build.unsqueeze(x, axis)
        else:
            x = (build.sliced if isinstance(item, slice) else build.selected)(x, axis, item)  # type: ignore[operator]
        axis += not isinstance(item, int)
    return x


def _merged(x: Stage, key: Key, part: Stage, axis: int) -> Stage:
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
    return indexing.assigned(x, [*[None] * axis, table(np.array(picked, np.int64))], part)
