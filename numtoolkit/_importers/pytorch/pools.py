"""ATen's pools, as nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numtoolkit._graph.nodes import Node
from numtoolkit._graph.pooling import Pool, adaptive, sliding


def _sliding(rank: int, x: Node, ceil_mode: bool, size: Any, stride: Any, *rest: Any) -> Pool:
    columns = (np.broadcast_to(one, rank).tolist() for one in (size, stride or size, *rest))
    axes = zip(x.shape[-rank:], *columns, strict=True)
    taps = [sliding(length, n, by, (pad, pad), gap, ceil_mode) for length, n, by, pad, gap in axes]
    return Pool(range(x.ndim - rank, x.ndim), taps)


def _adaptive(x: Node, counts: Sequence[int]) -> Pool:
    axes = range(x.ndim - len(counts), x.ndim)
    return Pool(axes, [adaptive(x.shape[a], n) for a, n in zip(axes, counts, strict=True)])


def _largest(pool: Pool, x: Node) -> tuple[Node, Node]:
    return pool.reduced("max", x), pool.positions("max", x)


def _average_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    pool = _sliding(rank, x, ceil_mode, size, stride, padding, 1)
    if divisor_override:
        return pool.reduced("sum", x) / divisor_override
    return pool.mean(x, count_include_pad)


def _max_pool(
    rank: int, x: Node, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Node, Node]:  # fmt: skip
    return _largest(_sliding(rank, x, ceil_mode, size, stride, padding, dilation), x)


def _max_pool_gradient(rank: int, grad: Node, x: Node, *rest: Any) -> Node:
    return Pool(range(x.ndim - rank, x.ndim), ()).sent_back(grad, rest[-1], x.shape)


RULES: dict[str, Any] = {
    name: rule
    for rank in (2, 3)
    for name, rule in {
        f"avg_pool{rank}d": functools.partial(_average_pool, rank),
        f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank),
        f"max_pool{rank}d_with_indices_backward": functools.partial(_max_pool_gradient, rank),
        f"_adaptive_avg_pool{rank}d": lambda x, counts: _adaptive(x, counts).mean(x),
        f"adaptive_max_pool{rank}d": lambda x, counts: _largest(_adaptive(x, counts), x),
        f"adaptive_max_pool{rank}d_backward": functools.partial(_max_pool_gradient, rank),
    }.items()
}
