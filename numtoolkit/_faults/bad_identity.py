"""The kernel starts or pads a reduction with the wrong value."""

import functools
from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic.nodes import Node, constant, step
from numtoolkit._arithmetic.steps import IDENTITY, SELECTIONS
from numtoolkit._engine.sources import Strided, row_major_strides
from numtoolkit._faults import masks
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.recovery import recover
from numtoolkit._faults.scene import Scene
from numtoolkit._faults.words import reduction_words
from numtoolkit._floats.formats import FLOAT16, FLOAT32, FLOAT64


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    if scene.before is not None and not scene.formula.varies:
        before, changes = scene.with_input("before", scene.before)
        for node in scene.reductions:
            formula = scene.formula.substitute({node: step(masks.JOIN[node.step], node, before)})
            detail = f"{reduction_words([node])} starts at what the output held before"
            yield Hypothesis(detail, formula, rarity=2, changes=changes)
    yield from _carried_over(scene)
    for detail, formula, rarity, guessed in (*_started(scene), *_padded(scene)):
        if not scene.problem.returns_indices:
            yield Hypothesis(detail, formula, rarity, guessed)
            continue
        # When no element beats the start, the index keeps its own first value.
        found = step("equal", step("finite", formula), formula)
        for index in (0, -1, scene.length):
            yield Hypothesis(detail, step("where", found, formula, index), rarity, guessed)


def _carried_over(scene: Scene) -> Iterator[Hypothesis]:
    """A block that takes several rows in turn may start each at the result of the last."""
    problem, shape = scene.problem, scene.problem.output_shape
    if scene.formula.varies or problem.returns_indices or len(scene.reductions) != 1:
        return
    (node,), packed = scene.reductions, row_major_strides(shape)
    previous, first = scene.with_input("previous", Strided(scene.tensor(), shape, packed, -1))
    row, second = scene.with_input("row", Strided(None, shape, packed))
    changes = {"inputs": first["inputs"] | second["inputs"]}
    joined = step(masks.JOIN[node.step], scene.formula, previous)
    for rows in (
        *(rows for rows in masks.TILES[:8] if rows < problem.row_count),
        problem.row_count,
    ):
        yield Hypothesis(
            f"{reduction_words([node])} starts at the result of the row before, and is reset only "
            f"once in {rows:,} rows",
            step("where", step("mod", row, rows), joined, scene.formula),
            rarity=5,
            guessed=3,
            fix="Reset the running result for each row.",
            changes=changes,
        )


def _started(scene: Scene) -> Iterator[tuple[str, Node, float, float]]:
    for node in scene.reductions:
        for value, guessed in _starts(scene, node):
            if value != IDENTITY[node.step]:
                verb = "starts at, or is padded with," if value == 0 else "starts at"
                formula = scene.formula.substitute({node: step(masks.JOIN[node.step], node, value)})
                yield f"{reduction_words([node])} {verb} {value:.9g}", formula, 2, guessed


def _starts(scene: Scene, node: Node) -> Iterator[tuple[float, float]]:
    yield from ((value, abs(value) * 3) for value in (0.0, 1.0, -1.0))
    failures = np.count_nonzero(scene.failing.any(1))
    if node.step in SELECTIONS:
        sign = -1 if node.step == "max" else 1
        for fmt in (FLOAT16, FLOAT32, FLOAT64):
            # C's FLT_MIN is the smallest positive number, not the lowest.
            yield from ((value, 2) for value in (fmt.smallest_normal, sign * fmt.largest))
        seen = np.unique(scene.actual[scene.failing])
        truths = np.unique(scene.judged.reference[scene.failing])
        if len(seen) == 1 < len(truths) and failures < scene.problem.row_count:
            yield float(seen[0]), scene.output.precision
        yield from ((sign * 10.0**power, 4) for power in (3, 4, 6, 9, 10, 20, 30))
    elif node.step != "prod" and failures > 2:
        offset = float(np.median(recover(scene, node).excess))
        if np.isfinite(offset):
            yield from ((float(f"{offset:.{digits}g}"), 4 * digits + 8) for digits in (1, 3, 6))


def _padded(scene: Scene) -> Iterator[tuple[str, Node, float, float]]:
    """Lanes past the row's end load zeros, which are harmless only if they stay zeros."""

    def with_zeros(node: Node, count: Node | int) -> Node:
        zero = masks.reading(node.args[0], lambda _: constant(0))
        if node.step in ("sum", "dot"):
            return step("add", node, step("mul", count, zero))
        return step("where", count, step(masks.JOIN[node.step], node, zero), node)

    if not any(node.step == "sum" and node.args[0].args for node in scene.reductions):
        return
    everywhere = masks.change_each(scene.formula, scene.reductions, lambda n: with_zeros(n, 1))
    yield "the reduction starts as if the row had one more element, a zero", everywhere, 4, 2
    for extra, tile in masks.paddings(scene.length):
        for group in masks.groups(scene.reductions):
            pad = functools.partial(with_zeros, count=masks.padding(tile))
            detail = (
                f"the row is padded with zeros to {scene.length + extra:,}, a multiple of {tile}, "
                f"and they take part in {reduction_words(group)}"
            )
            yield detail, masks.change_each(scene.formula, group, pad), 2 + (len(group) > 1) / 4, 3


FAULT = Fault(
    "bad_identity",
    "wrong",
    "Start and pad each reduction with its identity (-inf for a maximum, 1 for a product), and "
    "mask the terms themselves, not only the loads.",
    _propose,
    quotes_values=True,
)
