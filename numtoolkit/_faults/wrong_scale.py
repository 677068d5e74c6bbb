"""The kernel is off by a constant factor: a parameter, or the divisor."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._hypotheses import masks
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.recovery import sums_of
from numtoolkit._hypotheses.sampled_problem import SampledProblem, divisions_by_length
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._program.nodes import COUNT, Node, constant, step
from numtoolkit._results.hypothesis import Hypothesis

_TINY = 1e-2  # a parameter below this is a guard such as eps, which libraries set differently
_MOST_LEVELS = 2**16 + 2


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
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


FAULT = Fault(
    "wrong_scale",
    "wrong",
    "Check the factors and the divisor that reach the kernel against the case's parameters.",
    _propose,
    _typical,
    resembles=("wrong_format",),  # the fn and fnuz float8 types differ by a factor of 2
    can_hide=True,
    only_in="values",
)
