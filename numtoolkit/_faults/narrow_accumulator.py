"""The kernel holds a running sum in a narrower type."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import is_exact_in, round_to, spacing
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.numerics import SERIAL, Order
from numtoolkit._hypotheses import precision, variants
from numtoolkit._hypotheses.hypothesis import (
    Family,
    Fault,
    Hypothesis,
    Proposal,
    at,
    instead,
    rounded_to,
)
from numtoolkit._hypotheses.recovery import recover, sums_of
from numtoolkit._hypotheses.sample import Sample, correction_bits, steps_apart
from numtoolkit._hypotheses.words import as_written, reduction_words

_FEWEST_TO_RECOVER = 32  # outputs in a row
_MOST_ITERATIONS = 384  # of the loop of one sum among others
_LEAST_USE = 0.08  # of a serial sum's budget, which blocks of 128 still use
# More than its likeliest models': hundreds of replays can wait until the quick faults have failed.
_SEARCH_BITS = 5
_Start = tuple[Node, precision.Narrow]


def _propose(sample: Sample) -> Iterator[Proposal]:
    if sample.rows is not None and sample.rows.length > 1 and _totals(sample.root):
        yield Family(_SEARCH_BITS, partial(_every_sum, sample, False))
        # Among hundreds of orders, one would match an output or two by chance.
        if sample.has_whole_rows and sample.actual.size > 2:
            yield Family(_SEARCH_BITS, partial(_every_sum, sample, True), is_long_shot=True)
    for rank, fmt in enumerate(precision.narrow_formats(sample.problem)):
        for loop in sample.sites(lambda node: node.is_map("add") and node not in sample.integers):
            if len(loop) > 3:
                detail = f"the loop's running value is held in {fmt}"
                yield at(loop, partial(Node.using, format=fmt), detail, 4.2 + rank)
        if sample.has_whole_rows and not sample.is_gross:
            yield Family(7 + rank, partial(_one_sum, sample, fmt, 7 + rank))


def _totals(root: Node) -> list[Node]:
    return variants.distinct(filter(rewrites.accumulates, walk([root])))


def _one_sum(sample: Sample, fmt: Format, prior: float) -> Iterator[Hypothesis]:
    """Yield the models in which one of the graph's sums is narrow, and nothing else."""
    if sample.rows is not None and not (_totals(sample.root) and _is_plausible(sample, fmt)):
        return
    for group in sample.sites(lambda n: n.op in ("sum", "dot") and n not in sample.integers):
        total = group[0]
        if sample.overflows(total, fmt) or sample.overflows(total.args[0], fmt):
            continue
        detail = f"{as_written(total)} is accumulated in {fmt}"
        if not sample.problem.is_bounded:  # size alone seldom points to a type that no tensor has
            size = {"fingerprint": precision.EVEN_ERRORS, "least_use": _LEAST_USE}
            extra = 0.8 if fmt in precision.stored_formats(sample.problem) else 3
            yield at(group, partial(Node.using, accumulator=fmt), detail, prior + extra, **size)
        for order in variants.blocked_orders(total) if len(group) == 1 else ():
            if max(order.turns(total.length), order.lanes) <= _MOST_ITERATIONS:
                edit = partial(Node.using, accumulator=fmt, order=order)
                yield at(group, edit, f"{detail}, {order}", prior)
                if order == SERIAL:
                    yield at(group, partial(_of_narrow_terms, fmt), f"{detail}, {order}", prior)


def _of_narrow_terms(fmt: Format, total: Node) -> Node:
    return total.but(args=(rounded_to(fmt)(total.args[0]),)).using(accumulator=fmt, order=SERIAL)


class _Model(NamedTuple):
    """A graph in rows, with every sum narrow."""

    base: Node
    narrow: precision.Narrow  # the other nodes of `base` that are rounded to `fmt`
    order: Order
    fmt: Format

    def root(self) -> Node:
        held = precision.held(self.base, self.narrow, self.fmt)
        return rewrites.accumulated(held, self.order, self.fmt)


