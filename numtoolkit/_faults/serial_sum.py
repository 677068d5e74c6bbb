"""The kernel adds so long a sequence in order that small terms are lost."""

from collections.abc import Iterator
from functools import partial

from numtoolkit._graph import rewrites
from numtoolkit._graph.numerics import SERIAL, Order
from numtoolkit._hypotheses import precision, variants
from numtoolkit._hypotheses.hypothesis import Family, Fault, Hypothesis, Proposal, instead
from numtoolkit._hypotheses.recovery import sums_of
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.words import reduction_words

_SHORTEST = 16  # additions in a row below which the budget already covers the worst case
_IN_PARTS = (
    *(Order(2**power) for power in range(1, 11)),
    *(Order(block=2**power, combine="serial") for power in range(6, 15)),
)


def _propose(sample: Sample) -> Iterator[Proposal]:
    if sums_of(sample):
        yield Family(2, partial(_in_order, sample))


def _in_order(sample: Sample) -> Iterator[Proposal]:
    totals, is_bounded = sums_of(sample), sample.problem.is_bounded
    if (sample.failing & sample.judge("worst").outside).any() if is_bounded else sample.is_gross:
        return
    what = f"{reduction_words(totals)} {'adds' if len(totals) == 1 else 'add'}"
    model = partial(instead, sample.root, origin=precision.only_origin(totals))

    def replays(order: Order, prior: float) -> Iterator[Hypothesis]:
        count, where = order.turns(totals[0].length), "" if order == SERIAL else f" ({order})"
        detail = f"{what} {count:,} terms one after another in {sample.working}{where}"
        for base in variants.fusions(sample.root) if _SHORTEST <= count <= totals[0].length else ():
            if variants.is_affordable(sample, root := rewrites.accumulated(base, order)):
                yield model(root, detail, prior)

    def by_size() -> Iterator[Hypothesis]:
        serial = rewrites.accumulated(sample.root, SERIAL)
        if variants.is_affordable(sample, serial) and precision.errs_like(sample, serial):
            yield model(
                precision.loosened(sample, serial),
                f"{what} long runs of terms one after another in {sample.working}, as atomics do",
                4,
                fingerprint="The errors are as large as adding in order makes them on these "
                "inputs, though the order is not the stored one.",
            )

    yield from replays(SERIAL, 2)
    yield Family(6, by_size)
    for order in _IN_PARTS:
        yield Family(7, partial(replays, order, 7), is_long_shot=not is_bounded)


FAULT = Fault(
    "serial_sum",
    "imprecise",
    "Sum in blocks or a tree, or use a wider or compensated accumulator.",
    _propose,
)
