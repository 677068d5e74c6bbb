"""Hold an output to the budget of a changed program: on the sample, elsewhere, and on the whole."""

import numpy as np

from numtoolkit._engine.host.passes import summarise_on_host
from numtoolkit._engine.programs.boxes import slices
from numtoolkit._engine.programs.problem import BOUND
from numtoolkit._hypotheses.programs.change import Change
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput, part_of_formula
from numtoolkit._interpreters.variance import DEVIATIONS, UNKNOWN, Level, Spread
from numtoolkit._measure.compare import measure
from numtoolkit._results.comparison import Comparison
from numtoolkit._search.programs.weighing import MENDED, ROUNDING, Candidate


def holds_on_sample(sampled: SampledOutput, candidate: Candidate) -> bool:
    """With errors no larger than rounding's."""
    part = sampled.part
    spread = sampled.problem.spread(candidate.root, _widest(sampled), part.box)
    bound = part_of_formula(sampled.errors, BOUND)[slices(part.box)]
    spread = _allowing(bound, spread, candidate.change)
    errors = part.residuals(spread.value, part.deviation_of(spread))
    if np.mean(errors**2) > ROUNDING**2 + 8 / errors.size:
        return False
    return not summarise_on_host(
        sampled.problem.as_formula(sampled.output, spread, part.box)
    ).outside


def holds_elsewhere(sampled: SampledOutput, candidate: Candidate) -> bool:
    """Roughly, to save a pass over the whole for a change that suits only the sample."""
    for part in sampled.other_parts:
        value = sampled.predict(candidate.root, part)
        is_outside = abs(part.residuals(value)) > DEVIATIONS
        is_outside &= ~(np.isnan(value) & candidate.change.reads_unknown_memory)
        if is_outside.sum() > (1 - MENDED) * max(part.failing.sum(), is_outside.size / 16):
            return False
    return True


def on_the_whole(
    sampled: SampledOutput, output: str, before: Comparison, candidate: Candidate
) -> Comparison:
    """An output against the changed program. It may be another than the one that was searched."""
    problem, root = sampled.problem, candidate.root
    if output != sampled.output:
        root = candidate.change.applied_to(problem.node_of(output))
    spread = sampled.on_device.spread(root, _widest(sampled))
    spread = _allowing(part_of_formula(before, BOUND), spread, candidate.change)
    return measure(problem.as_formula(output, spread), root.shape)


def _widest(sampled: SampledOutput) -> Level:
    """A change may bring new operands to round, unless the output was held to a tighter level."""
    is_held_down = sampled.level < sampled.problem.levels(sampled.root)[-1]
    return sampled.level if is_held_down else Level.DECLARED


def _allowing(bound: np.ndarray, spread: Spread, change: Change) -> Spread:
    """A faulty kernel may still round what the function does, so its `bound` holds as well."""
    value, variance = np.asarray(spread.value), np.minimum((bound / DEVIATIONS) ** 2, UNKNOWN)
    if spread.variance is not None:
        variance = np.maximum(variance, np.asarray(spread.variance))
    if change.reads_unknown_memory:
        value, variance = np.nan_to_num(value, nan=0), np.where(np.isnan(value), UNKNOWN, variance)
    return Spread(value, variance)
