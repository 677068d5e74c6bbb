"""The harmless ways in which kernels differ, which a replay must match: order, fusion, division."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from numtoolkit._floats.formats import Format
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.numerics import SERIAL, TREE, Combine, Order
from numtoolkit._graph.structure import unviewed
from numtoolkit._hypotheses.forms import forms_of
from numtoolkit._hypotheses.sample import Sample

_T = TypeVar("_T")
LANES = (256, 32, 64, 128, 512, 1024, 16, 8, 4, 2)  # commonest first
_LONGEST_PYTHON_LOOP = 8192
_LONGEST_ROW_IN_MEMORY = 1 << 23


def distinct(items: Iterable[_T], key: Callable[[_T], Hashable] = attrgetter("key")) -> list[_T]:
    """Return the first item with each key. Graphs share one if they compute alike."""
    found: dict[Hashable, _T] = {}
    for item in items:
        found.setdefault(key(item), item)
    return list(found.values())


def is_matrix_product(node: Node) -> bool:
    """Whether kernels walk its rows block by block, instead of sharing each among threads."""
    is_product = node.kind == "contract" and not node.numerics.fused
    return is_product and node.args[0].shape != node.args[1].shape


def orders_in(sample: Sample) -> list[Order]:
    """Return the usual orders for a sum along the sample's rows."""
    length = 1 if sample.rows is None else sample.rows.length
    strided = [Order(lanes) for lanes in LANES if lanes < length]
    if not sample.has_whole_rows:  # each costs a pass over the row
        return [*strided[:1], SERIAL]
    if adds_in_blocks(sample):
        return [*(Order(chunk=k) for k in (16, 8, 32, 64, 128, 4) if k < length), SERIAL]
    return [*strided[:1], SERIAL, TREE, *strided[1:], Order(0, combine="adjacent")]


def rarer_orders(length: int, is_in_blocks: bool) -> Iterator[Order]:
    if is_in_blocks:
        yield from (Order(lanes) for lanes in (2, 4, 8, 16, 32) if lanes < length)
        return
    combines: tuple[Combine, ...] = ("halving", "adjacent", "serial")
    for vector in (1, 2, 4, 8):
        for lanes in (lanes for lanes in LANES if (lanes * vector) // 2 < length):
            yield from (Order(lanes, vector, combine=how) for how in combines)
            for warp in (warp for warp in (32, 64) if warp < lanes):
                yield from (Order(lanes, vector, warp=warp, across=how) for how in combines[::2])
                yield Order(lanes, vector, warp=warp, combine="adjacent", across="serial")
    blocks = {2**power for power in range(2, 13)} | {-(-length // lanes) for lanes in LANES}
    for block in sorted(block for block in blocks if 1 < block < length):
        yield from (Order(block=block, combine=how) for how in combines)
        yield Order(chunk=block)


def is_affordable(sample: Sample, root: Node) -> bool:
    """Whether every sum is either short, or of a kind that NumPy can loop over by itself."""

    def is_quick(node: Node) -> bool:
        if (order := node.numerics.order) is None:
            return True
        if not order.streams and node.length > _LONGEST_ROW_IN_MEMORY:
            return False
        lanes = order.layout(node.length)[0] if order.combine == "serial" else 0
        if order.turns(node.length) + lanes <= _LONGEST_PYTHON_LOOP:
            return True
        term = unviewed(node.args[0])
        while term.is_map("abs", "neg") and not term.numerics.format:
            term = unviewed(term.args[0])
        held = term.numerics.format or term.format or sample.working
        is_native = node.op != "dot" and order.chunk == 1 and lanes <= _LONGEST_PYTHON_LOOP
        return is_native and (node.numerics.accumulator or sample.working).holds(held)

    return all(map(is_quick, walk([root])))


def in_orders(
    sample: Sample, root: Node, orders: Iterable[Order | None], fmt: Format | None = None
) -> Iterator[Node]:
    """Yield the graph with its sums in each order that is affordable, and in `fmt` if given."""
    roots = (rewrites.accumulated(root, order, fmt) for order in orders)
    return (one for one in roots if is_affordable(sample, one))


def fusions(root: Node) -> list[Node]:
    """Return the graph, and each distinct way to fuse its multiply-adds."""
    ways = ((True, True), (False, True), (True, False))
    return distinct([root, *(rewrites.fused(root, in_sums=a, elsewhere=b) for a, b in ways)])


def with_reciprocals(sample: Sample, roots: Iterable[Node]) -> Iterator[Node]:
    """Yield each graph, and the same with each divisor that a row shares inverted once."""

    def is_shared(node: Node) -> bool:
        if not node.is_map("div") or (rows := sample.rows) is None:
            return False
        return not rows.varies(node.args[1]) if rows.axes else node.args[1].size == 1

    for root in roots:
        is_lone = all(arg.is_stored for arg in root.args)  # and so must be correctly rounded
        other = root if is_lone else rewrites.each(root, is_shared, rewrites.by_reciprocal)
        yield from distinct([root, other])


def healthy_forms(sample: Sample) -> list[Node]:
    """Return each harmless way to write the graph, the usual one first."""
    others = (form.root for form in sample.forms if form.fix is None)
    return distinct([sample.root, rewrites.as_declared(sample.root), *others])


def rewritten(model: Node) -> list[Node]:
    """Return a model, and each harmless way to write it unless it says which nodes are narrow."""
    if any(node.numerics.format for node in walk([model])):
        return [model]
    return [model, *(form.root for form in forms_of(model) if form.fix is None)]


def adds_in_blocks(sample: Sample) -> bool:
    return any(map(is_matrix_product, sample.reductions))


def closest(sample: Sample, *roots: Node) -> Node:
    """Return the best match among the harmless variants of graphs in rows. Stated orders stay."""
    best = roots[0]
    if sample.rows is None or sample.cost(best) == 0:
        return best
    spellings = (one for root in with_reciprocals(sample, roots) for one in fusions(root))
    affordable = (root for root in spellings if is_affordable(sample, root))
    best = min(affordable, key=sample.cost, default=best)
    sums = list(filter(rewrites.accumulates, walk([best])))
    if not (sums and all(node.numerics.order is None for node in sums) and sample.has_whole_rows):
        return best
    bases = distinct([best, rewrites.fused(best, elsewhere=False)])
    for order in orders_in(sample):
        for base in bases:
            if sample.cost(best) and order.turns(sums[0].length) <= 2048:
                best = min(best, rewrites.accumulated(base, order), key=sample.cost)
    return min(fusions(best), key=sample.cost)  # which only the right order can tell apart
