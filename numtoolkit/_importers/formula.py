"""Trace the package's own ops, and give a formula its shapes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import FLOAT32, INT64, Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import build, composites, rewrites
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import (
    LENGTH,
    NEW,
    Node,
    Origin,
    apply,
    broadcast,
    given,
    number,
    permute,
    substitute,
    written_at,
)
from numtoolkit._graph.primitives import IDENTITY
from numtoolkit._graph.program import INDICES, SINGLE, Program
from numtoolkit._graph.structure import unviewed
from numtoolkit._importers.tracing import GRAD_OUTPUT, Tracing, current_origin
from numtoolkit._ops.definition import REGISTRY, Definition
from numtoolkit._ops.geometry import Geometry, checked_axis, line_up, normalise_axes
from numtoolkit._ops.template import COUNT, ONE, Template, keeps_rows, watching

_LONGEST_TEXT = 80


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
            formula = definition.trace(list(inputs), arguments)
        axis = arguments.get("axis", definition.axis)
        if not formula.has_one_shape:
            root = _as_matrices(definition, formula, inputs, axis, lines)
        else:
            shapes = {name: x.shape for name, x in inputs.items() if name in definition.inputs}
            root = along_rows(formula, line_up(definition, formula, shapes, axis), inputs, lines)
        # Neither a gradient nor a file looks at a node's numerics.
        return rewrites.each(root, lambda node: node.numerics.skips_nan, _without_nan)

    def in_one_shape(
        self, inputs: Mapping[str, Array], params: Mapping[str, Any]
    ) -> tuple[Program, Geometry] | None:
        """Return the program and how its tensors line up, unless it is judged as a function."""
        definition = self.definition
        if (formula := definition.trace(list(inputs), params)).is_program:
            return None
        twin = None
        if self.with_indices:
            twin = REGISTRY[str(definition.index_twin)].trace(list(inputs), params)
        types = tuple((name, tuple(t.shape), format_of(t.dtype)) for name, t in inputs.items())
        axis = checked_axis(params.get("axis", definition.axis))
        return _program_of(definition, formula, twin, types, axis)


@functools.lru_cache(1024)
def _program_of(
    definition: Definition,
    formula: Template,
    twin: Template | None,
    types: tuple[tuple[str, Shape, Format], ...],
    axis: Shape | None,
) -> tuple[Program, Geometry]:
    """Kept by what was traced, since the op's closure or globals may have changed."""
    inputs = {one[0]: given(*one) for one in types}
    shapes = {name: x.shape for name, x in inputs.items() if name in definition.inputs}
    geometry = line_up(definition, formula, shapes, axis)
    for name in inputs.keys() - shapes.keys():
        geometry.place_output(name, inputs[name].shape)
    first = next(fmt for name in definition.inputs for own, _, fmt in types if own == name)
    formulas = {SINGLE: formula} | ({} if twin is None else {INDICES: twin})
    outputs = {name: along_rows(one, geometry, inputs, {}) for name, one in formulas.items()}
    formats = {n: INT64 if n == INDICES or definition.returns_indices else first for n in outputs}
    return Program(outputs, formats=formats), geometry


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


def _lowered(
    formula: Template,
    lines: Mapping[int, Origin | None],
    shaped: Callable[[Node, list[Node]], Node],
) -> Node:
    """`shaped` makes each node whose meaning depends on how tensors line up."""
    done: dict[int, Node] = {}
    texts = formula.texts(_LONGEST_TEXT)
    for node in formula.nodes:
        args = [done[arg.key] for arg in node.args]
        origin = lines.get(node.key) or Origin(texts[node.key], "", 0)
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
    return done[formula.key]


def _elementwise(node: Node, args: list[Node]) -> Node:
    if node.op == "constant":
        return number(node.value, name=f"{LENGTH}_" if node.name == LENGTH else node.name)
    if (fmt := node.format) is not None:
        return composites.truth(args[0]) if fmt.is_bool else build.cast(args[0], fmt)
    return apply(node.op, *args)


def _reduced(node: Node, x: Node, axes: build.Axes) -> Node:
    found = build.reduce(node.op, x, axes)  # type: ignore[arg-type]
    return x if found is x else found.but(name=node.name, numerics=node.numerics)


