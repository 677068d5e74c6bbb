"""Lower an op's formula to nodes."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numtoolkit._errors import InputError
from numtoolkit._graph import build, composites
from numtoolkit._graph.formulas import COUNT, FormulaNode
from numtoolkit._graph.nodes import (
    NEW,
    Node,
    Origin,
    apply,
    broadcast,
    number,
    permute,
    written_at,
)
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._importers.tracing import current_origin
from numtoolkit._ops.definition import Definition
from numtoolkit._ops.geometry import Geometry, is_one_product, line_up, normalise_axes
from numtoolkit._ops.tracing import ROW_STEPS, keeps_rows, watching

_LONGEST_CHAIN = 200  # of steps, each on the last; the search tries faults at every one
_LONGEST_TEXT = 80


def needs_program(formula: FormulaNode) -> bool:
    """Whether the formula is more than steps and reductions along the rows of one shape."""
    is_plain = all(node.op in ROW_STEPS for node in formula.nodes)
    return not is_plain or formula.height > _LONGEST_CHAIN or not _has_one_shape(formula)


def _has_one_shape(formula: FormulaNode) -> bool:
    if any(formula.find("transpose")):
        return False
    return not any(formula.find("dot")) or is_one_product(formula)


@dataclass(frozen=True)
class Formula:
    """A formula as a function of nodes, which takes the op's inputs and a case's parameters."""

    definition: Definition

    @property
    def __name__(self) -> str:
        return self.definition.name

    @property
    def __signature__(self) -> inspect.Signature:
        definition, kind = self.definition, inspect.Parameter.KEYWORD_ONLY
        defaults = {**definition.parameters, "axis": definition.axis}
        inputs = [inspect.Parameter(name, kind) for name in definition.inputs]
        rest = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
        return inspect.Signature(inputs + rest)

    def __call__(self, /, **arguments: Any) -> Node:
        definition = self.definition
        inputs = {name: x for name, x in arguments.items() if isinstance(x, Node)}
        lines: dict[FormulaNode, Origin | None] = {}
        with watching(lambda node: lines.setdefault(node, current_origin())):
            formula = definition.trace(list(inputs), arguments)
        origins = as_printed(formula) | {node: line for node, line in lines.items() if line}
        axis = arguments.get("axis", definition.axis)
        if _has_one_shape(formula):
            shapes = {name: x.shape for name, x in inputs.items() if name in definition.inputs}
            return along_rows(formula, line_up(definition, formula, shapes, axis), inputs, origins)
        return _as_matrices(definition, formula, inputs, axis, origins)


def as_printed(formula: FormulaNode) -> dict[FormulaNode, Origin]:
    """For steps whose line is not known."""
    return {node: Origin(text, "", 0) for node, text in formula.texts(_LONGEST_TEXT).items()}


def _lowered(
    formula: FormulaNode,
    origins: Mapping[FormulaNode, Origin],
    shaped: Callable[[FormulaNode, list[Node]], Node],
) -> Node:
    """`shaped` makes the node of each node whose meaning depends on how tensors line up."""
    done: dict[FormulaNode, Node] = {}
    for node in formula.nodes:
        args = [done[arg] for arg in node.args]
        with written_at(None if node.op == "input" else origins[node]):
            try:
                done[node] = shaped(node, args)
            except InputError:
                raise
            except (ValueError, IndexError):
                shapes = " and ".join(str(arg.shape) for arg in args)
                raise InputError(
                    f"{origins[node]} cannot take the shapes {shapes}. A product needs (..., M, K) "
                    "and (..., K, N), and other steps broadcast as in NumPy. Check the inputs."
                ) from None
    return done[formula]


def _elementwise(node: FormulaNode, args: list[Node]) -> Node:
    if node.op == "constant":
        return number(node.value)
    if (fmt := node.held_in) is not None:
        return composites.truth(args[0]) if fmt.is_bool else build.cast(args[0], fmt)
    return apply(node.op, *args)


def _reduced(node: FormulaNode, x: Node, axes: build.Axes) -> Node:
    if node.skips_nan:
        x = apply("where", apply("same", x, x), x, IDENTITY[node.op])
    return build.reduce(node.op, x, axes)  # type: ignore[arg-type]


def along_rows(
    formula: FormulaNode,
    geometry: Geometry,
    inputs: Mapping[str, Node],
    origins: Mapping[FormulaNode, Origin],
) -> Node:
    every, axes = range(len(geometry.shape)), geometry.axes
    row = tuple(length if a in axes else 1 for a, length in enumerate(geometry.shape))

    def stretched(x: Node) -> Node:
        own = (1,) * (len(row) - x.ndim) + x.shape
        return broadcast(x, [row[a] if a in axes else own[a] for a in every])

    def shaped(node: FormulaNode, args: list[Node]) -> Node:
        match node.op:
            case "input":
                return _placed(geometry, inputs[node.name])
            case "count":
                return number(math.prod(row))
            case "position":
                return build.flat_positions(row)
            case "dot":
                return build.contract(stretched(args[0]), stretched(args[1]), axes)
        return (
            _reduced(node, stretched(args[0]), axes) if node.reduces else _elementwise(node, args)
        )

    kept = [length if a in geometry.output_axes else 1 for a, length in enumerate(geometry.shape)]
    return permute(broadcast(_lowered(formula, origins, shaped), kept), geometry.output_axes)


def _placed(geometry: Geometry, x: Node) -> Node:
    places = geometry.places.get(x.name)
    if places is None:  # the prior
        places = geometry.place_output(x.name, x).axes
    return permute(x, [places.index(a) if a in places else NEW for a in range(len(geometry.shape))])


def _as_matrices(
    definition: Definition,
    formula: FormulaNode,
    inputs: Mapping[str, Node],
    axis: Any,
    origins: Mapping[FormulaNode, Origin],
) -> Node:
    """Each step has its own shape, as in NumPy."""
    if axis != -1 and (
        definition.along_axis or definition.per_row or any(formula.find("position"))
    ):
        raise InputError(
            f"Among the products of {definition.name}, m.position(), along_axis and per_row need "
            f"rows along the last axis, not axis={axis}. Transpose the inputs."
        )
    lengths: dict[FormulaNode, int] = {}  # of the rows that each reduction takes
    length = 1

    def shaped(node: FormulaNode, args: list[Node]) -> Node:
        match node.op:
            case "input":
                x = inputs[node.name]
                return build.unsqueeze(x, -1) if node.per_row and x.shape[-1:] != (1,) else x
            case "count":
                return number(length)
            case "position":
                return build.positions(length)
            case "transpose":
                return build.transpose(args[0])
            case "dot":
                return composites.matmul(*args)
        if _is_mean(node):
            return args[0] / lengths[node.args[0]]
        if not node.reduces:
            return _elementwise(node, args)
        axes = normalise_axes(axis, args[0].shape)
        lengths[node] = math.prod(args[0].shape[one] for one in axes)
        return _reduced(node, args[0], axes)

    result = _lowered(formula, origins, shaped)
    users = (node for node in formula.nodes if not _is_mean(node))
    if any(arg.op in ("count", "position") for node in users for arg in node.args):
        # The first pass, in which a row had length 1 and so fitted anything, has found the rows.
        length, *others = sorted(set(lengths.values())) or result.shape[-1:] or (1,)
        if others:
            raise InputError(
                f"{definition.name} has rows of {length} and of {others[0]} elements, so m.count() "
                "and m.position() could mean either. Write it as a PyTorch, JAX or NumPy function."
            )
        result = _lowered(formula, origins, shaped)
    return result if keeps_rows(formula) else build.squeeze(result, axis)


def _is_mean(node: FormulaNode) -> bool:
    return node.op == "div" and node.args[0].op == "sum" and node.args[1] == COUNT
