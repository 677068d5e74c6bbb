"""The kernel holds a running sum in a narrower type."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._arithmetic import rewrites
from numtoolkit._arithmetic.nodes import Node
from numtoolkit._arithmetic.order import SERIAL, Order
from numtoolkit._arithmetic.steps import ACCUMULATIONS
from numtoolkit._engine.problem import Problem
from numtoolkit._faults import precision, styles
from numtoolkit._faults.fault import WORKING, Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.recovery import loosened, recover, sums_of
from numtoolkit._faults.scene import Scene
from numtoolkit._faults.words import reduction_words
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import round_to, spacing


class _Model(NamedTuple):
    base: Node
    narrow: frozenset[Node]  # the other steps of `base` that are rounded to `fmt`
    order: Order
    fmt: Format

    def formula(self) -> Node:
        held = rewrites.held(self.base, self.narrow, self.fmt)
        return rewrites.accumulated(held, self.order, self.fmt)


def _plausible_formats(scene: Scene) -> Iterator[tuple[int, Format]]:
    """Only a type whose errors are about the size seen is worth hundreds of replays."""
    if any(scene.formula.find(*ACCUMULATIONS)) and scene.length > 1:
        for rank, fmt in enumerate(precision.narrow_formats(scene.problem)):
            if scene.actual.size < 8 or scene.errs_like(*_best_and_worst(scene, fmt), margin=8):
                yield rank, fmt


def _propose(scene: Scene, rare_orders: bool = False) -> Iterator[Hypothesis]:
    for rank, fmt in _plausible_formats(scene):
        model = _search(scene, fmt, rare_orders)
        cost, held = scene.cost(model.formula()), rewrites.held(model.base, model.narrow, fmt)
        if cost < scene.cost(held):  # or else the other narrow steps are the whole story
            rarity = rank + (3 if model.order in styles.common_orders(scene) else 9)
            rounded_once = scene.cost(rewrites.accumulated(held, None, fmt)) <= cost
            yield Hypothesis(_words(scene, model), model.formula(), rarity + 2 * rounded_once)
        if not rare_orders:
            yield from _in_unknown_order(scene, fmt)
        if scene.is_reproduced_by(model.formula()):
            return


def _long_shots(scene: Scene) -> Iterator[Hypothesis]:
    # Among hundreds of orders, one would match an output or two by chance.
    if scene.sample.has_whole_rows and scene.actual.size > 2:
        yield from _propose(scene, rare_orders=True)


def _starts(scene: Scene, fmt: Format) -> Iterator[tuple[Node, frozenset[Node]]]:
    for form in scene.healthy_forms:
        for base in (s for r in styles.with_reciprocals(form) for s in styles.fusions(r)):
            among = _other_steps(scene, base, fmt)
            terms = [n for n in among if any(n in t.nodes for t in base.find(*ACCUMULATIONS))]
            yield from ((base, frozenset(nodes)) for nodes in (among, terms, ()))


def _other_steps(scene: Scene, base: Node, fmt: Format) -> list[Node]:
    return [node for node in precision.roundable(scene.problem, base, fmt) if not node.reduces]


def _search(scene: Scene, fmt: Format, rare_orders: bool) -> _Model:
    starts = list(dict.fromkeys(_starts(scene, fmt)))
    costs: dict[_Model, float] = {}

    def try_out(models: Iterable[_Model]) -> bool:
        for model in models:
            if styles.is_affordable(scene, formula := model.formula()):
                costs[model] = scene.cost(formula)
                if scene.is_reproduced_by(formula):
                    return True
        return False

    def leaders(count: int) -> list[_Model]:
        return sorted(costs, key=costs.__getitem__)[:count]

    def refined(model: _Model) -> _Model:
        def build(narrow: frozenset[Node]) -> Node:
            formula = model._replace(narrow=narrow).formula()
            return formula if styles.is_affordable(scene, formula) else scene.formula

        among = _other_steps(scene, model.base, fmt)
        return model._replace(narrow=precision.refine(scene, build, model.narrow, among))

    def distinct_sums() -> list[_Model]:
        """The leading model for each way to form the terms, which alone decides the totals."""
        by_terms: dict[tuple[Node, ...], _Model] = {}
        for model in leaders(len(costs)):
            first = next(model.formula().find(*ACCUMULATIONS))
            by_terms.setdefault((*first.args, Node("", fused=first.fused)), model)
        return list(by_terms.values())[:3]

    common = styles.common_orders(scene)
    found = try_out(_Model(*start, order, fmt) for order in common for start in starts)
    found = found or try_out(map(refined, leaders(3)))
    if rare_orders and not found:
        orders = (*styles.partly_narrow_orders(scene), *styles.rarer_orders(scene))
        rare = itertools.product(orders, distinct_sums())
        if not try_out(model._replace(order=order) for order, model in rare):
            try_out(_Model(*start, model.order, fmt) for model in leaders(4) for start in starts)
            try_out(map(refined, leaders(3)))
    return refined(leaders(1)[0])


def _words(scene: Scene, model: _Model) -> str:
    totals = list(model.base.find(*ACCUMULATIONS))
    verb = "is" if len(totals) == 1 else "are"
    words = f"{reduction_words(totals)} {verb} held in {model.fmt}, {model.order}"
    if model.narrow:
        among = _other_steps(scene, model.base, model.fmt)
        words += f"; {precision.rounded_words(model.narrow, among, model.base, model.fmt)} too"
    is_fused = any(node.fused or node.step == "fma" for node in model.base.nodes)
    return words + ("; multiply-adds are fused" if is_fused else "")


def _best_and_worst(scene: Scene, fmt: Format) -> list[Node]:
    """The most and the least accurate that a kernel with this accumulator can be."""
    everything = frozenset(_other_steps(scene, scene.formula, fmt))
    orders = [SERIAL, *reversed(styles.common_orders(scene))]
    worst = (_Model(scene.formula, everything, order, fmt).formula() for order in orders)
    best = rewrites.accumulated(scene.formula, None, fmt)
    return [best, next((f for f in worst if styles.is_affordable(scene, f)), best)]


def _in_unknown_order(scene: Scene, fmt: Format) -> Iterator[Hypothesis]:
    """For atomics and unknown trees: evidence that needs no order."""
    extremes = _best_and_worst(scene, fmt)
    totals = sums_of(scene) or scene.reductions
    if not (scene.errs_like(*extremes) and any(_looks_narrow(scene, t, fmt) for t in totals)):
        return
    yield Hypothesis(
        f"{reduction_words(totals)} {'is' if len(totals) == 1 else 'are'} held in {fmt}, in an "
        "order that no model replays, as with atomics or tensor cores",
        loosened(scene, extremes[1]),
        rarity=5,
        fingerprint=f"The totals that the outputs imply are {fmt} numbers, and are off by as much "
        f"as a {fmt} accumulator makes them.",
    )


def _looks_narrow(scene: Scene, total: Node, fmt: Format) -> bool:
    value, excess, noise = recover(scene, total)
    known = np.isfinite(value + noise)
    on_grid = abs(round_to(value, fmt) - value) <= 4 * noise
    if fmt not in precision.stored_formats(scene.problem):  # then the grid must really be seen
        on_grid &= 8 * noise < spacing(value, fmt)
    beyond_one_rounding = abs(excess) > np.maximum(spacing(value, fmt) / 2, 2 * noise)
    usual = known & scene.sample.unbiased
    return bool(
        usual.any() and on_grid[known].mean() > 0.9 and beyond_one_rounding[usual].mean() > 0.15
    )


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    order = Order(chunk=16) if problem.is_matrix_product else Order(256)
    for fmt in precision.narrow_formats(problem)[:1]:
        yield Hypothesis(f"a {fmt} accumulator", rewrites.accumulated(problem.formula, order, fmt))


FAULT = Fault(
    "narrow_accumulator",
    "imprecise",
    f"Accumulate in {WORKING}, keep later steps in it, and round once, when storing.",
    _propose,
    _typical,
    _long_shots,
    can_hide=True,
)