def _every_sum(sample: Sample, in_rare_orders: bool) -> Iterator[Hypothesis]:
    if in_rare_orders and not _may_be_off(sample):
        return
    for rank, fmt in enumerate(precision.narrow_formats(sample.problem)):
        if not (in_rare_orders or _errs_enough(sample, fmt)) or not _is_plausible(sample, fmt):
            continue
        model = _search(sample, fmt, in_rare_orders)
        root, held = model.root(), precision.held(model.base, model.narrow, fmt)
        if sample.cost(root) < sample.cost(held):  # or else the other narrow nodes explain it all
            prior = rank + (3 if model.order in variants.orders_in(sample) else 9)
            if sample.cost(rewrites.accumulated(held, None, fmt)) <= sample.cost(root):
                prior += 2  # a total that is rounded just once does as well
            origin = precision.only_origin(_totals(model.base))
            yield instead(sample.root, root, _words(model), prior, origin=origin)
        if not in_rare_orders and sample.problem.is_bounded:
            yield from _in_unknown_order(sample, fmt)
        if sample.is_reproduced_by(root):
            return


def _errs_enough(sample: Sample, fmt: Format) -> bool:
    """No total that ends in `fmt` is nearer to the truth than one that is rounded just once."""
    least = sample.predict(rewrites.accumulated(sample.root, None, fmt))
    bits = correction_bits(steps_apart(least, sample.truth, sample.format))
    return sample.cost(sample.root) > bits - 2 * sample.actual.size


def _is_plausible(sample: Sample, fmt: Format) -> bool:
    """Only a type whose errors are about the size seen is worth hundreds of replays."""
    return precision.might_err_like(sample, *_best_and_worst(sample, fmt), margin=8)


def _best_and_worst(sample: Sample, fmt: Format) -> list[Node]:
    """Return the most and the least accurate that a kernel with this accumulator can be."""
    everything = frozenset(_others(sample.root, fmt))
    orders = [SERIAL, *reversed(variants.orders_in(sample))]
    worst = (_Model(sample.root, everything, order, fmt).root() for order in orders)
    best = rewrites.accumulated(sample.root, None, fmt)
    return [best, next((root for root in worst if variants.is_affordable(sample, root)), best)]


def _may_be_off(sample: Sample) -> bool:
    """Where a row has many outputs they give its totals away, and no order mends right totals."""
    if sample.actual.shape[1] < _FEWEST_TO_RECOVER or not (totals := sums_of(sample)):
        return True
    recovered = (recover(sample, total) for total in totals)
    return any(np.mean(abs(one.excess) <= 3 * one.noise) < 0.9 for one in recovered)


def _others(base: Node, fmt: Format) -> list[Node]:
    return [node for node in precision.roundable(base, fmt) if not rewrites.accumulates(node)]


def _starts(sample: Sample, fmt: Format) -> Iterator[_Start]:
    for base in variants.spellings(sample, variants.healthy_forms(sample)):
        among, summed = _others(base, fmt), {node.key for node in walk(_totals(base))}
        terms = [node for node in among if node.key in summed]
        yield from ((base, frozenset(nodes)) for nodes in (among, terms, ()))


def _telling(sample: Sample, starts: list[_Start], fmt: Format) -> list[_Start]:
    """Return enough starts to tell the order by. Wide steps after the sums move too little."""
    found: dict[tuple[int, ...], _Start] = {}
    for base, narrow in sorted(starts, key=lambda start: len(start[1])):
        root = _Model(base, narrow, SERIAL, fmt).root()
        ends_narrow = len(narrow) == len(_others(base, fmt)) and is_exact_in(sample.actual, fmt)
        telling = [root] if ends_narrow else _totals(root)
        found.setdefault(tuple(node.key for node in telling), (base, narrow))
    return list(found.values())


