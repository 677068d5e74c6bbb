"""What can be told about nodes without running them."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.formats import FLOAT64, FORMATS, Format
from numtoolkit._floats.rounding import is_exact_in
from numtoolkit._graph import build
from numtoolkit._graph.nodes import VIEWS, Node, apply, walk, written_at
from numtoolkit._graph.primitives import COMPARISONS, ELEMENTWISE

_GIVE_INTEGERS = [name for name, one in ELEMENTWISE.items() if not one.derivatives]
_EXACT = [name for name, one in ELEMENTWISE.items() if not one.rounds]
_KEEP_INTEGERS = ["add", "sub", "mul", "square", *_EXACT]
_CORNERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_CORNERS |= {"maximum": max, "minimum": min, "dot": operator.mul}
_WORD, _HALF_WORD = FORMATS["uint32"], 2**16
_HUGE = 1000  # a factor that may stand for infinity, as in `(1 - mask) * -1e4`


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


def masks_of(node: Node) -> Sequence[Node]:
    """Return the operands that it tests or makes huge, in which the least error would count."""
    if node.is_map("where", "not"):
        return node.args[:1]
    makes_huge = node.op == "mul" and any(abs(number_in(x) or 0) >= _HUGE for x in node.args)
    return node.args if makes_huge or node.op in COMPARISONS else ()


def is_exact_where_whole(node: Node, integers: Collection[Node]) -> bool:
    """Whether a kernel gets its small whole values exactly, as it does those of `1 - a * b`."""

    def operands(one: Node) -> Sequence[Node]:
        # Two rounded terms may cancel in the reference alone.
        is_offset = one.is_map("add", "sub") and not all(unviewed(x).args for x in one.args)
        return one.args if is_offset or one.is_map("mul") else passed_on(one)

    sources = sources_of(node, lambda one: () if one in integers else operands(one))
    return all(one in integers or one.kind in ("input", "constant") for one in sources)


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


def terms_after_a_bias(node: Node) -> int:
    """If this adds a vector to a product, its length: a kernel may start its sum from the bias."""
    product, bias = unviewed(node.args[0]), node.args[1]
    if product.is_map("mul"):  # by a scale that can be folded into the weights
        product = unviewed(product.args[0])
    if node.op != "add" or product.kind != "contract" or max(bias.shape, default=1) < bias.size:
        return 0
    return product.length


def quantised_source(operand: Node) -> Node | None:
    """The stored tensor that an operand is, once the scales that multiply it are set aside."""
    while len(sources := sources_of(operand)) == 1 and sources[0].is_map("mul", "div"):
        factors = sources[0].args[: 1 + (sources[0].op == "mul")]
        operand = max(factors, key=lambda factor: max(one.size for one in sources_of(factor)))
    is_stored = len(sources) == 1 and sources[0].kind in ("input", "constant", "convert")
    return sources[0] if is_stored else None


def operand_format(product: Node) -> Format | None:
    """The finer of a product's two stored float types; None if either operand is computed."""
    sources = [quantised_source(operand) for operand in product.args]
    formats = [source.format for source in sources if source is not None and source.format]
    if len(formats) < 2 or any(fmt.is_integer for fmt in formats):
        return None
    return max(formats, key=lambda fmt: fmt.precision)


def scaled_products(nodes: Collection[Node]) -> set[Node]:
    """The products of stored operands whose result is multiplied by a number.

    Kernels often scale an operand instead, and must then round it again.
    """
    factors = (node.args for node in nodes if node.is_map("mul", "div"))
    scaled = (max(a, b, key=lambda x: x.size) for a, b in factors if 1 in (a.size, b.size))
    return {one for x in scaled for one in sources_of(x) if one.kind == "contract"}


