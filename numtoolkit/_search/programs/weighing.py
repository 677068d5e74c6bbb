"""How well a change to a program accounts for a sample of a failing output."""

import math
from dataclasses import dataclass

import numpy as np

from numtoolkit._graph.nodes import Node
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change
from numtoolkit._hypotheses.programs.sampled_output import FEWEST_TELLING, Part, SampledOutput
from numtoolkit._interpreters.variance import DEVIATIONS
from numtoolkit._results.comparison import Comparison

MENDED = 0.75  # the share of the failures, and of the squared error, that a cause must remove
ROUNDING = 1.15  # the root mean square of errors that are only rounding, in deviations
_EVEN = 8.0  # their kurtosis; a fault in a few places has a higher one
_UNRELATED = 0.5  # their correlation with the true values
_WORTH = 200  # independent elements, at most, that a comparison of two models' errors is worth
_CAP, _EXACT = 1e4, 0.02  # squared deviations: the most and the least that an error counts for
_UNTELLING = 4.0  # nats. Zeros and NaN have many causes, so a fault that seldom gives them pays
_FAR_BETTER = 100  # times, in squared error
_LEAST_JUDGED = 0.5  # the share of the failures that a model must give values for


@dataclass(frozen=True)
class Candidate:
    fault: Fault
    change: Change
    root: Node
    cost: float  # in nats: its rarity, less what it gains over the unchanged program
    left: float = 0.0  # the share of the sample's failures that stay
    is_tight: bool = False  # whether it takes large errors down to the least that a model could
    shrinks: float = 0.0  # the factor by which it shrinks the typical failing element's error
    errors: Comparison | None = None  # from the changed program, once it is confirmed


def weigh(sampled: SampledOutput, fault: Fault, change: Change) -> Candidate:
    """By value alone, against the unchanged function's budget."""
    part, root = sampled.part, change.applied_to(sampled.root)
    value = sampled.predict(root)
    known = ~np.isnan(value) if change.reads_unknown_memory else np.ones(value.shape, bool)
    errors, failures = part.residuals(value), max(int(part.failing.sum()), 1)
    # Outliers are capped: the changed program's own budget will judge them.
    squares = np.where(known, np.minimum(errors**2, _CAP), 1.0)
    earlier = np.minimum(part.unchanged**2, _CAP)
    left = max(
        float(((abs(errors) > DEVIATIONS) & known).sum() / failures),
        float(squares[part.failing].sum() / max(earlier[part.failing].sum(), 1)),
    )
    is_blind = (part.failing & ~known).sum() > (1 - _LEAST_JUDGED) * failures
    # Countless changes turn everything to NaN.
    is_blind |= np.isnan(part.actual).all() and not fault.leaves_blanks
    shrinking = (earlier.mean() + _EXACT) / (squares.mean() + _EXACT)
    gain = min(errors.size, _WORTH) / 2 * math.log(shrinking)
    rarity = change.rarity + _UNTELLING * (part.is_blank and not fault.leaves_blanks)
    is_model = known.all() and not (change.fingerprint or part.is_blank)
    is_far_better = failures > _WORTH / 4 and shrinking > _FAR_BETTER
    return Candidate(
        fault,
        change,
        root,
        rarity - gain,
        math.inf if is_blind and not change.fingerprint else left,
        bool(is_model and is_far_better and abs(errors).max() < 4),
        _shrinking(part.unchanged[part.failing], errors[part.failing]) if is_model else 0.0,
    )


def _shrinking(before: np.ndarray, after: np.ndarray) -> float:
    logarithms = np.log(np.hypot(before, 1) / np.hypot(after, 1))
    return float(np.exp(logarithms.mean())) if len(before) > _WORTH / 4 else 0.0


def weigh_widened(sampled: SampledOutput, fault: Fault, change: Change) -> Candidate | None:
    """For a rounding that cannot be replayed: None unless the errors look like its own."""
    part, root = sampled.part, change.applied_to(sampled.root)
    errors, deviation, truth = _widened(sampled, root, part)
    if errors.size < FEWEST_TELLING or not 0 < abs(errors).max() < DEVIATIONS + 2:
        return None
    size, signal = math.sqrt(np.mean(errors**2)), truth / deviation
    lean = np.mean(errors * signal) / (size * math.sqrt(np.mean(signal**2)))
    is_unrelated = abs(lean) < _UNRELATED + 2 / math.sqrt(errors.size)
    if not ((change.least_use or 0) <= size <= ROUNDING and is_unrelated):
        return None
    # Neighbours can share their errors, as along a scan, so one part may look uneven by chance.
    elsewhere = (_widened(sampled, root, other)[0] for other in sampled.other_parts)
    if not (_is_even(errors) or _is_even(np.concatenate([errors, *elsewhere]))):
        return None
    # The best has the errors' spread from element to element, and then their size.
    spread_out = min(errors.size, _WORTH) * np.mean(np.log(deviation * size))
    return Candidate(fault, change, root, spread_out + change.rarity - 3 * math.log(min(size, 1)))


def _widened(sampled: SampledOutput, root: Node, part: Part) -> tuple[np.ndarray, ...]:
    """The errors in a changed program's deviations, those deviations, and the true values."""
    spread = sampled.problem.spread(root, sampled.level, part.box)
    deviation = part.deviation_of(spread)
    is_judged = (part.truth != 0) & np.isfinite(part.truth)
    arrays = part.residuals(spread.value, deviation), deviation, part.truth
    return tuple(array[is_judged] for array in arrays)


def _is_even(errors: np.ndarray) -> bool:
    return bool(np.mean(errors**4) <= _EVEN * np.mean(errors**2) ** 2)
