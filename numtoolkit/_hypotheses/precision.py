"""What the faults of precision share: which types, at which nodes, and errors of what size."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, Origin, apply, walk
from numtoolkit._graph.numerics import Order
from numtoolkit._graph.structure import is_held_by
from numtoolkit._hypotheses.hypothesis import Family, Hypothesis, Proposals, names_of
from numtoolkit._hypotheses.sample import Sample, steps_apart
from numtoolkit._hypotheses.variants import distinct, fusions, is_affordable

# More than its likeliest models': hundreds of replays can wait until the quick faults have failed.
SEARCH_BITS = 5
_MOST_REFINED = 3  # models
_EVEN = "The errors have the size that this gives them, and are spread as rounding errors are."


def stored_formats(problem: Problem) -> list[Format]:
    """Return the data's own floating-point types that are narrower than the working precision."""
    formats = [*(node.format for node in problem.nodes if not node.args), problem.store.format]
    return _narrower(problem, [f for f in (*formats, problem.storage) if f and f.has_infinity])


def narrow_formats(problem: Problem) -> list[Format]:
    """Return the types that a kernel might use by mistake, likeliest first."""
    formats = _narrower(problem, [*stored_formats(problem), FLOAT64, FLOAT32, FLOAT16, BFLOAT16])
    # Outside rows a type costs a model at each site, and bfloat16 kernels seldom use float16.
    is_unlikely = problem.rows is None and problem.storage is BFLOAT16
    return [fmt for fmt in formats if not (is_unlikely and fmt is FLOAT16)]


def _narrower(problem: Problem, formats: list[Format]) -> list[Format]:
    return [fmt for fmt in dict.fromkeys(formats) if fmt.precision < problem.working.precision]


def is_conversion(problem: Problem) -> bool:
    """Whether it only stores its input, perhaps scaled."""
    return problem.stands_alone and (not problem.computes or problem.last.op == "mul")


def could_lose(node: Node, fmt: Format) -> bool:
    """Whether it is an op, a tensor or a parameter that could lose bits in `fmt`."""
    if node.args or node.is_index:
        return node.rounds
    return not (node.numerics.format or is_held_by(node, fmt))


def held(root: Node, nodes: Iterable[Node], fmt: Format) -> Node:
    """Return the graph with `nodes`, and any like them, rounded to `fmt`."""
    keys = {node.key for node in nodes}
    return rewrites.each(root, lambda node: node.key in keys, lambda node: node.using(format=fmt))


def all_held(root: Node, fmt: Format) -> Node:
    return held(root, (node for node in walk([root]) if could_lose(node, fmt)), fmt)


def flushed(root: Node, fmt: Format) -> Node:
    """Return the graph with each op's subnormal results treated as zero."""
    least = fmt.smallest_normal
    return rewrites.each(root, lambda node: node.rounds, lambda node: apply("flush", node, least))


def only_origin(nodes: Iterable[Node]) -> Origin | None:
    """Return the step that made all the nodes, if there is one."""
    origins = {node.origin for node in nodes}
    return origins.pop() if len(origins) == 1 else None


def holds_anywhere(sample: Sample, condition: Node) -> bool:
    """Whether a condition in the frame of the sample's rows is true of any sampled element."""
    if (rows := sample.problem.frame).varies(condition) and not rows.varies(sample.root):
        condition = rows.reduce("max", condition)  # which folds a row too long to hold
    return bool(sample.exact(condition).any())


# The search for the very bits of a kernel in rows, of whose nodes any set may be narrow.


class Narrowing(NamedTuple):
    base: Node  # one way to write the graph
    fmt: Format
    order: Order | None = None  # if every sum is accumulated in `fmt`
    nodes: frozenset[Node] = frozenset()  # those of `base` that are rounded to it

    def candidates(self) -> list[Node]:
        """Return the nodes that could lose bits, and of any that are alike, only one."""
        nodes = distinct(node for node in walk([self.base]) if could_lose(node, self.fmt))
        return [node for node in nodes if not (self.order and rewrites.accumulates(node))]

    def at(self, nodes: Iterable[Node]) -> "Narrowing":
        return self._replace(nodes=frozenset(nodes))

    def written_as(self, base: Node) -> "Narrowing":
        other, keys = self._replace(base=base), {node.key for node in self.nodes}
        return other.at(node for node in other.candidates() if node.key in keys)

    def root(self) -> Node:
        root = held(self.base, self.nodes, self.fmt)
        return rewrites.accumulated(root, self.order, self.fmt) if self.order else root

    def words(self) -> str:
        """Return a clause such as "`exp(y)` is rounded to float16"."""
        among = self.candidates()
        inner = [node for node in among[:-1] if node.kind == "map"]
        if len(inner) > 2 and self.nodes.issuperset(inner):
            return f"every step is rounded to {self.fmt}"
        return f"{names_of([node for node in among if node in self.nodes])} rounded to {self.fmt}"


def _cost(sample: Sample, model: Narrowing) -> float:
    if model not in sample.cache:
        root = model.root()
        sample.cache[model] = sample.cost(root) if is_affordable(sample, root) else np.inf
    return float(sample.cache[model])


