"""Trace the package's own ops. A formula's tensors are lined up, and its steps given shapes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._engine.memo import Memo
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import FLOAT32, INT64, Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import build, composites, rewrites
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import (
    LENGTH,
    REDUCTIONS,
    Node,
    Origin,
    apply,
    broadcast,
    number,
    permute,
    substitute,
    written_at,
)
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.program import INDICES, SINGLE, Program
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import unviewed
from numtoolkit._importers.tracing import GRAD_OUTPUT, Tracing, current_origin, parameters_in
from numtoolkit._ops.definition import REGISTRY, Definition
from numtoolkit._ops.template import COUNT, ONE, ROW, Template, keeps_rows, watching

_LONGEST_TEXT = 80
_recall = Memo(1024)


@dataclass(frozen=True)
class Geometry(Rows):
    """A frame and its rows, with a formula's inputs laid along the frame's axes."""

    inputs: dict[str, Node]
    output_axes: Shape  # those of the frame that an output has, if it drops the reduced ones
    may_keep_axes: bool = True  # at length 1, as a product's output does not

    @property
    def output_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.output_axes)

    @property
    def output_in_frame(self) -> Shape:
        return tuple(n if axis in self.output_axes else 1 for axis, n in enumerate(self.shape))

    def check_output(self, name: str, given: Shape) -> None:
        shapes = [self.output_shape, *([self.output_in_frame] if self.may_keep_axes else [])]
        if given not in shapes and not (given == (1,) and self.shape and not self.output_axes):
            wanted = " or ".join(map(str, dict.fromkeys(shapes)))
            advice = "the axis, and whether it was" if self.axes else "whether it was"
            raise InputError(
                f"`{name}` has shape {given}, but these inputs give {wanted}. "
                f"Check {advice} captured flat, transposed or with padding."
            )


@dataclass(frozen=True)
class Formula:
    """A formula as a function of nodes, which takes the op's inputs and a case's parameters."""

    definition: Definition
    with_indices: bool = False  # whether a selection gives them beside its values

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
        lines: dict[int, Origin | None] = {}
        with watching(lambda node: lines.setdefault(node.key, current_origin())):
            formula = Template(definition.trace(inputs, arguments).root, lines)
        axis = arguments.get("axis", definition.axis)
        if formula.has_one_shape:
            root = along_rows(formula, _line_up(definition, formula, inputs, axis))
        else:
            root = _as_matrices(definition, formula, inputs, axis)
        # Neither a gradient nor a file looks at a node's numerics.
        return rewrites.each(root, lambda node: node.numerics.skips_nan, _without_nan)

    def in_one_shape(self, call: Tracing) -> tuple[Program, Geometry] | None:
        """Return the program and how its tensors line up, unless it is judged as a function."""
        definition, params = self.definition, call.params
        formulas = {SINGLE: definition.trace(call.inputs, params)}
        if formulas[SINGLE].is_program:
            return None
        if self.with_indices:
            formulas[INDICES] = REGISTRY[str(definition.index_twin)].trace(call.inputs, params)
        axis, to = checked_axis(params.get("axis", definition.axis)), params.get("to")

        def lined_up() -> tuple[Program, Geometry]:
            geometry = _line_up(definition, formulas[SINGLE], call.nodes, axis)
            outputs = {n: along_rows(one, geometry) for n, one in formulas.items()}
            usual = INT64 if definition.returns_indices else _first_format(call)
            formats = {SINGLE: format_of(to) if to else usual, INDICES: INT64}
            return Program(outputs, formats={name: formats[name] for name in outputs}), geometry

        # Kept by what was traced, since the op's closure or globals may have changed.
        steps = (formula.root.key for formula in formulas.values())
        types = ((name, tuple(t.shape), format_of(t.dtype)) for name, t in call.inputs.items())
        return _recall((definition, axis, to, *steps, *types), lined_up)


@functools.lru_cache(1024)
def with_parameters_in(root: Node, working: Format) -> Node:
    """Return the graph with its named numbers as a kernel is given them."""
    return rewrites.each(
        root,
        lambda node: node.kind == "number" and node.name not in ("", LENGTH),
        lambda node: node.but(value=float(round_to(np.asarray(node.value), working))),
    )


def _without_nan(node: Node) -> Node:
    (x,) = node.args
    numbers = broadcast(apply("where", apply("same", x, x), x, IDENTITY[node.op]), x.shape)
    return node.but(args=(numbers,)).using(skips_nan=False)


def checked_axis(axis: Any) -> Shape | None:
    listed = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if axis is not None and not all(isinstance(a, int) and not isinstance(a, bool) for a in listed):
        raise InputError(f"axis={axis!r} must be a whole number or a tuple of them, as in (0, 2).")
    return None if axis is None else listed


def normalise_axes(axis: Any, shape: Shape) -> Shape:
    rank = len(shape)
    if (listed := checked_axis(axis)) is None:
        return tuple(range(rank))
    if rank == 0 and listed in ((0,), (-1,)):
        return ()  # a scalar is a row of one
    for one in listed:
        if not -rank <= one < rank:
            raise InputError(
                f"axis {one} is out of range for shape {shape}. Use {-rank} to {rank - 1}."
            )
    if len(axes := {one % rank for one in listed}) < len(listed):
        raise InputError(f"axis={axis} repeats an axis of shape {shape}. Name each axis once.")
    return tuple(sorted(axes))


def _line_up(
    definition: Definition, formula: Template, inputs: Mapping[str, Node], axis: Any
) -> Geometry:
    own = {name: x for name, x in inputs.items() if name in definition.inputs}
    if formula.find("dot"):
        return _line_up_matrices(definition.name, formula, own)
    special = definition.along_axis + definition.per_row
    main = [name for name in own if name not in special] or own
    shape = _common_shape(definition.name, {n: own[n].shape for n in main}, definition.broadcast)
    every = tuple(range(len(shape)))
    axes = normalise_axes(axis, shape) if formula.uses_axis else ()
    kept = tuple(axis for axis in every if axis not in axes)
    along = dict.fromkeys(definition.per_row, kept) | dict.fromkeys(definition.along_axis, axes)
    placed = {n: _laid_along(x, shape, every if n in main else along[n]) for n, x in own.items()}
    geometry = Geometry(shape, axes, placed, every if formula.root.shape == ROW else kept)
    if definition.scaled and (prior := inputs.get("prior")):
        geometry.check_output("prior", prior.shape)
        placed["prior"] = build.reshape(prior, geometry.output_in_frame)
    return geometry


def _line_up_matrices(op: str, formula: Template, inputs: Mapping[str, Node]) -> Geometry:
    """As (..., M, N, K). Inputs outside the product broadcast against its result."""
    left, right = sides = formula.sides
    a, b = (_common_shape(op, {n: inputs[n].shape for n in sorted(side)}, False) for side in sides)
    shapes = f"`{min(left)}` has shape {a} and `{min(right)}` has shape {b}"
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise InputError(f"{shapes}, but {op} needs (..., M, K) and (..., K, N). Transpose one?")
    batch = _common_shape(op, {f"{min(left)}'s batch": a[:-2], f"{min(right)}'s": b[:-2]}, True)
    m, n, k = range(len(batch), len(batch) + 3)
    shape = (*batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1, a[-1])
    output = (*range(m), *[m][: len(a) - 1], *[n][: len(b) - 1])
    places = dict.fromkeys(left, (*range(m), m, k)[-len(a) :])
    places |= dict.fromkeys(right, (*range(m), k, n)[-len(b) :] if len(b) > 1 else (k,))
    placed = {name: build.arranged(inputs[name], own, range(k + 1)) for name, own in places.items()}
    for name in inputs.keys() - places.keys():
        placed[name] = _laid_along(inputs[name], shape, output)
    return Geometry(shape, (k,), placed, output, may_keep_axes=False)


def _common_shape(op: str, shapes: Mapping[str, Shape], may_broadcast: bool) -> Shape:
    listing = " but ".join(f"`{name}` has shape {shape}" for name, shape in shapes.items())
    if may_broadcast:
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise InputError(f"{listing}. {op} needs them to broadcast. Reshape one.") from None
    if len(set(shapes.values())) > 1:
        raise InputError(
            f"{listing}. {op} needs them to match. "
            "Check whether one was captured flat, transposed or with padding."
        )
    return next(iter(shapes.values()))


def _laid_along(x: Node, shape: Shape, along: Shape) -> Node:
    """Return an input in a frame, of which it has the axes `along`, or broadcasts to them."""
    if x.shape == tuple(size if axis in along else 1 for axis, size in enumerate(shape)):
        return x
    wanted = tuple(shape[axis] for axis in along)
    pairs = zip(reversed(x.shape), reversed(wanted), strict=False)
    if x.ndim > len(wanted) or any(have not in (1, want) for have, want in pairs):
        raise InputError(
            f"`{x.name}` has shape {x.shape}, but must have shape {wanted} to lie along axes "
            f"{along} of {shape}. Check the axis, or reshape it."
        )
    return build.arranged(x, along[len(along) - x.ndim :], range(len(shape)))


def _lowered(formula: Template, shaped: Callable[[Node, list[Node]], Node]) -> Node:
    """`shaped` makes each node whose meaning depends on how tensors line up."""
    done: dict[int, Node] = {}
    texts = formula.texts(_LONGEST_TEXT)
    for node in formula.nodes:
        args = [done[arg.key] for arg in node.args]
        origin = formula.lines.get(node.key) or Origin(texts[node.key], "", 0)
        with written_at(None if node.op == "input" else origin):
            try:
                done[node.key] = shaped(node, args)
            except InputError:
                raise
            except (ValueError, IndexError):
                shapes = " and ".join(str(arg.shape) for arg in args)
                raise InputError(
                    f"{origin} cannot take the shapes {shapes}. A product needs (..., M, K) "
                    "and (..., K, N), and other steps broadcast as in NumPy. Check the inputs."
                ) from None
    return done[formula.root.key]


def _step(node: Node, args: list[Node], axes: build.Axes) -> Node:
    """Return a number, an elementwise step or a reduction, on operands that have shapes."""
    if node.op == "constant":
        return number(node.value, name=f"{LENGTH}_" if node.name == LENGTH else node.name)
    if node.kind == "reduce":
        found = build.reduce(node.op, args[0], axes)  # type: ignore[arg-type]
        return found if found is args[0] else found.but(name=node.name, numerics=node.numerics)
    if (fmt := node.format) is not None:
        return composites.truth(args[0]) if fmt.is_bool else build.cast(args[0], fmt)
    return apply(node.op, *args)


def along_rows(formula: Template, geometry: Geometry) -> Node:
    """Return the formula with every step in one frame."""

    def shaped(node: Node, args: list[Node]) -> Node:
        args = [geometry.stretched(x) for x in args] if node.kind in REDUCTIONS else args
        match node.op:
            case "input":
                return geometry.inputs[node.name]
            case "count":
                return number(geometry.length, name=LENGTH)
            case "position":
                return geometry.positions()
            case "dot":
                return build.contract(args[0], args[1], geometry.axes)
        return _step(node, args, geometry.axes)

    result = broadcast(_lowered(formula, shaped), geometry.output_in_frame)
    return permute(result, geometry.output_axes)


def _as_matrices(
    definition: Definition, formula: Template, inputs: Mapping[str, Node], axis: Any
) -> Node:
    """Return the formula with each step in its own shape, as in NumPy."""
    if axis != -1 and (definition.along_axis or definition.per_row or formula.find("position")):
        raise InputError(
            f"Among the products of {definition.name}, m.position(), along_axis and per_row need "
            f"rows along the last axis, not axis={axis}. Transpose the inputs."
        )
    lengths: dict[int, int] = {}  # of the rows that each reduction takes
    length = 1

    def shaped(node: Node, args: list[Node]) -> Node:
        match node.op:
            case "input":
                x = inputs[node.name]
                return build.unsqueeze(x, -1) if node.shape == ONE and x.shape[-1:] != (1,) else x
            case "count":
                return number(length)
            case "position":
                return build.positions(length)
            case "transpose":
                return build.transpose(args[0])
            case "dot":
                return composites.matmul(*args)
        if _is_mean(node):
            return args[0] / lengths[node.args[0].key]
        if node.kind == "reduce":
            shape = args[0].shape
            lengths[node.key] = math.prod(shape[one] for one in normalise_axes(axis, shape))
        return _step(node, args, axis)

    result = _lowered(formula, shaped)
    users = (node for node in formula.nodes if not _is_mean(node))
    if any(arg.op in ("count", "position") for node in users for arg in node.args):
        # The first pass, in which a row had length 1 and so fitted anything, has found the rows.
        length, *others = sorted(set(lengths.values())) or result.shape[-1:] or (1,)
        if others:
            raise InputError(
                f"{definition.name} has rows of {length} and of {others[0]} elements, so m.count() "
                "and m.position() could mean either. Write it as a PyTorch, JAX or NumPy function."
            )
        result = _lowered(formula, shaped)
    return result if keeps_rows(formula.root) else build.squeeze(result, axis)


def _is_mean(node: Node) -> bool:
    return node.op == "div" and node.args[0].op == "sum" and node.args[1].key == COUNT.key


def trace(tracing: Tracing) -> dict[str, Node]:
    """Return the outputs of an op that makes its nodes itself: a formula, or a built-in program."""
    if isinstance(op := tracing.function, Formula) and op.definition.returns_indices:
        raise InputError(f"{op.__name__} gives indices, which have no gradient.")
    result = tracing.call({name: tracing.nodes[name] for name in tracing.arguments})
    if tracing.gradients is None:
        tracing.formats = {SINGLE: _result_format(tracing)}
        return {SINGLE: result}
    wanted = tracing.checked_gradients()
    if (seed := tracing.nodes.get(GRAD_OUTPUT)) and differ_by_ones(seed.shape, result.shape):
        result = build.reshape(result, seed.shape)
    seeds = {result: tracing.seeds({SINGLE: result})[SINGLE]}
    tracing.formats = {name: format_of(tracing.inputs[name].dtype) for name in wanted}
    found = gradients(seeds, [tracing.nodes[name] for name in wanted])
    # A backward kernel reads the output that the forward one stored, rounded.
    output = unviewed(result)
    with written_at(output.origin):
        found = substitute(found, {output: composites.held(output, _result_format(tracing))})
    return dict(zip(wanted, found, strict=True))


def differ_by_ones(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """As the output of a reduction that keeps its axes differs from one that drops them."""
    return len(a) != len(b) and [n for n in a if n != 1] == [n for n in b if n != 1]


def _first_format(tracing: Tracing) -> Format:
    first = next(name for name in parameters_in(tracing.function) if name in tracing.inputs)
    return format_of(tracing.inputs[first].dtype)


def _result_format(tracing: Tracing) -> Format:
    """`to`, or else the first input's, unless that is a quantised one."""
    if to := tracing.params.get("to"):
        return format_of(to)
    fmt = _first_format(tracing)
    return FLOAT32 if fmt.is_integer or fmt.dtype.itemsize == 1 else fmt
