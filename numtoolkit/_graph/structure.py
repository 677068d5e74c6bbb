"""What can be told about nodes without running them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._floats.rounding import is_exact_in
from numtoolkit._graph.nodes import VIEWS, Node, walk
from numtoolkit._graph.primitives import COMPARISONS, ELEMENTWISE

_GIVE_INTEGERS = [name for name, one in ELEMENTWISE.items() if not one.derivatives]
_EXACT = [name for name, one in ELEMENTWISE.items() if not one.rounds]
_KEEP_INTEGERS = ["add", "sub", "mul", "square", *_EXACT]


def uncast(node: Node) -> Node:
    while node.kind == "cast" or node.is_map("copy"):
        node = node.args[0]
    return node


def unviewed(node: Node) -> Node:
    """The node whose elements this one only shows, picks from or holds."""
    while node.kind in ("cast", "permute", "reshape", "gather") or node.is_map("copy"):
        node = node.args[0]
    return node


def number_in(node: Node) -> float | None:
    return found.value if (found := unviewed(node)).kind == "number" else None


def passed_on(node: Node) -> Sequence[Node]:
    """The operands of which each element is a copy, but for its sign. Empty if it computes."""
    if node.kind == "gather" or node.op in ("max", "min"):
        return node.args[:1]
    if node.is_map("where"):
        return node.args[1:]
    copies = node.is_map("copy", "neg", "abs", "relu", "maximum", "minimum", "finite")
    return node.args if copies or node.kind in (*VIEWS, "cast") else ()


def sources_of(node: Node, operands: Callable[[Node], Sequence[Node]] = passed_on) -> list[Node]:
    """Return the nodes that its elements are copies of, or at which other `operands` end."""
    found, pending = {}, [node]
    while pending:
        if (one := pending.pop()) not in found:
            found[one] = operands(one)
            pending += found[one]
    return [one for one, further in found.items() if not further]


def is_held_by(node: Node, fmt: Format) -> bool:
    """Whether rounding to `fmt` is sure to leave every element as it is."""

    def holds(source: Node) -> bool:
        if source.kind == "number":
            return is_exact_in(np.asarray(source.value), fmt)
        if source.kind in ("input", "constant", "convert"):
            return source.format is not None and fmt.holds(source.format)
        return source.is_map(*COMPARISONS, "not", "sign")

    return all(map(holds, sources_of(node)))


def is_typed_as(node: Node, fmt: Format) -> bool:
    """Whether every element is a copy of one that the function already holds in `fmt`."""

    def is_cast(one: Node) -> bool:
        return one.kind == "cast" and one.format is not None and fmt.holds(one.format)

    sources = sources_of(node, lambda one: () if is_cast(one) else passed_on(one))
    return all(is_cast(source) or is_held_by(source, fmt) for source in sources)


def integer_nodes(nodes: Iterable[Node]) -> set[Node]:
    """Those that are integers, and so add and multiply exactly. Operands must come first."""
    whole: set[Node] = set()
    for node in nodes:
        if node.kind in ("input", "constant", "convert"):
            is_whole = node.format is not None and node.format.is_integer
        elif node.kind == "number":
            is_whole = node.value.is_integer()
        elif node.kind in ("positions", "argsort") or node.is_map(*_GIVE_INTEGERS):
            is_whole = True
        elif node.kind == "map" and node.op not in _KEEP_INTEGERS:
            is_whole = False
        else:
            is_whole = node.kind != "opaque" and whole.issuperset(passed_on(node) or node.args)
        if is_whole:
            whole.add(node)
    return whole


def ranked_by(rank: Node) -> Node:
    """Return an argsort's keys, without the ops by which `composites.nan_first` moves NaN."""
    keys = rank.args[0].args[0] if rank.args[0].kind == "permute" else rank.args[0]
    if not (keys.is_map("where") and number_in(keys.args[2]) == -np.inf):
        return keys
    is_number, signed = keys.args[:2]
    if signed.is_map("maximum") and number_in(signed.args[1]) == FLOAT64.lowest:
        signed = signed.args[0]
    x = signed.args[0] if signed.is_map("neg") and is_number.args[:1] != (signed,) else signed
    return signed if is_number.is_map("same") and is_number.args == (x, x) else keys


def subtracted_max(node: Node) -> Node | None:
    """If this is `x - max(x)`, the maximum."""
    if not node.is_map("sub"):
        return None
    top = unviewed(node.args[1])
    while top.is_map("finite", "maximum", "where"):  # guards for an empty row
        inner = [arg for arg in passed_on(top) if number_in(arg) is None]
        if len(inner) != 1:
            return None
        top = unviewed(inner[0])
    is_own = top.kind == "reduce" and unviewed(top.args[0]) is unviewed(node.args[0])
    return top if is_own and top.op == "max" else None


@dataclass(frozen=True)
class Softmax:
    scores: Node
    weights: Node  # before they are divided
    total: Node
    result: Node


def softmaxes(nodes: Iterable[Node]) -> Iterator[Softmax]:
    """Each softmax, whether a library's or written out."""
    for result in nodes:
        if not (result.is_map("div") and (weights := uncast(result.args[0])).is_map("exp")):
            continue
        shifted = uncast(weights.args[0])
        scores = shifted if subtracted_max(shifted) is None else shifted.args[0]
        totals = [one for one in sources_of(result.args[1]) if one.kind != "number"]
        if [(total.kind, total.op) for total in totals] != [("reduce", "sum")]:
            continue
        is_own = uncast(totals[0].args[0]) is weights and scores.shape == result.shape
        if is_own and totals[0].shape == result.args[1].shape:
            yield Softmax(scores, weights, totals[0], result)


def inputs_of(node: Node) -> list[str]:
    """The names of the inputs and named tables that it depends on."""
    leaves = (one for one in walk([node]) if one.kind in ("input", "constant") and one.name)
    return list(dict.fromkeys(leaf.name for leaf in leaves))
