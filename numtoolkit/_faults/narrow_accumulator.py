"""The kernel holds a running sum in a narrower type."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.nodes import Node, apply, number
from numtoolkit._graph.numerics import SERIAL, Order
from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._hypotheses import healthy_variants, precision
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, at
from numtoolkit._hypotheses.programs.roundings import rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import tiles_within
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.recovery import loosened, recover, sums_of
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis

_FEWEST_TO_RECOVER = 32  # outputs in a row
# A search comes back to the same models many times, and building one costs as much as its replay.
_held = functools.lru_cache(1024)(rewrites.held)
_accumulated = functools.lru_cache(4096)(rewrites.accumulated)
_MOST_TURNS = 384  # of a loop that is replayed
_LEAST_USE = 0.08  # of a serial sum's budget, which blocks of 128 still use


class _Model(NamedTuple):
    base: FormulaNode
    narrow: frozenset[FormulaNode]  # the other steps of `base` that are rounded to `fmt`
    order: Order
    fmt: Format

    def formula(self) -> FormulaNode:
        return _accumulated(_held(self.base, self.narrow, self.fmt), self.order, self.fmt)


def _plausible_formats(sampled: SampledProblem) -> Iterator[tuple[int, Format]]:
    """Only a type whose errors are about the size seen is worth hundreds of replays."""
    if any(sampled.formula.find(*ACCUMULATIONS)) and sampled.length > 1:
        for rank, fmt in enumerate(precision.narrow_formats(sampled.problem)):
            if sampled.might_err_like(*_best_and_worst(sampled, fmt), margin=8):
                yield rank, fmt


def _replays(sampled: SampledProblem, rare_orders: bool = False) -> Iterator[Hypothesis]:
    for rank, fmt in _plausible_formats(sampled):
        model = _search(sampled, fmt, rare_orders)
        cost, held = sampled.cost(model.formula()), rewrites.held(model.base, model.narrow, fmt)
        if cost < sampled.cost(held):  # or else the other narrow steps are the whole story
            rarity = rank + (3 if model.order in healthy_variants.common_orders(sampled) else 9)
            rounded_once = sampled.cost(rewrites.accumulated(held, None, fmt)) <= cost
            yield Hypothesis(_words(sampled, model), model.formula(), rarity + 2 * rounded_once)
        if not rare_orders:
            yield from _in_unknown_order(sampled, fmt)
        if sampled.is_reproduced_by(model.formula()):
            return


def _long_shots(sampled: SampledProblem) -> Iterator[Hypothesis]:
    # Among hundreds of orders, one would match an output or two by chance.
    if sampled.rows.has_whole_rows and sampled.actual.size > 2 and _may_be_off(sampled):
        yield from _replays(sampled, rare_orders=True)


def _may_be_off(sampled: SampledProblem) -> bool:
    """Where a row has many outputs they give its totals away, and no order mends right totals."""
    if sampled.actual.shape[1] < _FEWEST_TO_RECOVER or not (totals := sums_of(sampled)):
        return True
    recovered = (recover(sampled, total) for total in totals)
    return any(np.mean(abs(excess) <= 3 * noise) < 0.9 for _, excess, noise in recovered)


def _starts(
    sampled: SampledProblem, fmt: Format
) -> Iterator[tuple[FormulaNode, frozenset[FormulaNode]]]:
    for form in sampled.healthy_forms:
        for base in (
            s for r in healthy_variants.with_reciprocals(form) for s in healthy_variants.fusions(r)
        ):
            among = _other_steps(sampled, base, fmt)
            terms = [n for n in among if any(n in t.nodes for t in base.find(*ACCUMULATIONS))]
            yield from ((base, frozenset(nodes)) for nodes in (among, terms, ()))


def _other_steps(sampled: SampledProblem, base: FormulaNode, fmt: Format) -> list[FormulaNode]:
    return [node for node in precision.roundable(sampled.problem, base, fmt) if not node.reduces]


def _search(sampled: SampledProblem, fmt: Format, rare_orders: bool) -> _Model:
    starts = list(dict.fromkeys(_starts(sampled, fmt)))
    costs: dict[_Model, float] = {}

    def try_out(models: Iterable[_Model]) -> bool:
        for model in models:
            if healthy_variants.is_affordable(sampled, formula := model.formula()):
                costs[model] = sampled.cost(formula)
                if sampled.is_reproduced_by(formula):
                    return True
        return False

    def leaders(count: int) -> list[_Model]:
        return sorted(costs, key=costs.__getitem__)[:count]

    def refined(model: _Model) -> _Model:
        def build(narrow: frozenset[FormulaNode]) -> FormulaNode:
            formula = model._replace(narrow=narrow).formula()
            return formula if healthy_variants.is_affordable(sampled, formula) else sampled.formula

        among = _other_steps(sampled, model.base, fmt)
        return model._replace(narrow=precision.refine(sampled, build, model.narrow, among))

    def distinct_sums() -> list[_Model]:
        """The leading model for each way to form the terms, which alone decides the totals."""
        by_terms: dict[tuple[FormulaNode, ...], _Model] = {}
        for model in leaders(len(costs)):
            first = next(model.formula().find(*ACCUMULATIONS))
            by_terms.setdefault((*first.args, FormulaNode("", fused=first.fused)), model)
        return list(by_terms.values())[:3]

    common = healthy_variants.common_orders(sampled)
    found = try_out(_Model(*start, order, fmt) for order in common for start in starts)
    found = found or try_out(map(refined, leaders(3)))
    if rare_orders and not found:
        orders = (
            *healthy_variants.partly_narrow_orders(sampled),
            *healthy_variants.rarer_orders(sampled),
        )
        rare = itertools.product(orders, distinct_sums())
        if not try_out(model._replace(order=order) for order, model in rare):
            try_out(_Model(*start, model.order, fmt) for model in leaders(4) for start in starts)
            try_out(map(refined, leaders(3)))
    return refined(leaders(1)[0])


def _words(sampled: SampledProblem, model: _Model) -> str:
    totals = list(model.base.find(*ACCUMULATIONS))
    verb = "is" if len(totals) == 1 else "are"
    words = f"{reduction_words(totals)} {verb} held in {model.fmt}, {model.order}"
    if model.narrow:
        among = _other_steps(sampled, model.base, model.fmt)
        words += f"; {precision.rounded_words(model.narrow, among, model.base, model.fmt)} too"
    is_fused = any(node.fused or node.op == "fma" for node in model.base.nodes)
    return words + ("; multiply-adds are fused" if is_fused else "")


def _best_and_worst(sampled: SampledProblem, fmt: Format) -> list[FormulaNode]:
    """The most and the least accurate that a kernel with this accumulator can be."""
    everything = frozenset(_other_steps(sampled, sampled.formula, fmt))
    orders = [SERIAL, *reversed(healthy_variants.common_orders(sampled))]
    worst = (_Model(sampled.formula, everything, order, fmt).formula() for order in orders)
    best = rewrites.accumulated(sampled.formula, None, fmt)
    return [best, next((f for f in worst if healthy_variants.is_affordable(sampled, f)), best)]


def _in_unknown_order(sampled: SampledProblem, fmt: Format) -> Iterator[Hypothesis]:
    """For atomics and unknown trees: evidence that needs no order."""
    extremes = _best_and_worst(sampled, fmt)
    totals = sums_of(sampled) or sampled.reductions
    if not (sampled.errs_like(*extremes) and any(_looks_narrow(sampled, t, fmt) for t in totals)):
        return
    size = f"off by as much as a {fmt} accumulator makes them"
    yield Hypothesis(
        f"{reduction_words(totals)} {'is' if len(totals) == 1 else 'are'} held in {fmt}, in an "
        "order that no model replays, as with atomics or tensor cores",
        loosened(sampled, extremes[1]),
        rarity=5,
        fingerprint=f"The totals that the outputs imply are {fmt} numbers, and are {size}."
        if _shows_grid(sampled, totals, fmt)
        else f"The totals are {size}. Only that size points to it.",
    )


def _shows_grid(sampled: SampledProblem, totals: list[FormulaNode], fmt: Format) -> bool:
    """Whether the outputs give the totals more finely than `fmt` holds them."""
    known = (recover(sampled, total) for total in totals)
    return any(np.mean(8 * noise < spacing(value, fmt)) > 0.5 for value, _, noise in known)


def _looks_narrow(sampled: SampledProblem, total: FormulaNode, fmt: Format) -> bool:
    value, excess, noise = recover(sampled, total)
    known = np.isfinite(value + noise)
    on_grid = abs(round_to(value, fmt) - value) <= 4 * noise
    if fmt not in precision.stored_formats(sampled.problem):  # then the grid must really be seen
        on_grid &= 8 * noise < spacing(value, fmt)
    beyond_one_rounding = abs(excess) > np.maximum(spacing(value, fmt) / 2, 2 * noise)
    usual = known & sampled.rows.unbiased
    return bool(
        usual.any() and on_grid[known].mean() > 0.9 and beyond_one_rounding[usual].mean() > 0.15
    )


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    order = Order(chunk=16) if problem.adds_in_blocks else Order(256)
    for fmt in precision.narrow_formats(problem)[:1]:
        yield Hypothesis(f"a {fmt} accumulator", rewrites.accumulated(problem.formula, order, fmt))


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    def adds(stage: Node) -> bool:
        return stage.kind != "map" and stage.op in ("sum", "dot") and stage not in sampled.whole

    storage = sampled.problem.storage
    for group in sampled.sites(adds):
        first = group[0]
        for fmt in (BFLOAT16, FLOAT16) if storage is None else (storage,):
            if sampled.overflows(first, fmt) or sampled.overflows(first.args[0], fmt):
                continue
            detail = f"{as_written(first)} is accumulated in {fmt}"
            if not sampled.is_gross:
                yield at(group, lambda s, f=fmt: s.but(format=f), detail, 4, least_use=_LEAST_USE)
            if len(group) == len(first.axes) == 1 and first.kind != "scatter":
                yield from _each_way(first, fmt, detail)
    for turns in sampled.sites(lambda s: s.is_map("add") and s not in sampled.whole):
        for fmt in (BFLOAT16, FLOAT16) if len(turns) > 3 else ():
            detail = f"the loop's running value is held in {fmt}"
            yield at(turns, rounded_to(fmt), detail, 1.5)


def _each_way(total: Node, fmt: Format, detail: str) -> Iterator[Change]:
    length = total.args[0].shape[total.axis]
    blocks = [1] * (total.kind != "contract") + tiles_within(length)[:6] * (total.kind != "scan")
    for block in (block for block in blocks if length <= _MOST_TURNS * block):
        words = f"{detail}, {'one term' if block == 1 else f'{block} terms'} at a time"
        yield at([total], partial(_in_blocks, fmt, block, False), words, 3.5)
        yield at([total], partial(_in_blocks, fmt, block, True), words, 3.5)
    for count in (2, 4, 8, 16) if total.kind != "scan" else ():
        if length >= 8 * count:
            words = f"{as_written(total)} is split in {count} parts, each rounded to {fmt}"
            size = math.ceil(length / count)
            yield at([total], partial(_split, fmt, size), words, 3.5)
            yield at([total], partial(_in_blocks, fmt, size, True), f"{words} and added in it", 3.5)


def _parts(total: Node, size: int) -> Iterator[Node]:
    axis = total.axis
    for start in range(0, total.args[0].shape[axis], size):
        args = tuple(build.sliced(arg, axis, slice(start, start + size)) for arg in total.args)
        yield args[0] if size == 1 else total.but(args=args)


def _split(fmt: Format, size: int, total: Node) -> Node:
    return functools.reduce(
        partial(apply, "add"), (rounded_to(fmt)(p) for p in _parts(total, size))
    )


def _in_blocks(fmt: Format, size: int, rounds_parts: bool, total: Node) -> Node:
    running = [number(0)]
    for part in _parts(total, size):
        running.append(
            rounded_to(fmt)(running[-1] + (rounded_to(fmt)(part) if rounds_parts else part))
        )
    return build.concatenate(running[1:], total.axis) if total.kind == "scan" else running[-1]


FAULT = Fault(
    "narrow_accumulator",
    "imprecise",
    "Accumulate in {working}, keep later steps in it, and round once, when storing.",
    changes=_changes,
    replays=_replays,
    typical=_typical,
    long_shots=_long_shots,
    can_hide=True,
)
