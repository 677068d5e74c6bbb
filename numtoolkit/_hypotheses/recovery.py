"""Work back from a kernel's outputs to each row's sum, and to the terms that it lacks or adds."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.patterns import bare
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.tiles import powers_of_two

_MOST_STEPS = 24  # Newton's method on 1/s from far below only doubles s each time
_FEWEST_OUTPUTS = 8  # in a row, for one number not to account for them by chance
# Picks terms by their position and their number, so that a model also suits a shorter row.
Mask: TypeAlias = Callable[[Node, Node], Node]
_READ_OFF = 3  # bits; the least that a subset costs which was chosen to suit the output
_MOST_PARTS = 16  # that a row is split into evenly, as for a second pass or split-K
_WARPS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)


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


def _fit(sample: Sample, total: Node) -> Recovered:
    true, bound, _ = sample.estimate(sample.problem, total)
    bound = np.zeros_like(true) if bound is None else bound
    weight = 1 / (np.fmax(sample.resolution, spacing(sample.actual, sample.format) / 2) + 1e-300)
    stays_positive = bare(total.args[0]).op in ("exp", "square", "abs")

    def row_sum(values: np.ndarray) -> np.ndarray:
        return np.asarray(values.sum(1, keepdims=True, where=np.isfinite(values)))

    value = true
    for _ in range(_MOST_STEPS):
        nudge = 1e-6 * (abs(value) + bound) + 1e-300
        here, there = (sample.output_given(total, v) for v in (value, value + nudge))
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
        mended = sample.output_given(total, recover(sample, total).value[:, None])
        if (abs(sample.actual - mended) <= 2 * sample.resolution).all():
            return total
    return None


class Subset(NamedTuple):
    words: str  # with the verb that follows
    mask: Mask
    prior: float = 0.0
    reason: str = ""  # a clause that says what would pick these
    tiles: Sequence[int] = ()  # whose last, partial one it is
    fitted: float = 0.0


def last(count: int, length: int, prior: float = 0.0, reason: str = "") -> Subset:
    some = f"the last {count:,} of {length:,} elements are" if count > 1 else "the last element is"
    return Subset(some, lambda p, n: p >= n - count, prior, reason)


def run(start: int, stop: int, prior: float = 0.0, reason: str = "", period: int = 0) -> Subset:
    """Return neighbouring elements of each row, or of each stretch of `period` elements."""

    def mask(position: Node, _: Node) -> Node:
        phase = apply("mod", position, period) if period else position
        return apply("minimum", phase >= start, phase < stop)

    is_one = stop == start + 1
    which = f"element {start:,}" if is_one else f"elements {start:,} to {stop - 1:,}"
    where = f"every {period:,}" if period else "each row"
    return Subset(f"{which} of {where} {'is' if is_one else 'are'}", mask, prior, reason)


def lane(index: int, lanes: int, prior: float = 0.0) -> Subset:
    words = f"the elements of lane {index} of {lanes} (index % {lanes} == {index}) are"
    return Subset(words, run(index, index + 1, period=lanes).mask, prior)


def seams(size: int, width: int, prior: float = 0.0) -> Subset:
    """Return the first `width` elements of each block but the first."""

    def mask(position: Node, _: Node) -> Node:
        return apply("minimum", position >= size, apply("mod", position, size) < width)

    some = "the elements" if width == 1 else f"the {width} elements"
    return Subset(f"{some} where blocks of {size:,} meet are", mask, prior)


def matching(sample: Sample, total: Node, sign: int) -> Iterator[Subset]:
    """Yield the subsets that a sum is off by `sign` times, each with the bits of that choice."""
    terms = sign * np.prod([sample.exact(arg) for arg in total.args], axis=0).astype(float)
    length, (_, excess, noise, bound) = total.length, recover(sample, total)
    allowed = 4 * noise + 2 * bound
    if len(sums_of(sample)) > 1:  # if they share the fault, this one is only roughly recovered
        allowed += np.median(np.nan_to_num(abs(excess))) / 3

    def matches(sums: np.ndarray) -> list[int]:
        """Return the few columns of (rows, candidates) that each row's sum is off by."""
        misfit = abs(sums - excess[:, None]) / allowed[:, None]
        score = np.sum(misfit**2, 0, where=np.isfinite(misfit)) / np.isfinite(misfit).sum(0)
        return [int(column) for column in np.argsort(score)[:3] if score[column] < 1]

    def chosen(subset: Subset, choices: int = length) -> Subset:
        return subset._replace(fitted=math.log2(choices) + _READ_OFF)

    yield from (chosen(last(found + 1, length)) for found in matches(terms[:, ::-1].cumsum(1)))
    yield from (chosen(run(0, found + 1)) for found in matches(terms.cumsum(1)))
    parts = (-(-length // count) for count in range(2, _MOST_PARTS + 1))
    for size in dict.fromkeys((*powers_of_two(1, length), *parts)):
        blocks = _in_groups(terms, size)
        for found in matches(blocks.sum(2)):
            yield chosen(run(found * size, min(length, (found + 1) * size)))
        if size > 2 and matches(blocks[:, 1:, :1].sum(1)):
            yield seams(size, 1)._replace(fitted=8)
        if size in powers_of_two(2, 2048):
            yield from (chosen(lane(found, size), size) for found in matches(blocks.sum(1)))
    if warps := list(_warps(terms)):
        subsets, sums = zip(*warps, strict=True)
        yield from (chosen(subsets[found], len(warps)) for found in matches(np.stack(sums, 1)))


def _in_groups(terms: np.ndarray, size: int) -> np.ndarray:
    return np.pad(terms, ((0, 0), (0, -terms.shape[1] % size))).reshape(len(terms), -1, size)


def _warps(terms: np.ndarray) -> Iterator[tuple[Subset, np.ndarray]]:
    """Yield the sums of one warp of a block, or of all from one on, with loads of any width."""
    for warp in powers_of_two(32, min(1024, terms.shape[1])):
        by_warp = _in_groups(terms, warp).sum(2)
        for count in (count for count in _WARPS if count < by_warp.shape[1]):
            each = _in_groups(by_warp, count).sum(1)
            for first in range(count):
                for stop in {first + 1, count} if first else {1}:
                    subset = run(first * warp, stop * warp, period=count * warp)
                    yield subset, each[:, first:stop].sum(1)
