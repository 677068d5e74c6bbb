"""The kernel adds so long a sequence in order that small terms are lost."""

from collections.abc import Iterator

from numtoolkit._graph import rewrites
from numtoolkit._graph.numerics import SERIAL, Order
from numtoolkit._hypotheses import healthy_variants
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.recovery import loosened, sums_of
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis

_SHORTEST = 16  # additions in a row below which the budget already covers the worst case


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    totals = sums_of(sampled)
    if not totals or (sampled.failing & sampled.judge("worst").outside).any():
        return
    what = f"{reduction_words(totals)} {'adds' if len(totals) == 1 else 'add'}"
    strided = [Order(2**power) for power in range(1, 11)]
    blocked = [Order(block=2**power, combine="serial") for power in range(6, 15)]
    for order in (SERIAL, *strided, *blocked):
        turns = order.turns(sampled.length)
        for base in (
            healthy_variants.fusions(sampled.formula)
            if _SHORTEST <= turns <= sampled.length
            else ()
        ):
            formula = rewrites.accumulated(base, order)
            if healthy_variants.is_affordable(sampled, formula):
                where = "" if order == SERIAL else f" ({order})"
                detail = f"{what} {turns:,} terms one after another in {sampled.working}{where}"
                yield Hypothesis(detail, formula, rarity=2 if order == SERIAL else 7)
                if sampled.is_reproduced_by(formula):
                    return
    yield from _in_unknown_order(sampled, what)


def _in_unknown_order(sampled: SampledProblem, what: str) -> Iterator[Hypothesis]:
    serial = rewrites.accumulated(sampled.formula, SERIAL)
    if not (healthy_variants.is_affordable(sampled, serial) and sampled.errs_like(serial)):
        return
    yield Hypothesis(
        f"{what} long runs of terms one after another in {sampled.working}, as atomics do",
        loosened(sampled, serial),
        rarity=4,
        fingerprint="The errors are as large as adding in order makes them on these inputs, "
        "though the order is not the stored one.",
    )


FAULT = Fault(
    "serial_sum",
    "imprecise",
    "Sum in blocks or a tree, or use a wider or compensated accumulator.",
    replays=_replays,
)
