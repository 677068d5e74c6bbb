"""The kernel uses a form of the op that cancels or underflows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import apply
from numtoolkit._graph.numerics import SERIAL, TREE
from numtoolkit._hypotheses import precision, variants
from numtoolkit._hypotheses.forms import Form
from numtoolkit._hypotheses.hypothesis import Family, Fault, Hypothesis, Proposal, instead
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.words import as_written

_LEAST_USE = 0.02  # the budget of a sum is a generous one


def _propose(sample: Sample) -> Iterator[Proposal]:
    if sample.rows is not None and np.isfinite(sample.actual).all():
        yield Family(2, partial(_underflows, sample))
    for form in sample.forms:
        if form.fix is not None:
            yield Family(3, partial(_in_form, sample, form))


def _in_form(sample: Sample, form: Form) -> Iterator[Hypothesis]:
    root, words = form.root, form.description
    model = partial(instead, sample.root, fix=form.fix, origin=form.origin)
    by_size = partial(
        model, fingerprint="The errors are as large as that form makes them on these inputs."
    )
    if not sample.problem.is_bounded:
        yield by_size(root, words, 3, least_use=_LEAST_USE)
    if sample.rows is None:  # where no model has the working precision's roundings
        return
    yield model(variants.closest(sample, root), words, 3)
    yield model(precision.flushed(root, sample.working), words, 3)
    # The last op, or every op, may be a kernel of its own that reads stored results.
    for fmt in precision.stored_formats(sample.problem):
        operands = [arg for arg in root.args if precision.could_lose(arg, fmt)]
        yield model(precision.held(root, operands, fmt), f"{words} in {fmt}", 7)
        yield model(precision.all_held(root, fmt), f"{words} in {fmt}", 7)
    ordered = (rewrites.accumulated(root, order) for order in (TREE, SERIAL))
    affordable = (one for one in ordered if variants.is_affordable(sample, one))
    if precision.errs_like(sample, root, *affordable):
        yield by_size(root, words, 3)


def _underflows(sample: Sample) -> Iterator[Hypothesis]:
    """The reference itself can lose everything to underflow, as squares of tiny values do."""
    for node in (node for node in sample.nodes if node.op in ("square", "mul", "prod")):
        size = apply("abs", node)
        is_subnormal = (size > 0) * (size < sample.working.smallest_normal)
        if node.op == "prod" or precision.holds_anywhere(sample, is_subnormal):
            for order in (None, SERIAL, TREE) if node.op == "prod" else (None,):
                if variants.is_affordable(sample, root := rewrites.accumulated(sample.root, order)):
                    detail = f"{as_written(node)} underflows in {sample.working}"
                    yield instead(sample.root, root, detail, 2, origin=node.origin)


FAULT = Fault(
    "unstable_formula",
    "imprecise",
    "Scale the values by their largest magnitude first, or compute in a type with more range.",
    _propose,
    is_in_the_formula=True,
)
