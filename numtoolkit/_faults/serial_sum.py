"""The kernel adds so long a sequence in order that small terms are lost."""

from functools import partial

from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import SERIAL, Order
from numtoolkit._hypotheses import Family, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import reduction_words
from numtoolkit._hypotheses.precision import errs_like, loosened, only_origin
from numtoolkit._hypotheses.recovery import sums_of
from numtoolkit._hypotheses.variants import fusions, in_orders

_SHORTEST = 16  # additions in a row below which the budget already covers the worst case
_AS_LARGE = (
    "The errors are as large as adding in order makes them on these inputs, though the order is "
    "not the stored one."
)
_IN_PARTS = (
    *(Order(2**power) for power in range(1, 11)),
    *(Order(block=2**power, combine="serial") for power in range(6, 15)),
)


@fault("imprecise", "Sum in blocks or a tree, or use a wider or compensated accumulator.")
def serial_sum(sample: Sample) -> Proposals:
    if totals := sums_of(sample):
        yield Family(2, _in_order(sample, totals))


def _in_order(sample: Sample, totals: list[Node]) -> Proposals:
    is_bounded = sample.problem.is_bounded
    if (sample.failing & sample.judge("worst").outside).any() if is_bounded else sample.is_gross:
        return
    what = f"{reduction_words(totals)} {'adds' if len(totals) == 1 else 'add'}"
    model = partial(at, [sample.root], origin=only_origin(totals))

    def replays(order: Order, prior: float) -> Proposals:
        count, where = order.turns(totals[0].length), "" if order == SERIAL else f" ({order})"
        detail = f"{what} {count:,} terms one after another in {sample.working}{where}"
        for base in fusions(sample.root) if _SHORTEST <= count <= totals[0].length else ():
            yield from (model(root, detail, prior) for root in in_orders(sample, base, [order]))

    def by_size() -> Proposals:
        detail = f"{what} long runs of terms one after another in {sample.working}, as atomics do"
        for serial in in_orders(sample, sample.root, [SERIAL]):
            if errs_like(sample, serial):
                yield model(loosened(sample, serial), detail, 4, fingerprint=_AS_LARGE)

    yield from replays(SERIAL, 2)
    yield Family(6, by_size())
    yield from (Family(7, replays(order, 7), is_long_shot=not is_bounded) for order in _IN_PARTS)
