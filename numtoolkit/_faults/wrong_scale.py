"""The kernel has another constant: a factor, a divisor, an epsilon, a zero point."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._hypotheses import masks, selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Fit, at, with_operand
from numtoolkit._hypotheses.programs.paths import operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import TILES
from numtoolkit._hypotheses.programs.words import as_written, number_words
from numtoolkit._hypotheses.recovery import sums_of
from numtoolkit._hypotheses.sampled_problem import SampledProblem, divisions_by_length
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._program import composites
from numtoolkit._program.nodes import COUNT, Node, constant, step
from numtoolkit._program.stages import Origin, Stage, apply, number, walk
from numtoolkit._program.structure import (
    inputs_of,
    number_in,
    unviewed,
)
from numtoolkit._results.hypothesis import Hypothesis

_TINY = 1e-2  # a parameter below this is a guard such as eps, which libraries set differently
_MOST_LEVELS = 2**16 + 2
_LOG2E = 1 / math.log(2)
_FACTORS = {-1.0: "", 2.0: "", 0.5: "", _LOG2E: "log2(e)", 1 / _LOG2E: "ln(2)"}
_GUARD = 1e-2  # a constant below this is an epsilon, which libraries set differently


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    yield from _parameters(sampled)
    yield from _divisors(sampled)
    for total in (total for total in sums_of(sampled) if sampled.formula.varies):
        for factor, words in _usual_factors(sampled).items():
            scaled = sampled.formula.substitute({total: step("mul", total, factor)})
            yield Hypothesis(f"{reduction_words([total])} is multiplied by {words}", scaled, 5, 3)
    for factor, words, guessed in _factors(sampled):
        scaled = step("mul", sampled.formula, factor)
        yield Hypothesis(f"every output is {words} times the true value", scaled, 4, guessed)
    for node in sampled.formula.find("exp", "log"):
        other_base = sampled.formula.substitute({node: node.but(step=f"{node.step}2")})
        yield Hypothesis(
            f"{node.step}2 stands in for {node.step}, without its factor", other_base, 6
        )


def _parameters(sampled: SampledProblem) -> Iterator[Hypothesis]:
    parameters = [node for node in sampled.formula.find("constant") if node.name]
    for node in parameters:
        misapplied = (
            {1 / node.value: "inverted", node.value**2: "applied twice"} if node.value else {}
        )
        mistaken = {1.0: "1", 0.0: "0"} | _off_by_one(node.value)
        if abs(node.value) < _TINY:
            mistaken |= {10.0**-power: f"1e-{power}" for power in (3, 4, 5, 6, 8, 12)}
        ways = [(value, f"is taken as {text}", 2) for value, text in mistaken.items()]
        ways += [(value, f"is {text}", 4) for value, text in misapplied.items()]
        for value, words, rarity in ways:
            formula = sampled.formula.substitute({node: constant(value, node.name)})
            # A product with 0 is no evidence of a scale: any unwritten output looks the same.
            if not math.isclose(value, node.value, rel_tol=1e-6) and np.any(sampled.actual):
                detail = f"{node.name}={node.value:.7g} {words}"
                yield Hypothesis(detail, formula, rarity, guessed=1)
    for root in sampled.formula.find("sqrt", "rsqrt"):
        if root.args[0].step == "add" and root.args[0].args[1] in parameters:
            square, guard = root.args[0].args
            outside = step("add", step("sqrt", square), guard)
            moved = outside if root.step == "sqrt" else step("div", 1, outside)
            detail = f"{guard.name} is added to the square root, and not under it"
            yield Hypothesis(detail, sampled.formula.substitute({root: moved}), 3, guessed=1)
    if len(parameters) == 2:
        a, b = parameters
        swapped = sampled.formula.substitute({a: b, b: a})
        yield Hypothesis(f"{a.name} and {b.name} are swapped", swapped, 4, guessed=1)
        ignored = sampled.formula.substitute({a: constant(1), b: constant(0)})
        yield Hypothesis(f"{a.name} and {b.name} are ignored", ignored, 3, guessed=1)


def _off_by_one(scale: float) -> dict[float, str]:
    """Quantisers disagree on 127 or 128, and on 255 or 256."""
    if not 1 / _MOST_LEVELS < scale < _MOST_LEVELS:
        return {}
    levels = max(scale, 1 / scale)
    if levels < 3 or not math.isclose(levels, round(levels), rel_tol=1e-6):
        return {}
    others = (round(levels) - 1, round(levels) + 1)
    if scale > 1:
        return {other: str(other) for other in others}
    return {1 / other: f"1/{other}" for other in others}


def _dividing_by(formula: Node, divisions: list[Node], divisor: Node) -> Node:
    return masks.change_each(
        formula, divisions, lambda node: node.but(args=(node.args[0], divisor))
    )


def _divisors(sampled: SampledProblem) -> Iterator[Hypothesis]:
    divisions, length = divisions_by_length(sampled.formula), sampled.length
    others = {"n - 1": step("sub", COUNT, 1), "n": COUNT, "n + 1": step("add", COUNT, 1)}
    for extra, tile in masks.paddings(length):
        words = f"{length + extra:,}, the length padded to a multiple of {tile}"
        others[words] = step("add", COUNT, masks.padding(tile))
    for size in (1, *sampled.problem.shape, math.prod(sampled.problem.shape)):
        others[f"{size:,}"] = constant(size)
    for group in masks.groups(divisions) if divisions else ():
        right = float(sampled.exact(group[-1].args[1]))
        what = f"{group[0].args[0]} is" if len(group) == 1 else "each sum is"
        for words, divisor in others.items():
            if float(sampled.exact(divisor)) != right:
                detail = f"{what} divided by {words}, where the divisor is {right:,.0f}"
                yield Hypothesis(
                    detail, _dividing_by(sampled.formula, group, divisor), 2, guessed=2
                )


def _usual_factors(sampled: SampledProblem) -> dict[float, str]:
    named = {-1.0: "-1", 2.0: "2", 0.5: "1/2"}
    return named | ({sampled.length: "n", 1 / sampled.length: "1/n"} if sampled.length > 1 else {})


def _factors(sampled: SampledProblem) -> Iterator[tuple[float, str, float]]:
    yield from ((factor, words, 3) for factor, words in _usual_factors(sampled).items())
    reference = sampled.judged.reference
    ratios = (sampled.actual / reference)[sampled.failing]
    usable = np.isfinite(ratios) & (ratios != 0)
    if not usable.any():
        return
    # The largest values have the most digits to give.
    largest = np.argsort(np.abs(reference[sampled.failing][usable]))[-max(1, usable.sum() // 2) :]
    fitted = float(np.median(ratios[usable][largest]))
    for digits in (1, 2, 3, 4, 6, 9, 17):
        guessed = 3.3 * digits + 4
        yield float(f"{fitted:.{digits}g}"), f"{fitted:.{digits}g}", guessed
        yield 1 / float(f"{1 / fitted:.{digits}g}"), f"1/{1 / fitted:.{digits}g}", guessed


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    if divisions := divisions_by_length(problem.formula)[-1:]:
        shorter = step("sub", divisions[0].args[1], 1)
        yield Hypothesis("a divisor off by one", _dividing_by(problem.formula, divisions, shorter))
    yield Hypothesis("every output 1% too large", step("mul", problem.formula, 1.01))


def _changes(sampled: SampledOutput) -> Iterator[Change | Fit]:
    numbers = [s for s in sampled.stages if s.kind == "number" and s in sampled.carries_data]
    for value in dict.fromkeys(s.value for s in numbers if math.isfinite(s.value) and s.value):
        same = [stage for stage in numbers if stage.value == value]
        lines = {s.origin: [one for one in same if one.origin == s.origin] for s in same}
        for group in (*lines.values(), *[same] * (len(lines) > 1)):
            yield _constant(sampled, group)
            uses = [use for stage in group for use in sampled.readers[stage]]
            for use in uses if 1 < len(uses) <= 4 else ():
                yield _constant(sampled, group, use)
    kinds = ("reduce", "contract", "scan", "scatter")
    for group in sampled.sites(lambda s: s.kind in kinds and sampled.computes(s)):
        yield _factor(group, as_written(group[0]), 4)
    yield _factor([sampled.root], "the output", 3.5)
    for tensor in (one for one in sampled.tensors if one in sampled.carries_data):
        yield _factor([tensor], as_written(tensor), 5)
        yield _offset(tensor, sampled.first_use(tensor))
    for group in sampled.sites(lambda s: s.kind == "map" and sampled.computes(s)):
        yield from _misplaced(group)
        yield from _counts(sampled, group)


def _constant(sampled: SampledOutput, group: list[Stage], use: Stage | None = None) -> Fit:
    right = group[0].value
    usual = {1.0: "", 0.0: "", -right: "", right * right: "its square", 1 / right: "its reciprocal"}
    usual |= {right * _LOG2E: "log2(e) times it", right / _LOG2E: "it without log2(e)"}
    usual |= {abs(right) ** 0.5: "its square root", right * 2: "", right / 2: ""}
    for count in (n for n in (right, 1 / right) if abs(n) < 2**53 and abs(n - round(n)) < 1e-6):
        others = {round(count) - 1, round(count) + 1, 1 << int(abs(count)).bit_length()}
        others |= {math.ceil(count / tile) * tile for tile in TILES[:5]}
        usual |= {float(n) if count == right else 1 / n: "" for n in others if n}
    if abs(right) < _GUARD:
        usual |= {10.0**-power: "" for power in range(2, 13)}
    reader = use or sampled.readers[group[0]][0]

    def make(value: float) -> Change:
        name = f", {usual[value]}," if usual.get(value) else ""
        shown = number_words(value)
        detail = (
            f"the kernel has {shown}{name} for the {number_words(right)} in {as_written(reader)}"
        )
        if use is None:
            return replace(at(group, lambda s: s.but(value=value), detail, 0), origin=reader.origin)
        place = next(p for p, arg in enumerate(use.args) if arg in group)
        return at([use], lambda s: with_operand(s, place, number(value)), detail, 0)

    return Fit(make, right, usual, 2 + 0.5 * (use is not None))


def _factor(group: list[Stage], words: str, rarity: float) -> Fit:
    def make(value: float) -> Change:
        shown = number_words(value, _FACTORS.get(value, ""))
        return at(group, lambda s: s * value, f"{words} is multiplied by {shown}", 0)

    return Fit(make, 1.0, _FACTORS, rarity)


def _offset(tensor: Stage, origin: Origin | None) -> Fit:
    def make(value: float) -> Change:
        detail = f"{number_words(value)} is added to `{tensor.name}`"
        return Change(detail, {tensor: lambda s: s + value}, 0, origin)

    return Fit(make, 0.0, dict.fromkeys((1.0, -1.0, 8.0, -8.0, 128.0, -128.0), ""), 4)


def _misplaced(group: list[Stage]) -> Iterator[Change]:
    first = group[0]
    if first.is_map("exp", "log", "exp2", "log2"):
        other = first.step.removesuffix("2") if "2" in first.step else f"{first.step}2"
        detail = f"{other} stands in for {first.step}, without the factor log2(e)"
        yield at(group, lambda s: s.but(step=other), detail, 1.5)
    if first.is_map("sqrt", "rsqrt") and operand(first, 0).is_map("add"):
        for place in (0, 1):
            if number_in(operand(first, 0).args[place]) is not None:
                detail = "the epsilon is added to the square root, and not under it"
                yield at(group, partial(_outside_the_root, place), detail, 2)
    for place in range(first.is_map("div"), 2) if first.is_map("mul", "div") else ():
        scale = first.args[place]
        if number_in(scale) is None and unviewed(scale).size < first.size:
            for power, words in ((-1, "inverted"), (2, "applied twice")):
                edit = partial(_raised, place, power)
                yield at(group, edit, f"the scale {as_written(scale)} is {words}", 2.5)


def _counts(sampled: SampledOutput, group: list[Stage]) -> Iterator[Change]:
    """A mean over some elements is divided by the number of all, masked or padded ones too."""
    if not group[0].is_map("div") or number_in(divisor := group[0].args[1]) is not None:
        return
    if divisor in sampled.whole or not inputs_of(divisor):
        sums = (s for s in walk([divisor]) if s.kind == "reduce")
        counts = {s.args[0].size // s.size for s in sums} | {sampled.value(divisor).max(initial=1)}
        for count in counts:
            detail = f"the kernel divides by {count:g}, not by the count {as_written(divisor)}"
            yield at(group, lambda s, n=count: with_operand(s, 1, number(n)), detail, 2.5)


def _outside_the_root(place: int, root: Stage) -> Stage:
    inner = operand(root, 0)
    result: Stage = apply("sqrt", inner.args[1 - place]) + inner.args[place]
    return result if root.step == "sqrt" else apply("div", 1, result)


def _raised(place: int, power: int, stage: Stage) -> Stage:
    return with_operand(stage, place, composites.power(stage.args[place], power))


FAULT = Fault(
    "wrong_scale",
    "wrong",
    "Check the factors and the divisor that reach the kernel against the case's parameters.",
    fix_in_a_function="Check the constants and parameters that reach the kernel against the "
    "function's.",
    changes=_changes,
    replays=_replays,
    typical=_typical,
    resembles=("wrong_format",),
    can_hide=True,
    applies_to=selections.gives_values,
)
