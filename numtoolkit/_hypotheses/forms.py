"""The other ways in which real kernels write a formula: some harmless, and some that cancel."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from numtoolkit._graph.nodes import Node, Origin, apply, broadcast, substitute, walk, written_at
from numtoolkit._graph.patterns import Pattern, op
from numtoolkit._graph.rows import Rows


class Form(NamedTuple):
    description: str
    root: Node  # the whole graph, written that way
    fix: str | None = None  # None for a healthy form
    has_more_steps: bool = False  # a finding about its steps then names the form
    origin: Origin | None = None


class _Rule(NamedTuple):
    description: str
    pattern: Pattern
    rewrite: Callable[..., Node]  # takes the captures by name
    fix: str | None = None


_X, _Y, _D, _N = Pattern("x"), Pattern("y"), Pattern("divisor"), op("number").named("n")
_TOP = op("max", _X).named("top")
_SHIFTED = (_X - _TOP).named("shifted")
_TOTAL = op("sum", op("exp", _SHIFTED).named("weights")).named("total")
_SOFTMAX = op("exp", _SHIFTED) / _TOTAL
_LOG_SOFTMAX = _SHIFTED - op("log", _TOTAL)
_CENTRED = _X - (op("sum", _X) / _N).named("mean")
_OFF_CENTRE = _X - op("div|mul|permute").named("mean")  # a mean, however it is written
_TWO_PASSES = "Subtract the mean before squaring, in two passes or by Welford's update."
_ONE_PASS = "the variance is the mean of squares minus the square of the mean, which cancels"
_TANH_FIX = "Use the library's tanh, or build it from expm1."
_exp = partial(apply, "exp")


def _sum(like: Node, terms: Node) -> Node:
    return like.but(args=(Rows.of(like).stretched(terms),))


def _squares(x: Pattern) -> list[Pattern]:
    return [op("sum", square).named("total") for square in (op("square", x), x * x)]


def _mean_in_one_pass(total: Node, x: Node, mean: Node, n: Node, divisor: Node, **_: Node) -> Node:
    biased: Node = _sum(total, apply("square", x)) / n - apply("square", mean)
    return biased if divisor.kind == "number" and divisor.value == n.value else biased * n / divisor


def _sum_in_one_pass(total: Node, x: Node, mean: Node, **_: Node) -> Node:
    if mean.shape != total.shape:
        return total
    return apply("sub", _sum(total, x * x), mean * mean * total.length)


_TANHS: dict[str, Callable[..., Node]] = {
    "(exp(2x) - 1)/(exp(2x) + 1)": lambda x: (_exp(2 * x) - 1) / (_exp(2 * x) + 1),
    "(exp(x) - exp(-x))/(exp(x) + exp(-x))": lambda x: (_exp(x) - _exp(-x)) / (_exp(x) + _exp(-x)),
    "2*sigmoid(2x) - 1": lambda x: 2 / (1 + _exp(-2 * x)) - 1,
    "1 - 2/(exp(2x) + 1)": lambda x: 1 - 2 / (_exp(2 * x) + 1),
}
_RULES = (
    _Rule("dividing by the square root", op("rsqrt", _X), lambda x, **_: 1 / apply("sqrt", x)),
    _Rule("dividing by the root", _Y * op("rsqrt", _X), lambda x, y, **_: y / apply("sqrt", x)),
    _Rule("multiplying by rsqrt", _Y / op("sqrt", _X), lambda x, y, **_: y * apply("rsqrt", x)),
    _Rule(
        "each element is divided by n before the sum",
        op("sum", op("input|permute|reshape").named("x")).named("total") / _N,
        lambda total, x, n, **_: _sum(total, x / n),
    ),
    _Rule(
        "p - y*sum(p), with p = dy*y",
        _Y * (_X - op("sum", (_X * _Y).named("p")).named("total")),
        lambda y, p, total, **_: p - y * total,
    ),
    _Rule(
        "softmax is computed as exp(x - logsumexp(x)), which rounds away the low bits of a large x",
        _SOFTMAX,
        lambda x, top, total, **_: _exp(x - (top + apply("log", total))),
        "Subtract the maximum from x, and divide by the sum.",
    ),
    _Rule(
        "log-softmax is computed as log(softmax(x)), and small probabilities underflow",
        _LOG_SOFTMAX,
        lambda weights, total, **_: apply("log", weights / total),
        "Compute (x - max) - log(sum(exp(x - max))).",
    ),
    _Rule(
        "the maximum is added to the logarithm before both are taken from x, which cancels",
        _LOG_SOFTMAX,
        lambda x, top, total, **_: x - (top + apply("log", total)),
        "Subtract the maximum from x first: (x - max) - log(sum(exp(x - max))).",
    ),
    *(_Rule(_ONE_PASS, total / _D, _mean_in_one_pass, _TWO_PASSES) for total in _squares(_CENTRED)),
    *(_Rule(_ONE_PASS, total, _sum_in_one_pass, _TWO_PASSES) for total in _squares(_OFF_CENTRE)),
    *(
        _Rule(f"tanh is {words}, which cancels near zero", op("tanh", _X), rewrite, _TANH_FIX)
        for words, rewrite in _TANHS.items()
    ),
)


def forms_of(root: Node) -> Iterator[Form]:
    """Yield the graph with each rule applied wherever it matches."""
    nodes = walk([root])
    for rule in _RULES:
        replacements = {}
        for node, captures in rule.pattern.find(nodes):
            with written_at(node.origin):
                if (other := rule.rewrite(**captures)) is not node:
                    replacements[node] = broadcast(other, node.shape)
        if replacements:
            (other,) = substitute([root], replacements)
            is_longer, first = _roundings(other) > _roundings(root), next(iter(replacements))
            yield Form(rule.description, other, rule.fix, is_longer, first.origin)


def _roundings(root: Node) -> int:
    return len({node.key for node in walk([root]) if node.rounds})
