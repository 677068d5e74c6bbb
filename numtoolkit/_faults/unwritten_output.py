"""The kernel leaves part of the output untouched."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.boxes import Box, volume
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Shape, same_value
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, broadcast, number
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, fault

_SMALLEST_TILE = 8
_FEWEST_IN_PLACE = 8  # elements, to tell that they are an input's
_FEWEST_STALE = 16  # and that they have nothing to do with the truth
_FAR_FROM_TRUE = 16  # times what rounding could do, for a marker


def _typical(problem: Problem) -> Proposals:
    yield Hypothesis("an all-zero output", {problem.root: number(0)}, 0)


@fault(
    "wrong",
    "Check the launch grid and the store's mask: round the number of blocks up.",
    typical=_typical,
    leaves_blanks=True,
    is_about_places=True,
)
def unwritten_output(sample: Sample) -> Proposals:
    seen, shape = sample.actual[sample.failing], sample.root.shape
    if not seen.size:
        return
    earlier = {"what the buffer held before": sample.before}
    for tensor in sample.tensors if len(seen) >= _FEWEST_IN_PLACE else ():
        if tensor.shape in (shape, sample.shape):
            earlier[f"`{tensor.name}`, as when working in place"] = build.reshape(tensor, shape)
    for words, held in earlier.items():
        if held and same_value(sample.read(held)[sample.failing].astype(seen.dtype), seen).all():
            yield _holding(sample, words, held, 2.5)
    is_uniform = same_value(seen, seen[0]).all()
    yield Family(4.5, _filled(sample, float(seen[0])) if is_uniform else _stale(sample))


def _holding(sample: Sample, words: str, fill: Node, prior: float) -> Hypothesis:
    is_unwritten = apply("equal", sample.observed, fill)
    return _unwritten(sample, is_unwritten, fill, prior, f"Every failing element holds {words}.")


def _unwritten(sample: Sample, where: Node, held: Node, prior: float, seen: str) -> Hypothesis:
    pattern, root = sample.pattern, sample.root
    subject = f"{pattern.count:,} elements are" if pattern.count > 1 else "one element is"
    detail = f"{subject} never written; the failing elements {pattern.words()}"
    return Hypothesis(detail, {root: apply("where", where, held, root)}, prior, fingerprint=seen)


def _regions(sample: Sample) -> Iterator[tuple[Shape, Box]]:
    """Yield the block and the run around the failures, each as a shape and a box of it."""
    pattern = sample.pattern
    hits = (pattern.hit.get(axis, range(length)) for axis, length in enumerate(pattern.shape))
    yield pattern.shape, tuple(range(hit[0], hit[-1] + 1) for hit in hits)
    yield (sample.root.size,), (range(pattern.first, pattern.last + 1),)


def _is_of_tiles(shape: Shape, box: Box) -> bool:
    return all(
        length <= _SMALLEST_TILE or edge % _SMALLEST_TILE == 0 or edge == length
        for length, span in zip(shape, box, strict=True)
        for edge in (span[0], span[-1] + 1)
    )


def _filled(sample: Sample, fill: float) -> Proposals:
    if not _looks_like_fill(sample, fill) or _follows_values(sample):
        return
    # Where the true value is near the fill, an unwritten element passes.
    count = sample.pattern.count
    dense = [(shape, box) for shape, box in _regions(sample) if 2 * count >= volume(box)]
    is_tiled = any(_is_of_tiles(*region) for region in dense)
    is_solid = bool(dense) or sample.pattern.is_solid
    # A graph that moves or masks elements has many other ways to give zeros and NaN.
    if sample.rows is None and not (is_tiled if math.isnan(fill) else is_solid):
        return
    # The places are read off the output, so a cause that predicts them must cost less.
    prior = 2.5 if is_tiled else 4.5 if dense else 7 if is_solid else 9
    # A kernel that writes nothing at all seldom finds a marker waiting.
    prior += 2 if fill and count == sample.root.size else 0
    yield _holding(sample, f"{fill:.9g}", number(fill), prior)


def _looks_like_fill(sample: Sample, value: float) -> bool:
    """Buffers start as zero or a marker. One odd element, or NaN everywhere, could be anything."""
    size, failures = sample.summary.size, sample.summary.outside
    if abs(value) >= sample.format.largest or (math.isnan(value) and failures == size):
        return False
    if value == 0 or math.isnan(value):
        return failures > 1 or sample.pattern.last == size - 1
    truth = sample.judged.reference[sample.failing]
    is_far = not np.median(abs(truth - value) / sample.resolution[sample.failing]) < _FAR_FROM_TRUE
    return bool(is_far and len(np.unique(truth)) > 1)


def _follows_values(sample: Sample) -> bool:
    """Whether the data pick the failing elements. A missed store goes by the index alone."""
    if sample.pattern.is_solid:
        return False
    passing = ~sample.failing & ~same_value(sample.actual, sample.actual[sample.failing][0])
    inputs = (node for node in sample.nodes if node.is_stored and node.shape == sample.root.shape)
    keys = [sample.judged.reference, *(sample.read(node).astype(float) for node in inputs)]
    return any(_stand_apart(key[sample.failing], key[passing]) for key in (*keys, *map(abs, keys)))


def _stand_apart(some: np.ndarray, others: np.ndarray) -> bool:
    """Whether nearly all of `some` lie to one side of `others`, and by more than chance."""
    if min(len(some), len(others)) < 4:
        return False
    ordered = np.sort(others)
    ranks = np.searchsorted(ordered, some, "left") + np.searchsorted(ordered, some, "right")
    return bool(abs(ranks.mean() / len(others) - 1) > 0.9)


def _stale(sample: Sample) -> Proposals:
    """Old memory is unknown, but is unrelated to the truth, and starts where a tile ends."""
    if not _is_unrelated(sample):
        return
    size, width = sample.root.size, sample.shape[-1]
    for shape, box in _regions(sample):
        starts = [span[0] for span in box]
        tail = tuple(map(range, starts, shape))
        # A size counted in elements, where bytes are meant, leaves a half or more.
        is_edge = _is_of_tiles(shape, tail) or volume(tail) / size in (1 / 2, 3 / 4, 7 / 8)
        is_like_a_wrong_stride = sample.pattern.first == width < size / 2  # one row is right
        is_tail = any(starts) and sample.pattern.count >= 0.9 * volume(tail)
        if is_tail and is_edge and not is_like_a_wrong_stride:
            tests = (build.positions(n, a, len(shape)) >= starts[a] for a, n in enumerate(shape))
            inside = build.reshape(math.prod(tests, start=broadcast(1, shape)), sample.root.shape)
            seen = "They fill the end from a tile's edge on, with unrelated values."
            yield _unwritten(sample, inside, sample.observed, 5 if sample.rows else 10, seen)
            return


def _is_unrelated(sample: Sample) -> bool:
    seen, truth = sample.actual[sample.failing], sample.judged.reference[sample.failing]
    if len(seen) < _FEWEST_STALE:
        return False
    # A graph that moves elements can also take the wrong ones, which have the usual size.
    ratio = np.median(abs(np.nan_to_num(seen, nan=np.inf))) / np.median(abs(truth))
    if sample.rows is None and 0.1 < ratio < 10:
        return False
    ranks = [np.argsort(np.argsort(values)) for values in (seen, truth)]
    return bool(abs(np.corrcoef(ranks)).min() < 3 / math.sqrt(len(seen)))
