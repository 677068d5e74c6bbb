"""The kernel holds a running sum in a narrower type."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

import numtoolkit._hypotheses.precision as precision
import numtoolkit._hypotheses.variants as variants
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import is_exact_in, spacing
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import REDUCTIONS, Node, walk
from numtoolkit._graph.numerics import SERIAL, Order
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import reduction_words, rounded_to
from numtoolkit._hypotheses.precision import SEARCH_BITS, Narrowing, ranked
from numtoolkit._hypotheses.recovery import recover, sums_of
from numtoolkit._hypotheses.sample import correction_bits, steps_apart

_FEWEST_TO_RECOVER = 32  # outputs in a row
_MOST_ITERATIONS = 384  # of the loop of one sum among others
_MOST_AVERAGED = 64  # the factor by which narrow lanes, joined in a wide type, can err less
_LEAST_USE = 0.08  # of a serial sum's budget, which blocks of 128 still use


def _typical(problem: Problem) -> Proposals:
    def edit(fmt: Format, total: Node) -> Node:
        order = Order(chunk=16) if variants.is_matrix_product(total) else Order(256)
        return total.using(accumulator=fmt, order=order)

    totals = list(filter(rewrites.accumulates, problem.nodes))
    for fmt in precision.narrow_formats(problem)[:1] if totals else ():
        yield at(totals, partial(edit, fmt), f"a {fmt} accumulator", 3)


@fault(
    "imprecise",
    "Accumulate in {working}, keep later steps in it, and round once, when storing.",
    typical=_typical,
    can_hide=True,
)
def narrow_accumulator(sample: Sample) -> Proposals:
    if sample.rows is not None and sample.rows.length > 1 and _totals(sample.root):
        yield Family(SEARCH_BITS, precision.in_each_type(sample, _extremes, _every_sum))
    for rank, fmt in enumerate(precision.narrow_formats(sample.problem)):
        for loop in sample.sites(lambda node: node.is_map("add") and node not in sample.integers):
            if len(loop) > 3:
                detail = f"the loop's running value is held in {fmt}"
                yield at(loop, partial(Node.using, format=fmt), detail, 4.2 + rank)
        if sample.has_whole_rows and not sample.is_gross:
            yield Family(7 + rank, _one_sum(sample, fmt, 7 + rank))


def _totals(root: Node) -> list[Node]:
    return variants.distinct(filter(rewrites.accumulates, walk([root])))


def _extremes(sample: Sample, fmt: Format) -> list[Node]:
    """Return the most and the least accurate that a kernel with this accumulator can be."""
    best, model = rewrites.accumulated(sample.root, None, fmt), Narrowing(sample.root, fmt, SERIAL)
    everything = precision.held(sample.root, model.candidates(), fmt)
    orders = [SERIAL, *reversed(variants.orders_in(sample))]
    return [best, next(variants.in_orders(sample, everything, orders, fmt), best)]


def _one_sum(sample: Sample, fmt: Format, prior: float) -> Proposals:
    """Yield the models in which one of the graph's sums is narrow, and nothing else."""
    if sample.rows and not precision.might_err_like(sample, *_extremes(sample, fmt)):
        return
    narrow = partial(Node.using, accumulator=fmt)

    def of_narrow_terms(total: Node) -> Node:
        return narrow(total.but(args=(rounded_to(fmt)(total.args[0]),)), order=SERIAL)

    for site in sample.sites(lambda n: n.op in ("sum", "dot") and n not in sample.integers):
        total, detail = site[0], f"{site} is accumulated in {fmt}"
        if sample.overflows(total, fmt) or sample.overflows(total.args[0], fmt):
            continue
        if not sample.problem.is_bounded:  # size alone seldom points to a type that no tensor has
            extra = 0.8 if fmt in precision.stored_formats(sample.problem) else 3
            yield precision.by_size(at(site, narrow, detail, prior + extra), _LEAST_USE)
        for order in _blocked_orders(total) if len(site) == 1 else ():
            if max(order.turns(total.length), order.lanes) <= _MOST_ITERATIONS:
                yield at(site, partial(narrow, order=order), f"{detail}, {order}", prior)
                if order == SERIAL:
                    yield at(site, of_narrow_terms, f"{detail}, {order}", prior)


