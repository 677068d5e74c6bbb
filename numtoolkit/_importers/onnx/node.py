"""What a rule is given: one ONNX node, with our nodes for its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.formats import Format, format_of
from numtoolkit._graph.extents import wrapped_to
from numtoolkit._graph.nodes import Node, broadcast, constant, number


class Tensor(NamedTuple):
    node: Node
    format: Format

    @classmethod
    def constant(cls, values: np.ndarray, name: str = "") -> "Tensor":
        is_number = values.size == 1
        made = (
            broadcast(number(values.item()), values.shape) if is_number else constant(values, name)
        )
        return cls(made, format_of(values.dtype))


@dataclass(frozen=True)
class OnnxNode:
    opset: int
    inputs: Sequence[Tensor | None]  # None for an optional one that is left out
    attributes: Mapping[str, Any]
    outputs: int
    values_of: Callable[[Node], np.ndarray]

    def __getitem__(self, position: int) -> Node:
        if (made := self.optional(position)) is None:
            raise ValueError(f"it lacks its input {position}")
        return made

    @property
    def nodes(self) -> list[Node]:
        return [tensor.node for tensor in self.inputs if tensor is not None]

    def optional(self, position: int) -> Node | None:
        tensor = self.inputs[position] if position < len(self.inputs) else None
        return None if tensor is None else tensor.node

    def format(self, position: int = 0) -> Format:
        if (tensor := self.inputs[position]) is None:
            raise ValueError(f"it lacks its input {position}")
        return tensor.format

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def numbers(self, position: int, attribute: str = "") -> list[float]:
        """A setting that is an input, or was an attribute in earlier opsets. Empty if absent."""
        made = self.optional(position)
        found = self.get(attribute, []) if made is None else self.values_of(made)
        return list(np.ravel(found).tolist())

    def integers(self, position: int, attribute: str = "") -> list[int]:
        return [int(value) for value in self.numbers(position, attribute)]


# A plain node has the type of the first input. NotImplemented leaves it to ONNX's definition.
Rule = Callable[[OnnxNode], Any]


def wrapping(rule: Rule) -> Rule:
    """The rule of an operator whose integers can leave the range of their type."""

    def wrapped(node: OnnxNode) -> Any:
        result, fmt = rule(node), node.format()
        return wrapped_to(result, fmt) if fmt.is_integer and isinstance(result, Node) else result

    return wrapped
