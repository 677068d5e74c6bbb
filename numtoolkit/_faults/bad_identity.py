"""The kernel starts or pads a reduction with the wrong value."""

import functools
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.formats import FLOAT16, FLOAT32, FLOAT64
from numtoolkit._hypotheses import masks, selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.recovery import recover
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._program.nodes import Node, constant, step
from numtoolkit._program.steps import IDENTITY, SELECTIONS
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._wording import quoted

_READ_OFF = 5  # bits


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if sampled.before is not None and not sampled.formula.varies:
        before, changes = sampled.with_input("before", sampled.before)
        for node in sampled.reductions:
            formula = sampled.formula.substitute({node: step(masks.JOIN[node.step], node, before)})
            detail = f"{reduction_words([node])} starts at what the output held before"
            yield Hypothesis(detail, formula, rarity=2, changes=changes)
    yield from _carried_over(sampled)
    for detail, formula, rarity, guessed in (*_started(sampled), *_padded(sampled)):
        for variant in selections.with_initial_indices(sampled, formula):
            yield Hypothesis(detail, variant, rarity, guessed)


def _carried_over(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """A block that takes several rows in turn may start each at the result of the last."""
    problem, shape = sampled.problem, sampled.problem.output_shape
    if sampled.formula.varies or problem.returns_indices or len(sampled.reductions) != 1:
        return
    (node,), packed = sampled.reductions, row_major_strides(shape)
    previous, first = sampled.with_input("previous", Strided(sampled.tensor(), shape, packed, -1))
    row, second = sampled.with_input("row", Strided(None, shape, packed))
    changes = {"inputs": first["inputs"] | second["inputs"]}
    joined = step(masks.JOIN[node.step], sampled.formula, previous)
    for rows in (
        *(rows for rows in masks.TILES[:8] if rows < problem.row_count),
        problem.row_count,
    ):
        yield Hypothesis(
            f"{reduction_words([node])} starts at the result of the row before, and is reset only "
            f"once in {rows:,} rows",
            step("where", step("mod", row, rows), joined, sampled.formula),
            rarity=5,
            guessed=3,
            fix="Reset the running result for each row.",
            changes=changes,
        )


def _started(sampled: SampledProblem) -> Iterator[tuple[str, Node, float, float]]:
    for node in sampled.reductions:
        for value, guessed in _starts(sampled, node):
            if value != IDENTITY[node.step]:
                verb = "starts at, or is padded with," if value == 0 else "starts at"
                formula = sampled.formula.substitute(
                    {node: step(masks.JOIN[node.step], node, value)}
                )
                # A number that took this much guessing was read off the output.
                start = quoted(f"{value:.9g}") if guessed >= _READ_OFF else f"{value:.9g}"
                yield f"{reduction_words([node])} {verb} {start}", formula, 2, guessed


def _starts(sampled: SampledProblem, node: Node) -> Iterator[tuple[float, float]]:
    yield from ((value, abs(value) * 3) for value in (0.0, 1.0, -1.0))
    failures = np.count_nonzero(sampled.failing.any(1))
    if node.step in SELECTIONS:
        sign = -1 if node.step == "max" else 1
        for fmt in (FLOAT16, FLOAT32, FLOAT64):
            # C's FLT_MIN is the smallest positive number, not the lowest.
            yield from ((value, 2) for value in (fmt.smallest_normal, sign * fmt.largest))
        seen = np.unique(sampled.actual[sampled.failing])
        truths = np.unique(sampled.judged.reference[sampled.failing])
        if len(seen) == 1 < len(truths) and failures < sampled.problem.row_count:
            yield float(seen[0]), max(sampled.output.precision, _READ_OFF)
        yield from ((sign * 10.0**power, 4) for power in (3, 4, 6, 9, 10, 20, 30))
    elif node.step != "prod" and failures > 2:
        offset = float(np.median(recover(sampled, node).excess))
        if np.isfinite(offset):
            yield from ((float(f"{offset:.{digits}g}"), 4 * digits + 8) for digits in (1, 3, 6))


def _padded(sampled: SampledProblem) -> Iterator[tuple[str, Node, float, float]]:
    """Lanes past the row's end load zeros, which are harmless only if they stay zeros."""

    def with_zeros(node: Node, count: Node | int) -> Node:
        zero = masks.reading(node.args[0], lambda _: constant(0))
        if node.step in ("sum", "dot"):
            return step("add", node, step("mul", count, zero))
        return step("where", count, step(masks.JOIN[node.step], node, zero), node)

    if not any(node.step == "sum" and node.args[0].args for node in sampled.reductions):
        return
    everywhere = masks.change_each(sampled.formula, sampled.reductions, lambda n: with_zeros(n, 1))
    yield "the reduction starts as if the row had one more element, a zero", everywhere, 4, 2
    for extra, tile in masks.paddings(sampled.length):
        for group in masks.groups(sampled.reductions):
            pad = functools.partial(with_zeros, count=masks.padding(tile))
            detail = (
                f"the row is padded with zeros to {sampled.length + extra:,}, a multiple of "
                f"{tile}, and they take part in {reduction_words(group)}"
            )
            yield (
                detail,
                masks.change_each(sampled.formula, group, pad),
                2 + (len(group) > 1) / 4,
                3,
            )


FAULT = Fault(
    "bad_identity",
    "wrong",
    "Start and pad each reduction with its identity (-inf for a maximum, 1 for a product), and "
    "mask the terms themselves, not only the loads.",
    _propose,
)
