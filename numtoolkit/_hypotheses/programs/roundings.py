"""Edits that round a node."""

from numtoolkit._floats.formats import Format
from numtoolkit._graph.nodes import Node
from numtoolkit._hypotheses.programs.change import Edit


def rounded_to(fmt: Format, mode: str = "") -> Edit:
    """For a rounding that is replayed. `mode` is to nearest by default."""
    return lambda node: Node("convert", (node,), node.shape, mode, format=fmt)


def held_in(fmt: Format) -> Edit:
    """For one that cannot be: this widens the budget, and leaves the value."""
    return lambda node: Node("cast", (node,), node.shape, "held", format=fmt)
