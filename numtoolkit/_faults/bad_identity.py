"""The kernel starts or pads a reduction with the wrong value."""

import itertools
import math
from functools import partial

import numpy as np

from numtoolkit._floats.formats import FLOAT16, FLOAT32, FLOAT64
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, walk
from numtoolkit._graph.primitives import IDENTITY, JOINS, SELECTIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import reduction_words
from numtoolkit._hypotheses.paths import or_else
from numtoolkit._hypotheses.recovery import recover
from numtoolkit._hypotheses.terms import joined, terms_in
from numtoolkit._hypotheses.tiles import exp_sums, powers_of_two

_LOW_STARTS = (0.0, -1e4, -5e4, -65504.0, -1e5, -1e6, -1e9)
_UNDERFLOW = (-87.0, -104.0)  # exponents between which a float32 `exp` may or may not be zero
_PADDINGS = {"edge": "the edge's values", "reflect": "a mirror image", "wrap": "the other end"}


@fault(
    "wrong",
    "Start and pad each reduction with its identity (-inf for a maximum, 1 for a product), and "
    "mask the terms themselves, not only the loads.",
    leaves_blanks=True,
)
def bad_identity(sample: Sample) -> Proposals:
    for node in sample.reductions:
        yield from _usual_starts(sample, node)
        yield Family(7, _starts_read_off(sample, node))
        if sample.before is not None and node.shape == sample.root.shape:
            detail = f"{reduction_words([node])} starts at what the output held before"
            yield at([node], partial(joined, more=sample.before), detail, 2)
    if len(sample.reductions) == 1 and sample.reductions[0].shape == sample.root.shape:
        yield Family(8, _carried_over(sample))
    if sample.rows is None:
        for site in sample.sites(lambda n: n.kind == "reduce" and n.op in SELECTIONS):
            yield at(site, partial(joined, more=0), f"{site} starts at 0", 5)
    else:
        yield from (one for terms in terms_in(sample) for one in terms.padded_with_zeros())
    yield from (Family(4, _underflowing(sample, *found)) for found in exp_sums(sample.nodes))
    for site in sample.sites(_is_padded):
        for mode, words in _PADDINGS.items():
            yield at(site, partial(_padded_as, mode), f"the padding holds {words}", 6.5)
        yield at(site, partial(_padded_as, "constant"), "the padding holds 0", 5)


def _starting(
    sample: Sample, node: Node, value: float, prior: float, fitted: float = 0.0
) -> Proposals:
    verb = "starts at, or is padded with," if value == 0 else "starts at"
    detail = f"{reduction_words([node])} {verb} {value:.9g}"
    found = at([node], partial(joined, more=value), detail, prior, fitted=fitted)
    if sample.problem.gives_positions:
        # When no element beats the start, the index keeps its own first value.
        for index in (0, -1, node.length):
            yield found.also({sample.root: partial(or_else, other=index)})
    elif value != IDENTITY[node.op]:
        yield found


def _usual_starts(sample: Sample, node: Node) -> Proposals:
    priors = {0.0: 2, 1.0: 5, -1.0: 5}
    if node.op in SELECTIONS:
        sign = -1 if node.op == "max" else 1
        priors |= {sign * 10.0**power: 6 for power in (3, 4, 6, 9, 10, 20, 30)}
        for fmt in (FLOAT16, FLOAT32, FLOAT64):
            # C's FLT_MIN is the smallest positive number, not the lowest.
            priors |= {fmt.smallest_normal: 4, sign * fmt.largest: 4}
    for value, prior in priors.items():
        yield from _starting(sample, node, value, prior)


def _starts_read_off(sample: Sample, node: Node) -> Proposals:
    failures = np.count_nonzero(sample.failing.any(1))
    if node.op in SELECTIONS:
        has_several = len(np.unique(sample.judged.reference[sample.failing])) > 1
        if sample.variety == 1 and has_several and failures < Rows.of(node).count:
            seen = float(sample.actual[sample.failing][0])
            yield from _starting(sample, node, seen, 2, max(sample.format.precision, 5))
    elif node.op != "prod" and failures > 2:
        offset = float(np.median(recover(sample, node).excess))
        for digits in (1, 3, 6) if np.isfinite(offset) else ():
            yield from _starting(sample, node, float(f"{offset:.{digits}g}"), 2, 4 * digits + 8)


def _carried_over(sample: Sample) -> Proposals:
    """A block that takes several rows in turn may start each at the result of the last."""
    (node,), root = sample.reductions, sample.root
    flat = build.reshape(sample.observed, (root.size,))
    previous = build.reshape(build.pad(flat, 0, 1, -1), root.shape)

    def carrying(rows: int, result: Node) -> Node:
        follows = apply("mod", build.flat_positions(root.shape), rows)
        return apply("where", follows, apply(JOINS[node.op], result, previous), result)

    starts = f"{reduction_words([node])} starts at the result of the row before"
    for rows in (*powers_of_two(2, min(512, root.size)), root.size):
        detail = f"{starts}, and is reset only once in {rows:,} rows"
        fix = "Reset the running result for each row."
        yield at([root], partial(carrying, rows), detail, 8, fix=fix, origin=node.origin)


def _underflowing(sample: Sample, total: Node, weights: Node, scores: Node, top: Node) -> Proposals:
    """Few inputs have rows that are this low, so where they do, it is a likely cause."""
    factors = (number_in(arg) for node in walk([scores]) if node.is_map("mul") for arg in node.args)
    scales = {1.0, *(factor for factor in factors if factor and factor > 0)}
    lowest = sample.value(top).min(initial=math.inf)
    for start, scale, edge in itertools.product(_LOW_STARTS, scales, _UNDERFLOW):
        if lowest < (limit := start * scale + edge):
            detail = f"the running maximum starts at {start:g}, so lower rows underflow"
            zeros, nans = (partial(apply, "where", top < limit, fill) for fill in (0, math.nan))
            lost = Hypothesis(detail, {weights: zeros}, 4, total.origin)
            yield from (lost.also({total: composites.nonzero}), lost, lost.also({weights: nans}))


def _is_padded(node: Node) -> bool:
    return node.kind == "concatenate" and [number_in(arg) for arg in node.args].count(None) == 1


def _padded_as(mode: str, node: Node) -> Node:
    lengths = [arg.shape[node.axis] for arg in node.args]
    place = [number_in(arg) for arg in node.args].index(None)
    ends = sum(lengths[:place]), sum(lengths[place + 1 :])
    return composites.padded(node.args[place], node.axis, ends, mode)
