"""The harmless ways in which kernels differ, which a replay must match: order, fusion, division."""

from collections.abc import Iterable, Iterator

from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import REDUCTIONS, Node, walk
from numtoolkit._graph.numerics import SERIAL, TREE, Combine, Order
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import unviewed
from numtoolkit._hypotheses.forms import forms_of
from numtoolkit._hypotheses.sample import Sample

_LANES = (256, 32, 64, 128, 512, 1024, 16, 8, 4, 2)  # commonest first
_LONGEST_PYTHON_LOOP = 8192
_LONGEST_ROW_IN_MEMORY = 1 << 23


def distinct(roots: Iterable[Node]) -> list[Node]:
    """Return the first of each set of graphs that compute the same in the same way."""
    found: dict[int, Node] = {}
    for root in roots:
        found.setdefault(root.key, root)
    return list(found.values())


def is_matrix_product(node: Node) -> bool:
    """Whether kernels walk its rows block by block, instead of sharing each among threads."""
    return (
        node.kind == "contract"
        and node.args[0].shape != node.args[1].shape
        and not node.numerics.fused
    )


def orders_in(sample: Sample) -> list[Order]:
    """Return the usual orders for a sum along the sample's rows."""
    length = 1 if sample.rows is None else sample.rows.length
    strided = [Order(lanes) for lanes in _LANES if lanes < length]
    if not sample.has_whole_rows:  # each costs a pass over the row
        return [*strided[:1], SERIAL]
    if adds_in_blocks(sample):
        return [*(Order(chunk=k) for k in (16, 8, 32, 64, 128, 4) if k < length), SERIAL]
    return [*strided[:1], SERIAL, TREE, *strided[1:], Order(0, combine="adjacent")]


def blocked_orders(total: Node) -> Iterator[Order]:
    """Yield the ways to walk any one sum a block at a time, or to split it among a few parts."""
    if total.kind in ("reduce", "scan"):
        yield SERIAL
    if total.kind not in REDUCTIONS:
        return
    for block in (block for block in (64, 32, 128, 16, 256, 8) if block < total.length):
        yield Order(chunk=block)
        yield Order(-(-total.length // block), chunk=block, combine="serial")
    for parts in (parts for parts in (2, 4, 8, 16) if 8 * parts <= total.length):
        yield Order(parts, chunk=-(-total.length // parts), wide="combining")
        yield Order(parts, chunk=-(-total.length // parts), combine="serial")


def rarer_orders(length: int, is_in_blocks: bool) -> Iterator[Order]:
    if is_in_blocks:
        yield from (Order(lanes) for lanes in (2, 4, 8, 16, 32) if lanes < length)
        return
    combines: tuple[Combine, ...] = ("halving", "adjacent", "serial")
    for vector in (1, 2, 4, 8):
        for lanes in (lanes for lanes in _LANES if (lanes * vector) // 2 < length):
            yield from (Order(lanes, vector, combine=how) for how in combines)
            for warp in (warp for warp in (32, 64) if warp < lanes):
                yield from (Order(lanes, vector, warp=warp, across=how) for how in combines[::2])
                yield Order(lanes, vector, warp=warp, combine="adjacent", across="serial")
    blocks = {2**power for power in range(2, 13)} | {-(-length // lanes) for lanes in _LANES}
    for block in sorted(block for block in blocks if 1 < block < length):
        yield from (Order(block=block, combine=how) for how in combines)
        yield Order(chunk=block)


def partly_narrow_orders(length: int, is_in_blocks: bool) -> Iterator[Order]:
    """Yield those that are narrow only in the threads' registers, or only in what they hand on."""
    for parts in (parts for parts in (2, 3, 4, 8, 16) if 2 * parts <= length):
        share = -(-length // parts)
        for size in dict.fromkeys(share + -share % tile for tile in (1, 16, 32, 64)):
            yield Order(parts, chunk=size, wide="combining")
    for vector in () if is_in_blocks else (1, 2, 4, 8):
        for lanes in (lanes for lanes in _LANES if 32 <= lanes < length / vector):
            yield Order(lanes, vector, wide="combining")
            yield Order(lanes, vector, wide="lanes")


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


def fusions(root: Node) -> list[Node]:
    """Return the graph, and each distinct way to fuse its multiply-adds."""
    ways = ((True, True), (False, True), (True, False))
    return distinct([root, *(rewrites.fused(root, in_sums=a, elsewhere=b) for a, b in ways)])


def with_reciprocals(root: Node, rows: Rows | None) -> list[Node]:
    """Return the graph, and the same with each divisor that a row shares inverted once."""

    def is_shared(node: Node) -> bool:
        if not node.is_map("div") or rows is None:
            return False
        return not rows.varies(node.args[1]) if rows.axes else node.args[1].size == 1

    if all(arg.is_stored for arg in root.args):  # a lone division must be correctly rounded
        return [root]
    return distinct([root, rewrites.each(root, is_shared, rewrites.by_reciprocal)])


def spellings(sample: Sample, roots: Iterable[Node]) -> list[Node]:
    """Return each graph with each choice of division and of fusion."""
    divided = (one for root in roots for one in with_reciprocals(root, sample.rows))
    return distinct(one for root in divided for one in fusions(root))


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
    affordable = (root for root in spellings(sample, roots) if is_affordable(sample, root))
    best = min(affordable, key=sample.cost, default=best)
    sums = list(filter(rewrites.accumulates, walk([best])))
    if not (sums and all(node.numerics.order is None for node in sums) and sample.has_whole_rows):
        return best
    bases = distinct([best, rewrites.fused(best, elsewhere=False)])
    for order in orders_in(sample):
        for base in bases:
            if sample.cost(best) and order.turns(sums[0].length) <= 2048:
                best = min(best, rewrites.accumulated(base, order), key=sample.cost)
    return best
