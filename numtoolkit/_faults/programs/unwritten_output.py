"""The kernel leaves part of an output untouched."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._floats.arrays import same_value
from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._program.stages import (
    Stage,
    apply,
    number,
    table,
)
from numtoolkit._wording import counted, quoted

_SMALLEST_TILE = 8
_FEWEST_STALE = 16  # elements, to tell that they have nothing to do with the truth


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    part = sampled.part
    seen, truth = part.actual[part.failing], part.truth[part.failing]
    if not seen.size or not sampled.root.ndim:
        return
    fills: dict[str, Stage] = {}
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
    if np.isnan(seen).all() and not is_tiled:  # arithmetic makes NaN too, for some rows' data
        return
    count = int(np.broadcast_to(inside, sampled.root.shape).sum())
    detail = (
        f"{counted(count, 'element')} are never written; those that fail {sampled.pattern.words()}"
    )
    is_all = count == sampled.root.size
    for words, fill in fills.items():
        edits: dict[Stage, Edit] = {
            sampled.root: lambda s, f=fill: apply("where", table(inside), f, s)
        }
        rarity = 4.5 if is_tiled else 7.5  # the region was drawn around the failures
        yield Change(detail, edits, rarity, fingerprint=f"Each of them holds {words}.")
    if is_stale and is_tiled and not is_all and inside.reshape(-1)[-1]:
        yield Change(
            detail,
            {sampled.root: lambda s: apply("where", table(inside), math.nan, s)},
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


FAULT = ProgramFault(
    "unwritten_output",
    "wrong",
    "Check the launch grid and the store's mask: round the number of blocks up.",
    _propose,
    leaves_blanks=True,
)