def _blocked_orders(total: Node) -> Iterator[Order]:
    """Yield the ways to walk any one sum a block at a time, or to split it among a few parts."""
    if total.kind in ("reduce", "scan"):
        yield SERIAL
    length = total.length if total.kind in REDUCTIONS else 0
    for block in (block for block in (64, 32, 128, 16, 256, 8) if block < length):
        yield from (Order(chunk=block), Order(-(-length // block), chunk=block, combine="serial"))
    for parts in (parts for parts in (2, 4, 8, 16) if 8 * parts <= length):
        yield Order(parts, chunk=-(-length // parts), wide="combining")
        yield Order(parts, chunk=-(-length // parts), combine="serial")


def _partly_narrow_orders(length: int, is_in_blocks: bool) -> Iterator[Order]:
    """Yield those that are narrow only in the threads' registers, or only in what they hand on."""
    for parts in (parts for parts in (2, 3, 4, 8, 16) if 2 * parts <= length):
        share = -(-length // parts)
        for size in dict.fromkeys(share + -share % tile for tile in (1, 16, 32, 64)):
            yield Order(parts, chunk=size, wide="combining")
    for vector in () if is_in_blocks else (1, 2, 4, 8):
        for lanes in (lanes for lanes in variants.LANES if 32 <= lanes < length / vector):
            yield from (Order(lanes, vector, wide="combining"), Order(lanes, vector, wide="lanes"))


def _every_sum(sample: Sample, fmt: Format, rank: int) -> Proposals:
    """Yield the nearest model with every sum in `fmt`, now if the totals look like its numbers."""
    # No total that ends in `fmt` is nearer to the truth than one that is rounded just once.
    once = sample.predict(rewrites.accumulated(sample.root, None, fmt))
    seen, expected = (abs(output - sample.truth).mean() for output in (sample.actual, once))
    if not sample.summary.outside and _MOST_AVERAGED * seen < expected < np.inf:
        return
    totals = [recover(sample, total) for total in sums_of(sample)]
    least = correction_bits(steps_apart(once, sample.truth, sample.format))
    if sample.cost(sample.root) > least - 2 * sample.actual.size:
        is_on_grid = not totals or any(np.mean(one.on_grid(fmt)) > 0.5 for one in totals)
        usual = _replays(sample, fmt, rank, in_rare_orders=False)
        is_likely = is_on_grid or is_exact_in(sample.actual, fmt)
        yield from usual if is_likely else [Family(SEARCH_BITS, usual, is_long_shot=True)]
        if sample.problem.is_bounded:
            yield from _in_unknown_order(sample, fmt)
    # Where a row has many outputs they give its totals away, and no order mends right totals.
    are_right = totals and all(np.mean(abs(one.excess) <= 3 * one.noise) >= 0.9 for one in totals)
    is_hopeless = are_right and sample.actual.shape[1] >= _FEWEST_TO_RECOVER
    # Among hundreds of orders, one would match an output or two by chance, and any gives zeros.
    is_telling = sample.actual.size > 2 and not (sample.failures and sample.is_blank)
    if sample.has_whole_rows and is_telling and not is_hopeless:
        rare = _replays(sample, fmt, rank, in_rare_orders=True)
        yield Family(SEARCH_BITS, rare, is_long_shot=True)


def _starts(sample: Sample, fmt: Format) -> Iterator[Narrowing]:
    """Yield each way to write the graph with no other node narrow, with the terms, and with all."""
    for form in variants.with_reciprocals(sample, variants.healthy_forms(sample)):
        has_products = any(total.kind == "contract" for total in _totals(form))
        for base in (form, rewrites.fused(form, elsewhere=False)) if has_products else (form,):
            model, summed = Narrowing(base, fmt, SERIAL), {n.key for n in walk(_totals(base))}
            terms = (node for node in model.candidates() if node.key in summed)
            yield from (model, model.at(terms), model.at(model.candidates()))


def _replays(sample: Sample, fmt: Format, rank: int, in_rare_orders: bool) -> Proposals:
    """Yield the nearest model: first its order is found, and then which other nodes are narrow."""
    starts, ends_narrow = list(_starts(sample, fmt)), is_exact_in(sample.actual, fmt)

    def totals_key(model: Narrowing) -> int:
        return _totals(model._replace(order=SERIAL).root())[0].key

    def telling(model: Narrowing) -> tuple[int, bool]:
        """Return what tells one order from another. Wide steps after a sum move too little."""
        is_all = ends_narrow and len(model.nodes) == len(model.candidates())
        return model.root().key if is_all else totals_key(model), bool(model.nodes)

    def leaders(orders: Iterable[Order], probes: list[Narrowing], count: int) -> list[Narrowing]:
        best = ranked(sample, (one._replace(order=order) for order in orders for one in probes))
        others = [start._replace(order=one.order) for one in best[:count] for start in starts]
        return ranked(sample, [*best[:count], *others])

    found = leaders(variants.orders_in(sample), variants.distinct(starts, telling), 1)
    model, root = precision.nearest(sample, found)
    if in_rare_orders and not sample.is_negligible(sample.cost(root)):
        layout = _totals(sample.root)[0].length, variants.adds_in_blocks(sample)
        orders = *_partly_narrow_orders(*layout), *variants.rarer_orders(*layout)
        # Each way to form the terms needs a probe, since it decides the totals.
        probes = variants.distinct([model, *found], totals_key)[:3]
        model, root = precision.nearest(sample, [model, *leaders(orders, probes, 4)])
    others = model._replace(order=None).root()
    if sample.cost(root) < sample.cost(others):  # or else the other narrow nodes explain it all
        prior = rank + (3 if model.order in variants.orders_in(sample) else 9)
        if sample.cost(rewrites.accumulated(others, None, fmt)) <= sample.cost(root):
            prior += 2  # a total that is rounded just once does as well
        totals = _totals(model.base)
        detail = f"{_held_words(totals, fmt)}, {model.order}"
        detail += f"; {model.words()} too" if model.nodes else ""
        if any(node.numerics.fused or node.op == "fma" for node in walk([root])):
            detail += "; multiply-adds are fused"
        yield Hypothesis(detail, {sample.root: root}, prior, precision.only_origin(totals))


def _held_words(totals: list[Node], fmt: Format) -> str:
    return f"{reduction_words(totals)} {'is' if len(totals) == 1 else 'are'} held in {fmt}"


def _in_unknown_order(sample: Sample, fmt: Format) -> Proposals:
    """Yield evidence that needs no order, for atomics and unknown trees."""
    extremes, totals = _extremes(sample, fmt), sums_of(sample) or sample.reductions
    if not precision.errs_like(sample, *extremes):
        return
    if not any(_looks_narrow(sample, total, fmt) for total in totals):
        return
    size = f"off by as much as a {fmt} accumulator makes them"
    seen = f"The totals are {size}. Only that size points to it."
    if any(np.mean(recover(sample, total).resolves(fmt)) > 0.5 for total in totals):
        seen = f"The totals that the outputs imply are {fmt} numbers, and are {size}."
    order = "in an order that no model replays, as with atomics or tensor cores"
    detail, model = f"{_held_words(totals, fmt)}, {order}", precision.loosened(sample, extremes[1])
    origin = precision.only_origin(totals)
    yield Hypothesis(detail, {sample.root: model}, 5, origin, fingerprint=seen)


def _looks_narrow(sample: Sample, total: Node, fmt: Format) -> bool:
    value, excess, noise, _ = found = recover(sample, total)
    known, on_grid = np.isfinite(value + noise), found.on_grid(fmt)
    if fmt not in precision.stored_formats(sample.problem):  # then the grid must really be seen
        on_grid &= found.resolves(fmt)
    beyond_one_rounding = abs(excess) > np.maximum(spacing(value, fmt) / 2, 2 * noise)
    usual = beyond_one_rounding[known & sample.unbiased]
    return bool(usual.size and on_grid[known].mean() > 0.9 and usual.mean() > 0.15)
