"""Views move elements and compute nothing, so they treat all that an interpreter carries alike."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box, lengths, replaced, slices
from numtoolkit._engine.tensors import Borrowed, elements_at, is_resident, lent, native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import EXTENDED, Array, is_traced
from numtoolkit._graph.nodes import NEW, Node
from numtoolkit._interpreters.values import Interpreter, Value, gathered, value_of

Index = tuple[np.ndarray, ...]  # an array for each axis; they broadcast together


def viewed(
    interpreter: Interpreter[Value], node: Node, box: Box, args: list[Value], held: list[Box]
) -> Any:
    """Return `box` of a view, from the boxes `held` of its operands."""
    xp, x, shape = interpreter.xp, args[0], lengths(box)
    if node.kind == "permute":
        used = [axis for axis in node.axes if axis != NEW]
        order = used + [axis for axis in range(x.value.ndim) if axis not in used]
        unit = tuple(1 if axis == NEW else n for axis, n in zip(node.axes, shape, strict=True))

        def permuted(part: Array) -> Array:
            part = part.transpose(order).reshape(unit)
            return part if unit == shape else xp.broadcast_to(part, shape)

        return x.each(permuted)
    if node.kind == "reshape":
        picks = boxes.reshape_picks(node, box, held[0])

        def reshaped(part: Array) -> Array:
            part = part.reshape([count for count, _ in picks])
            for axis, (_, wanted) in enumerate(picks):
                part = part if wanted is None else xp.take(part, wanted, axis)
            return part.reshape(shape)

        return x.each(reshaped)
    if node.kind == "gather":
        picked = _gather(node, x, args[1].value, boxes.hull(held[0][node.axis]))
        return interpreter.gathered(node, picked, args[1])
    return interpreter.joined(args, partial(xp.concatenate, axis=node.axis))


def _gather(node: Node, x: Any, index: Array, held: range) -> Any:
    is_run = index.size == index.shape[node.axis] == len(held)
    placed = node.args[1].args[0] if node.args[1].kind == "permute" else node.args[1]
    if is_run and placed.kind == "positions":
        return x  # a slice, which the operand's box has made
    picks = index.astype(np.int64)
    if not is_traced(picks):
        _require_inside(node, picks)
    # A compiled tile must not depend on its place. Only a fixed index leaves out some positions.
    is_part = is_traced(picks) and len(held) < node.args[0].shape[node.axis]
    picks = picks - (picks.min() if is_part else held.start)
    return x.each(lambda part: gathered(part, picks, node.axis))


def _require_inside(gather: Node, picks: Array) -> None:
    length = gather.args[0].shape[gather.axis]
    if picks.size and not (picks.min() >= 0 and picks.max() < length):
        raise InputError(
            f"The index {int(picks.min() if picks.min() < 0 else picks.max())} is out of range for "
            f"a length of {length} ({gather.origin or 'in the function'}). Check the indices."
        )


def tensor_of(leaf: Node, inputs: Mapping[str, Array]) -> Array:
    return inputs[leaf.name] if leaf.kind == "input" else leaf.value


def read(node: Node, box: Box, inputs: Mapping[str, Array]) -> np.ndarray:
    """Return a box of a stored node on the host, in its own type. No more than that is fetched."""
    if node.kind == "number":
        return np.full(node.shape, node.value)
    if node.kind in ("input", "constant") and boxes.is_solid(box):
        tensor = tensor_of(node, inputs)
        if not is_resident(tensor):
            return native(tensor[slices(box)])
        if lengths(box) == node.shape:
            return native(tensor)
        if isinstance(tensor := lent(tensor), Borrowed):
            return native(tensor.cut(slices(box)))
    return np.broadcast_to(_at(node, boxes.coordinates(box), inputs), lengths(box))


def _at(node: Node, index: Index, inputs: Mapping[str, Array]) -> np.ndarray:
    """Return a stored node's elements at an index."""
    zero = np.zeros((), np.intp)
    index = tuple(zero if n == 1 else place for place, n in zip(index, node.shape, strict=True))
    args = node.args
    match node.kind:
        case "number":
            return np.asarray(node.value)
        case "positions":
            return np.asarray(index[0] + float(node.value))
        case "input" | "constant":
            return elements_at(tensor_of(node, inputs), index)
        case "permute":
            places = dict(zip(node.axes, index, strict=True))
            return _at(args[0], tuple(places.get(a, zero) for a in range(args[0].ndim)), inputs)
        case "reshape":
            flat = np.ravel_multi_index(index, node.shape)
            # NumPy 2.4 unravels a long array wrongly if its last axis has length 1.
            inner = np.unravel_index(np.ravel(flat), args[0].shape)
            return _at(args[0], tuple(one.reshape(np.shape(flat)) for one in inner), inputs)
        case "gather":
            picks = _at(args[1], index, inputs).astype(np.intp)
            _require_inside(node, picks)
            return _at(args[0], replaced(index, node.axis, picks), inputs)
        case "concatenate":
            return _from_parts(node, index, inputs)
    return np.asarray(value_of(np, node, [_at(arg, index, inputs) for arg in args]))


def _from_parts(node: Node, index: Index, inputs: Mapping[str, Array]) -> np.ndarray:
    found, places = np.zeros(()), index[node.axis]
    for part in node.args:
        length = part.shape[node.axis]
        if (is_inside := (places >= 0) & (places < length)).any():
            values = _at(part, replaced(index, node.axis, np.clip(places, 0, length - 1)), inputs)
            is_long = values.dtype.kind in "iu" and values.itemsize == 8
            found = np.where(is_inside, values.astype(EXTENDED if is_long else float), found)
        places = places - length
    return found
