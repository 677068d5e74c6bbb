"""The kernel masks other elements: off by one, aligned at the other corner, or not at all."""

import itertools
import math
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, number
from numtoolkit._graph.primitives import COMPARISONS
from numtoolkit._graph.structure import inputs_of, number_in
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Site, on_operand
from numtoolkit._hypotheses.paths import steps_in
from numtoolkit._hypotheses.tiles import tiles_within
from numtoolkit._wording import counted

_HIDDEN = -1e3  # a score this low has no weight in a softmax
_ORDERINGS = ("less", "less_equal")


def _typical(problem: Problem) -> Proposals:
    other = {"less": "less_equal", "less_equal": "less"}
    for mask in [node for node in problem.nodes if node.is_map(*other) and not inputs_of(node)][:1]:
        yield at([mask], lambda node: node.but(op=other[node.op]), "a mask off by one", 0)


@fault(
    "wrong",
    "Compare the kernel's mask with that step: < against <=, the offset between queries and keys, "
    "and the tiles that are taken as unmasked.",
    typical=_typical,
)
def wrong_mask(sample: Sample) -> Proposals:
    for site in steps_in(sample, lambda node: node.is_map(*COMPARISONS)):
        yield from _comparisons(sample, site)
    for mask in (node for node in sample.nodes if _is_stored_mask(sample, node)):
        yield Family(4, _stored(sample, mask))
    for source in sample.nodes:
        if source.kind in ("positions", "input") and _only_decides(sample, source):
            yield from _sources(sample, source)
    for site in steps_in(sample, lambda n: n.is_map("where") and n in sample.carries_data):
        yield from _choices(sample, site)


def _comparisons(sample: Sample, site: Site) -> Proposals:
    if (first := site[0]).op in _ORDERINGS:
        yield at(site, lambda n: n.but(args=n.args[::-1]), "the comparison is reversed", 8)
    for truth in (0, 1):
        detail = f"the kernel takes the comparison as always {('false', 'true')[truth]}"
        yield at(site, number(truth), detail, 4)
    if not sample.integers.issuperset(first.args):
        return
    lengths = [length for length in first.shape if length > 1]
    corners = {a - b: 4 for a in lengths for b in lengths if a != b}
    for shift, prior in {2: 9, -2: 9, **corners, 1: 3.5, -1: 3.5}.items():
        words = _shift_words(sample, first, shift)
        yield at(site, on_operand(1, partial(apply, "add", shift)), words, prior)
    for tile in tiles_within(max(first.shape, default=0)):
        detail = f"the mask takes or leaves whole tiles of {tile}, and is not applied within them"
        for op in _ORDERINGS if first.op in _ORDERINGS else ():
            yield at(site, partial(_by_tiles, op, tile), detail, 8)


def _shift_words(sample: Sample, comparison: Node, shift: int) -> str:
    if abs(shift) > 2:
        return f"the mask is aligned at the other corner, {abs(shift):,} places from its own"
    drops = _hides_where_true(sample, comparison)
    if drops is None or comparison.op not in _ORDERINGS:
        return f"the mask is off by {abs(shift)}"
    count = counted(abs(shift), "element").replace("1 ", "one ")
    return f"the mask lets {count} too {'few' if drops == (shift > 0) else 'many'} through in a row"


def _hides_where_true(sample: Sample, condition: Node) -> bool | None:
    """Whether it leads to a constant where it holds, if that can be told."""
    flipped = False
    while readers := sample.readers[condition]:
        if (reader := readers[0]).is_map("where") and reader.args[0] is condition:
            is_fill = [number_in(arg) not in (None, 1) for arg in reader.args[1:]]
            return None if is_fill[0] == is_fill[1] else is_fill[0] != flipped
        flipped, condition = flipped != reader.is_map("not"), reader
    return None


def _by_tiles(op: str, tile: int, comparison: Node) -> Node:
    return apply(op, *(apply("floor_div", arg, tile) for arg in comparison.args))


def _only_decides(sample: Sample, source: Node) -> bool:
    """Whether it only goes into conditions."""
    reached = {source}
    for node in sample.nodes:
        operands = () if node.is_map(*COMPARISONS) else node.args[node.is_map("where") :]
        if reached.intersection(operands):
            reached.add(node)
    return sample.root not in reached and reached - {source} <= sample.integers


def _sources(sample: Sample, source: Node) -> Proposals:
    if source.kind == "positions" and source.value:
        detail = f"the mask is aligned at the other corner: it counts from 0, not {source.value:,}"
        yield at([source], source.but(value=0), detail, 3.5)
    if source.format is not None and source.format.is_bool:
        yield at([source], apply("not", source), f"`{source.name}` is inverted", 6.5)
        if source.ndim > 1 and source.shape[-1] == source.shape[-2]:
            yield at([source], build.transpose, f"`{source.name}` is transposed", 6.5)
    elif source in sample.integers:
        for shift, side in ((1, "high"), (-1, "low")):
            detail = f"the mask takes {as_written(source)} as one too {side}"
            yield at([source], source + shift, detail, 5.5)


def _is_stored_mask(sample: Sample, node: Node) -> bool:
    """A tensor of truth values, or of zeros and what is added to hide a score."""
    if node.kind not in ("input", "constant") or not node.ndim or node.format is None:
        return False
    values = sample.value(node)
    is_added = bool((values < _HIDDEN).any() and ((values == 0) | (values < _HIDDEN)).all())
    return node.format.is_bool or is_added


def _stored(sample: Sample, mask: Node) -> Proposals:
    corner = mask.shape[-1] - mask.shape[-2] if mask.ndim > 1 else 0
    fills = {0.0, 1.0 if mask in sample.integers else float(sample.value(mask).min())}
    shifts = {shift for shift in (1, -1, corner, -corner) if 0 < abs(shift) <= mask.shape[-1]}
    for shift, fill in itertools.product(shifts, fills):
        detail = f"an edge of the mask is off by {abs(shift):,}"
        moved = build.pad(mask, -1, shift, -shift, fill)
        for op in ("maximum", "minimum"):
            yield Hypothesis(detail, {mask: apply(op, mask, moved)}, 4, sample.first_use(mask))


def _choices(sample: Sample, site: Site) -> Proposals:
    first = site[0]
    for kept, filled in ((1, 2), (2, 1)):
        fill = number_in(first.args[filled])
        if fill is None and (number_in(first.args[kept]) is not None or kept == 2):
            continue
        unmasked = at(site, lambda node, p=kept: node.args[p], "the mask is not applied", 3.5)
        yield unmasked
        if fill is not None and abs(fill) > -_HIDDEN:
            detail = f"masked elements are set to 0, not to {fill:.6g}"
            yield at(site, on_operand(filled, 0), detail, 6.5)
        if fill == 0:
            yield from _leaks(sample, unmasked)


def _leaks(sample: Sample, unmasked: Hypothesis) -> Proposals:
    """What a kernel makes of masked elements cannot always be guessed, but where they are can."""
    if sample.truth[sample.failing].any() or not np.isfinite(sample.actual).all():
        return
    opened = unmasked.edited(sample.root)
    masked = (sample.truth == 0) & (sample.predict(opened) != 0)
    if (sample.failing & masked).sum() > 0.5 * masked.sum():
        is_masked = apply("equal", sample.root, 0) * composites.truth(opened)
        yield Hypothesis(
            "the kernel gives values where the mask leaves zeros",
            {sample.root: apply("where", is_masked, math.nan, sample.root)},
            8.5,
            unmasked.origin,
            reads_unknown_memory=True,
            fingerprint="The failing elements are just those that this mask sets to zero.",
        )
