"""The kernel uses a form of the op that cancels or underflows."""

from functools import partial

import numpy as np

import numtoolkit._hypotheses.precision as precision
from numtoolkit._graph.nodes import apply
from numtoolkit._graph.numerics import SERIAL, TREE
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.forms import Form
from numtoolkit._hypotheses.variants import closest, in_orders

_LEAST_USE = 0.02  # the budget of a sum is a generous one


@fault(
    "imprecise",
    "Scale the values by their largest magnitude first, or compute in a type with more range.",
    is_in_the_formula=True,
)
def unstable_formula(sample: Sample) -> Proposals:
    if sample.rows is not None and np.isfinite(sample.actual).all():
        yield Family(2, _underflows(sample))
    yield from (Family(3, _in_form(sample, form)) for form in sample.forms if form.fix)


def _in_form(sample: Sample, form: Form) -> Proposals:
    root, words = form.root, form.description
    model = partial(at, [sample.root], fix=form.fix, origin=form.origin)
    seen = "The errors are as large as that form makes them on these inputs."
    if not sample.problem.is_bounded:
        yield model(root, words, 3, fingerprint=seen, least_use=_LEAST_USE)
    if sample.rows is None:  # where no model has the working precision's roundings
        return
    orders = [root, *in_orders(sample, root, (TREE, SERIAL))]
    if precision.might_err_like(sample, *orders):
        yield model(closest(sample, root), words, 3)
    yield model(precision.flushed(root, sample.working), words, 3)
    # The last op, or every op, may be a kernel of its own that reads stored results.
    for fmt in precision.stored_formats(sample.problem):
        operands = [arg for arg in root.args if precision.could_lose(arg, fmt)]
        yield model(precision.held(root, operands, fmt), f"{words} in {fmt}", 7)
        yield model(precision.all_held(root, fmt), f"{words} in {fmt}", 7)
    if precision.errs_like(sample, *orders):
        yield model(root, words, 3, fingerprint=seen)


def _underflows(sample: Sample) -> Proposals:
    """The reference itself can lose everything to underflow, as squares of tiny values do."""
    for node in (node for node in sample.nodes if node.op in ("square", "mul", "prod")):
        size = apply("abs", node)
        is_subnormal = (size > 0) * (size < sample.working.smallest_normal)
        if node.op == "prod" or precision.holds_anywhere(sample, is_subnormal):
            detail = f"{as_written(node)} underflows in {sample.working}"
            orders = (None, SERIAL, TREE) if node.op == "prod" else (None,)
            for root in in_orders(sample, sample.root, orders):
                yield Hypothesis(detail, {sample.root: root}, 2, node.origin)
