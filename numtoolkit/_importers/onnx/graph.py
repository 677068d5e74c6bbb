"""Read a graph's nodes one by one. An operator with no rule is read as ONNX defines it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numtoolkit._errors import InputError
from numtoolkit._files import onnx_tensor
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, Origin, written_at
from numtoolkit._graph.program import SINGLE
from numtoolkit._importers.elementwise import typed
from numtoolkit._importers.onnx.node import Tensor, by_rule
from numtoolkit._importers.onnx.rules import MAY_WRAP, RULES
from numtoolkit._importers.tracing import Tracing
from numtoolkit._wording import listing

_DOMAINS = ("", "ai.onnx", "com.microsoft")
_DEEPEST = 32  # definitions and branches within one another


@dataclass(frozen=True, eq=False)
class Graph:
    """An ONNX model, as the function of a case."""

    model: Any
    __name__: str

    def __call__(self, **inputs: Any) -> Any:
        raise InputError("An ONNX graph is no kernel. Use nt.kernels.from_onnxruntime(session).")

    @cached_property
    def inputs(self) -> list[str]:
        weights = {tensor.name for tensor in self.model.graph.initializer}
        return [value.name for value in self.model.graph.input if value.name not in weights]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]

    @cached_property
    def opset(self) -> int:
        imports = (o for part in (self.model, *self.model.functions) for o in part.opset_import)
        return int(max((o.version for o in imports if o.domain in _DOMAINS[:2]), default=1))


def name_of(node: Any) -> str:
    """A node need not have a name, but its first output does."""
    return str(node.name or next(iter(node.output), node.op_type))


class OnnxReader:
    """`callers` has the attributes of the nodes whose definitions or branches are being read."""

    def __init__(self, graph: Graph, tracing: Tracing, *callers: Mapping[str, Any]) -> None:
        if len(callers) > _DEEPEST:
            raise ValueError("it is nested too deeply")
        self._graph, self._tracing, self._callers = graph, tracing, callers

    def run(self, graph: Any, outer: Mapping[str, Tensor]) -> list[Tensor]:
        """The outputs of a graph or a branch."""
        weights = {t.name: Tensor.constant(onnx_tensor.array(t), t.name) for t in graph.initializer}
        known = {**weights, **outer}
        for node in graph.node:
            known.update(self.read(node, known))
        if lacking := [value.name for value in graph.output if value.name not in known]:
            raise InputError(f"No node of the graph gives its output {lacking[0]!r}.")
        return [known[value.name] for value in graph.output]

    def read(self, node: Any, known: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A node's outputs, by name."""
        try:
            with written_at(Origin(f"{node.op_type} {name_of(node)}", "", 0)):
                return self._results(node, known)
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            said = f"The {node.op_type} node {name_of(node)!r} cannot be judged: {error}."
            raise InputError(said) from None

    def _results(self, node: Any, known: Mapping[str, Tensor]) -> dict[str, Tensor]:
        caller = self._callers[-1] if self._callers else {}
        if lacking := [name for name in node.input if name and name not in known]:
            raise ValueError(f"its input {lacking[0]!r} is no tensor of the graph")
        protos = {
            a.name: caller[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in caller
        }
        inputs: list[Any] = [known.get(name) for name in node.input]
        attributes = {name: _value(attribute) for name, attribute in protos.items()}
        found: Any = NotImplemented
        if attributes.get("broadcast") and "axis" in attributes:
            raise ValueError("it broadcasts by the rule of opsets before 7")
        if node.op_type == "If":
            taken = "then_branch" if self._tracing.values(inputs[0].node).item() else "else_branch"
            found = self._within(caller).run(attributes[taken], known)
        elif node.domain in _DOMAINS and (rule := RULES.get(node.op_type)):
            facts = {"opset": self._graph.opset, "outputs": len(node.output)}
            found = by_rule(rule, inputs, attributes, self._tracing, **facts)
        if found is NotImplemented:
            found = self._by_definition(node, protos, inputs)
        results = found if isinstance(found, list) else [found]
        if any(node.output[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are known here")
        tensors = {
            name: x if isinstance(x, Tensor) else Tensor(x, inputs[0].format)
            for name, x in zip(node.output, results, strict=False)
            if name
        }
        may_wrap = node.op_type in MAY_WRAP
        return {name: x._replace(node=typed(*x, may_wrap)) for name, x in tensors.items()}

    def _within(self, attributes: Mapping[str, Any]) -> "OnnxReader":
        return OnnxReader(self._graph, self._tracing, *self._callers, attributes)

    def _by_definition(
        self, proto: Any, attributes: Mapping[str, Any], inputs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        body, defaults = self._definition(proto, attributes, inputs)
        known = {name: x for name, x in zip(body.input, inputs, strict=False) if x is not None}
        for node in body.node:
            node.input[:] = ["" if n in body.input and n not in known else n for n in node.input]
            known.update(self._within({**defaults, **attributes})._results(node, known))
        return [known.get(name) for name in body.output]

    def _definition(
        self, proto: Any, attributes: Mapping[str, Any], inputs: Sequence[Tensor | None]
    ) -> tuple[Any, dict[str, Any]]:
        """A copy of the function that an operator stands for, and its attributes' defaults."""
        onnx = onnx_tensor.import_onnx()
        parsed, helper, opset = onnx.FunctionProto.FromString, onnx.helper, self._graph.opset
        wanted = proto.domain, proto.op_type, proto.overload
        for own in self._graph.model.functions:
            if (own.domain, own.name, own.overload) == wanted:
                return parsed(own.SerializeToString()), {a.name: a for a in own.attribute_proto}
        if proto.domain in _DOMAINS[:2] and onnx.defs.has(proto.op_type, opset):
            schema = onnx.defs.get_schema(proto.op_type, opset)
            given = (attribute.default_value for attribute in schema.attributes.values())
            defaults = {default.name: default for default in given if default.name}
            if versions := schema.function_opset_versions:
                return parsed(schema.get_function_with_opset_version(versions[0])), defaults
            if versions := schema.context_dependent_function_opset_versions:
                call = helper.make_node(proto.op_type, proto.input, proto.output)
                for name, attribute in {**defaults, **attributes}.items():
                    call.attribute.append(attribute)
                    call.attribute[-1].name = name
                types = [_type_proto(x).SerializeToString() for x in inputs]
                build = schema.get_context_dependent_function_with_opset_version
                if body := build(versions[0], call.SerializeToString(), types):
                    return parsed(body), defaults
        raise ValueError(f"{proto.op_type}, with these settings, is not known here")


def _type_proto(tensor: Tensor | None) -> Any:
    onnx = onnx_tensor.import_onnx()
    if tensor is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(tensor.format.dtype)
    return onnx.helper.make_tensor_type_proto(code, tensor.node.shape)


def _value(attribute: Any) -> Any:
    value = onnx_tensor.import_onnx().helper.get_attribute_value(attribute)
    if hasattr(value, "data_type"):
        return onnx_tensor.array(value)
    return value.decode() if isinstance(value, bytes) else value


def trace(tracing: Tracing) -> dict[str, Node]:
    graph = tracing.function
    assert isinstance(graph, Graph)
    if tracing.gradients is not None or {*graph.inputs} - {*tracing.arguments}:
        raise InputError(f"An ONNX graph has no gradient here, and needs {listing(graph.inputs)}.")
    given = {n: Tensor(tracing.nodes[n], format_of(t.dtype)) for n, t in tracing.inputs.items()}
    results = OnnxReader(graph, tracing).run(graph.model.graph, given)
    names = graph.outputs if graph.outputs[1:] else [SINGLE]
    tracing.structure = dict.fromkeys(names, True) if graph.outputs[1:] else True
    tracing.formats = {name: x.format for name, x in zip(names, results, strict=True)}
    return {name: x.node for name, x in zip(names, results, strict=True)}
