"""ATen's views, tensors that share memory, and what a write to one does to the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from numtoolkit._graph import build, indexing
from numtoolkit._graph.nodes import Node, apply, broadcast, constant, permute
from numtoolkit._importers.slots import Show, Slot, written_through
from numtoolkit._importers.tracing import current_origin, refusal

Writes = list[tuple[torch.Tensor, Node]]


def _slice(x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Node:
    return build.sliced(x, dim, slice(start, end, step))


def _expand(x: Node, size: Sequence[int], implicit: bool = False) -> Node:
    known = (1,) * (len(size) - x.ndim) + x.shape
    return broadcast(x, [own if n == -1 else n for n, own in zip(size, known, strict=True)])


VIEWS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("alias", "detach", "lift_fresh"), lambda x: x),
    "slice": _slice,
    "select": build.selected,
    "expand": _expand,
    "view": build.reshape,
    "_unsafe_view": build.reshape,
    "_reshape_alias": lambda x, size, stride: build.reshape(x, size),
    "permute": lambda x, dims: permute(x, [dim % x.ndim for dim in dims]),
    "t": lambda x: build.transpose(x, 0, -1),
    "transpose": build.transpose,
    "squeeze": lambda x, dim=None: build.squeeze(x, dim),
    "unsqueeze": build.unsqueeze,
}


def merged(name: str, show: Show, args: Sequence[Any], whole: Node, part: Node) -> Node:
    """`whole`, after `part` was written to its view."""
    if name == "select":
        dim, start = args[0], args[1] % whole.shape[args[0]]
        return merged("slice", show, (dim, start, start + 1), whole, build.unsqueeze(part, dim))
    if name == "slice" and tuple(args[3:]) in ((), (1,)):
        dim, ends = args[0] if args else 0, (*args[1:], None, None)[:2]
        return indexing.spliced(whole, part, dim, slice(*ends).indices(whole.shape[dim])[0])
    if name in ("t", "transpose"):
        return show(part)
    if name == "permute":
        dims = [dim % whole.ndim for dim in args[0]]
        return permute(part, [dims.index(axis) for axis in range(whole.ndim)])
    if name in VIEWS and part.size == whole.size:
        return build.reshape(part, whole.shape)
    return written_through(show, whole, part)


def written(name: str) -> Callable[..., Node]:
    """The rule for `slice_scatter` and its like."""

    def rule(whole: Node, part: Node, *args: Any) -> Node:
        return merged(name, lambda x: VIEWS[name](x, *args), args, whole, part)

    return rule


def _split(x: Any, sizes: int | Sequence[int], dim: int = 0) -> list[Any]:
    length = x.shape[dim]
    is_even = isinstance(sizes, int)
    starts = list(range(0, max(length, 1), sizes or 1) if is_even else accumulate([0, *sizes[:-1]]))  # type: ignore[arg-type,index]
    return [x.narrow(dim, start, stop - start) for start, stop in pairwise([*starts, length])]


# Those that give several views, as calls on tensors.
PIECES: dict[str, Any] = {
    **{kind + name: _split for kind in ("", "unsafe_") for name in ("split", "split_with_sizes")},
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}


@dataclass(eq=False, kw_only=True)
class Outside(Slot):
    """The slot of a real tensor, which sees what the function writes to others on its storage."""

    tensor: torch.Tensor
    writes: Writes  # to any tensor on that storage, in order
    applied: int = 0

    def read(self) -> Node:
        for other, node in self.writes[self.applied :]:
            self.node = self._after(other, node)
        self.applied = len(self.writes)
        return self.node

    def write(self, node: Node) -> None:
        self.writes.append((self.tensor, node))
        self.node, self.applied = node, len(self.writes)

    def _after(self, other: torch.Tensor, written: Node) -> Node:
        if other.dtype != self.tensor.dtype:
            advice = "Give each of them memory of its own, with .clone()."
            raise refusal(
                "writes to memory that it reads in another type", current_origin(), advice
            )
        x = self.tensor
        places = _places_in(other, x.shape, x.stride(), x.storage_offset())
        if not places.any():
            return self.node
        return apply("where", constant(places == 0), self.node, indexing.moved(written, places))


def strided(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Show:
    """Return the view that `as_strided` gives, which reads memory as `x` lies in it."""
    start = x.storage_offset() if storage_offset is None else storage_offset
    if not (places := _places_in(x, size, stride, start)).all():
        advice = "Call it on the whole tensor, and not on a view."
        raise refusal("reads outside a tensor by as_strided", current_origin(), advice)
    return lambda node: indexing.moved(node, places)


def _places_in(x: torch.Tensor, *layout: Any) -> np.ndarray:
    """Return each element's number in `x`, from 1, or 0, for another layout of the same storage."""
    own, wanted = _offsets(x.shape, x.stride(), x.storage_offset()).reshape(-1), _offsets(*layout)
    places = np.zeros(max(own.max(initial=0), wanted.max(initial=0)) + 1, np.int64)
    places[own] = np.arange(1, own.size + 1)
    return np.asarray(places[wanted])


def _offsets(shape: Sequence[int], steps: Sequence[int], start: Any) -> np.ndarray:
    grids = np.indices(shape, sparse=True)
    return np.asarray(sum((grid * n for grid, n in zip(grids, steps, strict=True)), start))
