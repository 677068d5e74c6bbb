"""Work back from a kernel's outputs to the sum that it must have had for each row."""

from typing import NamedTuple

import numpy as np

from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.patterns import bare
from numtoolkit._hypotheses.sample import Sample

_MOST_STEPS = 24  # Newton's method on 1/s from far below only doubles s each time
_FEWEST_OUTPUTS = 8  # in a row, for one number not to account for them by chance


class Recovered(NamedTuple):
    """One value for each sampled row, NaN where the outputs say nothing."""

    value: np.ndarray
    excess: np.ndarray  # over the true sum
    noise: np.ndarray  # the standard error of `value`
    bound: np.ndarray  # on a healthy kernel's sum

    def on_grid(self, fmt: Format) -> np.ndarray:
        """Return whether each value could be a number of `fmt`."""
        return np.asarray(abs(round_to(self.value, fmt) - self.value) <= 4 * self.noise)

    def resolves(self, fmt: Format, times: int = 8) -> np.ndarray:
        """Return whether each value is known so well that this says something."""
        return np.asarray(times * self.noise < spacing(self.value, fmt))


def sums_of(sample: Sample) -> list[Node]:
    """Return the sums that can be recovered, which are those along the sample's rows."""
    return [node for node in sample.reductions if node.op in ("sum", "dot")]


def recover(sample: Sample, total: Node) -> Recovered:
    """Return the least-squares value of a node that has one value a row, with all else exact."""
    if (key := (recover, total)) not in sample.cache:
        sample.cache[key] = _fit(sample, total)
    return sample.cache[key]  # type: ignore[no-any-return]


def _output_given(sample: Sample, total: Node, value: np.ndarray) -> np.ndarray:
    """The other reductions keep their true values."""
    others = (node for node in sample.reductions if node is not total)
    return sample.exact(sample.root, {**{n: sample.exact(n) for n in others}, total: value})


def _fit(sample: Sample, total: Node) -> Recovered:
    true, bound, _ = sample.estimate(sample.problem, total)
    bound = np.zeros_like(true) if bound is None else bound
    weight = 1 / (np.fmax(sample.resolution, spacing(sample.actual, sample.format) / 2) + 1e-300)
    stays_positive = bare(total.args[0]).op in ("exp", "square", "abs")

    def row_sum(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(np.isfinite(values), values, 0).sum(1, keepdims=True))

    value = true
    for _ in range(_MOST_STEPS):
        nudge = 1e-6 * (abs(value) + bound) + 1e-300
        here, there = (_output_given(sample, total, v) for v in (value, value + nudge))
        residual, derivative = (sample.actual - here) * weight, (there - here) / nudge * weight
        information = row_sum(derivative * derivative + 0 * residual)
        move = row_sum(derivative * residual) / information
        value = np.maximum(value + move, value / 8) if stays_positive else value + move
        if not (abs(move) > 1e-3 / np.sqrt(information)).any():
            break
    outputs = sample.actual.shape[1]
    scatter = row_sum(residual * residual) / (outputs - 1) if outputs > 1 else 1 / 3
    parts = value, value - true, np.sqrt(scatter / information), bound
    return Recovered(*(np.ravel(part).astype(float) for part in parts))


def lone_wrong_sum(sample: Sample) -> Node | None:
    """Return the sum, if any, whose recovered value makes all of each sampled row right."""
    if sample.actual.shape[1] < _FEWEST_OUTPUTS or not np.isfinite(sample.actual).all():
        return None
    for total in reversed(sums_of(sample)):
        mended = _output_given(sample, total, recover(sample, total).value[:, None])
        if (abs(sample.actual - mended) <= 2 * sample.resolution).all():
            return total
    return None


def best_matches(sample: Sample, total: Node, excesses: np.ndarray) -> list[int]:
    """Return the few columns of (rows, candidates) `excesses` that each row's sum is off by."""
    recovered = recover(sample, total)
    allowed = 4 * recovered.noise + 2 * recovered.bound
    if len(sums_of(sample)) > 1:  # if they share the fault, this one is only roughly recovered
        allowed = allowed + np.median(np.nan_to_num(abs(recovered.excess))) / 3
    misfit = abs(excesses - recovered.excess[:, None]) / allowed[:, None]
    known = np.isfinite(misfit)
    score = np.where(known, misfit**2, 0).sum(0) / known.sum(0)
    return [int(column) for column in np.argsort(score)[:3] if score[column] < 1]
