"""The choices that a kernel's author or compiler makes, as changes to a formula."""

import math
from collections.abc import Callable, Collection

from numtoolkit._floats.formats import TF32, Format
from numtoolkit._graph.formulas import FormulaNode, formula_constant, step
from numtoolkit._graph.order import Order
from numtoolkit._graph.primitives import ACCUMULATIONS

_NARROW_TYPES = ("held_in", "accumulator", "products_in")


def accumulated(
    formula: FormulaNode, order: Order | None, accumulator: Format | None = None
) -> FormulaNode:
    """Run every sum and product in `order`, and in `accumulator` if one is given."""

    def change(_: FormulaNode, node: FormulaNode) -> FormulaNode:
        if node.op not in ACCUMULATIONS:
            return node
        return node.but(order=order, accumulator=accumulator or node.accumulator)

    return formula.rewrite(change)


def held(formula: FormulaNode, nodes: Collection[FormulaNode], fmt: Format) -> FormulaNode:
    """Round the results of `nodes` to `fmt`."""
    return formula.rewrite(lambda old, new: new.but(held_in=fmt) if old in nodes else new)


def fused(formula: FormulaNode, *, in_sums: bool = True, elsewhere: bool = True) -> FormulaNode:
    """Contract each multiplication into the addition that takes it, as compilers do."""

    def factors(node: FormulaNode) -> tuple[FormulaNode, ...]:
        return {"mul": node.args, "square": node.args * 2}.get(node.op, ())

    def change(_: FormulaNode, node: FormulaNode) -> FormulaNode:
        if in_sums and node.op in ("sum", "dot"):
            operands = factors(node.args[0]) if node.op == "sum" else node.args
            if operands and all(operand.varies for operand in operands):
                return node.but(op="dot", args=operands, fused=True)
        if elsewhere and node.op in ("add", "sub") and node.rounds:
            left, right = node.args
            sign = (lambda term: step("neg", term)) if node.op == "sub" else (lambda term: term)
            if pair := factors(right):
                return node.but(op="fma", args=(sign(pair[0]), pair[1], left))
            if pair := factors(left):
                return node.but(op="fma", args=(*pair, sign(right)))
        return node

    return formula.rewrite(change)


def by_reciprocal(formula: FormulaNode, applies: Callable[[FormulaNode], bool]) -> FormulaNode:
    """Turn the divisions that `applies` picks into multiplications by a reciprocal."""

    def change(old: FormulaNode, node: FormulaNode) -> FormulaNode:
        if node.op != "div" or not applies(old):
            return node
        reciprocal = node.but(args=(formula_constant(1), node.args[1]))
        return node.but(op="mul", args=(node.args[0], reciprocal))

    return formula.rewrite(change)


def in_base_two(exponential: FormulaNode) -> FormulaNode:
    return step(
        "exp2", step("mul", exponential.args[0], formula_constant(math.log2(math.e), "log2(e)"))
    )


def on_tensor_cores(formula: FormulaNode, format_of_input: Callable[[str], Format]) -> FormulaNode:
    """Mark the matrix products whose operands are narrow enough for tensor cores."""

    def is_narrow(node: FormulaNode) -> bool:
        fmt = node.held_in or (format_of_input(node.name) if node.op == "input" else None)
        return fmt is not None and fmt.precision <= TF32.precision

    def change(_: FormulaNode, node: FormulaNode) -> FormulaNode:
        eligible = node.op == "dot" and not node.fused and all(map(is_narrow, node.args))
        return node.but(truncates=True) if eligible else node

    return formula.rewrite(change)


def at_working_precision(formula: FormulaNode) -> FormulaNode:
    """Drop the narrow types and rough functions, and keep the formula's structure."""

    def change(_: FormulaNode, node: FormulaNode) -> FormulaNode:
        if node.held_in or node.accumulator or node.products_in or node.slack:
            return node.but(held_in=None, accumulator=None, products_in=None, slack=0.0)
        return node

    return formula.rewrite(change)


def with_range_of(formula: FormulaNode, wide: Format) -> FormulaNode:
    """Keep the digits of every narrow type, but let it overflow no sooner than `wide`."""

    def widened(fmt: Format | None) -> Format | None:
        is_short = fmt is not None and not fmt.is_integer and fmt.largest < wide.largest / 2
        return fmt.reaching(wide.largest) if fmt is not None and is_short else fmt

    def change(_: FormulaNode, node: FormulaNode) -> FormulaNode:
        formats = {name: widened(getattr(node, name)) for name in _NARROW_TYPES}
        return node.but(**formats) if any(formats.values()) else node

    return formula.rewrite(change)
