"""ATen's views, and what writing through one does to the tensor that it shows."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from numtoolkit._graph import build, indexing
from numtoolkit._graph.nodes import Node, broadcast, permute
from numtoolkit._importers.slots import Show, written_through


def _slice(x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Node:
    return build.sliced(x, dim, slice(start, end, step))


def _expand(x: Node, size: Sequence[int], implicit: bool = False) -> Node:
    known = (1,) * (len(size) - x.ndim) + x.shape
    return broadcast(x, [own if n == -1 else n for n, own in zip(size, known, strict=True)])


def _same(x: Node) -> Node:
    return x


VIEWS: dict[str, Callable[..., Node]] = {
    "alias": _same,
    "detach": _same,
    "lift_fresh": _same,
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
    **dict.fromkeys(
        ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split
    ),
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
}
