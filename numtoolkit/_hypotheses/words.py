"""Phrases about steps that several faults share."""

from collections.abc import Sequence

from numtoolkit._graph.formulas import FormulaNode, step
from numtoolkit._wording import listing

_NOUNS = {"sum": "sum", "dot": "sum", "prod": "product", "max": "maximum", "min": "minimum"}


def reduction_words(nodes: Sequence[FormulaNode]) -> str:
    """Such as "the sum of dy"."""
    return listing([f"the {_NOUNS[node.op]} of {_terms(node)}" for node in nodes])


def _terms(reduction: FormulaNode) -> FormulaNode:
    return step("mul", *reduction.args) if reduction.op == "dot" else reduction.args[0]
