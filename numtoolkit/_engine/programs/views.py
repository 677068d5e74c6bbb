"""Views move elements and compute nothing, so they treat a value and its variance alike."""

from typing import Any

import numpy as np

from numtoolkit._engine.programs.boxes import Box, lengths, reshape_picks
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, is_traced, total
from numtoolkit._graph.nodes import NEW, Node
from numtoolkit._graph.structure import ranked_by, sources_of, unviewed
from numtoolkit._interpreters.tensor_values import gathered
from numtoolkit._interpreters.variance import UNKNOWN, Spread


def viewed(xp: Any, node: Node, box: Box, args: list[Spread], held: list[Box]) -> Spread:
    """`box` of a view, from the boxes `held` of its operands."""
    x, shape = args[0], lengths(box)
    if node.kind == "permute":
        used = [axis for axis in node.axes if axis != NEW]
        order = used + [axis for axis in range(x.value.ndim) if axis not in used]
        unit = [1 if axis == NEW else n for axis, n in zip(node.axes, shape, strict=True)]
        return x.each(lambda part: xp.broadcast_to(part.transpose(order).reshape(unit), shape))
    if node.kind == "reshape":
        picks = reshape_picks(node, box, held[0])

        def reshaped(part: Array) -> Array:
            part = part.reshape([count for count, _ in picks.values()])
            for axis, (_, wanted) in picks.items():
                part = part if wanted is None else xp.take(part, wanted, axis)
            return part.reshape(shape)

        return x.each(reshaped)
    if node.kind == "gather":
        return _gather(xp, node, x, args[1], held[0][node.axis])

    def joined(parts: tuple[Array | None, ...]) -> Array | None:
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, args, strict=True)
        filled = [xp.zeros(a.value.shape) if p is None else p.astype(float) for p, a in pairs]
        return xp.concatenate(filled, node.axis)

    return Spread(*map(joined, zip(*args, strict=True)))


def _gather(xp: Any, node: Node, x: Spread, index: Spread, held: range) -> Spread:
    order = unviewed(node.args[1])
    if order.kind == "positions" and index.value.size == index.value.shape[node.axis] == len(held):
        return x  # a slice, which the operand's box has made
    picks = index.value.astype(np.int64)
    # A compiled tile must not depend on its place. Only a fixed index leaves out some positions.
    is_part = is_traced(picks) and len(held) < node.args[0].shape[node.axis]
    picks = picks - (picks.min() if is_part else held.start)
    if picks.size and not is_traced(picks) and not (picks.min() >= 0 and picks.max() < len(held)):
        stray = int(picks.min() if picks.min() < 0 else picks.max()) + held.start
        raise InputError(
            f"The index {stray} is out of range for a length of {node.args[0].shape[node.axis]} "
            f"({node.origin or 'in the function'}). Check the integer inputs."
        )
    result = x.each(lambda part: gathered(part, picks, node.axis))
    # Values that trade places in their own order are equal, or nearly.
    is_own = order.kind == "argsort" and sources_of(ranked_by(order)) == sources_of(node.args[0])
    if index.variance is None or is_own:
        return result
    doubt = xp.broadcast_to(UNKNOWN * (index.variance > 0), result.value.shape)
    return result._replace(variance=total(result.variance, doubt))
