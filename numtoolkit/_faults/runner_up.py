"""The kernel selects a value that is not the extreme."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic.nodes import COUNT, POSITION, Node, step
from numtoolkit._arithmetic.steps import IDENTITY
from numtoolkit._engine.problem import Problem
from numtoolkit._faults import masks
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene, lone_selection
from numtoolkit._faults.words import ordinal, reduction_words


def _second(formula: Node, extreme: Node) -> Node:
    return formula.substitute({extreme: masks.without(extreme, masks.is_extreme(extreme))})


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    extreme = lone_selection(scene.formula)
    if extreme is None or not scene.failing.any():
        return
    key, observed = extreme.args[0], scene.observed
    yield Hypothesis(_words(scene, extreme, rank=2), _second(scene.formula, extreme), rarity=2)
    opposite = extreme.but(step="min" if extreme.step == "max" else "max")
    yield Hypothesis(
        f"the comparison is the wrong way round, and finds {reduction_words([opposite])}",
        scene.formula.substitute({extreme: opposite}),
        rarity=2.5,
        fix="Turn the comparison round, and its start value with it.",
    )
    if any(node.rounds for node in scene.formula.nodes):
        return
    by_index = scene.problem.returns_indices
    is_picked = step("equal", POSITION if by_index else key, observed)
    picked = extreme.but(args=(step("where", is_picked, key, IDENTITY[extreme.step]),))
    beats = step("less", *((picked, key) if extreme.step == "max" else (key, picked)))
    row = int(np.argmax(scene.failing.any(1)))
    rank = int(scene.exact(step("sum", beats))[row, 0]) + 1
    in_row = step("minimum", step("less", -1, observed), step("less", observed, COUNT))
    if 1 < rank <= scene.length:
        yield Hypothesis(
            _words(scene, extreme, rank),
            step("where", in_row, observed, scene.formula) if by_index else picked,
            rarity=3,
            fingerprint="Every output is an element of its row, but not always the extreme.",
        )


def _words(scene: Scene, extreme: Node, rank: int) -> str:
    row = int(np.argmax(scene.failing.any(1)))
    position = scene.exact(masks.first_position(masks.is_extreme(extreme)))[row, 0]
    most = "largest" if extreme.step == "max" else "smallest"
    words = f"the kernel returned the {ordinal(rank)} {most} value"
    if not np.isfinite(position):
        return words
    index = tuple(int(i) for i in scene.sample.index_of(row, int(position)))
    example = f" in one of {scene.summary.outside:,} wrong rows" * (scene.summary.outside > 1)
    return f"{words}{example}; the {most}, {scene.exact(extreme)[row, 0]:.9g}, is at index {index}"


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    if extreme := lone_selection(problem.formula):
        yield Hypothesis("the runner-up in place of the extreme", _second(problem.formula, extreme))


FAULT = Fault(
    "runner_up",
    "wrong",
    "Check how partial results are combined: a missing barrier or a skipped partial loses the "
    "extreme. Test selections for exact equality.",
    _propose,
    _typical,
    quotes_values=True,
    is_about_places=True,
)
