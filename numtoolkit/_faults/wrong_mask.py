"""The kernel masks other elements: off by one, aligned at the other corner, or not at all."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, number
from numtoolkit._graph.primitives import COMPARISONS
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, at, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import tiles_within
from numtoolkit._hypotheses.programs.words import as_written, number_words
from numtoolkit._wording import counted

_HIDDEN = -1e3  # a score this low has no weight in a softmax


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for group in sampled.sites(lambda s: s.is_map(*COMPARISONS)):
        yield from _comparisons(sampled, group)
    for mask in (s for s in sampled.nodes if _is_stored_mask(sampled, s)):
        yield from _stored(sampled, mask)
    conditions = [s for s in sampled.nodes if s.kind in ("positions", "input")]
    for source in (s for s in conditions if _only_decides(sampled, s)):
        yield from _sources(sampled, source)
    for group in sampled.sites(lambda s: s.is_map("where") and s in sampled.carries_data):
        yield from _choices(sampled, group)


def _comparisons(sampled: SampledOutput, group: list[Node]) -> Iterator[Change]:
    first = group[0]
    if first.op in ("less", "less_equal"):
        yield at(group, lambda s: s.but(args=s.args[::-1]), "the comparison is reversed", 4)
    for truth in (0, 1):
        detail = f"the kernel takes the comparison as always {('false', 'true')[truth]}"
        yield at(group, lambda _, truth=truth: number(truth), detail, 1.5)
    if not sampled.whole.issuperset(first.args):
        return
    for shift, rarity in _shifts(first).items():
        words = _shift_words(sampled, first, shift)
        yield at(group, lambda s, n=shift: with_operand(s, 1, s.args[1] + n), words, rarity)
    for tile in tiles_within(max(first.shape, default=0)):
        detail = f"the mask takes or leaves whole tiles of {tile}, and is not applied within them"
        for step in ("less", "less_equal") if first.op in ("less", "less_equal") else ():
            yield at(group, partial(_by_tiles, step, tile), detail, 4)


def _shifts(comparison: Node) -> dict[int, float]:
    lengths = [length for length in comparison.shape if length > 1]
    corners = {a - b for a in lengths for b in lengths} - {0}
    return {2: 5.0, -2: 5.0} | dict.fromkeys(corners, 1.5) | {1: 1.0, -1: 1.0}


def _shift_words(sampled: SampledOutput, comparison: Node, shift: int) -> str:
    if abs(shift) > 2:
        return f"the mask is aligned at the other corner, {abs(shift):,} places from its own"
    drops = _hides_where_true(sampled, comparison)
    if drops is None or comparison.op not in ("less", "less_equal"):
        return f"the mask is off by {abs(shift)}"
    count = counted(abs(shift), "element").replace("1 ", "one ")
    return f"the mask lets {count} too {'few' if drops == (shift > 0) else 'many'} through in a row"


def _hides_where_true(sampled: SampledOutput, condition: Node) -> bool | None:
    """Whether it leads to a constant where it holds, if that can be told."""
    flipped = False
    while readers := sampled.readers[condition]:
        if (reader := readers[0]).is_map("where") and reader.args[0] is condition:
            is_fill = [number_in(arg) not in (None, 1) for arg in reader.args[1:]]
            return None if is_fill[0] == is_fill[1] else is_fill[0] != flipped
        flipped, condition = flipped != reader.is_map("not"), reader
    return None


def _by_tiles(step: str, tile: int, comparison: Node) -> Node:
    return apply(step, *(apply("floor_div", arg, tile) for arg in comparison.args))


def _only_decides(sampled: SampledOutput, source: Node) -> bool:
    """Whether it only goes into conditions."""
    pending, seen = [source], {source}
    while pending:
        node = pending.pop()
        for reader in set(sampled.readers[node]) - seen:
            if reader.is_map(*COMPARISONS) or (reader.is_map("where") and reader.args[0] is node):
                continue
            if reader not in sampled.whole or reader is sampled.root:
                return False
            seen.add(reader)
            pending.append(reader)
    return source is not sampled.root


def _sources(sampled: SampledOutput, source: Node) -> Iterator[Change]:
    if source.kind == "positions" and source.value:
        detail = f"the mask is aligned at the other corner: it counts from 0, not {source.value:,}"
        yield at([source], lambda s: s.but(value=0), detail, 1)
    if source.format is not None and source.format.is_bool:
        yield at([source], lambda s: apply("not", s), f"`{source.name}` is inverted", 3)
        if source.ndim > 1 and source.shape[-1] == source.shape[-2]:
            yield at([source], build.transpose, f"`{source.name}` is transposed", 3)
    elif source in sampled.whole:
        for shift in (1, -1):
            detail = (
                f"the mask takes {as_written(source)} as one too {'high' if shift > 0 else 'low'}"
            )
            yield at([source], lambda s, n=shift: s + n, detail, 2.5)


def _is_stored_mask(sampled: SampledOutput, node: Node) -> bool:
    """A tensor of truth values, or of zeros and what is added to hide a score."""
    if node.kind not in ("input", "constant") or not node.ndim or node.format is None:
        return False
    values = sampled.value(node)
    is_added = bool((values < _HIDDEN).any() and ((values == 0) | (values < _HIDDEN)).all())
    return node.format.is_bool or is_added


def _stored(sampled: SampledOutput, mask: Node) -> Iterator[Change]:
    corner = mask.shape[-1] - mask.shape[-2] if mask.ndim > 1 else 0
    fills = {0.0, 1.0 if mask in sampled.whole else float(sampled.value(mask).min())}
    for shift, fill in itertools.product({1, -1, corner, -corner} - {0}, fills):
        detail = f"an edge of the mask is off by {abs(shift):,}"
        for step in ("maximum", "minimum"):
            edit = partial(_with_edge_moved, step, shift, fill)
            yield Change(detail, {mask: edit}, 1.5, sampled.first_use(mask))


def _with_edge_moved(step: str, shift: int, fill: float, mask: Node) -> Node:
    return apply(step, mask, build.pad(mask, -1, shift, -shift, fill))


def _choices(sampled: SampledOutput, group: list[Node]) -> Iterator[Change]:
    first = group[0]
    for kept, filled in ((1, 2), (2, 1)):
        fill = number_in(first.args[filled])
        if fill is None and (number_in(first.args[kept]) is not None or kept == 2):
            continue
        unmasked = at(group, lambda s, kept=kept: s.args[kept], "the mask is not applied", 1)
        yield unmasked
        if fill is not None and abs(fill) > -_HIDDEN:
            detail = f"masked elements are set to 0, not to {number_words(fill)}"
            yield at(group, lambda s, p=filled: with_operand(s, p, number(0)), detail, 3)
        if fill == 0:
            yield from _leaks(sampled, unmasked)


def _leaks(sampled: SampledOutput, unmasked: Change) -> Iterator[Change]:
    """What a kernel makes of masked elements cannot always be guessed, but where they are can."""
    part = sampled.part
    if part.truth[part.failing].any() or not np.isfinite(part.actual).all():
        return
    opened = unmasked.applied_to(sampled.root)
    masked = (part.truth == 0) & (sampled.predict(opened) != 0)
    if (part.failing & masked).sum() > 0.5 * masked.sum():

        def unknown_there(root: Node) -> Node:
            return apply("where", apply("same", root, 0) * composites.truth(opened), math.nan, root)

        yield Change(
            "the kernel gives values where the mask leaves zeros",
            {sampled.root: unknown_there},
            6,
            unmasked.origin,
            reads_unknown_memory=True,
            fingerprint="The failing elements are just those that this mask sets to zero.",
        )


FAULT = Fault(
    "wrong_mask",
    "wrong",
    "Compare the kernel's mask with that step: < against <=, the offset between queries and keys, "
    "and the tiles that are taken as unmasked.",
    changes=_changes,
)
