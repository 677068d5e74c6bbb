"""The choices in a program that rounding or a tie leaves open, and the ways to make each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from numtoolkit._arithmetic.tensor_values import value_of
from numtoolkit._arithmetic.variance import DEVIATIONS, Spread
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply, broadcast, walk
from numtoolkit._program.steps import COMPARISONS, ELEMENTWISE
from numtoolkit._program.structure import number_in, ranked_by, sources_of, whole_numbers

LEAST_MASK = 2.0**13  # the size of a number that stands for infinity
_LONGEST_LISTED = 32  # of an order whose every form may be tried


def choices_in(roots: Sequence[Stage]) -> list[Stage]:
    """Return the stages whose other results no variance can stand for, operands first.

    They are orders, and the jumps that pick an index, set a mask, switch a whole row or cut at
    one of the values.
    """
    stages = walk(roots)
    jumps = [stage for stage in stages if _jumps(stage)]
    if not jumps:
        return []
    whole = whole_numbers(stages)
    picks = [root for root in roots if root in whole and _has_order(root)]
    for stage in stages:
        if stage.kind in ("gather", "scatter") and not _only_sorts(stage):
            picks.append(stage.args[1])
        elif stage.is_map("where") and any(map(_is_mask, stage.args[1:])):
            picks.append(stage.args[0])
        elif stage.is_map("less", "less_equal") and _compares_its_own(stage) and _has_order(stage):
            picks.append(stage)
        elif stage.kind != "gather":
            picks += [arg for arg in stage.args if arg.kind == "rank"]
        if stage.is_map("where", "mul"):
            gates = stage.args[: 1 if stage.step == "where" else 2]
            picks += [gate for gate in gates if gate.size < stage.size and _is_test(gate)]
    behind = set(walk(picks, stop=lambda stage: not whole.issuperset(stage.args)))
    return [
        stage
        for stage in jumps
        if stage in behind and stage.size and (stage.kind == "rank" or not whole >= {*stage.args})
    ]


def _jumps(stage: Stage) -> bool:
    if stage.kind == "map":
        return ELEMENTWISE[stage.step].jumps and not ELEMENTWISE[stage.step].slopes
    is_integer = stage.format is not None and stage.format.is_integer
    return stage.kind == "rank" or (stage.kind == "convert" and is_integer)


def _has_order(stage: Stage) -> bool:
    return any(one.kind == "rank" for one in walk([stage]))


def _is_test(stage: Stage) -> bool:
    return any(source.is_map(*COMPARISONS, "not", "and", "or") for source in sources_of(stage))


def _is_mask(stage: Stage) -> bool:
    return not abs(number_in(stage) or 0) < LEAST_MASK


def _only_sorts(stage: Stage) -> bool:
    """Return whether this takes an order's own keys, which are the same however ties fall."""
    x, order = stage.args
    if stage.kind != "gather" or order.kind != "rank":
        return False
    keys = ranked_by(order)
    return x in (keys, *(keys.args if keys.is_map("neg") else ()))


def _compares_its_own(stage: Stage) -> bool:
    return stage.is_map(*COMPARISONS) and bool(
        {*sources_of(stage.args[0])} & {*sources_of(stage.args[1])}
    )


def dependence(roots: Sequence[Stage], choice: Stage, labels: Stage) -> list[Stage]:
    """Return, for each element of the roots, the largest label in `choice` that reaches it."""
    found = {choice: labels}
    for stage in walk(roots):
        if stage is choice or not any(arg in found for arg in stage.args):
            continue
        parts = [found.get(arg) or broadcast(0, arg.shape) for arg in stage.args]
        if stage.kind in ("arrange", "reshape", "concatenate"):
            parts = [stage.but(args=tuple(parts))]
        elif stage.kind in ("gather", "scatter"):
            is_gather = stage.kind == "gather"
            parts[0] = stage.but(args=(parts[0], stage.args[1]), step="" if is_gather else "max")
            parts[1] = parts[1] if is_gather else build.reduce("max", parts[1], stage.axes)
        elif stage.axes:
            parts = [build.reduce("max", part, stage.axes) for part in parts]
        found[stage] = broadcast(reduce(partial(apply, "maximum"), parts), stage.shape)
    return [found.get(root) or broadcast(0, root.shape) for root in roots]


