"""Find a formula in a graph, whatever types its values are held in.

    x = Pattern("x")
    softmax = op("exp", x - op("max", x)).named("weights") / op("sum", Pattern("weights"))

A name that appears twice must stand for one node. Sums and products match in either order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from numtoolkit._graph.nodes import NEW, Arithmetic, Node

Captures: TypeAlias = dict[str, Node]
_COMMUTING = ("add", "mul", "maximum", "minimum")


@dataclass(frozen=True)
class Pattern(Arithmetic):
    """Without `ops` it matches any node. `ops` may also hold kinds, such as "number"."""

    name: str = ""
    ops: tuple[str, ...] = ()
    args: tuple["Pattern | float", ...] = ()  # none matches any operands

    def _apply(self, name: str, *operands: Any) -> "Pattern":
        return op(name, *operands)

    def named(self, name: str) -> "Pattern":
        return replace(self, name=name)

    def match(self, node: Node) -> Captures | None:
        """Return the node that each name stands for, or None."""
        return _matched([(self, node)], {})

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


def _matched(pairs: list[tuple[Pattern | float, Node]], captures: Captures) -> Captures | None:
    """Return the captures with which every pattern matches its node, or None."""
    if not pairs:
        return captures
    (pattern, node), *rest = pairs
    node = bare(node)
    if not isinstance(pattern, Pattern):
        return _matched(rest, captures) if node.kind == "number" and node.value == pattern else None
    if pattern.ops and node.op not in pattern.ops and node.kind not in pattern.ops:
        return None
    if pattern.name:
        captures = {pattern.name: node} | captures
        if captures[pattern.name].key != node.key:
            return None
    if pattern.args and len(pattern.args) != len(node.args):
        return None
    found = _matched([*zip(pattern.args, node.args, strict=False), *rest], captures)
    if found is None and pattern.args and node.op in _COMMUTING:
        return _matched([*zip(pattern.args, node.args[::-1], strict=True), *rest], captures)
    return found
