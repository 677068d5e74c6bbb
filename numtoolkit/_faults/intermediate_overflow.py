"""A step overflows although the result fits."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic import rewrites
from numtoolkit._arithmetic.nodes import Node, constant, step
from numtoolkit._arithmetic.order import SERIAL, TREE
from numtoolkit._arithmetic.steps import ACCUMULATIONS
from numtoolkit._faults import precision, styles
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.flush_to_zero import with_steps_flushed
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.formats import FORMATS, Format


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    if scene.working.is_integer:
        yield from _wrapped_totals(scene)
        return
    yield from _without_maximum(scene)
    wrecked = ~np.isfinite(scene.actual) | (scene.actual == 0)
    # An overflow leaves infinity, NaN or zero, unless something is added afterwards.
    rarity = 2 if wrecked[scene.failing].all() else 10
    tried: set[Node] = set()
    for form in (scene.formula, *scene.forms.values()):
        steps = [node for node in form.nodes if node.rounds and node not in tried]
        tried.update(steps)
        words = "" if form is scene.formula else f", in the form {form}"
        for fmt in (scene.working, *precision.narrow_formats(scene.problem)):
            for node in (node for node in steps if _can_overflow(scene, node, fmt)):
                for formula in _overflowing(scene, form, node, fmt):
                    detail = f"{node} overflows {fmt}{words}"
                    yield Hypothesis(detail, formula, rarity + bool(words) / 2)


def _wrapped_totals(scene: Scene) -> Iterator[Hypothesis]:
    for node in scene.formula.find(*ACCUMULATIONS):
        for fmt in (fmt for fmt in FORMATS.values() if fmt.is_integer and fmt.precision <= 32):
            wrapped = step("mod", step("sub", node, fmt.lowest), fmt.largest - fmt.lowest + 1)
            formula = scene.formula.substitute({node: step("add", wrapped, fmt.lowest)})
            yield Hypothesis(f"{node} wraps around in {fmt}", formula, rarity=2)


def _without_maximum(scene: Scene) -> Iterator[Hypothesis]:
    exponents = [node.args[0] for node in scene.formula.find("exp")]
    shifts = [e.args[1] for e in exponents if e.step == "sub" and any(e.args[1].find("max"))]
    if not shifts:
        return
    unshifted = scene.formula.substitute({shift: constant(0) for shift in shifts})
    ways = {scene.working: [unshifted, with_steps_flushed(unshifted, scene.working)]}
    for fmt in precision.stored_formats(scene.problem):
        among = precision.roundable(scene.problem, unshifted, fmt)
        ways[fmt] = [rewrites.held(unshifted, n, fmt) for n in (list(unshifted.find("exp")), among)]
    for fmt, formulas in ways.items():
        for formula in formulas:
            yield Hypothesis(
                f"no maximum is subtracted before exp, whose values then leave {fmt}'s range",
                formula,
                rarity=1 if fmt is scene.working else 7,
                fix="Subtract each row's maximum before exp.",
            )


def _can_overflow(scene: Scene, node: Node, fmt: Format) -> bool:
    if node.step == "sum":  # a running total can overflow where the whole one does not
        node = node.but(args=(step("abs", node.args[0]),))
    elif node.step == "prod":
        node = node.but(args=(step("maximum", step("abs", node.args[0]), 1),))
    return bool((np.abs(scene.exact(node)) > fmt.largest).any())


def _overflowing(scene: Scene, form: Node, node: Node, fmt: Format) -> Iterator[Node]:
    among = precision.roundable(scene.problem, form, fmt)
    for nodes in ([node], among):
        held = rewrites.held(form, nodes, fmt)
        ordered = [rewrites.accumulated(held, order, fmt) for order in (TREE, SERIAL)]
        yield from (f for f in (held, *ordered) if styles.is_affordable(scene, f))
    if fmt is not scene.working:  # whatever else the kernel rounds, it has this range
        too_large = step("less", fmt.largest, step("abs", node))
        yield form.substitute({node: step("where", too_large, step("mul", node, math.inf), node)})


FAULT = Fault(
    "intermediate_overflow",
    "wrong",
    "Compute that step in a type with more range, or scale by the largest magnitude first.",
    _propose,
    is_in_the_formula=True,
)
