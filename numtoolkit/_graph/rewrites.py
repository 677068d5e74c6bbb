"""The choices that a kernel's author or compiler makes, as rewrites of a graph."""

import math
from collections.abc import Callable

from numtoolkit._floats.formats import TF32, Format
from numtoolkit._graph.nodes import Node, apply, broadcast, compact, number, rewrite, written_at
from numtoolkit._graph.numerics import Order
from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import is_held_by, uncast, unviewed

_NARROW_TYPES = ("format", "accumulator", "products")
_AT_WORKING_PRECISION = {**dict.fromkeys(_NARROW_TYPES), "slack": 0.0}


def each(root: Node, wanted: Callable[[Node], object], change: Callable[[Node], Node]) -> Node:
    """Return the graph with `change` made to each wanted node, whose operands are changed first."""

    def changed(old: Node, new: Node) -> Node:
        if not wanted(old):
            return new
        with written_at(old.origin):
            return broadcast(change(new), old.shape)

    return rewrite([root], changed)[0]


def accumulates(node: Node) -> bool:
    return node.op in ACCUMULATIONS and node.kind != "scatter"


def accumulated(root: Node, order: Order | None, accumulator: Format | None = None) -> Node:
    """Return the graph with every sum and product in `order`, and in `accumulator` if given."""

    def change(node: Node) -> Node:
        return node.using(order=order, accumulator=accumulator or node.numerics.accumulator)

    return each(root, accumulates, change)


def as_declared(root: Node) -> Node:
    """Return the graph with every rounding made that the function allows."""
    return each(root, lambda node: node.kind == "cast", lambda n: n.using(format=n.format))


def fused(root: Node, *, in_sums: bool = True, elsewhere: bool = True) -> Node:
    """Return the graph with each multiplication contracted into the addition that takes it."""

    def factors(node: Node) -> tuple[Node, ...]:
        node = node.args[0] if node.kind == "cast" and not node.numerics.format else node
        return {"mul": node.args, "square": node.args * 2}.get(node.op, ())

    def change(_: Node, node: Node) -> Node:
        if in_sums and node.kind == "contract":
            return node.using(fused=True)
        if in_sums and node.kind == "reduce" and node.op == "sum":
            pair = factors(node.args[0])
            if pair and all(map(Rows.of(node).varies, pair)):
                args = tuple(map(Rows.of(node).stretched, pair))
                return node.but(kind="contract", op="dot", args=args).using(fused=True)
        if elsewhere and node.is_map("add", "sub") and node.rounds:
            left, right = node.args
            sign = Node.__neg__ if node.op == "sub" else compact
            if pair := factors(right):
                return node.but(op="fma", args=(sign(pair[0]), pair[1], left))
            if pair := factors(left):
                return node.but(op="fma", args=(*pair, sign(right)))
        return node

    return rewrite([root], change)[0]


def by_reciprocal(division: Node) -> Node:
    """Return a division as a multiplication by the divisor's reciprocal."""
    top, bottom = division.args
    reciprocal = division.but(args=(number(1, bottom.ndim), bottom), shape=bottom.shape)
    return division.but(op="mul", args=(top, reciprocal))


def in_base_two(exponential: Node) -> Node:
    return apply("exp2", exponential.args[0] * number(math.log2(math.e), name="log2(e)"))


def on_matrix_units(root: Node) -> Node:
    """Return the graph with those contractions marked whose operands suit a matrix unit."""

    def is_narrow(operand: Node) -> bool:
        source = unviewed(uncast(operand)) if operand.numerics.format is None else operand
        fmt = source.numerics.format
        return fmt.precision <= TF32.precision if fmt else is_held_by(operand, TF32)

    def suits(node: Node) -> bool:
        if node.kind == "reduce" and node.op == "sum" and (terms := node.args[0]).is_map("mul"):
            # A matrix product, written out as a broadcast.
            return all(arg.size < terms.size and is_narrow(arg) for arg in terms.args)
        is_product = node.kind == "contract" and not node.numerics.fused
        return is_product and all(map(is_narrow, node.args))

    return each(root, suits, lambda node: node.using(truncates=True))


def _is_narrowed(node: Node) -> bool:
    numerics = node.numerics
    is_rounded = numerics.format is not None and not numerics.format.is_integer
    return bool(is_rounded or numerics.accumulator or numerics.products or numerics.slack)


def at_working_precision(root: Node) -> Node:
    """Return the graph with the same structure, and no narrow type or rough function."""
    return each(root, _is_narrowed, lambda node: node.using(**_AT_WORKING_PRECISION))


def with_roundings_as_nodes(root: Node) -> Node:
    """Return the graph with each result that a kernel rounds converted, and no other numerics."""

    def change(node: Node) -> Node:
        fmt, mode = node.numerics.format, node.numerics.rounding_mode
        plain = node.using(**_AT_WORKING_PRECISION)
        return plain if fmt is None else Node("convert", (plain,), node.shape, mode, format=fmt)

    return each(root, _is_narrowed, change)


def with_range_of(root: Node, wide: Format) -> Node:
    """Return the graph with each narrow type's digits, but overflowing no sooner than `wide`."""

    def widened(fmt: Format | None) -> Format | None:
        is_short = fmt is not None and not fmt.is_integer and fmt.largest < wide.largest / 2
        return fmt.reaching(wide.largest) if fmt is not None and is_short else fmt

    def change(node: Node) -> Node:
        return node.using(**{name: widened(getattr(node.numerics, name)) for name in _NARROW_TYPES})

    return each(root, _is_narrowed, change)