@dataclass(frozen=True, eq=False)
class Orders:
    """Each line of an order is a permutation of its keys, of which the first `count` are used."""

    keys: np.ndarray  # (lines, length)
    reach: np.ndarray  # how far a kernel's key may be from ours
    count: int
    is_stable: bool
    as_written: np.ndarray  # the order of the keys, with every rounding that the function has

    @property
    def ours(self) -> np.ndarray:
        return np.argsort(self.keys, stable=True)

    def in_doubt(self, ours: np.ndarray) -> np.ndarray:
        keys, reach = (np.take_along_axis(x, ours, 1) for x in (self.keys, self.reach))
        is_close = (keys + reach)[:, :-1] >= (keys - reach)[:, 1:]
        if self.is_stable:
            is_close &= reach[:, 1:] + reach[:, :-1] > 0
        return np.asarray(is_close[:, : self.count].any(1))

    def is_valid(self, line: int, order: np.ndarray) -> bool:
        keys, reach = self.keys[line, order], self.reach[line, order]
        is_same = (keys[1:] == keys[:-1]) & (reach[1:] == reach[:-1])  # in a kernel too, as a rule
        if self.is_stable and (is_same & (order[1:] < order[:-1])).any():
            return False
        return bool((np.maximum.accumulate(keys - reach) <= keys + reach).all())

    def guided(self, line: int, hint: np.ndarray) -> np.ndarray:
        """Return the order in which keys with a lower hint go first wherever they may."""
        return np.lexsort((hint, self.keys[line] + np.sign(hint) * self.reach[line]))

    def near(self, line: int, order: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the orders one swap away, from the last place used, as that decides the most."""
        keys, reach = self.keys[line], self.reach[line]
        for place in reversed(range(self.count)):
            later = order[place + 1 :]
            is_close = (keys - reach)[later] <= keys[order[place]] + reach[order[place]]
            for other in np.roll(np.flatnonzero(is_close), line) + place + 1:
                swapped = order.copy()
                swapped[place], swapped[other] = order[other], order[place]
                yield swapped

    def every(self, line: int, ours: np.ndarray) -> Iterator[np.ndarray] | None:
        keys, reach = self.keys[line], self.reach[line]

        def after(first: list[int], rest: np.ndarray) -> Iterator[np.ndarray]:
            if len(first) == self.count:
                yield np.concatenate([first, rest])
                return
            for one in rest[(keys - reach)[rest] <= (keys + reach)[rest].min()]:
                yield from after([*first, one], rest[rest != one])

        return after([], ours) if self.count <= _LONGEST_LISTED else None


@dataclass(frozen=True, eq=False)
class Jumps:
    """Each element of a line is a whole number from `low` to `high`."""

    ours: np.ndarray  # (lines, length)
    low: np.ndarray
    high: np.ndarray
    as_written: np.ndarray

    @property
    def count(self) -> int:
        return int(self.ours.shape[1])

    def in_doubt(self, _: np.ndarray) -> np.ndarray:
        return np.asarray((self.low < self.high).any(1))

    def is_valid(self, line: int, values: np.ndarray) -> bool:
        return bool(((self.low[line] <= values) & (values <= self.high[line])).all())

    def guided(self, line: int, hint: np.ndarray) -> np.ndarray:
        return np.where(hint > 0, self.high[line], self.low[line])

    def near(self, line: int, values: np.ndarray) -> Iterator[np.ndarray]:
        for place in np.flatnonzero(self.low[line] < self.high[line]):
            for step in (-1, 1):
                yield values + step * (np.arange(self.count) == place)

    def every(self, line: int, _: np.ndarray) -> Iterator[np.ndarray] | None:
        low, high = self.low[line], self.high[line]
        if not (high - low).sum() <= _LONGEST_LISTED:
            return None
        return map(np.array, itertools.product(*map(np.arange, low, high + 1)))


def as_lines(choice: Stage, x: np.ndarray) -> np.ndarray:
    """Return `x` as a matrix, with the axis of an order last."""
    x = np.moveaxis(x, choice.axis, -1) if choice.kind == "rank" else np.atleast_1d(x)
    return x.reshape(-1, x.shape[-1])


def from_lines(choice: Stage, lines: np.ndarray) -> np.ndarray:
    places = as_lines(choice, np.arange(choice.size).reshape(choice.shape))
    result = np.empty(choice.size)
    result[places] = lines[:, : places.shape[1]]
    return result.reshape(choice.shape)


def alternatives(
    choice: Stage, args: Sequence[Spread], rounded: list[np.ndarray]
) -> Orders | Jumps:
    """Return the ways to make a choice, from its operands, both exact and rounded as written."""
    values = [arg.value for arg in args]
    reaches = [0 * x if v is None else DEVIATIONS * v**0.5 for x, v, _ in args]
    reaches = [np.where(np.isfinite(x), r, 0) for x, r in zip(values, reaches, strict=True)]
    lines = partial(as_lines, choice)
    if choice.kind == "rank":
        keys = np.nan_to_num(values[0], nan=np.inf, neginf=-np.inf)
        count, is_stable = choice.shape[choice.axis], choice.step == "first"
        reach = lines(reaches[0]) / 2**0.5  # the errors of two keys add in squares
        return Orders(lines(keys), reach, count, is_stable, lines(rounded[0]).argsort(stable=True))
    ends = [(x - reach, x, x + reach) for x, reach in zip(values, reaches, strict=True)]
    results = [value_of(np, choice, list(corner)) for corner in itertools.product(*ends)]
    ours, low, high = value_of(np, choice, values), np.min(results, 0), np.max(results, 0)
    if _compares_its_own(choice):  # a value equals itself, unless a neighbour may take its place
        is_own = values[0] == values[1]
        across = tuple(np.flatnonzero(np.not_equal(values[0].shape, values[1].shape)))
        is_own &= ~((low < high) & ~is_own).any(across, keepdims=True)
        low, high = np.where(is_own, ours, low), np.where(is_own, ours, high)
    return Jumps(lines(ours), lines(low), lines(high), lines(value_of(np, choice, rounded)))
