"""Write nodes as one formula, where they are steps and reductions along the rows of one shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph.formulas import COUNT, POSITION, FormulaNode, formula_constant, step
from numtoolkit._graph.nodes import NEW, Node, walk
from numtoolkit._graph.structure import ranked_by

_MOST_NODES = 200  # a replay tries faults at every one
_TENSORS = ("input", "constant")
_REDUCTIONS = ("reduce", "contract", "argsort")
_KINDS = (*_TENSORS, *_REDUCTIONS, "number", "positions", "map", "cast", "permute")


@dataclass(frozen=True)
class Fusion:
    """Axes of length 1 are left out of the tensors' places."""

    formula: FormulaNode
    shape: Shape
    axes: Shape  # along which the rows run
    tensors: Mapping[str, Node]  # that the formula's inputs stand for
    places: Mapping[str, Shape]  # where in `shape` each one's axes lie
    output_axes: Shape


def fuse(root: Node) -> Fusion | None:
    """None if it takes more than one shape. The roundings that a function declares are left out."""
    stages = walk([root])
    if len(stages) > _MOST_NODES or not root.size or not all(map(_has_a_node, stages)):
        return None
    rows = {(_operand_shape(s), s.axes) for s in stages if s.kind in _REDUCTIONS}
    (shape, axes), *others = rows or {(root.shape, ())}
    if others or 0 in shape or (places := _places(stages, shape, axes)) is None:
        return None
    if any(s.kind == "positions" and places[s] != axes for s in stages):
        return None
    names = _names([stage for stage in stages if stage.kind in _TENSORS])
    nodes: dict[Node, FormulaNode] = {}
    for stage in stages:
        if stage in names:
            per_row = bool(axes) and set(axes).isdisjoint(places[stage])
            nodes[stage] = FormulaNode("input", name=names[stage], per_row=per_row)
        else:
            args = [nodes[arg] for arg in stage.args]
            nodes[stage] = _node(stage, args, math.prod(shape[axis] for axis in axes))
    formula, output_axes = nodes[root], _long(places[root])
    spanned = {axis for stage in names for axis in places[stage]}
    if not spanned.issuperset(_long(_own_places(shape))) or not any(formula.find("input")):
        return None
    if axes and formula.varies == set(axes).isdisjoint(output_axes):
        return None  # it only repeats each row's value
    tensors = {name: stage for stage, name in names.items()}
    where = {name: _long(places[stage]) for name, stage in tensors.items()}
    return Fusion(formula, shape, axes, tensors, where, output_axes)


def _has_a_node(stage: Node) -> bool:
    if stage.kind == "argsort":
        return stage.shape[stage.axis] == 1 and _extreme_of(stage) is not None
    return stage.kind in _KINDS


def _extreme_of(rank: Node) -> str | None:
    """Which one it finds, if it is what `composites.position_of` makes."""
    keys, signed = rank.args[0], ranked_by(rank)
    if keys.kind == "permute" or signed is keys:
        return None
    return "min" if signed is keys.args[0].args[0] else "max"


def _operand_shape(reduction: Node) -> Shape:
    return np.broadcast_shapes(*(arg.shape for arg in reduction.args))


def _own_places(shape: Shape) -> Shape:
    return tuple(NEW if length == 1 else axis for axis, length in enumerate(shape))


def _long(places: Shape) -> Shape:
    return tuple(place for place in places if place != NEW)


def _places(stages: list[Node], shape: Shape, axes: Shape) -> dict[Node, Shape] | None:
    """The axis of `shape` that each axis of each node runs along; None unless there is one."""
    root, every = stages[-1], _long(_own_places(shape))
    lengths = [length for length in root.shape if length != 1]
    choices = every, tuple(axis for axis in every if axis not in axes)
    along = next((iter(own) for own in choices if [shape[a] for a in own] == lengths), None)
    if along is None:
        return None
    places = {root: tuple(NEW if length == 1 else next(along) for length in root.shape)}
    for stage in reversed(stages):
        own = places[stage]
        if stage.kind in _REDUCTIONS:
            if own != _own_places(stage.shape):
                return None
            own = _own_places(shape)
        for arg in stage.args:
            if stage.kind == "permute":
                moved = dict(zip(stage.axes, own, strict=True))
                own = tuple(moved.get(axis, NEW) for axis in range(arg.ndim))
            found = tuple(NEW if n == 1 else place for place, n in zip(own, arg.shape, strict=True))
            if places.setdefault(arg, found) != found:
                return None
    return places


def _names(tensors: list[Node]) -> dict[Node, str]:
    names = {tensor: tensor.name for tensor in tensors if tensor.kind == "input"}
    for table in (tensor for tensor in tensors if tensor.kind == "constant"):
        name = table.name or "constant"
        while name in names.values():
            name += "_"
        names[table] = name
    return names


def _node(stage: Node, args: list[FormulaNode], length: int) -> FormulaNode:
    match stage.kind:
        case "number":
            return formula_constant(stage.value)
        case "positions":
            return step("add", POSITION, stage.value) if stage.value else POSITION
        case "argsort":
            extreme, key = _extreme_of(stage), args[0].args[0].args[0]
            is_extreme = step("equal", key, step(str(extreme), key))
            return step("min", step("where", is_extreme, POSITION, math.inf))
        case "cast" | "permute":
            return args[0]
    if stage.op == "div" and args[0].op == "sum" and args[1] == formula_constant(length):
        return step("div", args[0], COUNT)  # a mean, whose divisor a fault can then get wrong
    return args[0] if stage.op == "copy" else step(stage.op, *args)
