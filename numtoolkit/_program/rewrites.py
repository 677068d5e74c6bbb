"""The choices that a kernel's author or compiler makes, as changes to a formula."""

import math
from collections.abc import Callable, Collection

from numtoolkit._floats.formats import TF32, Format
from numtoolkit._program.nodes import Node, constant, step
from numtoolkit._program.order import Order
from numtoolkit._program.steps import ACCUMULATIONS

_NARROW_TYPES = ("held_in", "accumulator", "products_in")


def accumulated(formula: Node, order: Order | None, accumulator: Format | None = None) -> Node:
    """Run every sum and product in `order`, and in `accumulator` if one is given."""

    def change(_: Node, node: Node) -> Node:
        if node.step not in ACCUMULATIONS:
            return node
        return node.but(order=order, accumulator=accumulator or node.accumulator)

    return formula.rewrite(change)


def held(formula: Node, nodes: Collection[Node], fmt: Format) -> Node:
    """Round the results of `nodes` to `fmt`."""
    return formula.rewrite(lambda old, new: new.but(held_in=fmt) if old in nodes else new)


def fused(formula: Node, *, in_sums: bool = True, elsewhere: bool = True) -> Node:
    """Contract each multiplication into the addition that takes it, as compilers do."""

    def factors(node: Node) -> tuple[Node, ...]:
        return {"mul": node.args, "square": node.args * 2}.get(node.step, ())

    def change(_: Node, node: Node) -> Node:
        if in_sums and node.step in ("sum", "dot"):
            operands = factors(node.args[0]) if node.step == "sum" else node.args
            if operands and all(operand.varies for operand in operands):
                return node.but(step="dot", args=operands, fused=True)
        if elsewhere and node.step in ("add", "sub") and node.rounds:
            left, right = node.args
            sign = (lambda term: step("neg", term)) if node.step == "sub" else (lambda term: term)
            if pair := factors(right):
                return node.but(step="fma", args=(sign(pair[0]), pair[1], left))
            if pair := factors(left):
                return node.but(step="fma", args=(*pair, sign(right)))
        return node

    return formula.rewrite(change)


def by_reciprocal(formula: Node, applies: Callable[[Node], bool]) -> Node:
    """Turn the divisions that `applies` picks into multiplications by a reciprocal."""

    def change(old: Node, node: Node) -> Node:
        if node.step != "div" or not applies(old):
            return node
        reciprocal = node.but(args=(constant(1), node.args[1]))
        return node.but(step="mul", args=(node.args[0], reciprocal))

    return formula.rewrite(change)


def in_base_two(exponential: Node) -> Node:
    return step("exp2", step("mul", exponential.args[0], constant(math.log2(math.e), "log2(e)")))


def on_tensor_cores(formula: Node, format_of_input: Callable[[str], Format]) -> Node:
    """Mark the matrix products whose operands are narrow enough for tensor cores."""

    def is_narrow(node: Node) -> bool:
        fmt = node.held_in or (format_of_input(node.name) if node.step == "input" else None)
        return fmt is not None and fmt.precision <= TF32.precision

    def change(_: Node, node: Node) -> Node:
        eligible = node.step == "dot" and not node.fused and all(map(is_narrow, node.args))
        return node.but(truncates=True) if eligible else node

    return formula.rewrite(change)


def at_working_precision(formula: Node) -> Node:
    """Drop the narrow types and rough functions, and keep the formula's structure."""

    def change(_: Node, node: Node) -> Node:
        if node.held_in or node.accumulator or node.products_in or node.slack:
            return node.but(held_in=None, accumulator=None, products_in=None, slack=0.0)
        return node

    return formula.rewrite(change)


def with_range_of(formula: Node, wide: Format) -> Node:
    """Keep the digits of every narrow type, but let it overflow no sooner than `wide`."""

    def widened(fmt: Format | None) -> Format | None:
        is_short = fmt is not None and not fmt.is_integer and fmt.largest < wide.largest / 2
        return fmt.reaching(wide.largest) if fmt is not None and is_short else fmt

    def change(_: Node, node: Node) -> Node:
        formats = {name: widened(getattr(node, name)) for name in _NARROW_TYPES}
        return node.but(**formats) if any(formats.values()) else node

    return formula.rewrite(change)