def along_rows(
    formula: Template,
    geometry: Geometry,
    inputs: Mapping[str, Node],
    lines: Mapping[int, Origin | None],
) -> Node:
    every, axes = range(len(geometry.shape)), geometry.axes
    row = tuple(length if a in axes else 1 for a, length in enumerate(geometry.shape))

    def stretched(x: Node) -> Node:
        own = (1,) * (len(row) - x.ndim) + x.shape
        return broadcast(x, [row[a] if a in axes else own[a] for a in every])

    def shaped(node: Node, args: list[Node]) -> Node:
        match node.op:
            case "input":
                return _placed(geometry, inputs[node.name])
            case "count":
                return number(math.prod(row), name=LENGTH)
            case "position":
                return build.flat_positions(row)
            case "dot":
                return build.contract(stretched(args[0]), stretched(args[1]), axes)
        if node.kind == "reduce":
            return _reduced(node, stretched(args[0]), axes)
        return _elementwise(node, args)

    kept = [length if a in geometry.output_axes else 1 for a, length in enumerate(geometry.shape)]
    return permute(broadcast(_lowered(formula, lines, shaped), kept), geometry.output_axes)


def _placed(geometry: Geometry, x: Node) -> Node:
    places = geometry.places.get(x.name)
    if places is None:  # the prior
        places = geometry.place_output(x.name, x.shape)
    return permute(x, [places.index(a) if a in places else NEW for a in range(len(geometry.shape))])


def _as_matrices(
    definition: Definition,
    formula: Template,
    inputs: Mapping[str, Node],
    axis: Any,
    lines: Mapping[int, Origin | None],
) -> Node:
    """Each step has its own shape, as in NumPy."""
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
        if node.kind != "reduce":
            return _elementwise(node, args)
        axes = normalise_axes(axis, args[0].shape)
        lengths[node.key] = math.prod(args[0].shape[one] for one in axes)
        return _reduced(node, args[0], axes)

    result = _lowered(formula, lines, shaped)
    users = (node for node in formula.nodes if not _is_mean(node))
    if any(arg.op in ("count", "position") for node in users for arg in node.args):
        # The first pass, in which a row had length 1 and so fitted anything, has found the rows.
        length, *others = sorted(set(lengths.values())) or result.shape[-1:] or (1,)
        if others:
            raise InputError(
                f"{definition.name} has rows of {length} and of {others[0]} elements, so m.count() "
                "and m.position() could mean either. Write it as a PyTorch, JAX or NumPy function."
            )
        result = _lowered(formula, lines, shaped)
    return result if keeps_rows(formula.root) else build.squeeze(result, axis)


def _is_mean(node: Node) -> bool:
    return node.op == "div" and node.args[0].op == "sum" and node.args[1].key == COUNT.key


def trace(tracing: Tracing) -> dict[str, Node]:
    """Return the outputs of an op that makes its nodes itself: a formula, or a built-in program."""
    if not isinstance(tracing.function, Formula):  # a case has checked a formula's
        _check_names(tracing)
    elif tracing.function.definition.returns_indices:
        raise InputError(f"{tracing.function.__name__} gives indices, which have no gradient.")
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


def _check_names(tracing: Tracing) -> None:
    op, arguments = tracing.function.__name__, inspect.signature(tracing.function).parameters
    settings = [name for name, one in arguments.items() if one.kind is one.KEYWORD_ONLY]
    inputs = [name for name in arguments if name not in settings]
    for name in tracing.arguments:
        if name not in inputs:
            raise unknown(f"input of {op}:", name, inputs)
    for name, value in tracing.params.items():
        if name in inputs and value is not None:
            raise InputError(f"{name!r} is an input of {op}. Move it into `inputs`.")
        if name not in arguments:
            raise unknown(f"parameter of {op}:", name, [*settings, "accumulate", "allow"])
    for name in inputs:
        if arguments[name].default is inspect.Parameter.empty and name not in tracing.inputs:
            raise InputError(f"{op} needs the input {name!r}. Add it to `inputs`.")


def _result_format(tracing: Tracing) -> Format:
    """`to`, or else the first input's, unless that is a quantised one."""
    if to := tracing.params.get("to"):
        return format_of(to)
    first = next(n for n in inspect.signature(tracing.function).parameters if n in tracing.inputs)
    fmt = format_of(tracing.inputs[first].dtype)
    return FLOAT32 if fmt.is_integer or fmt.dtype.itemsize == 1 else fmt