def extent(node: Node, depth: int = 5) -> tuple[float, float]:
    """Bounds on its elements, from no more than `depth` steps back."""
    x = unviewed(node)
    if x.kind == "number":
        return x.value, x.value
    if x.kind == "positions":
        return x.value, x.value + x.size - 1
    if x.kind == "argsort":
        return 0, x.args[0].shape[x.axis] - 1
    if x.kind in ("input", "constant", "convert") and x.format is not None and x.format.is_integer:
        if isinstance(x.value, np.ndarray) and x.size:
            return float(x.value.min()), float(x.value.max())
        return x.format.lowest, x.format.largest
    if x.is_map(*COMPARISONS, "not"):
        return 0, 1
    is_sum = x.kind == "contract" or (x.kind == "reduce" and x.op == "sum")
    if depth and (is_sum or x.kind == "concatenate" or x.is_map("where", *_CORNERS)):
        ranges = [extent(arg, depth - 1) for arg in x.args[x.op == "where" :]]
        ends = [end for both in ranges for end in both]
        if x.is_map("maximum", "minimum") or all(map(math.isfinite, ends)):
            if x.op in _CORNERS:
                ends = [_CORNERS[x.op](a, b) for a in ranges[0] for b in ranges[1]]
            terms = x.length if is_sum else 1
            return min(ends) * terms, max(ends) * terms
    return -math.inf, math.inf


def is_within(x: Node, low: float, high: float) -> bool:
    least, most = extent(x)
    return low <= least and most <= high


def clamped(x: Node, low: float, high: float) -> Node:
    return x if is_within(x, low, high) else apply("minimum", apply("maximum", x, low), high)


def wrapped_to(x: Node, fmt: Format) -> Node:
    """Return the result of arithmetic or a bit operation in an integer type.

    It is 0 or 1 for bool. Products and fixed powers of 32 bits are exact, though they pass 2**53.
    """
    if fmt.precision > 53 or is_within(x, fmt.lowest, fmt.largest):
        return x
    if x.kind in ("permute", "reshape"):
        return x.but(args=(wrapped_to(x.args[0], fmt),))
    if x.is_map("mul", "square"):
        x = _low_product(x.args[0], x.args[-1], fmt) or x
    elif x.is_map("pow") and (exponent := number_in(x.args[1]) or 0) > 1:
        base = x.args[0]
        half = base if exponent < 4 else wrapped_to(apply("pow", base, exponent // 2), fmt)
        even = wrapped_to(half * half, fmt)
        return wrapped_to(even * base, fmt) if exponent % 2 else even
    return build.cast(x, fmt)


def with_exact_low_bits(node: Node) -> Node:
    """Return the node, but if it keeps only the low bits of a 64-bit hash, with that in 32 bits.

    The products of such a hash pass 2**53, where float64 would keep just the high bits.
    """
    number = (number_in(node.args[1]) or 0) if node.is_map("and", "mod") else 0
    if number <= 0 or not (number < 2**32 if node.op == "and" else 2**32 % number == 0):
        return node
    steps = [s for s in walk(node.args[:1], lambda s: not _is_modular(s)) if _is_modular(s)]
    is_long = any(
        s.is_map("mul", "square") and not any(is_within(a, -_HALF_WORD, _HALF_WORD) for a in s.args)
        for s in steps
    )
    if not is_long or node.args[0] not in integer_nodes(walk(node.args[:1])):
        return node
    low: dict[Node, Node] = {}
    for step in steps:
        with written_at(step.origin):
            args = tuple(low.get(arg) or wrapped_to(arg, _WORD) for arg in step.args)
            low[step] = wrapped_to(step.but(args=args), _WORD)
    return node.but(args=(low[node.args[0]], *node.args[1:]))


def _is_modular(node: Node) -> bool:
    """Return whether its low bits follow from those of its operands alone."""
    return node.kind == "permute" or node.is_map("add", "sub", "neg", "mul", "square", "xor", "or")


def _low_product(a: Node, b: Node, fmt: Format) -> Node | None:
    """Return a number with the low 32 bits of `a * b`, or None if float64 holds that product."""
    if math.prod(min(max(map(abs, extent(x))), 2**fmt.bits) for x in (a, b)) <= 2**53:
        return None
    high, low = apply("floor_div", b, _HALF_WORD), apply("mod", b, _HALF_WORD)
    return a * low + apply("mod", a * high, _HALF_WORD) * _HALF_WORD
