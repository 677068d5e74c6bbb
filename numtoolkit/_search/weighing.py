"""Test a hypothesis: first on the sampled rows, then on the whole tensor."""

import math
import operator
import time
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._engine.main_pass import is_diagnosed_on_gpu, summarise_problem
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.sources import Box, read
from numtoolkit._engine.tiles import Tiling, flat_indices
from numtoolkit._engine.verdicts import judge
from numtoolkit._floats.arrays import Array, total
from numtoolkit._graph.rewrites import at_working_precision
from numtoolkit._hypotheses.distance import description_bits, same_bits, steps_apart
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._hypotheses.sampled_rows import LONGEST_WHOLE_ROW, portion, spread
from numtoolkit._results.hypothesis import Hypothesis

# A model cannot know the last bit of a vendor's exp, so a narrow step now and then rounds the
# other way. It may leave this share of the failing elements unexplained.
LEFT_OVER = 0.05
_LEAST_GAIN = 1.7  # bits for each failing element: a one-ULP error, reproduced three times in four
_MOST_BITS_LEFT = 0.9
_COUNTEREXAMPLES = 6
_WIDTH = 1.5  # budgets around a model's output: one for the kernel, and some for the model
_MOST_TURNS = 1 << 13
_LARGEST_LOOPED_PRODUCT = 1 << 23


@dataclass(frozen=True)
class Trial:
    """How a hypothesis did on the sample. A gain is the log2 of how much it shrinks an error."""

    hypothesis: Hypothesis
    bits: float  # to correct its output into the kernel's
    replay: float
    telling_replay: float  # of the failing elements alone, which a healthy kernel does not give
    gain: float  # the mean over the failing elements
    evidence: float  # the sum over rows: one wrong total moves a whole row, so a row counts once
    left_over: float  # elements that it leaves unexplained, as a share of the failing ones

    @property
    def fits(self) -> bool:
        return self.left_over <= LEFT_OVER


@dataclass(frozen=True)
class Confirmation:
    size: int = 0  # of the part of the output that was covered
    matched: int = 0
    unknown: int = 0  # the elements that depend on memory outside the dump, or have no answer
    unexplained: int = 0
    counterexamples: tuple[int, ...] = ()  # a few flat indices of the unexplained

    def __add__(self, other: "Confirmation") -> "Confirmation":
        joined = Confirmation(*map(operator.add, vars(self).values(), vars(other).values()))
        return replace(joined, counterexamples=joined.counterexamples[:_COUNTEREXAMPLES])

    @property
    def replay(self) -> float:
        return self.matched / (self.size - self.unknown) if self.size > self.unknown else 1.0


def within_reach(problem: Problem, actual: Array, value: Array, bound: Array | None) -> Array:
    printed = problem.uncertainty.get(ACTUAL)
    width = total(None if bound is None else _WIDTH * bound, printed and printed.around(actual))
    reached = problem.store.matches(actual, value)
    return reached if width is None else reached | problem.store.admits(actual, value, width)


def _structure(problem: Problem) -> Problem:
    return problem.but(formula=at_working_precision(problem.formula))


def weigh(sampled: SampledProblem, hypothesis: Hypothesis, baseline: np.ndarray) -> Trial | None:
    """None unless the model comes far nearer to the failing outputs than `baseline` does."""
    sampled.keep_time()
    if hypothesis.formula.varies > sampled.formula.varies:
        return None  # it has a value for each element, and the output has one a row
    problem, rows = hypothesis.applied_to(sampled.rows.problem), sampled.rows
    if hypothesis.changes.keys() - {"store", "uncertainty"}:
        rows = sampled.rows_of(problem)
    if hypothesis.fingerprint:
        estimate = rows.run(problem.budget(), problem.formula, {})
        outside = np.count_nonzero(judge(problem, estimate, rows.stored).outside)
        return None if outside else Trial(hypothesis, math.inf, 0.0, 0.0, 0.0, 0.0, 0.0)

    value, actual = rows.replay(problem), rows.actual
    predicted = problem.store.round(value)
    known = ~(np.isnan(value) & hypothesis.reads_unknown_memory)
    if is_aligned := not hypothesis.changes.keys() & {"axes", "actual"}:
        known &= True if sampled.judged.unjudged is None else ~sampled.judged.unjudged
    apart = steps_apart(actual, predicted, problem.store.format) * known
    if is_aligned:
        failing, before = sampled.failing & known, steps_apart(actual, baseline, sampled.output)
    else:  # other rows, or the output rearranged: nothing may be left that is not rounding
        failing, before = known, np.full(actual.shape, 2.0**problem.store.format.precision)
    count = int(np.count_nonzero(failing))
    if count == 0 or (is_aligned and 2 * count < sampled.failures):
        return None
    gains = np.log2((before + 0.25) / (apart + 0.25)) * failing
    bits = description_bits(apart)
    # Any shift mends the elements that err its way, so the model must do better overall too.
    if gains.sum() < _LEAST_GAIN * count or bits > _MOST_BITS_LEFT * description_bits(before):
        return None

    reached = apart == 0
    if not reached.all():
        structure = _structure(problem)
        bound = rows.run(structure.budget(), structure.formula, {}).bound
        reached |= within_reach(problem, actual, value, bound)
        if is_aligned and "inputs" in hypothesis.changes and bound is not None:
            # Misread inputs can be so large that their budget admits anything.
            admits_anything = ~(bound < np.fmax(abs(value), abs(actual)))
            reached &= ~(admits_anything & (apart > 4 * before))
    unseen = sampled.summary.outside / max(1, sampled.failures)
    whole = max(1.0, min(unseen, sampled.problem.row_count / len(sampled.actual)))
    by_row = gains.sum(1) / np.maximum(failing.sum(1), 1)
    return Trial(
        hypothesis,
        bits=bits * sampled.actual.size / actual.size,
        replay=float(np.count_nonzero((apart == 0) & known) / np.count_nonzero(known)),
        telling_replay=float(np.mean(apart[failing] == 0)),
        gain=float(gains.sum() / count),
        evidence=whole * float(by_row.sum()) * sampled.distinct_share,
        left_over=int(np.count_nonzero(~reached)) / min(count, sampled.failures),
    )


