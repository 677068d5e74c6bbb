"""ATen's gathers and scatters, as stages."""

from collections.abc import Callable, Sequence
from typing import Any

from numtoolkit._program import build, composites
from numtoolkit._program.indexing import Indices, assigned, indexed
from numtoolkit._program.stages import Operand, Stage, as_stage

_REDUCTIONS = {"sum": "sum", "add": "sum", "prod": "prod", "multiply": "prod"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _index_put(x: Stage, indices: Indices, values: Stage, accumulate: bool = False) -> Stage:
    return assigned(x, indices, values, "sum" if accumulate else None)


def _cut_to(x: Stage, shape: Sequence[int], but: int | None = None) -> Stage:
    for axis, length in enumerate(shape):
        x = x if axis == but else build.sliced(x, axis, slice(length))
    return x


def _gather(x: Stage, dim: int, index: Stage, sparse_grad: bool = False) -> Any:
    if not x.ndim or x.ndim != index.ndim:
        return NotImplemented
    return build.gather(_cut_to(x, index.shape, dim % x.ndim), index, dim)


def _scatter(x: Stage, dim: int, index: Stage, src: Operand, reduce: str | None = None) -> Any:
    if not x.ndim or build.with_length(index.shape, dim % x.ndim, x.shape[dim]) != x.shape:
        return NotImplemented
    sent = _cut_to(src, index.shape) if isinstance(src, Stage) else as_stage(src)
    return composites.put_along(x, index, sent, dim, reduce and _REDUCTIONS[reduce])


def _scatter_reduce(
    x: Stage, dim: int, index: Stage, src: Stage, reduce: str, include_self: bool = True
) -> Any:
    is_plain = include_self and reduce in _REDUCTIONS
    return _scatter(x, dim, index, src, reduce) if is_plain else NotImplemented


def _index_select(x: Stage, dim: int, index: Stage) -> Stage:
    return build.take(x, build.reshape(index, (index.size,)), dim) if x.ndim else x


RULES: dict[str, Callable[..., Any]] = {
    "index": indexed,
    "_unsafe_index": indexed,
    "index_put": _index_put,
    "_unsafe_index_put": _index_put,
    "_index_put_impl": lambda x, at, values, accumulate=False, unsafe=False: _index_put(
        x, at, values, accumulate
    ),
    "index_select": _index_select,
    "embedding": lambda weight, indices, *_: build.take(weight, indices, 0),
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, "sum"),
    "scatter_reduce": _scatter_reduce,
}
