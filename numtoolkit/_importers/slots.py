"""Nodes never change, but arrays do, and their views with them."""

from collections.abc import Callable
from dataclasses import dataclass

from numtoolkit._graph import build, indexing
from numtoolkit._graph.nodes import Node, written_at

Show = Callable[[Node], Node]
Merge = Callable[[Node, Node], Node]


@dataclass(eq=False)
class Slot:
    """What a tensor holds now. A view reads and writes through its `parent`."""

    node: Node
    parent: "Slot | None" = None
    show: Show | None = None  # the view of the parent's node
    merge: Merge | None = None  # the parent's, with a new view in it
    seen: Node | None = None  # the parent's node that `node` was made from

    def read(self) -> Node:
        if self.parent and self.show and (current := self.parent.read()) is not self.seen:
            with written_at(self.node.origin):
                self.node, self.seen = self.show(current), current
        return self.node

    def write(self, node: Node) -> None:
        self.node = node
        if self.parent and self.merge:
            self.parent.write(self.merge(self.parent.read(), node))
            self.seen = self.parent.read()


def written_through(show: Show, whole: Node, part: Node) -> Node:
    """`whole`, after `part` was written to any view of it."""
    places, flat = show(build.flat_positions(whole.shape)), build.reshape(whole, (whole.size,))
    return build.reshape(indexing.assigned(flat, [places], part), whole.shape)