def _search(sample: Sample, fmt: Format, in_rare_orders: bool) -> _Model:
    """Return the nearest model: first its order, and then which other nodes are narrow."""
    starts = list(dict.fromkeys(_starts(sample, fmt)))
    costs: dict[_Model, float] = {}

    @functools.cache
    def cost(model: _Model) -> float:
        root = model.root()
        return sample.cost(root) if variants.is_affordable(sample, root) else np.inf

    def try_out(models: Iterable[_Model]) -> bool:
        for model in models:
            costs[model] = cost(model)
            if costs[model] <= 0.01 * sample.failures:
                return True
        return False

    def leaders(count: int) -> list[_Model]:
        return sorted(costs, key=costs.__getitem__)[:count]

    def refined(model: _Model) -> _Model:
        among = _others(model.base, fmt)
        narrow = precision.refine(lambda n: cost(model._replace(narrow=n)), model.narrow, among)
        return model._replace(narrow=narrow)

    def distinct_sums() -> list[_Model]:
        """Return the leading model for each way to form the terms, which decides the totals."""
        by_terms: dict[int, _Model] = {}
        for model in leaders(len(costs)):
            by_terms.setdefault(_totals(model._replace(order=SERIAL).root())[0].key, model)
        return list(by_terms.values())[:3]

    def in_each_form(count: int) -> bool:
        models = (_Model(*start, one.order, fmt) for one in leaders(count) for start in starts)
        return try_out(models) or try_out(map(refined, leaders(3)))

    common = itertools.product(variants.orders_in(sample), _telling(sample, starts, fmt))
    found = try_out(_Model(*start, order, fmt) for order, start in common)
    if not (found or in_each_form(1)) and in_rare_orders:
        layout = _totals(sample.root)[0].length, variants.adds_in_blocks(sample)
        orders = *variants.partly_narrow_orders(*layout), *variants.rarer_orders(*layout)
        rare = itertools.product(orders, distinct_sums())
        if not try_out(model._replace(order=order) for order, model in rare):
            in_each_form(4)
    return refined(leaders(1)[0])


def _held_words(totals: list[Node], fmt: Format) -> str:
    return f"{reduction_words(totals)} {'is' if len(totals) == 1 else 'are'} held in {fmt}"


def _words(model: _Model) -> str:
    base, narrow, order, fmt = model
    clauses = [f"{_held_words(_totals(base), fmt)}, {order}"]
    if narrow:
        clauses.append(f"{precision.rounded_words(narrow, _others(base, fmt), fmt)} too")
    if any(node.numerics.fused or node.op == "fma" for node in walk([base])):
        clauses.append("multiply-adds are fused")
    return "; ".join(clauses)


def _in_unknown_order(sample: Sample, fmt: Format) -> Iterator[Hypothesis]:
    """Yield evidence that needs no order, for atomics and unknown trees."""
    extremes, totals = _best_and_worst(sample, fmt), sums_of(sample) or sample.reductions
    if not precision.errs_like(sample, *extremes):
        return
    if not any(_looks_narrow(sample, total, fmt) for total in totals):
        return
    size = f"off by as much as a {fmt} accumulator makes them"
    known = (recover(sample, total) for total in totals)
    shows_grid = any(np.mean(8 * one.noise < spacing(one.value, fmt)) > 0.5 for one in known)
    yield instead(
        sample.root,
        precision.loosened(sample, extremes[1]),
        f"{_held_words(totals, fmt)}, in an order that no model replays, as with atomics or "
        "tensor cores",
        5,
        origin=precision.only_origin(totals),
        fingerprint=f"The totals that the outputs imply are {fmt} numbers, and are {size}."
        if shows_grid
        else f"The totals are {size}. Only that size points to it.",
    )


def _looks_narrow(sample: Sample, total: Node, fmt: Format) -> bool:
    value, excess, noise, _ = recover(sample, total)
    known = np.isfinite(value + noise)
    on_grid = abs(round_to(value, fmt) - value) <= 4 * noise
    if fmt not in precision.stored_formats(sample.problem):  # then the grid must really be seen
        on_grid &= 8 * noise < spacing(value, fmt)
    beyond_one_rounding = abs(excess) > np.maximum(spacing(value, fmt) / 2, 2 * noise)
    usual = known & sample.unbiased
    return bool(
        usual.any() and on_grid[known].mean() > 0.9 and beyond_one_rounding[usual].mean() > 0.15
    )


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    def edit(fmt: Format, total: Node) -> Node:
        order = Order(chunk=16) if variants.is_matrix_product(total) else Order(256)
        return total.using(accumulator=fmt, order=order)

    totals = list(filter(rewrites.accumulates, problem.nodes))
    for fmt in precision.narrow_formats(problem)[:1] if totals else ():
        yield at(totals, partial(edit, fmt), f"a {fmt} accumulator", 3)


FAULT = Fault(
    "narrow_accumulator",
    "imprecise",
    "Accumulate in {working}, keep later steps in it, and round once, when storing.",
    _propose,
    typical=_typical,
    can_hide=True,
)
