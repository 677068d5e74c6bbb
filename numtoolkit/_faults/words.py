"""Phrases that findings share."""

from collections.abc import Sequence

from numtoolkit._arithmetic.nodes import Node

_NOUNS = {"sum": "sum", "dot": "sum", "prod": "product", "max": "maximum", "min": "minimum"}


def listing(items: Sequence[str], most: int = 6) -> str:
    shown = [*items[: most - 1], f"{len(items) - most + 1} more"] if len(items) > most else items
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def ordinal(number: int) -> str:
    special = {} if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number:,}{special.get(number % 10, 'th')}"


def reduction_words(nodes: Sequence[Node]) -> str:
    """Such as "the sum of dy"."""
    operands = (str(node).partition("(")[2].removesuffix(")") for node in nodes)
    return listing([f"the {_NOUNS[n.step]} of {o}" for n, o in zip(nodes, operands, strict=True)])
