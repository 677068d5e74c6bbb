"""How well a hypothesis accounts for a sample, as one score in bits. The lowest is the best.

The score is the length of a message that tells someone who has the reference what the kernel gave:
the hypothesis's prior and fitted bits, and then its misfit. docs/design.md explains the terms.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.replaying import Replay, Tally
from numtoolkit._engine.verdicts import judge
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import apply
from numtoolkit._graph.structure import unviewed
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis
from numtoolkit._hypotheses.sample import FAR, Sample, correction_bits, steps_apart
from numtoolkit._interpreters.variance import DEVIATIONS

REPLAYED = 0.99
FEWEST_TELLING = 4  # failing elements; fewer have many explanations, however well they match
# A model cannot know the last bit of a vendor's exp, so a narrow step now and then rounds the
# other way. It may leave this share of the failing elements unexplained.
LEFT_OVER = 0.05
# Bits for each failing element. Under a bound: a one-ULP error, reproduced three times in four.
# Under a variance, a failing element keeps the noise that helped it over the line.
_LEAST_GAIN = {True: 1.7, False: 1.0}
_BITS_A_DOUBLING = 8  # of the corrections that a model's output needs
_WORTH = 200  # independent elements, at most, that the size of a model's errors is worth
_CAP, _EXACT = 1e4, 0.02  # squared deviations: the most and the least that an error counts for
_ROUNDING = 1.15  # the root mean square of errors that are only rounding, in deviations
_EVEN = 8.0  # their kurtosis; a fault in a few places has a higher one
_UNRELATED = 0.5  # their correlation with the true values
_UNTELLING = 6.0  # bits. Zeros and NaN have many causes, so a fault that seldom gives them pays


@dataclass(frozen=True, eq=False)
class Trial:
    """How a hypothesis did on the sample. A gain is the log2 of how much it shrinks an error."""

    fault: Fault
    hypothesis: Hypothesis
    model: Problem
    prior: float  # the hypothesis's bits, and more if these symptoms are rare for its fault
    misfit: float = 0.0  # of a fingerprint, only against other fingerprints
    corrections: float = math.inf  # the bits that turn its output into the kernel's
    replay: float = 0.0
    telling_replay: float = 0.0  # of the failing elements alone, which no healthy kernel gives
    gain: float = 0.0  # the mean over the failing elements
    evidence: float = 0.0  # the sum over rows: one wrong total moves a whole row, so it counts once
    left_over: float = 0.0  # elements that it leaves unexplained, as a share of the failing ones
    is_tight: bool = False  # whether it takes many large errors down to the size of rounding
    tally: Tally | None = None  # of the whole output, once confirmed there; a fingerprint has none

    @property
    def fits(self) -> bool:
        return self.left_over <= LEFT_OVER

    @property
    def surplus(self) -> float:
        """The evidence that is left once the fitted bits are paid for."""
        return self.evidence - self.hypothesis.fitted

    @property
    def whole_replay(self) -> float:
        return 0.0 if self.tally is None else self.tally.replay

    def __str__(self) -> str:
        score = self.prior + self.misfit
        return f"{score:.1f} bits, replays {self.replay:.0%}, leaves {self.left_over:.0%}"


def model_of(problem: Problem, fault: Fault, hypothesis: Hypothesis) -> Problem:
    """Return the problem in which the hypothesis is what the kernel ought to do.

    A model may take the kernel's answer for right only where the reference does, as at a tie.
    Otherwise an edit that made everything tie would explain any output.
    """
    trusting = (n for n in problem.nodes if n.op == "where" and unviewed(n.args[1]).name == ACTUAL)
    if guards := {node.args[0]: partial(apply, "mul", node.args[0]) for node in trusting}:
        hypothesis = replace(hypothesis, edits={**hypothesis.edits, **guards})
    model = hypothesis.applied_to(problem)
    if fault.verdict == "imprecise":  # lost digits must not account for an overflow too
        model = model.but(root=rewrites.with_range_of(model.root, problem.working))
    if hypothesis.fingerprint and hypothesis.reads_unknown_memory and model.actual is not None:
        is_known = apply("same", model.root, model.root)
        model = model.but(root=apply("where", is_known, model.root, model.actual))
    return model


class Scales:
    """Weighs models against one sample. They must come nearer to it than `baseline` does."""

    def __init__(self, sample: Sample, baseline: np.ndarray) -> None:
        self.sample, self.is_bounded = sample, sample.problem.is_bounded
        self.before = steps_apart(sample.actual, baseline, sample.format)
        self.corrections = correction_bits(self.before)
        self.judged = True if sample.judged.unjudged is None else ~sample.judged.unjudged
        self.unchanged = sample.residuals(sample.judged.reference)
        # Under a variance, the elements that nearly fail tell as much as those that just do.
        self.telling = sample.failing | (not self.is_bounded and abs(self.unchanged) > 4)
        self.is_blank = sample.is_blank and sample.failures >= FEWEST_TELLING
        # A bound sees a row's errors move together. A variance has already allowed for that.
        self._worth = min(len(sample.actual) if self.is_bounded else sample.actual.size, _WORTH)
        self._spread = self._spread_of(sample.actual, sample.judged.reference, self.before)

    def weigh(self, fault: Fault, hypothesis: Hypothesis, model: Problem) -> Trial | None:
        """Return None unless the model comes far nearer to the failing outputs."""
        sample = self.sample
        is_rare = self.is_blank and not fault.leaves_blanks
        trial = Trial(fault, hypothesis, model, hypothesis.bits + (_UNTELLING if is_rare else 0))
        if hypothesis.fingerprint:
            return self._by_fingerprint(trial)
        if is_rare and np.isnan(sample.actual).all():
            return None  # countless changes turn everything to NaN
        value, fmt = sample.emulate(model), model.store.format
        if not value.any() and sample.variety > 2:
            return None  # or to zero, which would pass for a cause of the unwritten elements
        actual, is_aligned = sample.actual, hypothesis.actual is None
        if hypothesis.actual is not None:
            actual = sample.read(hypothesis.actual).astype(model.carrier)
        known = ~np.isnan(value) if hypothesis.reads_unknown_memory else np.ones(value.shape, bool)
        known &= self.judged
        apart = steps_apart(actual, model.store.round(value), fmt) * known
        # Of an output that is read in another way, nothing may be left that is not rounding.
        telling = self.telling & known if is_aligned else known
        before = self.before if is_aligned else 2.0**fmt.precision
        count = int(np.count_nonzero(telling))
        covers_few = is_aligned and 2 * np.count_nonzero(sample.failing & known) < sample.failures
        if count == 0 or covers_few:
            return None
        gains = np.log2((before + 0.25) / (apart + 0.25)) * telling
        if (gained := float(gains.sum())) < _LEAST_GAIN[self.is_bounded] * count:
            return None
        # Any shift mends the elements that err its way, so the model must do better overall too.
        corrections = correction_bits(apart)
        if corrections > self.corrections * (0.9 if self.is_bounded else 1):
            return None
        spread = self._spread_of(actual, value, apart)
        unreached = self._unreached(trial, actual, value, apart, before)
        by_row = gains.sum(1) / np.maximum(telling.sum(1), 1)
        evidence = float(by_row.sum()) * self._weight_of_a_row
        return replace(
            trial,
            misfit=_BITS_A_DOUBLING * math.log2(1 + corrections) + spread,
            corrections=corrections,
            replay=float(np.count_nonzero((apart == 0) & known) / np.count_nonzero(known)),
            telling_replay=float(np.mean(apart[telling] == 0)),
            gain=gained / count,
            evidence=evidence if self.is_bounded else max(evidence, self._spread - spread),
            left_over=unreached / min(count, max(sample.failures, 1)),
            is_tight=not unreached and count > _WORTH / 4 and gained > 3.3 * count and known.all(),
        )

    def _spread_of(self, actual: np.ndarray, value: np.ndarray, apart: np.ndarray) -> float:
        """Return the bits that the size of the errors takes, beyond the output's own rounding."""
        sample = self.sample
        excess = np.fmax(abs(actual - value) - spacing(actual, sample.format) / 2, 0)
        is_lost = ~np.isfinite(actual - value)
        squares = np.where(is_lost, _CAP, np.minimum((excess / sample.deviation) ** 2, _CAP))
        return self._worth / 2 * math.log2(1 + float(np.mean(squares * (apart > 0))) / _EXACT)

    def _unreached(
        self, trial: Trial, actual: Array, value: Array, apart: Array, before: Array
    ) -> float:
        """Return how many elements are further from the model than rounding could take them."""
        sample, usual = self.sample, self.sample.judged.bound
        if not apart.any():
            return 0
        replay = Replay(trial.model, sample.problem)
        usual = None if usual is None else np.where(np.isfinite(usual), usual, 0)
        reached = (apart == 0) | replay.reaches(actual, value, usual)
        if reached.all() and self.is_bounded:
            return 0
        if (own := sample.estimate(replay.structure).bound) is not None:
            # Misread inputs can be so large that their budget admits anything.
            is_useless = ~(own < np.fmax(abs(value), abs(actual))) & (apart > 4 * before)
            is_useless &= trial.fault.verdict != "imprecise"
            reached |= replay.reaches(actual, value, own) & ~is_useless
        count = int(np.count_nonzero(~reached))
        if self.is_bounded or trial.hypothesis.actual is not None or trial.hypothesis.store:
            return count
        widest = own if usual is None else usual if own is None else np.fmax(own, usual)
        errors = sample.residuals(value, sample.deviation_of(widest))[reached & (abs(value) < FAR)]
        is_rounding = not errors.size or np.mean(errors**2) <= _ROUNDING**2 + 8 / errors.size
        return count if is_rounding else max(count, 2 * LEFT_OVER * sample.failures)

    @cached_property
    def _weight_of_a_row(self) -> float:
        """How many failing rows of the whole a sampled one stands for. Repeats are no evidence."""
        sample, sampled = self.sample, len(self.sample.actual)
        rows = sample.summary.size if sample.rows is None else sample.rows.count
        unseen = sample.summary.outside / max(1, sample.failures)
        pairs = np.hstack([sample.actual, sample.judged.reference]).astype(float)
        distinct = len({row.tobytes() for row in pairs})
        return max(1.0, min(unseen, rows / sampled)) * distinct / sampled

    def _by_fingerprint(self, trial: Trial) -> Trial | None:
        sample, model, least = self.sample, trial.model, trial.hypothesis.least_use
        assert model.actual is not None
        if least is not None and not self._is_imprecise_throughout():
            return None
        estimate = sample.estimate(model)
        if judge(model, estimate, sample.read(model.actual)).outside.any():
            return None
        if least is None:
            return trial
        truth, deviation = sample.judged.reference, sample.deviation_of(estimate.bound)
        is_judged = (truth != 0) & np.isfinite(truth)
        errors = sample.residuals(estimate.value, deviation)[is_judged]
        deviation = deviation[is_judged]
        if errors.size < FEWEST_TELLING or not errors.any():
            return None
        size, signal = math.sqrt(np.mean(errors**2)), truth[is_judged] / deviation
        lean = np.mean(errors * signal) / (size * math.sqrt(np.mean(signal**2)))
        is_unrelated = abs(lean) < _UNRELATED + 2 / math.sqrt(errors.size)
        if not (least <= size <= _ROUNDING and is_unrelated and self._is_even(model, errors)):
            return None
        # The best has the errors' spread from element to element, and then their size.
        spread = min(errors.size, _WORTH) * float(np.mean(np.log2(deviation * size)))
        return replace(trial, misfit=spread - 3 * math.log2(min(size, 1)))

    def _is_imprecise_throughout(self) -> bool:
        """Whether more than a few odd elements say that the errors are too large."""
        typical = np.mean(np.minimum(self.unchanged**2, DEVIATIONS**2))
        return bool(self.sample.summary.outside >= FEWEST_TELLING or typical > 2)

    def _is_even(self, model: Problem, errors: np.ndarray) -> bool:
        """Neighbours can share errors, as along a scan, so one part may be uneven by chance."""
        sample, seen = self.sample, {self.sample.box}
        for place in (None, 0, sample.root.size - 1, min(sample.suspects), max(sample.suspects)):
            if place is not None and (other := sample.including([place])).box not in seen:
                seen.add(other.box)
                value, bound, _ = other.estimate(model)
                more = other.residuals(value, other.deviation_of(bound))
                errors = np.concatenate([errors, more[(value != 0) & np.isfinite(value)]])
            if np.mean(errors**4) <= _EVEN * np.mean(errors**2) ** 2:
                return True
        return False
