"""The chains of elementwise steps that lead to a node."""

from collections.abc import Iterator, Sequence

from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import number_in, uncast

Path = tuple[int, ...]  # which operand to take at each step


def operand(node: Node, place: int) -> Node:
    """As the step before gives it, whatever type it is held in."""
    return uncast(node.args[place])


def followed(node: Node, path: Path) -> list[Node]:
    """`node`, and each one on the way."""
    chain = [node]
    for place in path:
        chain.append(operand(chain[-1], place))
    return chain


def paths_from(node: Node, longest: int) -> Iterator[Path]:
    """To each ancestor that is reached through elementwise steps, and is no constant."""
    pending: list[tuple[Node, Path]] = [(node, ())]
    while pending:
        one, path = pending.pop(0)
        if path:
            yield path
        if len(path) < longest and one.kind in ("map", "convert"):
            places = range(one.is_map("where"), len(one.args))
            pending += [
                (operand(one, p), (*path, p)) for p in places if number_in(one.args[p]) is None
            ]


def side_operands(chain: Sequence[Node], path: Path) -> list[Node]:
    """What joins a chain from the side."""
    pairs = zip(chain, path, strict=False)
    return [arg for node, place in pairs for p, arg in enumerate(node.args) if p != place]