def confirm(
    problem: Problem, hypothesis: Hypothesis, failing_share: float, deadline: float = math.inf
) -> Confirmation:
    """Replay the hypothesis on all of `problem`, or on as much as there is time for."""
    problem = hypothesis.applied_to(problem)
    if _replays_on_gpu(problem):
        return _confirmed_on_gpu(problem, hypothesis.reads_unknown_memory, deadline)
    problem = problem.on_host()
    if not problem.is_quick_in_order and any(node.order for node in problem.formula.nodes):
        problem = portion(problem, _LARGEST_LOOPED_PRODUCT)
    tiling, model, budget = Tiling.of(problem), problem.model(), _structure(problem).budget()
    store, output = problem.store, problem.actual
    assert output is not None

    def work(panel: Box) -> Confirmation:
        tally, bounds, passed = Confirmation(), tiling.evaluate(panel, budget), 0
        for tile, (box, result) in enumerate(tiling.evaluate(panel, model)):
            actual = read(output, box).astype(problem.carrier)
            value = np.broadcast_to(np.asarray(result, problem.carrier), actual.shape)
            predicted = store.round(value)
            settled = same_bits(actual, predicted)
            matched = int(np.count_nonzero(settled))
            if hypothesis.reads_unknown_memory or not store.format.has_nan:
                settled = settled | np.isnan(predicted)
            unknown = int(np.count_nonzero(settled)) - matched
            unexplained, missed = actual.size - matched - unknown, ()
            # A few mismatches could not sink the hypothesis, and are not worth a budget.
            if unexplained > actual.size * failing_share * LEFT_OVER / 5:
                for _ in range(tile + 1 - passed):
                    _, estimate = next(bounds)
                passed = tile + 1
                reached = settled | within_reach(problem, actual, value, estimate.bound)
                local = np.flatnonzero(~reached)
                unexplained, picked = len(local), local[spread(len(local), _COUNTEREXAMPLES)]
                missed = tuple(flat_indices(box, picked, problem.output_shape).tolist())
            tally += Confirmation(actual.size, matched, unknown, unexplained, missed)
        return tally

    tally = Confirmation()
    for part in tiling.map(work):
        tally += part
        if time.monotonic() > deadline:
            break
    return tally


def _replays_on_gpu(problem: Problem) -> bool:
    """Each addition that follows another in a lane is a launch there."""
    orders = (node.order for node in problem.formula.nodes if node.order)
    is_short = all(order.turns(problem.row_length) <= _MOST_TURNS for order in orders)
    is_plain = problem.model().carrier == np.float64 and not problem.is_contraction
    fits = problem.row_length <= LONGEST_WHOLE_ROW
    return is_short and is_plain and fits and is_diagnosed_on_gpu(problem)


def _confirmed_on_gpu(problem: Problem, has_unknowns: bool, deadline: float) -> Confirmation:
    from numtoolkit._engine.gpu.diagnosing import replayed_on_device

    tally = Confirmation()
    for counts, missed in replayed_on_device(problem, _Sorter(has_unknowns)):
        tally += Confirmation(*counts, tuple(missed.tolist()))  # type: ignore[arg-type, call-arg]
        if time.monotonic() > deadline:
            break
    return tally


@dataclass(frozen=True)
class _Sorter:
    """Tells the elements that are matched, those that are unknown, and those unexplained."""

    has_unknowns: bool

    def __call__(
        self, problem: Problem, actual: Array, value: Array, bound: Array
    ) -> tuple[Array, ...]:
        predicted = problem.store.round(value)
        matched, may_be_unknown = same_bits(actual, predicted), not problem.store.format.has_nan
        unknown = ~matched & (predicted != predicted) & (self.has_unknowns or may_be_unknown)
        return matched, unknown, ~(matched | unknown | within_reach(problem, actual, value, bound))


def holds_throughout(problem: Problem, hypothesis: Hypothesis) -> bool:
    """For a hypothesis with a fingerprint: whether its own budget holds the whole output."""
    return summarise_problem(hypothesis.applied_to(problem)).outside == 0


def replay_share(problem: Problem, hypothesis: Hypothesis) -> Confirmation:
    """The bits reproduced, on a portion of a large problem, with no budget computed."""
    return confirm(portion(problem, 1 << 20), hypothesis, failing_share=math.inf)
