"""Read and write parts of a tensor, as NumPy's and PyTorch's brackets do."""

from collections.abc import Sequence

import numpy as np

from numtoolkit._program import build, composites
from numtoolkit._program.stages import Stage, arrange, broadcast

Indices = Sequence[Stage | None]  # for the leading axes; None takes one whole


def indexed(x: Stage, indices: Indices) -> Stage:
    order, given, result = _fronted(x, indices)
    return arrange(composites.pick(arrange(x, order), given), result)


def assigned(x: Stage, indices: Indices, values: Stage, step: str | None = None) -> Stage:
    """`x[indices] = values`, or their combination by the reduction `step`."""
    order, given, result = _fronted(x, indices)
    sent = arrange(broadcast(values, indexed(x, indices).shape), np.argsort(result).tolist())
    changed = composites.put(arrange(x, order), given, sent, step)
    return arrange(changed, np.argsort(order).tolist())


def spliced(x: Stage, part: Stage, axis: int, start: int) -> Stage:
    """With `part` in place of as many elements along `axis`. A loop of these stays one stage."""
    axis %= x.ndim
    ends = slice(start), slice(start + part.shape[axis], None)
    before, after = (
        end.args if end.kind == "concatenate" and end.axis == axis else [end]
        for end in (build.sliced(x, axis, one) for one in ends)
    )
    return build.concatenate([*before, part, *after], axis)


def _fronted(x: Stage, indices: Indices) -> tuple[list[int], list[Stage], list[int]]:
    """The order that puts the indexed axes first, their indices, and the result's own order."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    count = len(np.broadcast_shapes(*(index.shape for index in given)))
    ahead = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # neighbours keep their place
    rest = range(count + ahead, count + x.ndim - len(axes))
    result = [*range(count, count + ahead), *range(count), *rest]
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)], given, result
