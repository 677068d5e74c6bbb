"""The formula of a user's op in a case file, and the op that is made from it again."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from numtoolkit._case.parameters import plain
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import FORMATS
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY
from numtoolkit._graph.validation import check_count, require
from numtoolkit._ops.definition import REGISTRY, RESERVED, Definition, Form
from numtoolkit._ops.template import COUNT, POSITION, Template, scalar, step, tensor
from numtoolkit._ops.tracing import Term, node_of

_OPERANDS = {
    **dict.fromkeys(("input", "constant", "count", "position"), 0),
    **dict.fromkeys((*IDENTITY, "transpose", "cast"), 1),
    **{name: one.arity for name, one in ELEMENTWISE.items() if name not in ("within", "flush")},
    "dot": 2,
}


def formula_record(
    definition: Definition, inputs: Collection[str], params: Mapping[str, Any]
) -> dict[str, Any]:
    given = [name for name in definition.inputs if name in inputs]
    return {
        "name": definition.name,
        "inputs": given,
        "parameters": {
            n: plain(params.get(n, value)) for n, value in definition.parameters.items()
        },
        "axis": plain(definition.axis),
        "along_axis": list(definition.along_axis),
        "per_row": list(definition.per_row),
        "broadcast": bool(definition.broadcast),
        "steps": _rows(definition.trace(given, params)),
        "forms": [
            {
                "description": form.description,
                "fix": form.fix,
                "has_more_steps": form.has_more_steps,
                "steps": _rows(definition.trace(given, params, form)),
            }
            for form in definition.forms
        ],
    }


def _rows(formula: Template) -> list[dict[str, Any]]:
    check_count(len(formula.nodes))
    places = {node.key: place for place, node in enumerate(formula.nodes)}
    rows = (
        {
            "step": node.op,
            "args": [places[arg.key] for arg in node.args],
            "name": node.op in ("input", "constant") and node.name,
            "value": node.op == "constant" and repr(node.value),
            "skips_nan": node.numerics.skips_nan,
            "format": node.format and node.format.name,
        }
        for node in formula.nodes
    )
    return [{key: field for key, field in row.items() if field} for row in rows]


def read_definition(record: Mapping[str, Any], params: Mapping[str, Any]) -> Definition:
    """The op of that name that is defined here, if it is the same one; or else the file's."""
    stored = _stored_definition(record)
    defined = REGISTRY.get(stored.name)
    return defined if defined is not None and _is_same(defined, stored, params) else stored


def _is_same(defined: Definition, stored: Definition, params: Mapping[str, Any]) -> bool:
    def layout(one: Definition) -> tuple[object, ...]:
        return plain(one.axis), one.along_axis, one.per_row, one.broadcast, [*one.parameters]

    required = {name for name, is_required in defined.inputs.items() if is_required}
    if layout(defined) != layout(stored) or not required <= {*stored.inputs} <= {*defined.inputs}:
        return False
    given = list(stored.inputs)
    return defined.trace(given, params) == stored.trace(given, params)


def _stored_definition(record: Mapping[str, Any]) -> Definition:
    inputs = dict.fromkeys(record["inputs"], True)
    parameters = dict(record["parameters"])
    names = [record["name"], *inputs, *parameters]
    require(all(name.isidentifier() for name in names), "the formula has a name that is none")
    require(not {*names[1:]} & {*RESERVED}, "the formula has an argument of a reserved name")
    are_plain = all(isinstance(value, int | float | str) for value in parameters.values())
    require(are_plain, "a parameter is no number or string")
    check_count(sum(len(one["steps"]) for one in (record, *record["forms"])))

    def replay(rows: list[Any]) -> Callable[..., Term]:
        return _replay(record["name"], _read_steps(rows, inputs, record["per_row"]), parameters)

    def form(one: Mapping[str, Any]) -> Form:
        fix = None if one["fix"] is None else str(one["fix"])
        return Form(replay(one["steps"]), str(one["description"]), fix, bool(one["has_more_steps"]))

    forms = list(map(form, record["forms"]))
    layout: dict[str, Any] = {
        role: tuple(map(str, record[role])) for role in ("along_axis", "per_row")
    }
    layout |= {"axis": plain(record["axis"]), "broadcast": bool(record["broadcast"])}
    function = replay(record["steps"])
    return Definition(names[0], function, inputs, parameters, **layout, is_stored=True, forms=forms)


def _replay(op: str, formula: Node, parameters: Mapping[str, Any]) -> Callable[..., Term]:
    def function(_: object, /, **arguments: Any) -> Term:
        for name, saved in parameters.items():
            value = arguments[name]
            if (node_of(value).value if isinstance(value, Term) else value) != saved:
                raise InputError(
                    f"{op} comes from a case file, which holds its formula for {name}={saved!r} "
                    "alone. Define the op with @nt.op and load the case again."
                )
        return Term(formula)

    return function


def _read_steps(rows: list[Any], inputs: Collection[str], per_row: Collection[str]) -> Node:
    nodes: dict[int, Node] = {}
    for place, row in enumerate(rows):
        op, name = row["step"], str(row.get("name", ""))
        args = tuple(nodes[earlier] for earlier in row.get("args", ()))
        require(_OPERANDS[op] == len(args), f"step {place} has the wrong number of operands")
        if op == "input":
            require(name in inputs, f"step {place} reads an input that the op lacks")
            nodes[place] = tensor(name, name in per_row)
        elif op == "constant":
            nodes[place] = scalar(float(row["value"]), name)
        elif not args:
            nodes[place] = COUNT if op == "count" else POSITION
        else:
            made = step(op, *args, format=FORMATS[row["format"]] if op == "cast" else None)
            nodes[place] = made.using(skips_nan=op in ("max", "min") and bool(row.get("skips_nan")))
    return nodes[len(rows) - 1]
