"""The kernel leaves part of the output untouched."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic.nodes import Node, constant, step
from numtoolkit._engine.problem import Problem
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.arrays import same_value

_BEFORE = "@before"


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    seen = scene.actual[scene.failing]
    if not seen.size:
        return
    if scene.before is not None:
        earlier = scene.sample.gather(scene.before).astype(seen.dtype)
        if same_value(earlier[scene.failing], seen).all():
            before = scene.observed.but(name=_BEFORE)
            yield _holding(scene, before, "what the buffer held before", {_BEFORE: scene.before})
    if same_value(seen, seen[0]).all() and _looks_like_fill(scene, float(seen[0])):
        yield _holding(scene, constant(float(seen[0])), f"{float(seen[0]):.9g}", {})


def _looks_like_fill(scene: Scene, value: float) -> bool:
    """Buffers start as zero or a marker. One odd element, or NaN everywhere, could be anything."""
    size, failures = scene.summary.size, scene.summary.outside
    if abs(value) >= scene.output.largest or (math.isnan(value) and failures == size):
        return False
    if value == 0 or math.isnan(value):
        return failures > 1 or scene.pattern.last == size - 1
    return len(np.unique(scene.judged.reference[scene.failing])) > 1


def _holding(scene: Scene, fill: Node, words: str, inputs: dict[str, object]) -> Hypothesis:
    pattern = scene.pattern
    subject = f"{pattern.count:,} elements are" if pattern.count > 1 else "one element is"
    return Hypothesis(
        f"{subject} never written; the failing elements {pattern.words()}",
        step("where", step("equal", scene.observed, fill), fill, scene.formula),
        rarity=2.5,
        changes={"inputs": {**scene.problem.inputs, **inputs}},
        fingerprint=f"Every failing element holds {words}.",
    )


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    formula = problem.formula
    yield Hypothesis("an all-zero output", step("where", 1, 0, formula))


FAULT = Fault(
    "unwritten_output",
    "wrong",
    "Check the launch grid and the store's mask: round the number of blocks up.",
    _propose,
    _typical,
)
