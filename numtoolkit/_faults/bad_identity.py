"""The kernel starts or pads a reduction with the wrong value."""

import functools
import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides
from numtoolkit._floats.formats import FLOAT16, FLOAT32, FLOAT64
from numtoolkit._graph import build, composites
from numtoolkit._graph.formulas import FormulaNode, formula_constant, step
from numtoolkit._graph.nodes import Node, apply, broadcast, walk
from numtoolkit._graph.primitives import IDENTITY, SELECTIONS
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses import masks, selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.recovery import recover
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._wording import quoted

_READ_OFF = 5  # bits
_FLOORS = (0.0, -1e4, -5e4, -65504.0, -1e5, -1e6, -1e9)
_UNDERFLOW = (-87.0, -104.0)  # exponents between which a float32 `exp` may or may not be zero
_PADDINGS = {"edge": "the edge's values", "reflect": "a mirror image", "wrap": "the other end"}


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if sampled.before is not None and not sampled.formula.varies:
        before, changes = sampled.with_input("before", sampled.before)
        for node in sampled.reductions:
            formula = sampled.formula.substitute({node: step(masks.JOIN[node.op], node, before)})
            detail = f"{reduction_words([node])} starts at what the output held before"
            yield Hypothesis(detail, formula, rarity=2, changes=changes)
    yield from _carried_over(sampled)
    for detail, formula, rarity, guessed in (*_started(sampled), *_padded(sampled)):
        for variant in selections.with_initial_indices(sampled, formula):
            yield Hypothesis(detail, variant, rarity, guessed)


def _carried_over(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """A block that takes several rows in turn may start each at the result of the last."""
    problem, shape = sampled.problem, sampled.problem.output_shape
    if sampled.formula.varies or len(sampled.reductions) != 1:
        return
    (node,), packed = sampled.reductions, row_major_strides(shape)
    previous, first = sampled.with_input("previous", Strided(sampled.tensor(), shape, packed, -1))
    row, second = sampled.with_input("row", Strided(None, shape, packed))
    changes = {"inputs": first["inputs"] | second["inputs"]}
    joined = step(masks.JOIN[node.op], sampled.formula, previous)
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


def _started(sampled: SampledProblem) -> Iterator[tuple[str, FormulaNode, float, float]]:
    for node in sampled.reductions:
        for value, guessed in _starts(sampled, node):
            if value != IDENTITY[node.op]:
                verb = "starts at, or is padded with," if value == 0 else "starts at"
                formula = sampled.formula.substitute({node: step(masks.JOIN[node.op], node, value)})
                # A number that took this much guessing was read off the output.
                start = quoted(f"{value:.9g}") if guessed >= _READ_OFF else f"{value:.9g}"
                yield f"{reduction_words([node])} {verb} {start}", formula, 2, guessed


def _starts(sampled: SampledProblem, node: FormulaNode) -> Iterator[tuple[float, float]]:
    yield from ((value, abs(value) * 3) for value in (0.0, 1.0, -1.0))
    failures = np.count_nonzero(sampled.failing.any(1))
    if node.op in SELECTIONS:
        sign = -1 if node.op == "max" else 1
        for fmt in (FLOAT16, FLOAT32, FLOAT64):
            # C's FLT_MIN is the smallest positive number, not the lowest.
            yield from ((value, 2) for value in (fmt.smallest_normal, sign * fmt.largest))
        seen = np.unique(sampled.actual[sampled.failing])
        truths = np.unique(sampled.judged.reference[sampled.failing])
        if len(seen) == 1 < len(truths) and failures < sampled.problem.row_count:
            yield float(seen[0]), max(sampled.output.precision, _READ_OFF)
        yield from ((sign * 10.0**power, 4) for power in (3, 4, 6, 9, 10, 20, 30))
    elif node.op != "prod" and failures > 2:
        offset = float(np.median(recover(sampled, node).excess))
        if np.isfinite(offset):
            yield from ((float(f"{offset:.{digits}g}"), 4 * digits + 8) for digits in (1, 3, 6))


def _padded(sampled: SampledProblem) -> Iterator[tuple[str, FormulaNode, float, float]]:
    """Lanes past the row's end load zeros, which are harmless only if they stay zeros."""

    def with_zeros(node: FormulaNode, count: FormulaNode | int) -> FormulaNode:
        zero = masks.reading(node.args[0], lambda _: formula_constant(0))
        if node.op in ("sum", "dot"):
            return step("add", node, step("mul", count, zero))
        return step("where", count, step(masks.JOIN[node.op], node, zero), node)

    if not any(node.op == "sum" and node.args[0].args for node in sampled.reductions):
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


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for group in sampled.sites(lambda s: s.kind == "reduce" and s.op in ("max", "min")):
        detail = f"{as_written(group[0])} starts from 0"
        yield at(group, lambda s: apply(f"{s.op}imum", s, 0), detail, 2)
    yield from _floors(sampled)
    for group in sampled.sites(_is_padded):
        fills = {number_in(arg) for stage in group for arg in stage.args} - {None}
        for mode, words in _PADDINGS.items():
            yield at(group, partial(_padded_as, mode), f"the padding holds {words}", 3)
        if fills != {0}:
            yield at(group, _padded_with_zeros, "the padding holds 0", 2)


def _floors(sampled: SampledOutput) -> Iterator[Change]:
    for total, weights, shifted in exponential_sums(sampled):
        top, scores = shifted.args[1], walk([shifted.args[0]])
        factors = (number_in(arg) for s in scores if s.is_map("mul") for arg in s.args)
        scales = {1.0, *(factor for factor in factors if factor and factor > 0)}
        lowest = sampled.value(top).min(initial=math.inf)
        for floor, scale, edge in itertools.product(_FLOORS, scales, _UNDERFLOW):
            if lowest < (limit := floor * scale + edge):
                detail = f"the running maximum starts at {floor:g}, so lower rows underflow"
                is_lost = top < limit
                zeros: dict[Node, Edit] = {
                    weights: lambda s, lost=is_lost: apply("where", lost, 0, s),
                    total: composites.nonzero,
                }
                yield Change(detail, zeros, 3, total.origin)
                yield Change(detail, {weights: zeros[weights]}, 3, total.origin)
                nans: Edit = lambda s, lost=is_lost: apply("where", lost, math.nan, s)  # noqa: E731
                yield Change(detail, {weights: nans}, 3, total.origin)


def _is_padded(stage: Node) -> bool:
    is_data = [number_in(arg) is None for arg in stage.args]
    return stage.kind == "concatenate" and sum(is_data) == 1


def _padded_as(mode: str, stage: Node) -> Node:
    lengths = [arg.shape[stage.axis] for arg in stage.args]
    place = [number_in(arg) for arg in stage.args].index(None)
    ends = sum(lengths[:place]), sum(lengths[place + 1 :])
    order = np.pad(np.arange(lengths[place]), ends, mode)  # type: ignore[call-overload]
    return build.take(stage.args[place], order, stage.axis)


def _padded_with_zeros(stage: Node) -> Node:
    return stage.but(
        args=tuple(a if number_in(a) is None else broadcast(0, a.shape) for a in stage.args)
    )


FAULT = Fault(
    "bad_identity",
    "wrong",
    "Start and pad each reduction with its identity (-inf for a maximum, 1 for a product), and "
    "mask the terms themselves, not only the loads.",
    changes=_changes,
    leaves_blanks=True,
    replays=_replays,
)
