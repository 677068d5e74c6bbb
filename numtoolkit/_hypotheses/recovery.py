"""Work back from a kernel's outputs to the sum that it must have had for each row."""

from typing import NamedTuple

import numpy as np

from numtoolkit._floats.rounding import spacing
from numtoolkit._graph.formulas import FormulaNode, step
from numtoolkit._graph.primitives import ACCUMULATIONS
from numtoolkit._hypotheses.sampled_problem import SampledProblem

_MOST_STEPS = 24  # Newton's method on 1/s from far below only doubles s each time
_FEWEST_OUTPUTS = 8  # in a row, for one number not to account for them by chance


class Recovered(NamedTuple):
    """One value for each sampled row, NaN where the outputs say nothing."""

    value: np.ndarray
    excess: np.ndarray  # over the true sum
    noise: np.ndarray  # the standard error of `value`


def sums_of(sampled: SampledProblem) -> list[FormulaNode]:
    return [node for node in sampled.reductions if node.op in ("sum", "dot")]


def terms_of(sampled: SampledProblem, total: FormulaNode) -> np.ndarray:
    terms = sampled.exact(step("mul", *total.args) if total.op == "dot" else total.args[0])
    return np.broadcast_to(terms, sampled.rows.frame.shape).astype(float)


def recover(sampled: SampledProblem, total: FormulaNode) -> Recovered:
    """The least-squares value of `total` in each row, with all else exact."""
    if total not in sampled.recovered:
        sampled.recovered[total] = _fit(sampled, total)
    return sampled.recovered[total]  # type: ignore[no-any-return]


def _fit(sampled: SampledProblem, total: FormulaNode) -> Recovered:
    true, bound, _ = sampled.estimate(total)
    later = [node for node in sampled.reductions if node != total]
    weight = 1 / (np.fmax(sampled.resolution, spacing(sampled.actual, sampled.output) / 2) + 1e-300)
    stays_positive = total.args[0].op in ("exp", "square", "abs")

    def row_sum(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(np.isfinite(values), values, 0).sum(1, keepdims=True))

    value = true
    for _ in range(_MOST_STEPS):
        nudge = 1e-6 * (abs(value) + bound) + 1e-300
        here, there = (sampled.exact_given({total: v}, later) for v in (value, value + nudge))
        residual, derivative = (sampled.actual - here) * weight, (there - here) / nudge * weight
        information = row_sum(derivative * derivative + 0 * residual)
        move = row_sum(derivative * residual) / information
        value = np.maximum(value + move, value / 8) if stays_positive else value + move
        if not (abs(move) > 1e-3 / np.sqrt(information)).any():
            break
    outputs = sampled.actual.shape[1]
    scatter = row_sum(residual * residual) / (outputs - 1) if outputs > 1 else 1 / 3
    noise = np.sqrt(scatter / information)
    return Recovered(*(np.ravel(part).astype(float) for part in (value, value - true, noise)))


def lone_wrong_sum(sampled: SampledProblem) -> FormulaNode | None:
    """The sum, if there is one, whose recovered value makes all of each sampled row right."""
    if sampled.actual.shape[1] < _FEWEST_OUTPUTS or not np.isfinite(sampled.actual).all():
        return None
    for total in reversed(sums_of(sampled)):
        others = [node for node in sampled.reductions if node != total]
        mended = sampled.exact_given({total: recover(sampled, total).value[:, None]}, others)
        if (abs(sampled.actual - mended) <= 2 * sampled.resolution).all():
            return total
    return None


def best_matches(sampled: SampledProblem, total: FormulaNode, excesses: np.ndarray) -> list[int]:
    """The few columns of (rows, candidates) `excesses` that are what each row's sum is off by."""
    recovered = recover(sampled, total)
    allowed = 4 * recovered.noise + 2 * np.asarray(sampled.estimate(total).bound, float).ravel()
    # Where other sums share the fault, this one's recovered value is only roughly right.
    allowed = (
        allowed + (len(sums_of(sampled)) > 1) * np.median(np.nan_to_num(abs(recovered.excess))) / 3
    )
    misfit = abs(excesses - recovered.excess[:, None]) / allowed[:, None]
    known = np.isfinite(misfit)
    score = np.where(known, misfit**2, 0).sum(0) / known.sum(0)
    return [int(column) for column in np.argsort(score)[:3] if score[column] < 1]


def loosened(sampled: SampledProblem, model: FormulaNode) -> FormulaNode:
    """`model`, with each total allowed twice the drift that it shows here.

    In order, a sum can stall, and then it leaves even a narrow accumulator's budget.
    """

    def change(old: FormulaNode, new: FormulaNode) -> FormulaNode:
        if old.op not in ACCUMULATIONS:
            return new
        modelled = sampled.rows.replay(sampled.rows.problem.but(formula=old))[:, :1]
        drift = np.median(np.fmin(abs(modelled / sampled.exact(old) - 1), 1))
        return step("copy", new, slack=2 * float(drift))

    return model.rewrite(change)
