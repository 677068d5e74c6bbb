"""How a kernel feeds a long sum to a matrix unit, and the ways that libraries are known to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from numtoolkit._floats.formats import FLOAT16, FLOAT32, TF32, Format
from numtoolkit._floats.rounding import RoundingMode
from numtoolkit._interpreters.block_sums import dot, load, padded
from numtoolkit._interpreters.matrix_units import Unit, units_for

HEALTHY_RUN = 128  # float8 products that cuBLAS leaves in a narrow unit before it promotes them
_TILES = (64, 32, 128)  # along K, commonest first
_PARTS = (2, 4, 8, 3, 16, 5, 6, 7, 32, *range(9, 16), 64)
_LOADINGS: tuple[RoundingMode, ...] = ("toward_zero", "nearest_away", "nearest_even")


@dataclass(frozen=True)
class Schedule:
    """K is dealt to `parts`, `turn` products at a time. Each part sums runs of `promote_every`
    from zero. The runs, and then the parts, are added in order by ordinary additions.
    """

    unit: Unit
    formats: tuple[Format, Format]
    promote_every: int | None = None
    parts: int = 1
    turn: int = 1
    first_tile: int = 0  # products in a short tile that comes first, as in CUTLASS 2
    loading: RoundingMode = "toward_zero"  # of float32 operands, to TF32
    accumulator: Format = FLOAT32

    def part_length(self, depth: int) -> int:
        return -(-depth // (self.parts * self.turn)) * self.turn

    def run(self, depth: int) -> int:
        """The most products that stay in the unit's own total."""
        return min(self.promote_every or depth, self.part_length(depth))

    def totals(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """In float64. Operands have the summed axis first, and their other axes broadcast."""
        runs = map(self._in_runs, (left, right), self.formats)
        sums = dot(self.unit, next(runs), next(runs), self.formats, 0.0, self.accumulator)
        with np.errstate(all="ignore"):
            parts = np.add.accumulate(sums.astype(self.accumulator.dtype))[-1]
            return np.asarray(np.add.accumulate(parts)[-1], np.float64)

    def _in_runs(self, operand: np.ndarray, fmt: Format) -> np.ndarray:
        """As (products in a run, runs in a part, parts, ...)."""
        values, rest = load(operand, fmt, self.loading), operand.shape[1:]
        if self.first_tile:
            head, tail = np.split(values, [self.first_tile])
            values = np.concatenate([padded(head, self.unit.block), tail])
        turns = padded(values, self.parts * self.turn).reshape(-1, self.parts, self.turn, *rest)
        parts = turns.swapaxes(1, 2).reshape(-1, self.parts, *rest)
        run = min(self.promote_every or len(parts), len(parts))
        runs = padded(parts, run).reshape(-1, run, self.parts, *rest)
        return np.ascontiguousarray(runs.swapaxes(0, 1))


def usual_schedule(formats: tuple[Format, Format]) -> Schedule | None:
    """A narrow unit that is promoted as in cuBLAS, if one takes these formats."""
    narrow = (unit for unit in units_for(*formats) if unit.is_narrow)
    return next((Schedule(unit, formats, HEALTHY_RUN) for unit in narrow), None)


def schedules(formats: tuple[Format, Format], depth: int) -> Iterator[Schedule]:
    """Commonest first, and each healthy one before the faulty ones that resemble it."""
    distinct: dict[tuple[object, ...], Unit] = {}
    for unit in units_for(*formats):
        distinct.setdefault((unit.block, unit.fraction_bits, unit.rule), unit)
    loadings = _LOADINGS if TF32 in formats else _LOADINGS[:1]
    plain = [Schedule(unit, formats, loading=way) for unit in distinct.values() for way in loadings]
    promoted = [
        replace(schedule, promote_every=run)
        for run in (HEALTHY_RUN, 64, 32)
        for schedule in plain
        if schedule.unit.is_narrow and run < depth
    ]
    usual = [s for s in promoted if s.promote_every == HEALTHY_RUN]
    yield from (*usual, *plain, *promoted[len(usual) :])
    for schedule in plain:
        if FLOAT16 in schedule.unit.accumulators(formats[0]):
            yield replace(schedule, accumulator=FLOAT16)
    for first in dict.fromkeys(depth % tile for tile in _TILES if tile < depth):
        yield from (replace(s, first_tile=first) for s in plain if first % s.unit.block)
    # Recorded units have the first claim on a search's time.
    for confirmed in (True, False):
        bases = [s for s in (*usual, *plain) if s.unit.confirmed == confirmed]
        for parts, turn in _splits(depth):
            split = (replace(base, parts=parts, turn=turn) for base in bases)
            yield from (s for s in split if (s.promote_every or 0) < s.part_length(depth))


def _splits(depth: int) -> list[tuple[int, int]]:
    """(parts, turn): among blocks in one stretch each, or among warps in short turns."""
    even = [-(-depth // (parts * tile)) * tile for parts in _PARTS for tile in _TILES]
    lengths = dict.fromkeys([*even[:9], *(2**power for power in range(5, 13)), *even[9:]])
    stretches = [(-(-depth // length), length) for length in lengths if length < depth]
    turns = [(parts, turn) for parts in (2, 4) for turn in (32, 64, 16) if parts * turn < depth]
    return [*stretches[:6], *turns, *stretches[6:]]