def ranked(sample: Sample, models: Iterable[Narrowing]) -> list[Narrowing]:
    """Return the models, the nearest first. None is tried after one that reproduces the sample."""
    costs = {}
    for model in models:
        costs[model] = _cost(sample, model)
        if sample.is_negligible(costs[model]):
            break
    return sorted(costs, key=costs.__getitem__)


def nearest(sample: Sample, models: Iterable[Narrowing]) -> tuple[Narrowing, Node]:
    """Return the best that the leading models become, and its graph, fused if that is nearer."""
    starts = ranked(sample, models)
    bases = dict.fromkeys(start.base for start in starts)

    def merit(model: Narrowing) -> tuple[float, int]:
        return _cost(sample, model), len(model.nodes)

    def refined(model: Narrowing) -> Narrowing:
        """Add or drop each narrow node in turn, and then change the form, while that helps."""
        best = model
        for node in model.candidates():
            best = min(best, best.at(best.nodes ^ {node}), key=merit)
        best = min([best, *map(best.written_as, bases)], key=merit)
        return model if best == model else refined(best)

    best = ranked(sample, map(refined, starts[:_MOST_REFINED]))[0]
    # A fused multiply-add is all but a product that stays wide, so fusion can be settled last.
    ways = filter(partial(is_affordable, sample), fusions(best.root()))
    return best, min(ways, key=sample.cost, default=best.base)


def in_each_type(
    sample: Sample, extremes: Callable[..., list[Node]], search: Callable[..., Proposals]
) -> Proposals:
    """Yield what `search(sample, fmt, rank)` finds in each type whose errors have the size seen.

    `extremes(sample, fmt)` gives the most and the least accurate models in a type.
    """
    for rank, fmt in enumerate(narrow_formats(sample.problem)):
        if sample.actual.size < 8 or errs_like(sample, *extremes(sample, fmt)):
            for one in search(sample, fmt, rank):
                yield one
                is_model = isinstance(one, Hypothesis) and not one.fingerprint
                if is_model and sample.is_negligible(sample.cost(one.edited(sample.root))):  # type: ignore[union-attr]
                    return
        elif might_err_like(sample, *extremes(sample, fmt)):
            yield Family(SEARCH_BITS, search(sample, fmt, rank), is_long_shot=True)


# Evidence by size, for kernels whose bits no model gives. A bound is far wider than real errors,
# so under one the output is compared with models. A variance needs only `Hypothesis.least_use`.


def by_size(hypothesis: Hypothesis, least_use: float) -> Hypothesis:
    """Return the same as a fingerprint, whose errors must use that share of its variance."""
    return hypothesis.but(fingerprint=_EVEN, least_use=least_use)


def _bits_lost(sample: Sample, output: np.ndarray) -> np.ndarray:
    """Return how many bits worse than healthy each element of an output is."""
    healthy = np.fmax(sample.resolution / spacing(sample.judged.reference, sample.format), 0.5)
    return np.log2(1 + steps_apart(output, sample.truth, sample.format) / healthy).astype(float)


def errs_like(sample: Sample, *roots: Node, margin: float = 2.5) -> bool:
    """Whether the output's errors are about as large as, or between, those of some models."""

    def profile(output: np.ndarray) -> list[float]:
        bits = _bits_lost(sample, output)
        usual = bits[sample.unbiased]
        return [usual.mean(), np.median(usual), np.quantile(bits, 0.98)]

    seen, *models = np.array([profile(sample.actual), *map(profile, map(sample.predict, roots))])
    low, high = np.min(models, 0), np.max(models, 0)
    is_as_common = low[0] / (1 + margin) <= seen[0] <= high[0] * (1 + margin)
    return bool(is_as_common and ((low - margin <= seen) & (seen <= high + margin)).all())


def might_err_like(sample: Sample, *roots: Node) -> bool:
    """Whether the errors' size, in at least a part, leaves a search among such models any hope."""
    if sample.actual.size < 8 or errs_like(sample, *roots, margin=8):
        return True
    seen = _bits_lost(sample, sample.actual)[sample.unbiased]
    sizes = [np.median(_bits_lost(sample, sample.predict(r))[sample.unbiased]) for r in roots]
    return bool(np.mean((seen > max(min(sizes) - 3, 2)) & (seen < max(sizes) + 1)) > 0.1)


def with_slack(node: Node, slack: float) -> Node:
    """Return the node, with that much further relative error allowed to it."""
    return Node("map", (node,), node.shape, "copy").using(slack=slack)


def loosened(sample: Sample, model: Node) -> Node:
    """Return the model with each total allowed twice the drift that it shows here.

    In order, a sum can stall, and then it leaves even a narrow accumulator's budget.
    """

    def change(total: Node) -> Node:
        ratio = sample.emulate(sample.problem.but(root=total)) / sample.exact(total)
        return with_slack(total, 2 * float(np.median(np.fmin(abs(ratio - 1), 1))))

    return rewrites.each(model, rewrites.accumulates, change)
