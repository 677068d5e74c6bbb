"""A step overflows although the result fits."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from numtoolkit._floats.formats import FLOAT16, FORMATS, Format
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, apply, number, walk
from numtoolkit._graph.numerics import SERIAL, TREE
from numtoolkit._graph.patterns import Pattern, op
from numtoolkit._graph.structure import clamped, subtracted_max
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.precision import all_held, flushed, held, holds_anywhere, narrow_formats
from numtoolkit._hypotheses.sample import alone_and_together
from numtoolkit._hypotheses.variants import distinct, in_orders, with_reciprocals

_NEAR_THE_TOP = 64  # a result within this factor of overflow may have had a step beyond it
_MOST_TRIED_SINGLY = 8
_EXP_OF_A_DIFFERENCE = op("exp", (Pattern("x") - Pattern("y")).named("difference"))


@fault(
    "wrong",
    "Compute that step in a type with more range, or scale by the largest magnitude first.",
    leaves_blanks=True,
    is_in_the_formula=True,
)
def intermediate_overflow(sample: Sample) -> Proposals:
    if sample.working.is_integer:
        yield from _wrapped_totals(sample)
        return
    wrecked = ~np.isfinite(sample.actual) | (sample.actual == 0)
    # An overflow leaves infinity, NaN or zero, unless something is added afterwards.
    prior = 2 if wrecked[sample.failing].all() else 10
    for fmt in (sample.working, *narrow_formats(sample.problem)):
        yield Family(1, _exponentials(sample, fmt))
        yield Family(min(prior, 6.3), _steps(sample, fmt, prior))
    yield from _in_another_order(sample)


def _wrapped_totals(sample: Sample) -> Proposals:
    for total in filter(rewrites.accumulates, sample.nodes):
        for fmt in (fmt for fmt in FORMATS.values() if fmt.is_integer and 7 <= fmt.precision <= 32):
            detail = f"{as_written(total)} wraps around in {fmt}"
            yield at([total], partial(build.cast, fmt=fmt), detail, 2)


def _exponentials(sample: Sample, fmt: Format) -> Proposals:
    """Yield the ways to take exp(x - y) in which exp(x) is computed."""
    found = dict(_EXP_OF_A_DIFFERENCE.find(sample.nodes))
    limit = math.log(fmt.largest)
    large = [node for node in found if (sample.value(found[node]["x"]) > limit).any()]

    def as_a_ratio(node: Node) -> Node:
        parts = _EXP_OF_A_DIFFERENCE.match(node) or {}
        return apply("div", *(apply("exp", parts[name]).using(format=fmt) for name in "xy"))

    is_shifted = {node: subtracted_max(found[node]["difference"]) for node in found}
    for site in sample.sites(lambda node: node in large and not is_shifted[node]):
        detail = f"{site} is taken as a ratio of two exps, which overflow {fmt}"
        yield at(site, as_a_ratio, detail, 2)  # likely, on the few inputs that are so large
    # In rows, models are quick enough to try for an underflow too.
    shifted = [node for node in (found if sample.rows else large) if is_shifted[node]]
    if not shifted:
        return
    tops = {is_shifted[node] for node in shifted}
    root = rewrites.each(sample.root, tops.__contains__, lambda _: number(0))
    exps = [node for node in walk([root]) if node.is_map("exp")]
    models = [held(root, exps, fmt), all_held(root, fmt)]
    if fmt is sample.working:
        models.insert(1, flushed(models[0], fmt))
    detail = f"no maximum is subtracted before exp, whose values then leave {fmt}'s range"
    prior, fix = 1 if fmt is sample.working else 7, "Subtract each row's maximum before exp."
    # The reciprocal of a subnormal sum overflows, where a division by it does not.
    for model in with_reciprocals(sample, models):
        yield at([sample.root], model, detail, prior, origin=shifted[0].origin, fix=fix)


def _steps(sample: Sample, fmt: Format, prior: float) -> Proposals:
    def saturated(node: Node) -> Node:
        return clamped(node, fmt.lowest, fmt.largest).using(format=fmt)

    seen: set[int] = set()
    for form in (sample.root, *(form.root for form in sample.forms if sample.rows)):
        ops = distinct(n for n in walk([form]) if n.rounds and n.key not in seen)
        seen.update(node.key for node in ops)
        large = [node for node in ops if _can_overflow(sample, node, fmt)]
        is_own = form is sample.root
        words = "" if is_own else f", in the form {as_written(form)}"
        for rank, site in enumerate(alone_and_together(large, _MOST_TRIED_SINGLY)):
            detail = f"{site} overflows {fmt}{words}"
            for root in _overflowing(sample, form, site, fmt):
                bits = prior + (0 if is_own else 0.5) + rank / 100
                yield at([sample.root], root, detail, bits, origin=site[0].origin)
            if is_own:
                detail = f"{detail}, and stops at its largest value"
                yield at(site, saturated, detail, 6.3 + rank / 100)


def _can_overflow(sample: Sample, node: Node, fmt: Format) -> bool:
    if sample.rows is None:
        return sample.computes(node) and sample.overflows(node, fmt)
    if node.op == "sum":  # a running total can overflow where the whole one does not
        node = node.but(args=(apply("abs", node.args[0]),))
    elif node.op == "prod":
        node = node.but(args=(apply("maximum", apply("abs", node.args[0]), 1),))
    return holds_anywhere(sample, apply("abs", node) > fmt.largest)


def _overflowing(sample: Sample, form: Node, site: Sequence[Node], fmt: Format) -> Iterator[Node]:
    def infinite(node: Node) -> Node:
        return apply("where", apply("abs", node) > fmt.largest, node * math.inf, node)

    yield (alone := held(form, site, fmt))
    if sample.rows is not None:
        yield (everything := all_held(form, fmt))
        for root in (alone, everything):
            yield from in_orders(sample, root, (TREE, SERIAL), fmt)
    if fmt is not sample.working:  # whatever else the kernel rounds, it has this range
        yield rewrites.each(form, site.__contains__, infinite)


def _in_another_order(sample: Sample) -> Proposals:
    """The step may be one that the reference does not have, such as a sum before it is scaled."""
    if sample.problem.storage is not FLOAT16 or not np.isinf(sample.actual[sample.failing]).all():
        return
    root, output = sample.root, sample.observed
    least = max(FLOAT16.largest / _NEAR_THE_TOP, float(np.median(abs(sample.all_true))))
    is_infinite = apply("same", output * apply("sign", root), math.inf)
    model = apply("where", is_infinite * (apply("abs", root) > least), output, root)
    detail = "a value overflows float16 before a later step brings it into range"
    seen = "Each failing element is infinite, with the sign of a large true value."
    yield Hypothesis(detail, {root: model}, 9.2, fingerprint=seen)
