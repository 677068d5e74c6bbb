"""What the faults of precision share: which types, at which nodes, and errors of what size."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, Origin, apply, walk
from numtoolkit._graph.structure import is_held_by
from numtoolkit._hypotheses.sample import Sample, steps_apart
from numtoolkit._hypotheses.variants import distinct
from numtoolkit._hypotheses.words import as_written
from numtoolkit._wording import listing

Narrow = frozenset[Node]
EVEN_ERRORS = (
    "The errors have the size that this gives them, and are spread as rounding errors are."
)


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


def roundable(root: Node, fmt: Format) -> list[Node]:
    """Return the nodes that could lose bits in `fmt`, and of any that are alike, only one."""
    return distinct(node for node in walk([root]) if could_lose(node, fmt))


def held(root: Node, nodes: Iterable[Node], fmt: Format) -> Node:
    """Return the graph with `nodes`, and any like them, rounded to `fmt`."""
    keys = {node.key for node in nodes}
    return rewrites.each(root, lambda node: node.key in keys, lambda node: node.using(format=fmt))


def all_held(root: Node, fmt: Format) -> Node:
    return held(root, roundable(root, fmt), fmt)


def flushed(root: Node, fmt: Format) -> Node:
    """Return the graph with each op's subnormal results treated as zero."""
    least = fmt.smallest_normal
    return rewrites.each(root, lambda node: node.rounds, lambda node: apply("flush", node, least))


def with_slack(node: Node, slack: float) -> Node:
    """Return the node, with that much further relative error allowed to it."""
    return Node("map", (node,), node.shape, "copy").using(slack=slack)


def refine(cost: Callable[[Narrow], float], start: Iterable[Node], among: Sequence[Node]) -> Narrow:
    """Return the narrow nodes after adding or dropping one at a time, while that helps."""
    best = frozenset(start)
    while True:
        neighbours = [best, *(best ^ {node} for node in among)]
        if (better := min(neighbours, key=lambda nodes: (cost(nodes), len(nodes)))) == best:
            return best
        best = better


def rounded_words(narrow: Narrow, among: Sequence[Node], fmt: Format) -> str:
    """Return a clause such as "`exp(y)` is rounded to float16"."""
    inner = [node for node in among[:-1] if node.kind == "map"]
    if len(inner) > 2 and narrow.issuperset(inner):
        return f"every step is rounded to {fmt}"
    names = [as_written(node) for node in among if node in narrow]
    return f"{listing(names)} {'is' if len(names) == 1 else 'are'} rounded to {fmt}"


def only_origin(nodes: Iterable[Node]) -> Origin | None:
    """Return the step that made all the nodes, if there is one."""
    origins = {node.origin for node in nodes}
    return origins.pop() if len(origins) == 1 else None


def holds_anywhere(sample: Sample, condition: Node) -> bool:
    """Whether a condition in the frame of the sample's rows is true of any sampled element."""
    assert sample.rows is not None
    if sample.rows.varies(condition) and not sample.rows.varies(sample.root):
        condition = sample.rows.reduce("max", condition)  # which folds a row too long to hold
    return bool(sample.exact(condition).any())


# Evidence by size, for kernels whose bits no model gives. A bound is far wider than real errors,
# so under one the output is compared with models. A variance needs only `Hypothesis.least_use`.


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


def might_err_like(sample: Sample, *roots: Node, margin: float) -> bool:
    """Whether the errors' size, in at least a part, leaves a search among such models any hope."""
    if sample.actual.size < 8 or errs_like(sample, *roots, margin=margin):
        return True
    seen = _bits_lost(sample, sample.actual)[sample.unbiased]
    sizes = [np.median(_bits_lost(sample, sample.predict(r))[sample.unbiased]) for r in roots]
    return bool(np.mean((seen > max(min(sizes) - 3, 2)) & (seen < max(sizes) + 1)) > 0.1)


def loosened(sample: Sample, model: Node) -> Node:
    """Return the model with each total allowed twice the drift that it shows here.

    In order, a sum can stall, and then it leaves even a narrow accumulator's budget.
    """

    def change(total: Node) -> Node:
        ratio = sample.emulate(sample.problem.but(root=total)) / sample.exact(total)
        return with_slack(total, 2 * float(np.median(np.fmin(abs(ratio - 1), 1))))

    return rewrites.each(model, rewrites.accumulates, change)
