"""Say what a diagnosis rests on, and no more than was measured."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.words import reduction_words
from numtoolkit._results.comparison import index_in
from numtoolkit._search.diagnosis import Diagnosis
from numtoolkit._search.search import FITTED, REPLAYED, Explanation
from numtoolkit._search.weighing import Confirmation
from numtoolkit._wording import amount, share

_MOST_TELLING = 0.9  # of the failing elements, that a replay must give


def support_for(diagnosis: Diagnosis) -> Literal["replayed", "fits", "tied"]:
    best, *others = diagnosis.explanations
    if others:
        return "tied"
    is_replayed = best.replay >= REPLAYED and best.trial.telling_replay >= _MOST_TELLING
    return "replayed" if is_replayed and not diagnosis.could_be_chance(best) else "fits"


def _of(tally: Confirmation, size: int) -> str:
    known = tally.size - tally.unknown
    if known != size:
        return f"{known:,} of the elements"
    return f"the {known:,} elements" if known > 1 else "the output"


def healthy_evidence(healthy: Confirmation, size: int) -> str:
    sampled = "" if healthy.size == size else f" of {healthy.size:,} sampled elements"
    return f"The nearest healthy model reproduces {share(healthy.replay)}{sampled} bit for bit."


def evidence_for(diagnosis: Diagnosis, healthy: Confirmation) -> str:
    best, *others = diagnosis.explanations
    size, tally = diagnosis.sampled.summary.size, best.confirmation
    if tally is None:
        sentences = [f"Not replayed; it only fits. {best.hypothesis.fingerprint}"]
    elif diagnosis.together is not None:
        sentences = [
            f"With the other cause, a model of this reproduces {share(diagnosis.together)} of "
            f"{_of(tally, size)} bit for bit, and is within rounding of the rest."
        ]
    else:
        claim = (
            f"A model of this reproduces {share(tally.replay)} of {_of(tally, size)} bit for bit"
        )
        if tally.replay < REPLAYED:
            left = f" but {tally.unexplained:,}" if tally.unexplained else ""
            claim += f", and is within rounding of all the others{left}"
        sentences = [f"{claim}."]
        if diagnosis.telling < size / 10:
            sentences.append(
                f"Only {diagnosis.telling:,} can tell it from a healthy kernel, and it gives "
                f"{share(best.trial.telling_replay)} of those sampled."
            )
        if tally.unknown and best.hypothesis.reads_unknown_memory:
            sentences.append(f"The other {tally.unknown:,} depend on memory outside the dump.")
    sentences.append(healthy_evidence(healthy, size))
    if diagnosis.region:
        sentences.append("Those figures are of that part alone; the rest is within the budget.")
    if not diagnosis.sampled.summary.outside:
        sentences.append("The error is inside the budget, but no healthy model comes near it.")
    if diagnosis.could_be_chance(best):
        sentences.append(
            f"That is little data for {diagnosis.tried:,} models, so it could be chance: "
            "a larger dump would tell."
        )
    elif tally is not None and _order_is_unsure(diagnosis.sampled, best):
        sentences.append("With so few rows, other orders may give the same totals.")
    if others:
        sentences.append("These data cannot tell it from what follows; a live kernel may.")
    return " ".join(sentences)


def _order_is_unsure(sampled: SampledProblem, best: Explanation) -> bool:
    is_ordered = any(node.accumulator for node in best.hypothesis.formula.nodes)
    return is_ordered and sampled.problem.row_count < 4


def how_unlikely(sampled: SampledProblem, is_replayed: bool) -> Iterator[str]:
    """The budget for sums is statistical, so say whether any order could give the error."""
    if sampled.working.is_integer or not any(sampled.formula.find(*ACCUMULATIONS)):
        return
    with np.errstate(all="ignore"):
        is_impossible = sampled.judge("worst").outside.any()
    if is_impossible:
        yield f"No order of {sampled.working} additions could give an error this large."
    elif not is_replayed:
        yield (
            f"On the rows sampled, some order of {sampled.working} additions could give an error "
            "this large, but only one whose roundings nearly all lean the same way."
        )


def what_is_known(diagnosis: Diagnosis) -> Iterator[str]:
    """For an unexplained output: where it fails, and how."""
    sampled = diagnosis.sampled
    pattern, errors = sampled.pattern, sampled.summary
    if pattern.count == 1:
        yield f"The one failing element is at index {index_in(pattern.shape, pattern.first)}."
    else:
        yield f"The failing elements {pattern.words()}."
    if errors.nan_mismatches or errors.infinity_mismatches:
        yield (
            f"{errors.nan_mismatches:,} differ in being NaN, and "
            f"{errors.infinity_mismatches:,} in being infinite."
        )
    with np.errstate(all="ignore"):
        error = (sampled.actual - sampled.judged.reference)[sampled.failing]
        outward = error * np.sign(sampled.judged.reference[sampled.failing])
    for signs, (above, below) in (
        (error, ("too high", "too low")),
        (outward, ("too large in size", "too small in size")),
    ):
        signs = np.sign(signs[np.isfinite(signs)])
        if len(signs) >= 8 and abs(signs.mean()) > 0.8:
            most = share(float((1 + abs(signs.mean())) / 2))
            lean = above if signs.mean() > 0 else below
            yield f"They are biased: {most} of those sampled are {lean}."
            break
    yield from _wrong_sum(sampled)
    misses = (
        t for t in diagnosis.near_misses if t.left_over < 0.5 and t.hypothesis.guessed <= FITTED
    )
    if miss := next(misses, None):
        yield (
            f"The nearest miss is {miss.hypothesis.cause} ({miss.hypothesis.detail}). It explains "
            "only part of the output, so there may be a second fault."
        )


def _wrong_sum(sampled: SampledProblem) -> list[str]:
    with np.errstate(all="ignore"):
        if (total := lone_wrong_sum(sampled)) is None:
            return []
        value, excess, _ = recover(sampled, total)
        percentages = (100 * excess / abs(value - excess))[sampled.failing.any(1)]
    ends = dict.fromkeys(f"{amount(end)}%" for end in (percentages.min(), percentages.max()))
    return [
        f"Each sampled row is right but for one number, as if {reduction_words([total])} were off "
        f"by {' to '.join(ends)}. Look at that sum, and at what is done with it once for each row."
    ]
