"""Phrases about steps that several faults share."""

from collections.abc import Sequence

from numtoolkit._program.nodes import Node, step
from numtoolkit._wording import listing

_NOUNS = {"sum": "sum", "dot": "sum", "prod": "product", "max": "maximum", "min": "minimum"}


def reduction_words(nodes: Sequence[Node]) -> str:
    """Such as "the sum of dy"."""
    return listing([f"the {_NOUNS[node.step]} of {_terms(node)}" for node in nodes])


def _terms(reduction: Node) -> Node:
    return step("mul", *reduction.args) if reduction.step == "dot" else reduction.args[0]
