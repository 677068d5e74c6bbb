"""The kernel adds so long a sequence in order that small terms are lost."""

from collections.abc import Iterator

from numtoolkit._arithmetic import rewrites
from numtoolkit._arithmetic.order import SERIAL, Order
from numtoolkit._faults import styles
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.recovery import loosened, sums_of
from numtoolkit._faults.scene import Scene
from numtoolkit._faults.words import reduction_words

_SHORTEST = 16  # additions in a row below which the budget already covers the worst case


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    totals = sums_of(scene)
    if not totals or (scene.failing & scene.judge("worst").outside).any():
        return
    what = f"{reduction_words(totals)} {'adds' if len(totals) == 1 else 'add'}"
    strided = [Order(2**power) for power in range(1, 11)]
    blocked = [Order(block=2**power, combine="serial") for power in range(6, 15)]
    for order in (SERIAL, *strided, *blocked):
        turns = order.turns(scene.length)
        for base in styles.fusions(scene.formula) if _SHORTEST <= turns <= scene.length else ():
            formula = rewrites.accumulated(base, order)
            if styles.is_affordable(scene, formula):
                where = "" if order == SERIAL else f" ({order})"
                detail = f"{what} {turns:,} terms one after another in {scene.working}{where}"
                yield Hypothesis(detail, formula, rarity=2 if order == SERIAL else 7)
                if scene.is_reproduced_by(formula):
                    return
    yield from _in_unknown_order(scene, what)


def _in_unknown_order(scene: Scene, what: str) -> Iterator[Hypothesis]:
    serial = rewrites.accumulated(scene.formula, SERIAL)
    if not (styles.is_affordable(scene, serial) and scene.errs_like(serial)):
        return
    yield Hypothesis(
        f"{what} long runs of terms one after another in {scene.working}, as atomics do",
        loosened(scene, serial),
        rarity=4,
        fingerprint="The errors are as large as adding in order makes them on these inputs, "
        "though the order is not the stored one.",
    )


FAULT = Fault(
    "serial_sum",
    "imprecise",
    "Sum in blocks or a tree, or use a wider or compensated accumulator.",
    _propose,
)
