"""Nodes as a finding names them."""

from collections.abc import Sequence

from numtoolkit._graph.nodes import Node, Origin, apply
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._graph.structure import number_in, subtracted_max, unviewed
from numtoolkit._wording import listing

_LONGEST = 56  # characters
_NOUNS = {"sum": "sum", "dot": "sum", "prod": "product", "max": "maximum", "min": "minimum"}
_BINDING = {"add": 1, "sub": 1, "mul": 2, "div": 2, "mod": 2, "neg": 3, "square": 4}


def as_written(node: Node) -> str:
    """In backticks: down to the inputs if that is short, or else in the function's own words."""
    own = unviewed(node).origin
    ways = ((6, None), *((depth, own) for depth in (6, 5, 4, 3, 2)))
    texts = (_formula(node, depth, line)[0] for depth, line in ways)
    return f"`{next((t for t in texts if len(t) <= _LONGEST), _formula(node, 1, own)[0])}`"


def _formula(node: Node, depth: int, line: Origin | None) -> tuple[str, int]:
    """The text, and how tightly it binds. Given a `line`, what others made is quoted from them."""
    node = unviewed(node)
    if node.kind == "number":
        return node.name or f"{node.value:.6g}", 5
    if node.kind in ("input", "constant", "opaque", "positions"):
        return node.name or ("position" if node.kind == "positions" else "constant"), 5
    origin = node.origin
    is_quoted = line and origin and origin != line and origin.line and not origin.is_gradient
    if is_quoted and origin and len(origin.text) <= _LONGEST // 2:
        return origin.text, 0 if " " in origin.text.partition("(")[0] else 5
    if not depth:
        return "…", 5
    args = [arg for arg in node.args if node.kind != "concatenate" or number_in(arg) is None]
    if subtracted_max(node) is not None:
        return f"{_formula(args[0], depth - 1, line)[0]} - max", 1
    parts = [_formula(arg, depth - 1, line) for arg in args[:3]]
    binding = 2 if node.kind == "contract" else _BINDING.get(node.op, 0)
    texts = [
        f"({text})" if own < binding + (place > 0 and node.op != "add") else text
        for place, (text, own) in enumerate(parts)
    ]
    if node.kind == "contract":
        return " @ ".join(texts), 2
    if node.kind == "map":
        template = ELEMENTWISE[node.op].template
        return template.format(*texts), binding or (5 if template.endswith(")") else 0)
    if node.kind == "concatenate":
        return parts[0] if len(parts) == 1 else (f"cat({', '.join(texts)})", 5)
    names = {"scan": f"cum{node.op}", "convert": str(node.format), "argsort": "argsort"}
    name = names.get(node.kind, f"scatter_{node.op}" if node.kind == "scatter" else node.op)
    return f"{name}({texts[0]})", 5


def reduction_words(reductions: Sequence[Node]) -> str:
    """Return a phrase such as "the sum of `dy`"."""

    def terms(node: Node) -> Node:
        return apply("mul", *node.args) if node.kind == "contract" else node.args[0]

    return listing([f"the {_NOUNS[node.op]} of {as_written(terms(node))}" for node in reductions])


def names_of(tensors: Sequence[Node]) -> str:
    """With the verb that follows."""
    return f"{listing([as_written(one) for one in tensors])} {'are' if tensors[1:] else 'is'}"
