"""The kernel uses a fast square root, divide, exponential, logarithm or activation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._engine import passes
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Uncertainty
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import RoundingMode
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, apply, broadcast, given, number
from numtoolkit._graph.primitives import ACTIVATIONS, ELEMENTWISE, FUNCTIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._hypotheses import Family, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import Site, rounded_to
from numtoolkit._hypotheses.precision import by_size, with_slack

# For an op, yields a clause about each shortcut to it, and what that computes.
Shortcuts = Callable[[Node], Iterator[tuple[str, Node]]]

_HARDWARE_ESTIMATE = 2.0**-10  # no instruction is rougher; beyond it, the error must be a curve
_CRUDEST = 2.0**-4  # the bit trick for exp
_LEAST_USE = 0.01  # fast functions are mostly better than they promise
_ROOT_MAGIC = 0x5F3759DF
_EXP_CORRECTIONS = (486_411, 366_393, 0)  # least in RMS error, least in largest error, and none
_BIAS, _BINADE = 127, 1 << 23  # of a float32's exponent, and its bits from one to the next
_finely = partial(Node.using, format=FLOAT64)


def _typical(problem: Problem) -> Proposals:
    for node in [node for node in problem.nodes if node.is_map(*FUNCTIONS)][:1]:
        yield at([node], partial(_cut, bits=12), f"{_name(node)} good to only 12 bits", 5)


@fault(
    "imprecise",
    "Use the precise function (no fast-math flag, intrinsic or reciprocal), or keep the fast one "
    "on purpose and give the test its documented error.",
    typical=_typical,
)
def approximate_function(sample: Sample) -> Proposals:
    for site in sample.sites(lambda node: node.is_map(*FUNCTIONS) and node in sample.carries_data):
        if sample.problem.stands_alone:
            yield Family(3, _models(sample, site, _nearly_exact, 3))
        yield Family(3, _models(sample, site, _from_a_table, 3), is_long_shot=sample.rows is None)
        if sample.rows is not None:
            for shortcuts in (_bit_tricks, _cut_short):
                yield Family(9, _models(sample, site, shortcuts, 5, fitted=4), is_long_shot=True)
            yield Family(9, _within_promise(sample, site, sample.rows))
    if not (sample.problem.is_bounded or sample.is_gross):
        for site in sample.sites(lambda node: node.is_map(*ACTIVATIONS[1:])):
            detail = f"{site} is an approximation, good to eleven bits or more"
            yield by_size(at(site, _on_a_fast_tanh, detail, 7.8), _LEAST_USE)


def _name(node: Node) -> str:
    return "the division" if node.op == "div" else node.op


def _models(
    sample: Sample, site: Site, shortcuts: Shortcuts, prior: float, fitted: float = 0
) -> Proposals:
    def edit(place: int, node: Node) -> Node:
        return list(shortcuts(node))[place][1]

    is_root = sample.problem.stands_alone and "sqrt" in site[0].op and not fitted
    for place, (words, _) in enumerate(shortcuts(site[0])):
        one = at(site, partial(edit, place), f"{_name(site[0])} {words}", prior, fitted=fitted)
        if is_root and sample.cost(one.edited(sample.root)) == 0:
            one = one.but(fix=_keep_or_fix(sample, site[0].op, partial(edit, place)))
        yield one


def _keep_or_fix(sample: Sample, op: str, edit: Callable[[Node], Node]) -> str:
    """A root's relative error repeats every two binades, so a sweep of [1, 4) shows its worst."""
    fmt = next((tensor.format for tensor in sample.tensors), None) or sample.working
    x = np.linspace(1, 4, 1 << 18).astype(fmt.dtype)
    root, rows = edit(apply(op, given("x", x.shape, fmt))), Rows(x.shape, ())
    sweep = Problem(root, {"x": x}, None, sample.problem.store, sample.working, rows=rows)
    ratio = passes.replay(sweep).astype(float) / ELEMENTWISE[op].compute(np, x.astype(float))
    worst = float(abs(ratio - 1).max()) + sample.format.unit_roundoff
    unit = 10.0 ** math.floor(math.log10(worst))
    rtol = math.ceil(worst / unit) * unit
    return f"{approximate_function.fix} For this method, rtol={rtol:.0e} covered a sweep of [1, 4)."


def _nearly_exact(node: Node) -> Iterator[tuple[str, Node]]:
    """These are off by a few ULPs, which only an op on its own forbids."""
    x = node.args[0]
    if node.op == "div":
        yield "multiplies by a rounded reciprocal", x * (1 / node.args[1])
        tiny = apply("flush", 1 / node.args[1], FLOAT32.smallest_normal)
        yield "multiplies by a reciprocal, which is 0 for huge divisors", x * tiny
    elif node.op == "sqrt":
        yield "is x*rsqrt(x)", x * apply("rsqrt", x)
        yield "is 1/rsqrt(x)", 1 / apply("rsqrt", x)
    elif node.op == "exp":
        yield "is exp2(x*log2(e))", rewrites.in_base_two(node)


