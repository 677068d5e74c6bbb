"""The harmless ways in which kernels differ, which a replay must match: order, fusion, division."""

from collections.abc import Iterator

from numtoolkit._graph import rewrites
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.order import SERIAL, TREE, Combine, Order
from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._hypotheses.sampled_problem import SampledProblem

_LANES = (256, 32, 64, 128, 512, 1024, 16, 8, 4, 2)  # commonest first
_LONGEST_PYTHON_LOOP = 8192
_LONGEST_ROW_IN_MEMORY = 1 << 23


def common_orders(sampled: SampledProblem) -> list[Order]:
    strided = [Order(lanes) for lanes in _LANES if lanes < sampled.length]
    if not sampled.rows.has_whole_rows:  # each costs a pass over the row
        return [*strided[:1], SERIAL]
    if sampled.problem.adds_in_blocks:
        return [*(Order(chunk=k) for k in (16, 8, 32, 64, 128, 4) if k < sampled.length), SERIAL]
    return [*strided[:1], SERIAL, TREE, *strided[1:], Order(0, combine="adjacent")]


def rarer_orders(sampled: SampledProblem) -> Iterator[Order]:
    if sampled.problem.adds_in_blocks:
        yield from (Order(lanes) for lanes in (2, 4, 8, 16, 32) if lanes < sampled.length)
        return
    combines: tuple[Combine, ...] = ("halving", "adjacent", "serial")
    for vector in (1, 2, 4, 8):
        for lanes in (lanes for lanes in _LANES if (lanes * vector) // 2 < sampled.length):
            yield from (Order(lanes, vector, combine=how) for how in combines)
            for warp in (warp for warp in (32, 64) if warp < lanes):
                yield from (Order(lanes, vector, warp=warp, across=how) for how in combines[::2])
                yield Order(lanes, vector, warp=warp, combine="adjacent", across="serial")
    blocks = {2**power for power in range(2, 13)} | {
        -(-sampled.length // lanes) for lanes in _LANES
    }
    for block in sorted(block for block in blocks if 1 < block < sampled.length):
        yield from (Order(block=block, combine=how) for how in combines)
        yield Order(chunk=block)


def partly_narrow_orders(sampled: SampledProblem) -> Iterator[Order]:
    """For a narrow type in the threads' registers alone, or only in what they hand on."""
    for parts in (parts for parts in (2, 3, 4, 8, 16) if 2 * parts <= sampled.length):
        share = -(-sampled.length // parts)
        for size in dict.fromkeys(share + -share % tile for tile in (1, 16, 32, 64)):
            yield Order(parts, chunk=size, wide="combining")
    for vector in () if sampled.problem.adds_in_blocks else (1, 2, 4, 8):
        for lanes in (lanes for lanes in _LANES if 32 <= lanes < sampled.length / vector):
            yield Order(lanes, vector, wide="combining")
            yield Order(lanes, vector, wide="lanes")


def is_affordable(sampled: SampledProblem, formula: FormulaNode) -> bool:
    """Whether every sum is either short, or of a kind that NumPy can loop over by itself."""

    def is_quick(node: FormulaNode) -> bool:
        if node.order is None:
            return True
        if not node.order.streams and sampled.length > _LONGEST_ROW_IN_MEMORY:
            return False
        lanes = node.order.layout(sampled.length)[0] if node.order.combine == "serial" else 0
        if node.order.turns(sampled.length) + lanes <= _LONGEST_PYTHON_LOOP:
            return True
        term = node.args[0]
        while term.op in ("abs", "neg") and not term.held_in:
            term = term.args[0]
        held = term.held_in or sampled.inputs.get(term, sampled.working)
        is_native = node.op != "dot" and node.order.chunk == 1 and lanes <= _LONGEST_PYTHON_LOOP
        return is_native and (node.accumulator or sampled.working).holds(held)

    return all(map(is_quick, formula.nodes))


def fusions(formula: FormulaNode) -> list[FormulaNode]:
    """The formula, and each distinct way to fuse its multiply-adds."""
    ways = ((True, True), (False, True), (True, False))
    fused = (rewrites.fused(formula, in_sums=sums, elsewhere=rest) for sums, rest in ways)
    return list(dict.fromkeys([formula, *fused]))


def with_reciprocals(formula: FormulaNode) -> list[FormulaNode]:
    """The formula, and with each row's divisor inverted once."""
    inverted = rewrites.by_reciprocal(formula, lambda node: not node.args[1].varies)
    return [formula] if formula.stands_alone else list(dict.fromkeys([formula, inverted]))


def closest(sampled: SampledProblem, *formulas: FormulaNode) -> FormulaNode:
    """The best match among the harmless variations of `formulas`. Stated orders are kept."""
    best = formulas[0]
    if sampled.cost(best) == 0:
        return best
    variants = [s for f in formulas for r in with_reciprocals(f) for s in fusions(r)]
    best = min(
        (variant for variant in variants if is_affordable(sampled, variant)), key=sampled.cost
    )
    is_open = [node.order is None for node in best.find(*ACCUMULATIONS)]
    if not (is_open and all(is_open) and sampled.rows.has_whole_rows):
        return best
    bases = dict.fromkeys([best, rewrites.fused(best, elsewhere=False)])
    for order in common_orders(sampled):
        for ordered in (rewrites.accumulated(base, order) for base in bases):
            if sampled.cost(best) and order.turns(sampled.length) <= 2048:
                best = min(best, ordered, key=sampled.cost)
    return best
