"""The kernel has another constant: a factor, a divisor, an epsilon, a zero point."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._graph import composites
from numtoolkit._graph.nodes import LENGTH, REDUCTIONS, Node, apply, walk
from numtoolkit._graph.patterns import Pattern, op
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import inputs_of, number_in, unviewed
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Site, on_operand, reduction_words
from numtoolkit._hypotheses.paths import means_in
from numtoolkit._hypotheses.sample import FAR, alone_and_together
from numtoolkit._hypotheses.tiles import TILES, powers_of_two

_GUARD = 1e-2  # a constant below this is an epsilon, which libraries set differently
_LOG2E = 1 / math.log(2)
_FACTORS = {-1.0: "-1", 2.0: "2", 0.5: "1/2", _LOG2E: "log2(e)", 1 / _LOG2E: "ln(2)"}
_OFFSETS = (1.0, -1.0, 8.0, -8.0, 128.0, -128.0)
_OTHER_BASE = {"exp": "exp2", "exp2": "exp", "log": "log2", "log2": "log"}
_MOST_USES = 4  # of one constant, that are each tried alone
_MOST_STEPS = 8  # of a fit
_LEAST_GAIN = 0.2  # the share of the squared error that its first step must promise to remove
_NEAR = 0.15  # of the way from the right value, within which a usual mistake is worth a try
_BITS_A_DIGIT = 3.3
_BITS_OF_AN_EXPONENT = 4
_GUARDED_ROOT = op("sqrt|rsqrt", Pattern("x") + op("number").named("guard"))


def _typical(problem: Problem) -> Proposals:
    if problem.gives_positions:
        return
    if means := means_in(problem.nodes)[-1:]:
        yield at(means, on_operand(1, means[0].args[1] - 1), "a divisor off by one", 0)
    yield at([problem.root], lambda root: root * 1.01, "every output 1% too large", 0)


@fault(
    "wrong",
    "Check the factors and the divisor that reach the kernel against the case's parameters.",
    fix_in_a_function="Check the constants and parameters that reach the kernel against the "
    "function's.",
    typical=_typical,
    can_hide=True,
)
def wrong_scale(sample: Sample) -> Proposals:
    # An output of zeros is no evidence of a scale, and no scale moves the largest of exact values.
    if not sample.actual.any() or (sample.problem.gives_positions and not sample.problem.computes):
        return
    yield from _constants(sample)
    yield Family(4, _divisors(sample))
    yield Family(5.5, _counts(sample))
    if not sample.problem.gives_positions:
        yield _factor(sample, [sample.root], "every output", 7)
    sums = (*REDUCTIONS, "scan", "scatter")
    for site in sample.sites(lambda node: node.kind in sums and sample.computes(node)):
        words = reduction_words(site[:1]) if site[0].kind in REDUCTIONS else str(site)
        if not _has_a_factor(sample, site[-1]):
            yield _factor(sample, site, words, 8)
    for tensor in (tensor for tensor in sample.tensors if tensor in sample.carries_data):
        if not _has_a_factor(sample, tensor):
            yield _factor(sample, [tensor], as_written(tensor), 9)
        yield _offset(sample, tensor)
    yield from _misplaced(sample)


def _has_a_factor(sample: Sample, node: Node) -> bool:
    """Whether a factor on it would only repeat one on the output, or a change of a constant."""
    while len(readers := sample.readers[node]) == 1:
        if unviewed(reader := readers[0]) is not unviewed(node):
            factors = map(unviewed, reader.args if reader.is_map("mul", "div") else ())
            return any(x.kind == "number" and x.name != LENGTH for x in factors)
        node = reader
    return not readers and not sample.problem.gives_positions


def _constants(sample: Sample) -> Proposals:
    numbers = [node for node in sample.nodes if node.kind == "number" and node.name != LENGTH]
    numbers = [n for n in numbers if n in sample.carries_data and math.isfinite(n.value)]
    alike: dict[tuple[str, float], list[Node]] = {}
    for node in (node for node in numbers if node.value or node.name):
        alike.setdefault((node.name, node.value), []).append(node)
    for same in alike.values():
        lines = (tuple(node for node in same if node.origin == one.origin) for one in same)
        for site in dict.fromkeys([*lines, tuple(same)]):
            yield _constant(sample, site)
            uses = [use for node in site for use in sample.readers[node]]
            for use in uses if 1 < len(uses) <= _MOST_USES else ():
                yield _constant(sample, site, use)
    if len(parameters := [same for (name, _), same in alike.items() if name]) == 2:
        a, b = (same[0] for same in parameters)
        for values, words, prior in (((b.value, a.value), "swapped", 5), ((1, 0), "ignored", 4)):
            pairs = zip(parameters, values, strict=True)
            edits = {node: node.but(value=float(value)) for same, value in pairs for node in same}
            yield Hypothesis(f"{a.name} and {b.name} are {words}", edits, prior)


def _mistakes(right: float) -> dict[float, str]:
    """Return the values that kernels have in place of a constant, with the names of some."""
    if not right:
        return {1.0: ""}
    usual = {right * right: "its square", 1 / right: "its reciprocal"}
    usual |= {right * _LOG2E: "log2(e) times it", right / _LOG2E: "it without log2(e)"}
    usual |= {abs(right) ** 0.5: "its square root"}
    usual |= dict.fromkeys((1.0, 0.0, -right, right * 2, right / 2), "")
    # Quantisers disagree on 127 or 128, and means on the length.
    for count in (right, 1 / right):
        if 1 <= count < 2**53 and math.isclose(count, whole := round(count), rel_tol=1e-6):
            others = [whole - 1, whole + 1, 1 << whole.bit_length()]
            others += [whole + -whole % tile for tile in TILES[:5]]
            usual |= {float(n) if count == right else 1 / n: "" for n in others if 0 < n != whole}
    if abs(right) < _GUARD:
        usual |= {float(f"1e-{power}"): "" for power in range(2, 13)}
    return {v: words for v, words in usual.items() if not math.isclose(v, right, rel_tol=1e-6)}


def _constant(sample: Sample, site: Sequence[Node], use: Node | None = None) -> Family:
    right, name = site[0].value, site[0].name
    usual, reader = _mistakes(right), use or (sample.readers[site[0]] or site)[0]
    where = as_written(reader)

    def make(value: float) -> Hypothesis:
        shown = f"{value:.6g}" + (f", {usual[value]}," if usual.get(value) else "")
        detail = f"the kernel has {shown} for the {right:.6g} in {where}"
        if name:
            detail = f"{name}={right:.7g} is taken as {usual.get(value) or f'{value:.7g}'}"
        if use is None:
            return at(site, partial(Node.but, value=float(value)), detail, 0, origin=reader.origin)
        place = next(p for p, arg in enumerate(use.args) if arg in site)
        return at([use], on_operand(place, value), detail, 0)

    prior = (3 if name else 5) + (0 if use is None else 1)
    # A parameter is worth every usual mistake, where a fit could miss one that moves few bits.
    return Family(prior, _fitted(sample, make, right, usual, prior, tries_all=bool(name)))


def _factor(sample: Sample, site: Sequence[Node], words: str, prior: float) -> Family:
    length = 1 if sample.rows is None else sample.rows.length
    usual = ({float(length): "n", 1 / length: "1/n"} if length > 1 else {}) | _FACTORS

    def make(value: float) -> Hypothesis:
        detail = f"{words} is multiplied by {usual.get(value) or f'{value:.6g}'}"
        return at(site, lambda node: node * value, detail, 0)

    return Family(prior, _fitted(sample, make, 1.0, usual, prior))


def _offset(sample: Sample, tensor: Node) -> Family:
    def make(value: float) -> Hypothesis:
        detail = f"{value:.6g} is added to `{tensor.name}`"
        return at([tensor], lambda x: x + value, detail, 0, origin=sample.first_use(tensor))

    return Family(8, _fitted(sample, make, 0.0, _OFFSETS, 8))


def _fitted(
    sample: Sample,
    make: Callable[[float], Hypothesis],
    start: float,
    usual: Collection[float],
    prior: float,
    tries_all: bool = False,
) -> Proposals:
    """Yield the usual mistakes near the best number, and that number to more and more digits.

    `make(start)` changes nothing.
    """
    smooth = sample.problem.but(rows=None, is_bounded=False)  # whose emulation rounds nothing

    def residuals(value: float) -> np.ndarray:
        found = sample.emulate(make(value).applied_to(smooth))
        return sample.residuals(smooth.store.confine(found)).ravel()

    best = _least_squares(residuals, start)
    # A gross mistake can be out of a fit's reach, or make NaN of everything on the way.
    for value in (value for value in usual if value != start):
        is_near = best is not None and abs(value - best) <= _NEAR * abs(value - start)
        if tries_all or is_near or (value in (0, 1, -start) and start not in (0, 1)):
            yield make(value).but(prior=prior)
    if best:
        rounded = {1 / float(f"{1 / best:.{n}g}"): n for n in (4, 3, 2, 1)}
        rounded |= {float(f"{best:.{n}g}"): n for n in (17, 9, 6, 5, 4, 3, 2, 1)}
        for value in (value for value in rounded if value != start):
            bits = _BITS_OF_AN_EXPONENT + _BITS_A_DIGIT * rounded[value]
            yield make(value).but(prior=prior, fitted=bits)


def _least_squares(residuals: Callable[[float], np.ndarray], start: float) -> float | None:
    """Return the best number by Gauss and Newton's method, or None if none does much good."""
    value, here = start, residuals(start)
    first = _loss(here)
    for iteration in range(_MOST_STEPS):
        nudge = 1e-4 * (abs(value) or 1)
        nudged = residuals(value + nudge)
        usable = (abs(here) < FAR) & (abs(nudged) < FAR)
        derivative, errors = (nudged - here)[usable] / nudge, here[usable]
        along, length = derivative @ errors, derivative @ derivative
        if not length or (not iteration and along**2 < _LEAST_GAIN * length * (errors @ errors)):
            return None
        if along**2 < 0.01 * length:  # a step would gain far less than one deviation
            break
        step = float(-along / length)
        for _ in range(4):
            if _loss(there := residuals(value + step)) < _loss(here):
                value, here = value + step, there
                break
            step /= 2
        else:
            break
    return value if _loss(here) < (first[0], first[1] / 2) else None


