"""The kernel uses a fast square root, divide, exponential or logarithm."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._arithmetic.nodes import Node, step
from numtoolkit._arithmetic.steps import FUNCTIONS
from numtoolkit._engine.host import reference_of, replay
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format
from numtoolkit._floats.printed import Uncertainty

_HARDWARE_ESTIMATE = 2.0**-10  # no instruction is rougher; beyond it, the error must be a curve
_CRUDEST = 2.0**-4  # the bit trick for exp


def _bits(precision: int) -> Format:
    return replace(FLOAT64, name=f"{precision} bits", precision=precision, min_exponent=-900)


def _looked_up(x: Node, function: str) -> Node:
    """A table's estimate: 10 fraction bits pick an interval, whose middle gives 12."""
    low = step("copy", x, held_in=_bits(11), rounding_mode="toward_zero")
    middle = step("mul", low, 1 + 2.0**-20, held_in=_bits(12), rounding_mode="toward_positive")
    return step(function, *([1] if function == "div" else []), middle, held_in=_bits(13))


def _recipes(node: Node) -> Iterator[tuple[str, Node]]:
    x = node.args[0]
    if node.step == "div":
        y = node.args[1]
        yield "multiplies by a rounded reciprocal", step("mul", x, step("div", 1, y))
        tiny = step("flush", step("div", 1, y), FLOAT32.smallest_normal)
        yield "multiplies by a reciprocal, which is 0 for huge divisors", step("mul", x, tiny)
        yield "multiplies by a 12-bit reciprocal estimate", step("mul", x, _looked_up(y, "div"))
    elif node.step == "sqrt":
        root = step("mul", x, estimate := _looked_up(x, "rsqrt"))
        refined = step("mul", step("mul", -0.5, root), step("sub", step("mul", root, estimate), 3))
        yield "is x*rsqrt(x)", step("mul", x, step("rsqrt", x))
        yield "is 1/rsqrt(x)", step("div", 1, step("rsqrt", x))
        yield "is a 12-bit reciprocal-root estimate and one Newton step", refined
    elif node.step == "rsqrt":
        yield "is a 12-bit estimate", _looked_up(x, "rsqrt")
    elif node.step == "exp":
        yield "is exp2(x*log2(e))", step("exp2", step("mul", x, math.log2(math.e)))


def _name(node: Node) -> str:
    return "the division" if node.step == "div" else node.step


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    for node in scene.formula.find(*FUNCTIONS):
        for words, recipe in _recipes(node):
            formula = scene.formula.substitute({node: recipe})
            if not scene.formula.stands_alone and "12-bit" not in words:
                continue  # inside a larger op, the budget allows these
            is_root = scene.formula.stands_alone and "sqrt" in node.step
            fix = _keep_or_fix(scene, formula) if is_root and scene.cost(formula) == 0 else ""
            yield Hypothesis(f"{_name(node)} {words}", formula, rarity=3, fix=fix)
        yield from _within_promise(scene, node)


def _keep_or_fix(scene: Scene, formula: Node) -> str:
    """A root's relative error repeats every two binades, so a sweep of [1, 4) shows its worst."""
    sweep = {
        node.name: np.linspace(1, 4, 1 << 18).astype(fmt.dtype)
        for node, fmt in scene.inputs.items()
    }
    problem = Problem(scene.formula, sweep, (1 << 18,), (), scene.working, scene.problem.store)
    error = replay(problem.but(formula=formula)).astype(float) / reference_of(problem, False) - 1
    worst = float(np.abs(error).max()) + scene.output.unit_roundoff
    unit = 10.0 ** math.floor(math.log10(worst))
    rtol = math.ceil(worst / unit) * unit
    return f"{FAULT.fix} For this method, rtol={rtol:.0e} covered a sweep of [1, 4)."


def _within_promise(scene: Scene, node: Node) -> Iterator[Hypothesis]:
    """No model has a vendor's tables, so ask whether the error is of the size and kind promised."""
    if scene.formula.stands_alone:
        errors = (scene.actual - scene.judged.reference)[scene.sample.unbiased]
        is_widespread = np.count_nonzero(abs(errors) > scene.resolution[scene.sample.unbiased] / 2)
        slight = abs(scene.judged.ulps).max() < 1
        if is_widespread < 0.02 * errors.size and not slight:
            return
    elif not (scene.formula.varies and node.args[-1].varies):
        return  # one rough value a row cannot be told from a rough sum
    is_curve = _follows_argument(scene, node)
    unit = scene.working.unit_roundoff
    for level in (16 * unit, 256 * unit, 2.0**-16, _HARDWARE_ESTIMATE, 2.0**-7, _CRUDEST):
        if is_curve or (scene.formula.stands_alone and level <= _HARDWARE_ESTIMATE):
            # Fast logarithms promise an absolute error near 1, where the result is near 0.
            near_one = {ACTUAL: Uncertainty(absolute=level)} if node.step == "log" else {}
            kind = "absolute or relative" if near_one else "relative"
            yield Hypothesis(
                f"{_name(node)} is a fast approximation",
                scene.formula.substitute({node: node.but(slack=level)}),
                rarity=7 + level,
                changes={"uncertainty": near_one},
                fingerprint=f"Allowing {_name(node)} {level:.1e} of {kind} error accounts for the "
                "output" + (", and its error is a curve in its argument." if is_curve else "."),
            )


def _follows_argument(scene: Scene, node: Node) -> bool:
    """Whether close arguments have close errors, as with a polynomial and not with noise."""
    nudged = scene.exact_given({node: scene.exact(node) * (1 + 1e-6)}, scene.reductions)
    sensitivity = (nudged - scene.exact(scene.formula)) / 1e-6
    error = ((scene.actual - scene.judged.reference) / sensitivity).astype(float)
    argument = np.broadcast_to(scene.exact(node.args[-1]), error.shape)
    if not scene.problem.axes:
        error, argument = error.reshape(1, -1), argument.reshape(1, -1)
    alike = unlike = 0.0
    for errors, arguments in zip(error, argument, strict=True):
        _, first = np.unique(arguments, return_index=True)
        ranks = np.argsort(np.argsort(errors[first][np.isfinite(errors[first])])).astype(float)
        if len(ranks) >= 32:
            ranks -= ranks.mean()
            alike, unlike = alike + ranks[1:] @ ranks[:-1], unlike + ranks @ ranks
    return alike > 0.5 * unlike > 0


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    for node in problem.formula.find(*FUNCTIONS):
        rough = problem.formula.substitute({node: node.but(held_in=_bits(12))})
        yield Hypothesis(f"{_name(node)} good to only 12 bits", rough)
        return


FAULT = Fault(
    "approximate_function",
    "imprecise",
    "Use the precise function (no fast-math flag, intrinsic or reciprocal), or keep the fast one "
    "on purpose and give the test its documented error.",
    _propose,
    _typical,
)
