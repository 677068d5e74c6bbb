"""Say what a diagnosis rests on, and no more than was measured."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from numtoolkit._engine.plans import demands
from numtoolkit._engine.replaying import Tally
from numtoolkit._graph import rewrites
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.comparison import index_in
from numtoolkit._search.diagnosis import Diagnosis
from numtoolkit._search.score import REPLAYED
from numtoolkit._search.search import FITTED, Explanation
from numtoolkit._wording import amount, counted, listing, share

_MOST_TELLING = 0.9  # of the failing elements, that a replay must give
_UNEVEN = 4  # times the median, from which an index stands out
_LARGEST_COUNTED = 1 << 24  # elements, for counting the failures at each index
_TILES = tuple(2**power for power in range(12, 2, -1))


def support_for(diagnosis: Diagnosis) -> Literal["replayed", "fits", "tied"]:
    best, *others = diagnosis.explanations
    if others:
        return "tied"
    is_replayed = best.replay >= REPLAYED and best.trial.telling_replay >= _MOST_TELLING
    is_sure = not (diagnosis.could_be_chance(best) or diagnosis.is_partial)
    return "replayed" if is_replayed and is_sure else "fits"


def _of(tally: Tally, size: int) -> str:
    known = tally.size - tally.unknown
    if known != size:
        return f"{known:,} of the elements"
    return f"the {known:,} elements" if known > 1 else "the output"


def healthy_evidence(healthy: Tally, size: int) -> str:
    sampled = "" if healthy.size == size else f" of {healthy.size:,} sampled elements"
    return f"The nearest healthy model reproduces {share(healthy.replay)}{sampled} bit for bit."


def _claim(diagnosis: Diagnosis) -> Iterator[str]:
    best, size = diagnosis.explanations[0], diagnosis.sample.summary.size
    if (tally := best.tally) is None:
        yield f"Not replayed; it only fits. {best.trial.hypothesis.fingerprint}"
    elif diagnosis.together is not None:
        yield (
            f"With the other cause, a model of this reproduces {share(diagnosis.together)} of "
            f"{_of(tally, size)} bit for bit, and is within rounding of the rest."
        )
    elif diagnosis.is_partial:
        times = amount(2**best.trial.gain)
        yield f"A model of this makes the typical failing element's error {times} times smaller."
    else:
        claim = (
            f"A model of this reproduces {share(tally.replay)} of {_of(tally, size)} bit for bit"
        )
        left = f" but {tally.unexplained:,}" if tally.unexplained else ""
        rest = f", and is within rounding of all the others{left}"
        yield f"{claim}{rest if tally.replay < REPLAYED else ''}."
        if tally.unexplained and tally.replay >= REPLAYED:
            yield f"It leaves {counted(tally.unexplained, 'element')} unexplained."
        if diagnosis.telling < size / 10 and diagnosis.sample.problem.is_bounded:
            yield (
                f"Only {diagnosis.telling:,} can tell it from a healthy kernel, and it gives "
                f"{share(best.trial.telling_replay)} of those sampled."
            )
        if tally.unknown and best.trial.hypothesis.reads_unknown_memory:
            yield f"The other {tally.unknown:,} depend on memory outside the dump."


def evidence_for(diagnosis: Diagnosis, healthy: Tally) -> str:
    best, *others = diagnosis.explanations
    sample = diagnosis.sample
    sentences = [*_claim(diagnosis), healthy_evidence(healthy, sample.summary.size)]
    if diagnosis.region:
        sentences.append("Those figures are of that part alone; the rest is within the budget.")
    if not sample.summary.outside:
        sentences.append("The error is inside the budget, but no healthy model comes near it.")
    if diagnosis.could_be_chance(best):
        sentences.append(
            f"That is little data for {diagnosis.tried:,} models, so it could be chance: "
            "a larger dump would tell."
        )
    elif best.tally is not None and _order_is_unsure(sample, best):
        sentences.append("With so few rows, other orders may give the same totals.")
    if others:
        sentences.append("These data cannot tell it from what follows; a live kernel may.")
    return " ".join(sentences)


def _order_is_unsure(sample: Sample, best: Explanation) -> bool:
    is_ordered = any(node.numerics.accumulator for node in best.trial.model.nodes)
    return is_ordered and sample.rows is not None and sample.rows.count < 4


def how_unlikely(sample: Sample, is_replayed: bool) -> Iterator[str]:
    """A bound on a sum is statistical, so yield whether any order could give the error."""
    has_sums = sample.problem.is_bounded and any(map(rewrites.accumulates, sample.nodes))
    if sample.working.is_integer or not has_sums:
        return
    if sample.judge("worst").outside.any():
        yield f"No order of {sample.working} additions could give an error this large."
    elif not is_replayed:
        yield (
            f"On the rows sampled, some order of {sample.working} additions could give an error "
            "this large, but only one whose roundings nearly all lean the same way."
        )


def what_is_known(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield where an unexplained output fails, and how."""
    sample = diagnosis.sample
    pattern, errors = sample.pattern, sample.summary
    if pattern.count == 1:
        yield f"The one failing element is at index {index_in(pattern.shape, pattern.first)}."
    else:
        yield f"The failing elements {pattern.words()}."
        yield from _along_axes(sample)
    yield from _inputs_read(sample)
    if errors.nan_mismatches or errors.infinity_mismatches:
        yield (
            f"{errors.nan_mismatches:,} differ in being NaN, and "
            f"{errors.infinity_mismatches:,} in being infinite."
        )
    yield from _size_and_sign(sample)
    yield from _wrong_sum(sample)
    misses = (
        t for t in diagnosis.near_misses if t.left_over < 0.5 and t.hypothesis.fitted <= FITTED
    )
    if miss := next(misses, None):
        origin = f", {miss.hypothesis.origin}" if miss.hypothesis.origin else ""
        yield (
            f"The nearest miss is {miss.fault.cause} ({miss.hypothesis.detail}{origin}). It "
            "explains only part of the output, so there may be a second fault."
        )
    if diagnosis.causes_tried and not diagnosis.timed_out:
        causes = listing(sorted(diagnosis.causes_tried), 30)
        yield f"Models of these causes were tried, and none fits: {causes}."


