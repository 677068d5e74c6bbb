"""The kernel leaves part of the output untouched."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Strided
from numtoolkit._floats.arrays import row_major_strides, same_value
from numtoolkit._graph.formulas import FormulaNode, formula_constant, step
from numtoolkit._graph.nodes import (
    Node,
    apply,
    constant,
    number,
)
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis
from numtoolkit._wording import counted, quoted

_SMALLEST_TILE = 8
_FEWEST_STALE = 16  # elements, to tell that they have nothing to do with the truth


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    seen = sampled.actual[sampled.failing]
    if not seen.size:
        return
    earlier = {"what the buffer held before": sampled.before}
    for node in sampled.inputs:
        earlier[f"the input {node.name}, as when working in place"] = sampled.problem.inputs[
            node.name
        ]
    for words, source in earlier.items():
        if source is not None and source.shape == sampled.problem.output_shape:
            held = sampled.rows.gather(source).astype(seen.dtype)[sampled.failing]
            if same_value(held, seen).all() and (source is sampled.before or len(seen) >= 8):
                yield _holding(sampled, words, *sampled.with_input("before", source))
    if not same_value(seen, seen[0]).all():
        yield from _stale_tail(sampled, seen)
    elif _looks_like_fill(sampled, float(seen[0])) and not _follows_values(sampled):
        fill = float(seen[0])
        words = quoted(f"{fill:.9g}") if 0 < abs(fill) < math.inf else f"{fill:g}"
        filled = _holding(sampled, words, formula_constant(fill), {})
        # A kernel that writes nothing at all seldom finds a marker waiting.
        is_doubtful = seen[0] != 0 and sampled.summary.outside == sampled.summary.size
        yield replace(filled, rarity=filled.rarity + 2 * is_doubtful)


def _stale_tail(sampled: SampledProblem, seen: np.ndarray) -> Iterator[Hypothesis]:
    """Old memory is unknown, but is unrelated to the truth, and starts where a tile ends."""
    truth = sampled.judged.reference[sampled.failing]
    ranks = [np.argsort(np.argsort(values)) for values in (seen, truth)]
    if (
        sampled.failing.all()
        or len(seen) < 16
        or np.min(np.corrcoef(ranks)) > 3 / math.sqrt(len(seen))
    ):
        return
    shape, pattern = sampled.problem.output_shape, sampled.pattern
    address, changes = sampled.with_input("address", Strided(None, shape, row_major_strides(shape)))
    size, width = sampled.summary.size, pattern.shape[-1]
    for period, start in ((width, pattern.first % width), (size, pattern.first)):
        is_dense = pattern.count >= 0.9 * (period - start) * (size // period)
        # A size counted in elements, where bytes are meant, leaves a half or more.
        is_short_copy = period == size and size in (2 * start, 4 * start, 8 * start)
        is_edge = start % _SMALLEST_TILE == 0 or is_short_copy
        is_like_a_wrong_stride = start == width < size / 2  # only the first row is right
        if start and is_edge and is_dense and not is_like_a_wrong_stride:
            in_tail = step("less", start - 1, step("mod", address, period))
            yield Hypothesis(
                _words(sampled),
                step("where", in_tail, sampled.observed, sampled.formula),
                rarity=5,
                changes=changes,
                fingerprint="They fill the end from a tile's edge on, with unrelated values.",
            )


def _looks_like_fill(sampled: SampledProblem, value: float) -> bool:
    """Buffers start as zero or a marker. One odd element, or NaN everywhere, could be anything."""
    size, failures = sampled.summary.size, sampled.summary.outside
    if abs(value) >= sampled.output.largest or (math.isnan(value) and failures == size):
        return False
    if value == 0 or math.isnan(value):
        return failures > 1 or sampled.pattern.last == size - 1
    return len(np.unique(sampled.judged.reference[sampled.failing])) > 1


def _follows_values(sampled: SampledProblem) -> bool:
    """Whether the data pick the failing elements. A missed store goes by the index alone."""
    if sampled.pattern.is_solid:
        return False
    passing = ~sampled.failing & ~same_value(sampled.actual, sampled.actual[sampled.failing][0])
    inputs = [sampled.exact(node) for node in sampled.inputs]
    keys = [sampled.judged.reference, *(x for x in inputs if x.shape == sampled.actual.shape)]
    return any(
        _stand_apart(values[sampled.failing], values[passing])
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


def _words(sampled: SampledProblem) -> str:
    pattern = sampled.pattern
    subject = f"{pattern.count:,} elements are" if pattern.count > 1 else "one element is"
    return f"{subject} never written; the failing elements {pattern.words()}"


def _holding(
    sampled: SampledProblem, words: str, fill: FormulaNode, changes: dict[str, Any]
) -> Hypothesis:
    return Hypothesis(
        _words(sampled),
        step("where", step("equal", sampled.observed, fill), fill, sampled.formula),
        rarity=2.5,
        changes=changes,
        fingerprint=f"Every failing element holds {words}.",
    )


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    formula = problem.formula
    yield Hypothesis("an all-zero output", step("where", 1, 0, formula))


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    part = sampled.part
    seen, truth = part.actual[part.failing], part.truth[part.failing]
    if not seen.size or not sampled.root.ndim:
        return
    fills: dict[str, Node] = {}
    if same_value(seen, seen[0]).all() and not np.isinf(seen[0]):
        is_marker = seen[0] != 0 and not np.isnan(seen[0])
        fills[quoted(f"{seen[0]:g}") if is_marker else f"{seen[0]:g}"] = number(seen[0])
    for tensor in (tensor for tensor in sampled.tensors if tensor.shape == sampled.root.shape):
        if same_value(sampled.predict(tensor)[part.failing], seen).all():
            fills[f"`{tensor.name}`, as when working in place"] = tensor
    is_stale = not fills and _are_unrelated(seen, truth)
    if not (fills or is_stale) or (region := _region(sampled)) is None:
        return
    inside, is_tiled = region
    count = int(np.broadcast_to(inside, sampled.root.shape).sum())
    is_all = count == sampled.root.size
    if np.isnan(seen).all() and (is_all or not is_tiled):  # arithmetic makes NaN too
        return
    detail = (
        f"{counted(count, 'element')} are never written; those that fail {sampled.pattern.words()}"
    )
    for words, fill in fills.items():
        edits: dict[Node, Edit] = {
            sampled.root: lambda s, f=fill: apply("where", constant(inside), f, s)
        }
        rarity = 4.5 if is_tiled else 7.5  # the region was drawn around the failures
        yield Change(detail, edits, rarity, fingerprint=f"Each of them holds {words}.")
    if is_stale and is_tiled and not is_all and inside.reshape(-1)[-1]:
        yield Change(
            detail,
            {sampled.root: lambda s: apply("where", constant(inside), math.nan, s)},
            9,
            reads_unknown_memory=True,
            fingerprint="They fill the end from a tile's edge on, with unrelated values.",
        )


def _are_unrelated(seen: np.ndarray, truth: np.ndarray) -> bool:
    """In size too: a kernel that reads the wrong data still gives values of the usual size."""
    if len(seen) < _FEWEST_STALE:
        return False
    ratio = np.median(abs(np.nan_to_num(seen, nan=np.inf))) / np.median(abs(truth))
    ranks = [np.argsort(np.argsort(values)) for values in (seen, truth)]
    return bool(not 0.1 < ratio < 10 and abs(np.corrcoef(ranks)).min() < 3 / math.sqrt(len(seen)))


def _region(sampled: SampledOutput) -> tuple[np.ndarray, bool] | None:
    """The block or run that the failures fill, and whether it starts at a tile's edge."""
    pattern, shape = sampled.pattern, sampled.root.shape
    block, starts = np.ones((1,) * len(shape), bool), []
    for axis, hit in pattern.hit.items():
        marks = np.isin(np.arange(shape[axis]), hit)
        if len(hit) < shape[axis]:
            block = block & marks.reshape([-1 if a == axis else 1 for a in range(len(shape))])
            starts += [int(hit[0])] * (shape[axis] > _SMALLEST_TILE)
    run = np.zeros(sampled.root.size, bool)
    run[pattern.first : pattern.last + 1] = True
    for inside, edges in ((block, starts), (run.reshape(shape), [pattern.first])):
        # Where the true value is near the fill, an unwritten element passes.
        if pattern.count >= 0.5 * np.broadcast_to(inside, shape).sum() and pattern.count > 1:
            return inside, all(edge % _SMALLEST_TILE == 0 for edge in edges)
    return None


FAULT = Fault(
    "unwritten_output",
    "wrong",
    "Check the launch grid and the store's mask: round the number of blocks up.",
    changes=_changes,
    leaves_blanks=True,
    replays=_replays,
    typical=_typical,
    is_about_places=True,
)
