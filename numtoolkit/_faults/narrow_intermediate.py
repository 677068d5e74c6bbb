"""The kernel rounds an input, or a step other than a running sum, to a narrower type."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._arithmetic.nodes import Node, step
from numtoolkit._engine.problem import Problem
from numtoolkit._faults import precision, styles
from numtoolkit._faults.fault import WORKING, Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import BFLOAT16, FLOAT32, TF32, Format
from numtoolkit._floats.rounding import RoundingMode, round_to

_TF32_FIX = "Switch TF32 off for this product, or declare it by rounding the inputs in the test."
_INPUT_MODES: dict[RoundingMode, str] = {
    "nearest_even": "rounded",
    "nearest_away": "rounded",
    "toward_zero": "truncated",
}


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    if not scene.formula.args:
        return  # a bare conversion through a third type is double rounding
    yield from _narrow_inputs(scene)
    for rank, fmt in enumerate(precision.narrow_formats(scene.problem)):
        worst = [_all_narrow(scene.problem, form, fmt) for form in scene.healthy_forms]
        if scene.actual.size >= 8 and not scene.errs_like(scene.formula, *worst, margin=6):
            continue  # far worse than this type could do
        best = _search(scene, fmt, rarity=4 + rank)
        if any(node.held_in is fmt for node in best.formula.nodes):
            yield best
            if scene.is_reproduced_by(best.formula):
                return
        yield from _by_size(scene, fmt, worst[0], best.formula)


def _all_narrow(problem: Problem, formula: Node, fmt: Format) -> Node:
    return precision.narrowed(problem, formula, precision.roundable(problem, formula, fmt), fmt)


def _narrow_inputs(scene: Scene) -> Iterator[Hypothesis]:
    for fmt in (TF32, BFLOAT16):
        among = precision.roundable(scene.problem, scene.formula, fmt)
        in_products = [node for dot in scene.formula.find("dot") for node in dot.args]
        inputs = frozenset(n for n in in_products or scene.inputs if n in among)
        held = precision.narrowed(scene.problem, scene.formula, inputs, fmt)
        for mode, verb in _INPUT_MODES.items() if inputs else ():
            detail = precision.rounded_words(inputs, among, scene.formula, fmt)
            hypothesis = Hypothesis(
                detail.replace("rounded", verb).replace("tf32", "TF32"),
                _rounded_by(held, mode),
                rarity=4 if fmt is TF32 and in_products else 8,
                fix=_TF32_FIX if fmt is TF32 else "",
            )
            yield hypothesis
            yield from _with_truncated_totals(scene, hypothesis)


def _rounded_by(formula: Node, mode: RoundingMode) -> Node:
    return formula.rewrite(lambda _, node: node.but(rounding_mode=mode) if node.held_in else node)


def _with_truncated_totals(scene: Scene, hypothesis: Hypothesis) -> Iterator[Hypothesis]:
    """Over many terms of one sign, a tensor core's truncation outweighs the inputs' rounding."""
    if hypothesis.formula.truncates:
        bias = float(np.median(1 - scene.actual / scene.predict(hypothesis.formula)))
        if 4 < bias / scene.working.unit_roundoff <= scene.length / 2:
            yield replace(
                hypothesis,
                detail=f"{hypothesis.detail}, and tensor cores truncate as they add",
                formula=step("mul", hypothesis.formula, 1 - bias),
                guessed=2,
            )


def _search(scene: Scene, fmt: Format, rarity: float) -> Hypothesis:
    found = []
    for form, words in scene.healthy_forms.items():
        for base in (s for r in styles.with_reciprocals(form) for s in styles.fusions(r)[:3]):
            among = precision.roundable(scene.problem, base, fmt)
            build = functools.cache(
                functools.partial(precision.narrowed, scene.problem, base, fmt=fmt)
            )
            starts = [among, *([node] for node in among)]
            starts += [[n for n in among if n in cut.nodes] for cut in among if cut.args]
            starts += [among[place:] for place, cut in enumerate(among) if cut.reduces]
            start = min(map(frozenset, starts), key=lambda nodes: scene.cost(build(nodes)))
            found.append((scene.cost(build(start)), start, base, among, build, words))
    found.sort(key=lambda entry: entry[0])
    refined = []
    for _, start, base, among, build, words in found[:3]:
        narrow = precision.refine(scene, build, start, among)
        detail = precision.rounded_words(narrow, among, base, fmt)
        detail += f", in the form {words}" if words and " = " in words else ""
        refined.append(Hypothesis(detail, build(narrow), rarity + len(narrow) / 4))
        if scene.is_reproduced_by(build(narrow)):
            break
    return min(refined, key=lambda hypothesis: scene.cost(hypothesis.formula))


def _by_size(scene: Scene, fmt: Format, everything: Node, best: Node) -> Iterator[Hypothesis]:
    """For steps that no model has, such as a narrow exp that is not correctly rounded."""
    if same_value(round_to(scene.actual, fmt), scene.actual).all() and np.any(scene.actual):
        sign = f"Every output is a {fmt} number"
    elif scene.cost(best) < scene.cost(scene.formula) - scene.actual.size / 2 - 16:
        sign = f"A model with {fmt} steps predicts part of each error"
    else:
        return
    if scene.errs_like(best, everything) and scene.errs_like(everything, margin=4):
        yield Hypothesis(
            f"some steps are rounded to {fmt}, in a way that no model replays",
            everything,
            rarity=6,
            fingerprint=f"{sign}, and the errors are as large as such steps make them.",
        )


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    is_product = problem.is_matrix_product and problem.working is FLOAT32
    for fmt in precision.stored_formats(problem)[:1] or precision.narrow_formats(problem)[:1]:
        fmt = TF32 if is_product and not precision.stored_formats(problem) else fmt
        among: list[Node] = precision.roundable(problem, problem.formula, fmt)
        among = [node for node in among if node.step == "input"] if fmt is TF32 else among
        what = "TF32 inputs" if fmt is TF32 else f"every step rounded to {fmt}"
        yield Hypothesis(what, precision.narrowed(problem, problem.formula, among, fmt))


FAULT = Fault(
    "narrow_intermediate",
    "imprecise",
    f"Keep every step in {WORKING}, and round once, when storing.",
    _propose,
    _typical,
    resembles=("narrow_accumulator",),  # which may round a total just once, by chance
    can_hide=True,
)
