"""A program: nodes with named outputs. It is data, and holds no code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numtoolkit._floats.formats import Format
from numtoolkit._graph.gradient import with_keys_summed_first
from numtoolkit._graph.nodes import Node, rewrite, walk
from numtoolkit._graph.structure import with_exact_low_bits

SINGLE = ""  # the name of the output of a function that returns one tensor
INDICES = "@indices"  # that go with a selection's values


@dataclass(frozen=True)
class Listing:
    """The source of a function, to show beside a finding."""

    file: str
    first_line: int
    text: str


@dataclass(frozen=True, eq=False)
class Program:
    outputs: Mapping[str, Node]
    listing: Listing | None = None
    # Whether tracing read the inputs' values, so that it says nothing of other inputs.
    follows_values: bool = False
    formats: Mapping[str, Format] = field(default_factory=dict)  # as the function returns them

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.outputs.values())

    def rewritten(self, change: Callable[[Node, Node], Node]) -> "Program":
        roots = rewrite(list(self.outputs.values()), change)
        return replace(self, outputs=dict(zip(self.outputs, roots, strict=True)))

    def tidied(self) -> "Program":
        """With equal nodes shared, hashes exact, and a softmax's gradient as kernels form it."""
        shared = self._shared()
        changed = shared.rewritten(lambda _, new: with_exact_low_bits(with_keys_summed_first(new)))
        return shared if changed.outputs == shared.outputs else changed._shared()

    def _shared(self) -> "Program":
        seen: dict[tuple[Any, ...], Node] = {}

        def change(_: Node, s: Node) -> Node:
            # Equal numbers stay apart: a kernel can get one wrong and the others right.
            origin = None if s.args else s.origin
            value = id(s.value) if s.kind == "constant" else (repr(s.value), origin)
            key = s.kind, s.args, s.shape, s.op, s.axes, s.name, s.format, s.numerics
            return seen.setdefault((*key, s.kind == "input" or value), s)

        return self.rewritten(change)
