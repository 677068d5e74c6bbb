"""Tensors that share memory in ways that only their strides show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, constant
from numtoolkit._importers.slots import Show, Slot
from numtoolkit._importers.tracing import current_origin, refusal

Writes = list[tuple[torch.Tensor, Node]]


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
        if (places < 0).all():
            return self.node
        return apply("where", constant(places < 0), self.node, _picked(written, places.clip(0)))


def strided(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Show:
    """Return the view that `as_strided` gives, which reads memory as `x` lies in it."""
    start = x.storage_offset() if storage_offset is None else storage_offset
    if ((places := _places_in(x, size, stride, start)) < 0).any():
        advice = "Call it on the whole tensor, and not on a view."
        raise refusal("reads outside a tensor by as_strided", current_origin(), advice)
    return lambda node: _picked(node, places)


def _picked(x: Node, places: np.ndarray) -> Node:
    return build.take(build.reshape(x, (x.size,)), places, 0)


def _places_in(x: torch.Tensor, *layout: Any) -> np.ndarray:
    """Return each element's flat position in `x`, or -1, for another layout of the same storage."""
    own, wanted = _offsets(x.shape, x.stride(), x.storage_offset()).reshape(-1), _offsets(*layout)
    places = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1)
    places[own] = np.arange(own.size)
    return np.asarray(places[wanted])


def _offsets(shape: Sequence[int], steps: Sequence[int], start: Any) -> np.ndarray:
    grids = np.indices(shape, sparse=True)
    return np.asarray(sum((grid * n for grid, n in zip(grids, steps, strict=True)), start))
