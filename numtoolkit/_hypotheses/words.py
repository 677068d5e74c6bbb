"""Phrases about steps that several faults share."""

from collections.abc import Sequence

from numtoolkit._program.nodes import Node
from numtoolkit._wording import listing

_NOUNS = {"sum": "sum", "dot": "sum", "prod": "product", "max": "maximum", "min": "minimum"}


def reduction_words(nodes: Sequence[Node]) -> str:
    """Such as "the sum of dy"."""
    operands = (str(node).partition("(")[2].removesuffix(")") for node in nodes)
    return listing([f"the {_NOUNS[n.step]} of {o}" for n, o in zip(nodes, operands, strict=True)])
