"""An output that is one formula, as the engine's problem."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from numtoolkit._case.selections import accepting_any_tie, check_indices
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.sources import Source
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT32, FLOAT64, INT64, Format, format_of
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import round_to
from numtoolkit._floats.store import Store
from numtoolkit._graph import build
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.fusion import fuse
from numtoolkit._graph.nodes import Node, given, walk
from numtoolkit._graph.primitives import FUNCTIONS
from numtoolkit._graph.rewrites import on_tensor_cores
from numtoolkit._importers.formula import along_rows, as_printed, needs_program
from numtoolkit._ops.definition import Definition, Form
from numtoolkit._ops.geometry import Geometry, line_up


@dataclass(frozen=True)
class Plan:
    problem: Problem
    geometry: Geometry
    shape: tuple[int, ...]  # of the output, as the user has it
    forms: Mapping[Form, FormulaNode]  # the op's other forms, for these inputs and parameters
    strict: (
        FormulaNode  # the formula that a kernel runs: it has not seen which tie the output chose
    )

    def lowered(self, inputs: Mapping[str, Array]) -> Node:
        stages = {n: given(n, t.shape, format_of(t.dtype)) for n, t in inputs.items()}
        root = along_rows(self.strict, self.geometry, stages, as_printed(self.strict))
        return build.reshape(root, self.shape)


def make_plan(
    definition: Definition,
    inputs: Mapping[str, Array],
    actual: Array | None,
    params: Mapping[str, Any],
    uncertainty: Mapping[str, Uncertainty],
    actual_name: str = ACTUAL,
) -> Plan:
    check_inputs(definition, inputs, params)
    formats = {name: format_of(tensor.dtype) for name, tensor in inputs.items()}
    output = _output_format(definition, formats, actual, params.get("to"), actual_name)
    traced = definition.trace(list(inputs), params)
    working = _working_format(traced, [*formats.values(), output], params.get("accumulate"))

    def prepare(formula: FormulaNode) -> FormulaNode:
        return _prepared(formula, working, tuple(formats.items()))

    formula = strict = prepare(traced)
    shapes = {name: tuple(t.shape) for name, t in inputs.items() if name in definition.inputs}
    geometry = line_up(definition, formula, shapes, params.get("axis", definition.axis))
    per_row = {node.name: node.per_row for node in formula.find("input")}
    sources: dict[str, Source] = {
        name: geometry.place_input(name, tensor, per_row.get(name, True))
        if name in shapes
        else geometry.place_output(name, tensor)
        for name, tensor in inputs.items()
    }
    placed = None if actual is None else geometry.place_output(actual_name, actual)
    problem = Problem(
        formula,
        sources,
        geometry.shape,
        geometry.axes,
        working,
        _store(output, params, wraps=formula.op == "input" and working.is_integer),
        placed,
        uncertainty,
    )
    if definition.returns_indices:
        check_indices(definition.name, problem, actual_name)
        problem = accepting_any_tie(problem) if params.get("ties") == "any" else problem
    _check_answerable(problem)
    others = ((form, definition.trace(list(inputs), params, form)) for form in definition.forms)
    forms = {form: prepare(other) for form, other in others if not needs_program(other)}
    shape = geometry.output_shape if actual is None else tuple(actual.shape)
    return Plan(problem, geometry, shape, forms, strict)


def fused_plan(whole: ProgramProblem, output: str) -> Plan | None:
    """For an output of a program, if its nodes make one formula."""
    root, fmt = whole.node_of(output), whole.format_of(output)
    store = _store(fmt, {}, wraps=False)
    if root.kind == "convert" and root.format is fmt and fmt.is_integer:
        root, store = root.args[0], _store(fmt, {}, wraps=True)
    if (fusion := fuse(root)) is None:
        return None
    tensors = {
        name: (whole.inputs[name] if stage.kind == "input" else stage.value).squeeze()
        for name, stage in fusion.tensors.items()
    }
    formats = {name: format_of(tensor.dtype) for name, tensor in tensors.items()}
    declared = whole.accumulate.name if whole.accumulate else None
    working = _working_format(fusion.formula, [*formats.values(), fmt], declared)
    working = working if working.is_integer else whole.working
    formula = _prepared(fusion.formula, working, tuple(formats.items()))
    geometry = Geometry(fusion.shape, fusion.axes, fusion.places, fusion.output_axes)
    sources: dict[str, Source] = {
        node.name: geometry.place_input(node.name, tensors[node.name], node.per_row)
        for node in formula.find("input")
    }
    actual = geometry.place_output(ACTUAL, whole.actual[output].squeeze())
    printed = {**whole.printed_inputs, ACTUAL: whole.printed_outputs.get(output)}
    uncertainty = {name: one for name, one in printed.items() if one}
    problem = Problem(
        formula, sources, fusion.shape, fusion.axes, working, store, actual, uncertainty
    )
    if any(stage.kind == "argsort" and stage.op != "first" for stage in walk([root])):
        if formula.op != "min":
            return None  # later steps follow a choice that the output does not show
        problem = accepting_any_tie(problem)
    return Plan(problem, geometry, root.shape, {}, formula)


def check_inputs(definition: Definition, inputs: Collection[str], params: Mapping) -> None:
    allowed = [*definition.inputs, *(["prior"] if definition.scaled else [])]
    for name in inputs:
        if name not in allowed:
            raise unknown(f"input of {definition.name}:", name, allowed)
    for name, required in definition.inputs.items():
        if required and name not in inputs:
            raise InputError(f"{definition.name} needs the input {name!r}. Add it to `inputs`.")
    if definition.scaled and params.get("beta", 0) != 0 and "prior" not in inputs:
        raise InputError(
            f"beta={params['beta']} blends in what the output held before. "
            "Add that to `inputs` as 'prior', or leave beta out."
        )


def _output_format(
    definition: Definition, inputs: Mapping[str, Format], actual: Array, to: str | None, name: str
) -> Format:
    if to is not None:
        output = format_of(to)
        if actual is not None and format_of(actual.dtype).dtype != output.dtype:
            raise InputError(
                f"`{name}` is {format_of(actual.dtype)}, but to={to!r}. "
                "Pass the output in the type that the kernel wrote, or leave `to` out."
            )
    elif actual is not None:
        output = format_of(actual.dtype)
    else:
        first = next(name for name in definition.inputs if name in inputs)
        output = INT64 if definition.returns_indices else inputs[first]
    return output


def _working_format(formula: FormulaNode, data: list[Format], declared: str | None) -> Format:
    def keeps_whole(node: FormulaNode) -> bool:
        if node.op == "constant":
            return node.is_index or np.isinf(node.value)
        return node.op not in FUNCTIONS

    is_whole = all(fmt.is_integer for fmt in data) and all(map(keeps_whole, formula.nodes))
    if is_whole and not (declared and any(node.rounds for node in formula.nodes)):
        return INT64
    if declared:
        return format_of(declared)
    return FLOAT64 if FLOAT64 in data else FLOAT32


def _labels(formula: FormulaNode, formats: Mapping[str, Format]) -> set[FormulaNode]:
    """The integer inputs that are only compared with indices, which no kernel rounds."""
    integers = {node for node in formula.find("input") if formats[node.name].is_integer}
    for node in formula.nodes:
        if not (node.op in ("equal", "less") and any(arg.is_index for arg in node.args)):
            integers -= set(node.args)
    return integers - {formula}


@lru_cache(maxsize=1024)
def _prepared(
    formula: FormulaNode, working: Format, types: tuple[tuple[str, Format], ...]
) -> FormulaNode:
    """Kept by what was traced and not by the op, whose closure or globals may have changed."""
    formats = dict(types)
    return on_tensor_cores(_bind(formula, working, formats), formats.__getitem__)


def _bind(formula: FormulaNode, working: Format, formats: Mapping[str, Format]) -> FormulaNode:
    """Give parameters and labels their types, and tell a product's inputs from the rest."""
    in_products = {node for dot in formula.find("dot") for node in dot.find("input")}
    labels = _labels(formula, formats)

    def change(old: FormulaNode, node: FormulaNode) -> FormulaNode:
        if node.op == "constant" and node.name:
            return node.but(value=float(round_to(np.asarray(node.value), working)))
        if old in labels:
            node = node.but(held_in=formats[node.name])
        if node.op == "input" and in_products and old not in in_products:
            return node.but(per_row=True)
        return node

    return formula.rewrite(change)


def _store(output: Format, params: Mapping[str, Any], wraps: bool) -> Store:
    mode = params.get("rounding", "toward_zero" if output.is_integer else "nearest_even")
    return Store(output, mode, "clamp" if params.get("clamp") else "wrap" if wraps else "default")


def _check_answerable(problem: Problem) -> None:
    if problem.store.format.is_bool and problem.row_length == 0 and problem.formula.find("max"):
        raise InputError("A maximum of no elements is -inf, which bool cannot hold. Cast to float.")
    problem.refuse_unrepresentable()