def _loss(errors: np.ndarray) -> tuple[int, float]:
    """Return how many elements are not even near, and then the squared error of the rest."""
    is_far = abs(errors) >= FAR
    return int(is_far.sum()), float(np.sum(errors[~is_far] ** 2))


def _divisors(sample: Sample) -> Proposals:
    if sample.rows is not None and (means := means_in(sample.nodes)):
        others = _other_lengths(sample.rows)
        for site in alone_and_together(means):
            right = sample.exact(site[-1].args[1]).flat[0]
            what = "each sum" if site[1:] else as_written(site[0].args[0])
            for count, words in others.items():
                detail = f"{what} is divided by {words}, where the divisor is {right:,.0f}"
                if count != right:
                    yield at(site, on_operand(1, count), detail, 4)


def _counts(sample: Sample) -> Proposals:
    """A mean over some elements is divided by the number of all, masked or padded ones too."""
    for site in sample.sites(lambda node: node.is_map("div") and sample.computes(node)):
        divisor = site[0].args[1]
        is_count = divisor in sample.integers or not inputs_of(divisor)
        if is_count and number_in(divisor) is None and not means_in(site):
            counts = {node.length for node in walk([divisor]) if node.kind == "reduce"}
            for count in counts | {sample.value(divisor).max(initial=1)}:
                detail = f"the kernel divides by {count:g}, not by the count {as_written(divisor)}"
                yield at(site, on_operand(1, count), detail, 5.5)