def _from_a_table(node: Node) -> Iterator[tuple[str, Node]]:
    # Ten bits of the fraction pick an interval, whose middle gives twelve.
    low = rounded_to(_with_bits(11), "toward_zero")(x := node.args[-1])
    middle = _cut(low * (1 + 2.0**-20), 12, "toward_positive")
    if node.op == "div":
        yield "multiplies by a 12-bit reciprocal estimate", node.args[0] * _cut(1 / middle, 13)
    elif node.op == "rsqrt":
        yield "is a 12-bit estimate", _cut(apply("rsqrt", middle), 13)
    elif node.op == "sqrt":
        root = x * (estimate := _cut(apply("rsqrt", middle), 13))
        refined = -0.5 * root * (root * estimate - 3)
        yield "is a 12-bit reciprocal-root estimate and one Newton step", refined


def _cut_short(node: Node) -> Iterator[tuple[str, Node]]:
    """These are good to a number of bits that no type has."""
    for bits in (9, 10, *range(12, 18)):
        for cut in (partial(_cut, mode="toward_zero"), _cut):
            if node.op == "div":
                top, bottom = node.args
                yield f"multiplies by a reciprocal of {bits} bits", top * cut(1 / bottom, bits)
            else:
                yield f"keeps only {bits} bits", cut(node, bits)


def _with_bits(bits: int) -> Format:
    return replace(FLOAT64, name=f"{bits} bits", precision=bits, min_exponent=-900)


def _cut(node: Node, bits: int, mode: RoundingMode = "nearest_even") -> Node:
    return node.using(format=_with_bits(bits), rounding_mode=mode)


def _bit_tricks(node: Node) -> Iterator[tuple[str, Node]]:
    """These take a float32's bits for its logarithm. Here they are counted in binades."""
    x = node.args[0]
    if node.op in ("sqrt", "rsqrt"):
        binade = rounded_to(_with_bits(1), "toward_zero")(x)
        bits = _finely(apply("log2", binade) + (_BIAS - 1) + x / binade)
        estimate = _from_bits(_finely(_finely(number(_ROOT_MAGIC / _BINADE)) - _finely(bits / 2)))
        for refined in ("no Newton step", "one Newton step", "two Newton steps"):
            root = estimate if node.op == "rsqrt" else x * estimate
            yield f"is the {_ROOT_MAGIC:#x} bit trick with {refined}", root
            estimate = estimate * (1.5 - 0.5 * x * estimate * estimate)
    elif node.op == "exp":
        for correction in _EXP_CORRECTIONS:
            bits = x * (1 / math.log(2)) + (_BIAS - correction / _BINADE)
            yield "is Schraudolph's bit trick", _from_bits(apply("maximum", bits, 0))


def _from_bits(bits: Node) -> Node:
    return apply("mul", apply("exp2", apply("floor", bits) - _BIAS), apply("mod", bits, 1) + 1)


def _on_a_fast_tanh(node: Node) -> Node:
    """Each activation is built on a tanh, whose error does not shrink in the tails."""
    noise = with_slack(broadcast(1, node.shape), 3 * 2.0**-12) - 1
    reach = node.args[0] if node.op in ("gelu", "gelu_tanh", "silu") else 1
    return apply("add", node, noise * reach)


def _within_promise(sample: Sample, site: Site, rows: Rows) -> Proposals:
    """No model has a vendor's tables, so ask whether the error is of the size and kind promised."""
    node, name, is_alone = site[0], _name(site[0]), sample.problem.stands_alone
    if is_alone:
        is_off = abs(sample.actual - sample.judged.reference) > sample.resolution / 2
        if is_off[sample.unbiased].mean() < 0.02 and not abs(sample.judged.ulps).max() < 1:
            return
    elif not node.args[-1].shape == sample.root.shape == rows.shape:
        return  # one rough value a row cannot be told from a rough sum
    is_curve, unit = _follows_argument(sample, node), sample.working.unit_roundoff
    for level in (16 * unit, 256 * unit, 2.0**-16, _HARDWARE_ESTIMATE, 2.0**-7, _CRUDEST):
        if is_curve or (is_alone and level <= _HARDWARE_ESTIMATE):
            # Fast logarithms promise an absolute error near 1, where the result is near 0.
            near_one = Uncertainty(absolute=level) if node.op == "log" else None
            kind = "absolute or relative" if near_one else "relative"
            seen = f"Allowing {name} {level:.1e} of {kind} error accounts for the output"
            seen += ", and its error is a curve in its argument." if is_curve else "."
            edit, detail = partial(Node.using, slack=level), f"{name} is a fast approximation"
            yield at(site, edit, detail, 7 + level, noise=near_one, fingerprint=seen)


def _follows_argument(sample: Sample, node: Node) -> bool:
    """Whether close arguments have close errors, as with a polynomial and not with noise."""
    nudged = sample.output_given(node, sample.exact(node) * (1 + 1e-6))
    sensitivity = (nudged - sample.exact(sample.root)) / 1e-6
    error = ((sample.actual - sample.judged.reference) / sensitivity).astype(float)
    argument = np.broadcast_to(sample.exact(node.args[-1]), error.shape)
    if error.shape[1] == 1:
        error, argument = error.T, argument.T
    alike = unlike = 0.0
    for errors, arguments in zip(error, argument, strict=True):
        _, first = np.unique(arguments, return_index=True)
        ranks = np.argsort(np.argsort(errors[first][np.isfinite(errors[first])])).astype(float)
        if len(ranks) >= 32:
            ranks -= ranks.mean()
            alike, unlike = alike + ranks[1:] @ ranks[:-1], unlike + ranks @ ranks
    return alike > 0.5 * unlike > 0
