"""The shortcuts that kernels take to a root, a quotient or an exponential, as formulas."""

import math
from collections.abc import Iterator
from dataclasses import replace

from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format
from numtoolkit._graph import rewrites
from numtoolkit._graph.formulas import FormulaNode, formula_constant, step

Recipe = tuple[str, FormulaNode]  # a clause about the function, and what stands in for it

_ROOT_MAGIC = 0x5F3759DF
_EXP_CORRECTIONS = (486_411, 366_393, 0)  # least in RMS error, least in largest error, and none
_ONE, _BINADE = 0x3F800000, 1 << 23  # in the bits of a float32


def with_bits(precision: int) -> Format:
    return replace(FLOAT64, name=f"{precision} bits", precision=precision, min_exponent=-900)


def nearly_exact(node: FormulaNode) -> Iterator[Recipe]:
    """Off by a few ULPs, which only an op of one step forbids."""
    x = node.args[0]
    if node.op == "div":
        reciprocal = step("div", 1, node.args[1])
        yield "multiplies by a rounded reciprocal", step("mul", x, reciprocal)
        tiny = step("flush", reciprocal, FLOAT32.smallest_normal)
        yield "multiplies by a reciprocal, which is 0 for huge divisors", step("mul", x, tiny)
    elif node.op == "sqrt":
        yield "is x*rsqrt(x)", step("mul", x, step("rsqrt", x))
        yield "is 1/rsqrt(x)", step("div", 1, step("rsqrt", x))
    elif node.op == "exp":
        yield "is exp2(x*log2(e))", rewrites.in_base_two(node)


def from_a_table(node: FormulaNode) -> Iterator[Recipe]:
    x = node.args[0]
    if node.op == "div":
        estimate = _looked_up(node.args[1], "div")
        yield "multiplies by a 12-bit reciprocal estimate", step("mul", x, estimate)
    elif node.op == "sqrt":
        root = step("mul", x, estimate := _looked_up(x, "rsqrt"))
        refined = step("mul", step("mul", -0.5, root), step("sub", step("mul", root, estimate), 3))
        yield "is a 12-bit reciprocal-root estimate and one Newton step", refined
    elif node.op == "rsqrt":
        yield "is a 12-bit estimate", _looked_up(x, "rsqrt")


def _looked_up(x: FormulaNode, function: str) -> FormulaNode:
    """A table's estimate: 10 fraction bits pick an interval, whose middle gives 12."""
    low = step("copy", x, held_in=with_bits(11), rounding_mode="toward_zero")
    middle = step("mul", low, 1 + 2.0**-20, held_in=with_bits(12), rounding_mode="toward_positive")
    return step(function, *([1] if function == "div" else []), middle, held_in=with_bits(13))


def cut_short(node: FormulaNode) -> Iterator[Recipe]:
    """Good to a number of bits that no type has."""
    for bits in (9, 10, *range(12, 18)):
        for mode in ("toward_zero", "nearest_even"):
            rough = {"held_in": with_bits(bits), "rounding_mode": mode}
            if node.op == "div":
                reciprocal = node.but(args=(formula_constant(1), node.args[1]), **rough)
                words = f"multiplies by a reciprocal of {bits} bits"
                yield words, step("mul", node.args[0], reciprocal)
            else:
                yield f"keeps only {bits} bits", node.but(**rough)


def bit_tricks(node: FormulaNode) -> Iterator[Recipe]:
    """These use a float32's bits, read as an integer, for its logarithm."""
    x = node.args[0]
    if node.op in ("sqrt", "rsqrt"):
        estimate = _from_bits(_finely("sub", _ROOT_MAGIC, _finely("mul", _to_bits(x), 0.5)))
        for refined in ("no Newton step", "one Newton step", "two Newton steps"):
            root = estimate if node.op == "rsqrt" else step("mul", x, estimate)
            yield f"is the {_ROOT_MAGIC:#x} bit trick with {refined}", root
            half = step("mul", step("mul", step("mul", 0.5, x), estimate), estimate)
            estimate = step("mul", estimate, step("sub", 1.5, half))
    elif node.op == "exp":
        for correction in _EXP_CORRECTIONS:
            bits = step("add", step("mul", x, _BINADE / math.log(2)), _ONE - correction)
            yield "is Schraudolph's bit trick", _from_bits(step("maximum", bits, 0))


def _finely(kind: str, *args: FormulaNode | float) -> FormulaNode:
    return step(kind, *args, held_in=FLOAT64)


def _to_bits(x: FormulaNode) -> FormulaNode:
    binade = step("copy", x, held_in=with_bits(1), rounding_mode="toward_zero")
    logarithm = _finely("add", step("log2", binade), _finely("div", x, binade))
    return _finely("add", _finely("mul", logarithm, _BINADE), _ONE - _BINADE)


def _from_bits(bits: FormulaNode) -> FormulaNode:
    logarithm = _finely("div", _finely("sub", bits, _ONE), _BINADE)
    fraction = step("mod", logarithm, 1)
    return step("mul", step("exp2", _finely("sub", logarithm, fraction)), step("add", fraction, 1))
