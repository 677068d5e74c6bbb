"""The kernel leaves part of the output untouched."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._arithmetic.nodes import Node, constant, step
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Strided, row_major_strides
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.arrays import same_value

_SMALLEST_TILE = 8


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    seen = scene.actual[scene.failing]
    if not seen.size:
        return
    earlier = {"what the buffer held before": scene.before}
    for node in scene.inputs:
        earlier[f"the input {node.name}, as when working in place"] = scene.problem.inputs[
            node.name
        ]
    for words, source in earlier.items():
        if source is not None and source.shape == scene.problem.output_shape:
            held = scene.sample.gather(source).astype(seen.dtype)[scene.failing]
            if same_value(held, seen).all() and (source is scene.before or len(seen) >= 8):
                yield _holding(scene, words, *scene.with_input("before", source))
    if not same_value(seen, seen[0]).all():
        yield from _stale_tail(scene, seen)
    elif _looks_like_fill(scene, float(seen[0])) and not _follows_values(scene):
        filled = _holding(scene, f"{float(seen[0]):.9g}", constant(float(seen[0])), {})
        # A kernel that writes nothing at all seldom finds a marker waiting.
        is_doubtful = seen[0] != 0 and scene.summary.outside == scene.summary.size
        yield replace(filled, rarity=filled.rarity + 2 * is_doubtful)


def _stale_tail(scene: Scene, seen: np.ndarray) -> Iterator[Hypothesis]:
    """Old memory is unknown, but is unrelated to the truth, and starts where a tile ends."""
    truth = scene.judged.reference[scene.failing]
    ranks = [np.argsort(np.argsort(values)) for values in (seen, truth)]
    if (
        scene.failing.all()
        or len(seen) < 16
        or np.min(np.corrcoef(ranks)) > 3 / math.sqrt(len(seen))
    ):
        return
    shape, pattern = scene.problem.output_shape, scene.pattern
    address, changes = scene.with_input("address", Strided(None, shape, row_major_strides(shape)))
    size, width = scene.summary.size, pattern.shape[-1]
    for period, start in ((width, pattern.first % width), (size, pattern.first)):
        is_dense = pattern.count >= 0.9 * (period - start) * (size // period)
        # A size counted in elements, where bytes are meant, leaves a half or more.
        is_short_copy = period == size and size in (2 * start, 4 * start, 8 * start)
        is_edge = start % _SMALLEST_TILE == 0 or is_short_copy
        is_like_a_wrong_stride = start == width < size / 2  # only the first row is right
        if start and is_edge and is_dense and not is_like_a_wrong_stride:
            in_tail = step("less", start - 1, step("mod", address, period))
            yield Hypothesis(
                _words(scene),
                step("where", in_tail, scene.observed, scene.formula),
                rarity=5,
                changes=changes,
                fingerprint="They fill the end from a tile's edge on, with unrelated values.",
            )


def _looks_like_fill(scene: Scene, value: float) -> bool:
    """Buffers start as zero or a marker. One odd element, or NaN everywhere, could be anything."""
    size, failures = scene.summary.size, scene.summary.outside
    if abs(value) >= scene.output.largest or (math.isnan(value) and failures == size):
        return False
    if value == 0 or math.isnan(value):
        return failures > 1 or scene.pattern.last == size - 1
    return len(np.unique(scene.judged.reference[scene.failing])) > 1


def _follows_values(scene: Scene) -> bool:
    """Whether the data pick the failing elements. A missed store goes by the index alone."""
    if scene.pattern.is_solid:
        return False
    passing = ~scene.failing & ~same_value(scene.actual, scene.actual[scene.failing][0])
    inputs = [scene.exact(node) for node in scene.inputs]
    keys = [scene.judged.reference, *(x for x in inputs if x.shape == scene.actual.shape)]
    return any(
        _stand_apart(values[scene.failing], values[passing])
        for key in keys
        for values in (key, abs(key))
    )


def _stand_apart(some: np.ndarray, others: np.ndarray) -> bool:
    """Whether nearly all of `some` lie to one side of `others`, and by more than chance."""
    if not len(others):
        return False
    ordered = np.sort(others)
    ranks = np.searchsorted(ordered, some, "left") + np.searchsorted(ordered, some, "right")
    lean = abs(ranks.mean() / len(others) - 1)
    return bool(lean > 0.9 and min(len(some), len(others)) >= 4)


def _words(scene: Scene) -> str:
    pattern = scene.pattern
    subject = f"{pattern.count:,} elements are" if pattern.count > 1 else "one element is"
    return f"{subject} never written; the failing elements {pattern.words()}"


def _holding(scene: Scene, words: str, fill: Node, changes: dict[str, Any]) -> Hypothesis:
    return Hypothesis(
        _words(scene),
        step("where", step("equal", scene.observed, fill), fill, scene.formula),
        rarity=2.5,
        changes=changes,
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
    quotes_values=True,
    is_about_places=True,
)
