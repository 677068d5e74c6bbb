"""Find a formula in a graph, whatever types its values are held in.

    x = Pattern("x")
    softmax = op("exp", x - op("max", x)).named("weights") / op("sum", Pattern("weights"))

A name that appears twice must stand for one node. Sums and products match in either order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numtoolkit._graph.nodes import NEW, Node

Captures: TypeAlias = dict[str, Node]
_COMMUTING = ("add", "mul", "maximum", "minimum")


def _operator(name: str, swapped: bool = False) -> Any:
    return lambda a, b: op(name, b, a) if swapped else op(name, a, b)


@dataclass(frozen=True)
class Pattern:
    """Without `ops` it matches any node. `ops` may also hold kinds, such as "number"."""

    name: str = ""
    ops: tuple[str, ...] = ()
    args: tuple["Pattern | float", ...] = ()  # none matches any operands

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)

    def named(self, name: str) -> "Pattern":
        return replace(self, name=name)

    def match(self, node: Node) -> Captures | None:
        """Return the node that each name stands for, or None."""
        return next(_matches(self, node, {}), None)

    def find(self, nodes: Iterable[Node]) -> Iterator[tuple[Node, Captures]]:
        """Yield each of the nodes that matches, with its captures."""
        for node in nodes:
            if bare(node) is node and (captures := self.match(node)) is not None:
                yield node, captures


def op(names: str, *args: Pattern | float) -> Pattern:
    """Return the pattern of an op, or of any of several, as in "sqrt|rsqrt"."""
    return Pattern("", tuple(names.split("|")), args)


def bare(node: Node) -> Node:
    """Return the node beneath any casts, copies and broadcasts."""
    while node.kind == "cast" or node.is_map("copy") or _only_broadcasts(node):
        node = node.args[0]
    return node


def _only_broadcasts(node: Node) -> bool:
    if node.kind != "permute" or node.ndim != node.args[0].ndim:
        return False
    return all(axis in (NEW, place) for place, axis in enumerate(node.axes))


def _matches(pattern: Pattern | float, node: Node, captures: Captures) -> Iterator[Captures]:
    node = bare(node)
    if not isinstance(pattern, Pattern):
        if node.kind == "number" and node.value == pattern:
            yield captures
        return
    if pattern.ops and node.op not in pattern.ops and node.kind not in pattern.ops:
        return
    if pattern.name:
        if captures.get(pattern.name, node).key != node.key:
            return
        captures = {pattern.name: node} | captures
    if not pattern.args:
        yield captures
    elif len(pattern.args) == len(node.args):
        yield from _operands(pattern.args, node.args, captures)
        if node.op in _COMMUTING:
            yield from _operands(pattern.args, node.args[::-1], captures)


def _operands(
    patterns: tuple[Pattern | float, ...], nodes: tuple[Node, ...], captures: Captures
) -> Iterator[Captures]:
    if not patterns:
        yield captures
        return
    for first in _matches(patterns[0], nodes[0], captures):
        yield from _operands(patterns[1:], nodes[1:], first)
