"""ATen's pools, as nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numtoolkit._graph.nodes import Node, constant
from numtoolkit._graph.pooling import PADDING, Pool, adaptive, sliding


def _sliding(rank: int, x: Node, ceil_mode: bool, *settings: Any) -> tuple[Pool, list[np.ndarray]]:
    """The pool, and along each axis how many places of each window are data or padding."""
    size, stride, padding, dilation = settings
    columns = (
        np.broadcast_to(one, rank).tolist() for one in (size, stride or size, padding, dilation)
    )
    taps, counts = [], []
    for length, n, step, pad, gap in zip(x.shape[-rank:], *columns, strict=True):
        # The last window may hang over the padding, but must start before it.
        count = (length + 2 * pad - gap * (n - 1) - 1 + ceil_mode * (step - 1)) // step + 1
        count -= ceil_mode and (count - 1) * step >= length + pad
        taps.append(sliding(length, n, step, (pad, pad + step), gap)[:count])
        counts.append(np.minimum(n, length + 2 * pad - step * np.arange(count)))
    return Pool(range(x.ndim - rank, x.ndim), taps), counts


def _adaptive(x: Node, counts: Sequence[int]) -> Pool:
    axes = range(x.ndim - len(counts), x.ndim)
    return Pool(axes, [adaptive(x.shape[a], n) for a, n in zip(axes, counts, strict=True)])


def _mean(pool: Pool, x: Node, counts: Sequence[np.ndarray] | None = None) -> Any:
    counts = counts or [(taps != PADDING).sum(1) for taps in pool.taps]
    sizes = functools.reduce(np.multiply.outer, counts)
    return pool.reduced("sum", x) / (constant(sizes) if np.ptp(sizes) else float(sizes.max()))


def _largest(pool: Pool, x: Node) -> tuple[Node, Node]:
    return pool.reduced("max", x), pool.positions("max", x)


def _average_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    pool, counts = _sliding(rank, x, ceil_mode, size, stride, padding, 1)
    if divisor_override:
        return pool.reduced("sum", x) / divisor_override
    return _mean(pool, x, counts if count_include_pad else None)


def _max_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:  # fmt: skip
    return _largest(_sliding(rank, x, ceil_mode, size, stride, padding, dilation)[0], x)


def _max_pool_gradient(rank: int, grad: Node, x: Node, *rest: Any) -> Node:
    return Pool(range(x.ndim - rank, x.ndim), ()).sent_back(grad, rest[-1], x.shape)


RULES: dict[str, Any] = {
    name: rule
    for rank in (2, 3)
    for name, rule in {
        f"avg_pool{rank}d": functools.partial(_average_pool, rank),
        f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank),
        f"max_pool{rank}d_with_indices_backward": functools.partial(_max_pool_gradient, rank),
        f"_adaptive_avg_pool{rank}d": lambda x, counts: _mean(_adaptive(x, counts), x),
        f"adaptive_max_pool{rank}d": lambda x, counts: _largest(_adaptive(x, counts), x),
        f"adaptive_max_pool{rank}d_backward": functools.partial(_max_pool_gradient, rank),
    }.items()
}