def _other_lengths(rows: Rows) -> dict[int, str]:
    length = rows.length
    others = {size: f"{size:,}" for size in (1, *rows.shape, math.prod(rows.shape))}
    for tile in (1 << length.bit_length(), *reversed(powers_of_two(2, 2048))):
        padded = length + -length % tile
        others[padded] = f"{padded:,}, the length padded to a multiple of {tile}"
    return others | {length - 1: "n - 1", length: "n", length + 1: "n + 1"}


def _misplaced(sample: Sample) -> Proposals:
    def steps(*ops: str) -> Iterator[Site]:
        return sample.sites(lambda node: node.is_map(*ops) and sample.computes(node))

    for site in steps(*_OTHER_BASE):
        own, other = site[0].op, _OTHER_BASE[site[0].op]
        detail = f"{other} stands in for {own}, without the factor log2(e)"
        yield at(site, partial(Node.but, op=other), detail, 4.5)
    for site in steps("sqrt", "rsqrt"):
        if parts := _GUARDED_ROOT.match(site[0]):
            name = parts["guard"].name or "the epsilon"
            detail = f"{name} is added to the square root, and not under it"
            yield at(site, _outside_the_root, detail, 4)
    for site in steps("mul", "div"):
        for place in range(site[0].is_map("div"), 2):
            scale = site[0].args[place]
            if number_in(scale) is None and unviewed(scale).size < site[0].size:
                for power, words in ((-1, "inverted"), (2, "applied twice")):
                    edit = on_operand(place, partial(composites.power, exponent=power))
                    yield at(site, edit, f"the scale {as_written(scale)} is {words}", 5.5)


def _outside_the_root(root: Node) -> Node:
    if (parts := _GUARDED_ROOT.match(root)) is None:
        return root
    result: Node = apply("sqrt", parts["x"]) + parts["guard"]
    return result if root.op == "sqrt" else apply("div", 1, result)
