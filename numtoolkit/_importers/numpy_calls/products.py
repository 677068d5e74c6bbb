"""NumPy's ways to write a product."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, permute


def _einsum(subscripts: Any, *operands: Node, optimize: Any = False, dtype: Any = None) -> Any:
    if not isinstance(subscripts, str):
        return NotImplemented
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = [(x, _labels(t, x.ndim)) for x, t in zip(operands, given.split(","), strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    if not arrow:
        wanted = "..." + "".join(sorted(n for n in counts if isinstance(n, str) and counts[n] == 1))
    batch = sum(isinstance(label, int) for label in counts)
    result = _labels(wanted, len(wanted.replace("...", "")) + batch)
    terms = [_without_repeats(*term) for term in terms]
    shapes = (np.broadcast_to(0.0, x.shape) for x in operands)
    for step in np.einsum_path(subscripts, *shapes, optimize=("greedy", 1 << 62))[0][1:]:
        joined = [terms.pop(place) for place in sorted(step, reverse=True)]
        while len(joined) > 1:
            a, b = joined.pop(), joined.pop()
            needed = [*result, *(label for _, labels in terms + joined for label in labels)]
            kept = [label for label in dict.fromkeys(needed) if label in (*a[1], *b[1])]
            joined.append((composites.einsum(*a, *b, kept), kept))
        terms += joined
    ((x, labels),) = terms
    x = build.reduce("sum", x, [axis for axis, label in enumerate(labels) if label not in result])
    return permute(x, [labels.index(label) for label in result])


def _labels(term: str, ndim: int) -> list[Any]:
    """The axes of an ellipsis are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]


def _without_repeats(x: Node, labels: list[Any]) -> tuple[Node, list[Any]]:
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            diagonal = build.gather(x, build.positions(x.shape[axis], first, x.ndim), axis)
            return _without_repeats(
                build.squeeze(diagonal, axis), labels[:axis] + labels[axis + 1 :]
            )
    return x, labels


def _tensordot(a: Node, b: Node, axes: Any = 2) -> Node:
    ours, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    pairs = zip(np.ravel(ours).tolist(), np.ravel(theirs).tolist(), strict=True)
    paired = {j % b.ndim: i % a.ndim for i, j in pairs}
    if any(b.shape[j] != a.shape[i] for j, i in paired.items()):
        raise ValueError(f"shapes {a.shape} and {b.shape} do not match along the summed axes")
    labels = [paired.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in (*range(a.ndim), *labels) if label not in paired.values()]
    return composites.einsum(a, range(a.ndim), b, labels, free)


def _dot(a: Node, b: Node) -> Node:
    return _tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


RULES: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0),
    "vdot": lambda a, b: _dot(build.reshape(a, (a.size,)), build.reshape(b, (b.size,))),
    "outer": lambda a, b: build.reshape(a, (a.size, 1)) * build.reshape(b, (1, b.size)),
}