def _along_axes(sample: Sample) -> Iterator[str]:
    for axis, hit in sample.pattern.hit.items():
        tile = next((tile for tile in _TILES if hit[0] % tile == 0), None)
        if hit[0] and tile and len(hit) > 1:
            yield f"Along axis {axis} they start at {hit[0]:,}, the edge of a tile of {tile}."
        elif len(hit) == sample.shape[axis] > 1 and sample.root.size <= _LARGEST_COUNTED:
            failing = sample.all_failing.reshape(sample.shape)
            rates = failing.mean(tuple(other for other in range(failing.ndim) if other != axis))
            if rates.max() > _UNEVEN * np.median(rates):
                yield (
                    f"Along axis {axis} they are densest at index {rates.argmax():,}: "
                    f"{share(rates.max())} fail there, and typically {share(np.median(rates))}."
                )


def _inputs_read(sample: Sample) -> Iterator[str]:
    box = tuple(range(int(hit[0]), int(hit[-1]) + 1) for hit in sample.pattern.hit.values())
    if len(box) < len(sample.shape) or not sample.shape:
        return
    asked, parts = demands(sample.problem.reshaped(sample.shape).root, box), []
    for tensor in (tensor for tensor in sample.tensors if tensor in asked):
        spans = zip(asked[tensor], tensor.shape, strict=True)
        index = [":" if len(span) == n else f"{span[0]}:{span[-1] + 1}" for span, n in spans]
        parts.append(
            f"`{tensor.name}[{','.join(index)}]`" if {*index} - {":"} else f"`{tensor.name}`"
        )
    if any("[" in part for part in parts):
        yield f"Those elements depend on {listing(parts, 8)}."


def _size_and_sign(sample: Sample) -> Iterator[str]:
    truth = sample.judged.reference[sample.failing]
    error = sample.actual[sample.failing] - truth
    truth, error = truth[np.isfinite(error)], error[np.isfinite(error)]
    if len(truth) > 3 and (size := np.sum(truth**2)):
        ratio = math.sqrt(np.sum(error**2) / size)
        yield f"There the errors are about {ratio:.2g} times the true values."
    for signs, (above, below) in (
        (np.sign(error), ("too high", "too low")),
        (np.sign(error * np.sign(truth)), ("too large in size", "too small in size")),
    ):
        if len(signs) >= 8 and abs(signs.mean()) > 0.8:
            most = share(float((1 + abs(signs.mean())) / 2))
            side = above if signs.mean() > 0 else below
            yield f"They are biased: {most} of those sampled are {side}."
            return


def _wrong_sum(sample: Sample) -> Iterator[str]:
    if (total := lone_wrong_sum(sample)) is None:
        return
    found = recover(sample, total)
    percentages = (100 * found.excess / abs(found.value - found.excess))[sample.failing.any(1)]
    ends = dict.fromkeys(f"{amount(end)}%" for end in (percentages.min(), percentages.max()))
    yield (
        f"Each sampled row is right but for one number, as if {reduction_words([total])} were off "
        f"by {' to '.join(ends)}. Look at that sum, and at what is done with it once for each row."
    )
