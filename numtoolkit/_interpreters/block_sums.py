"""The very bits of a matrix unit's dot products, and the ways that kernels feed it a long sum.

Operands have the summed axis first, and their other axes broadcast. Everything is carried in
float64, which holds each product and each block's sum exactly.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT16, FLOAT32, TF32, Format
from numtoolkit._floats.rounding import RoundingMode, round_to
from numtoolkit._interpreters.matrix_units import Unit, units_for

# The exponent of zero. Any product with it lies below every other term, and takes no part in
# aligning them.
_ABSENT = -450
_SCALED_TOGETHER = 16  # float4 products
HEALTHY_RUN = 128  # float8 products that cuBLAS leaves in a narrow unit before it promotes them
_TILES = (64, 32, 128)  # along K, commonest first
_PARTS = (2, 4, 8, 3, 16, 5, 6, 7, 32, *range(9, 16), 64)
_LOADINGS: tuple[RoundingMode, ...] = ("toward_zero", "nearest_away", "nearest_even")


def load(values: np.ndarray, fmt: Format, rounding: RoundingMode = "toward_zero") -> np.ndarray:
    """An operand in float64. A unit ignores float32's low bits, unless the kernel rounds first."""
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64, order="C")
    return round_to(wide, TF32, rounding) if fmt is TF32 else wide


def dot(
    unit: Unit,
    left: np.ndarray,
    right: np.ndarray,
    formats: tuple[Format, Format],
    start: np.ndarray | float = 0.0,
    accumulator: Format = FLOAT32,
) -> np.ndarray:
    """`start` plus the products, block after block. A last, short block is filled with zeros.

    NaN and infinities spread as in IEEE 754, and a sum past the accumulator's range is infinite.
    """
    left, right = padded(left, unit.block), padded(right, unit.block)
    if unit.rule == "interleaved":  # the operands are widened first, which normalises subnormals
        formats, places = (FLOAT16, FLOAT16), np.arange(len(left))
        alternate_pairs = np.lexsort((places % 4 // 2, places // unit.block))
        left, right = left[alternate_pairs], right[alternate_pairs]
    elif unit.rule == "pairwise":
        left, right = map(_flushed, (left.astype(np.float32), right.astype(np.float32)), formats)
    total = np.zeros(np.broadcast_shapes(left.shape[1:], right.shape[1:])) + start
    add_block = getattr(_Adder(unit, accumulator), unit.rule)
    with np.errstate(all="ignore"):
        of_left, of_right = map(_exponents, (left, right), formats)
        for first in range(0, len(left), unit.block):
            block = slice(first, first + unit.block)
            total = add_block(left[block] * right[block], of_left[block] + of_right[block], total)
    return total


def padded(values: np.ndarray, multiple: int) -> np.ndarray:
    missing = -len(values) % multiple
    return np.concatenate([values, np.zeros((missing, *values.shape[1:]))]) if missing else values


def add(total: np.ndarray, term: np.ndarray, fmt: Format = FLOAT32) -> np.ndarray:
    """An ordinary addition. Rounding to float64 first is harmless, at over twice the precision."""
    with np.errstate(all="ignore"):
        return round_to(total + term, fmt)


def _flushed(values: np.ndarray, fmt: Format = FLOAT32) -> np.ndarray:
    """Return them with zero written over each subnormal."""
    values[abs(values) < fmt.smallest_normal] = 0
    return values


def _exponents(values: np.ndarray, fmt: Format) -> np.ndarray:
    """A subnormal has its format's least normal exponent."""
    exponents = np.maximum(np.frexp(values)[1] - 1, fmt.min_exponent).astype(np.int16)
    exponents[values == 0] = _ABSENT
    return exponents


def _steps_in_one(exponent: np.ndarray, fraction_bits: int) -> np.ndarray:
    """2 ** (fraction_bits - exponent), built from its bits, which is quicker than ldexp."""
    return ((1023 + fraction_bits - exponent).astype(np.int64) << 52).view(np.float64)


def _cut_and_sum(terms: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The sum of the terms in steps of 1 / scale, each cut toward zero. Overwrites `terms`."""
    terms *= scale
    return np.trunc(terms, out=terms).sum(axis=0)


@cache
def _kept(precision: int) -> Format:
    return replace(FLOAT32, name=f"{precision} bits", precision=precision).reaching(np.inf)


def _down(values: np.ndarray, exponent: np.ndarray, fraction_bits: int) -> np.ndarray:
    scale = _steps_in_one(exponent, fraction_bits)
    return np.floor(values * scale) / scale


@dataclass(frozen=True)
class _Adder:
    """Each `Rule` is a method, which returns the total with a block of products added.

    The `exponents` are the sums of the factors', so a term's significand may be anything below 4.
    """

    unit: Unit
    accumulator: Format

    def fused(self, terms: Array, exponents: Array, total: Array) -> Array:
        """NVIDIA's way: align the terms and the total to the largest, add exactly, round once."""
        exponent = np.maximum(exponents.max(axis=0), _exponents(total, self.accumulator))
        if self.unit.floors:
            exponent = np.maximum(exponent, self.unit.floors[self.accumulator is FLOAT16])
        scale = _steps_in_one(exponent, self.unit.fraction_bits)
        exact = (_cut_and_sum(terms, scale) + np.trunc(total * scale)) / scale
        if self.accumulator is FLOAT32:  # the second rounding only overflows, unlike truncation
            exact = round_to(exact, _kept(self.unit.precision), "toward_zero")
        return round_to(exact, self.accumulator)

    def interleaved(self, terms: Array, exponents: Array, total: Array) -> Array:
        """Two float16 blocks, of alternate pairs of products, and then an ordinary addition."""
        partial = np.zeros_like(total)
        for half in zip(np.split(terms, 2), np.split(exponents, 2), strict=True):
            partial = self.fused(*half, partial)
        return add(total, partial, self.accumulator)

    def grouped(self, terms: Array, exponents: Array, total: Array) -> Array:
        """Each group is summed exactly, and takes the exponent of its scales, which here are 1."""
        groups = terms.reshape(-1, _SCALED_TOGETHER, *total.shape).sum(axis=1)
        return self.fused(groups, np.zeros(groups.shape, np.int16), total)

    def pairwise(self, terms: Array, exponents: Array, total: Array) -> Array:
        """CDNA2: a float32 tree and then the total, with every subnormal flushed."""
        terms = _flushed(terms)
        while len(terms) > 1:
            terms = _flushed(terms[0::2] + terms[1::2])
        return _flushed(_flushed(total.astype(np.float32)) + terms[0]).astype(np.float64)

    def total_last(self, terms: Array, exponents: Array, total: Array) -> Array:
        """CDNA3: the products are summed alone, and that and the total are rounded down to meet."""
        return self._meet(*self._alone(terms, exponents), total)

    def even_and_odd(self, terms: Array, exponents: Array, total: Array) -> Array:
        """CDNA3's float8: alternate products are summed apart. A total far below them is lost."""
        (even, first), (odd, second) = (self._alone(terms[i::2], exponents[i::2]) for i in (0, 1))
        exponent, bits = np.maximum(first, second), self.unit.fraction_bits
        is_lost = np.isfinite(total) & (_exponents(total, FLOAT32) < exponent - bits - 1)
        partial = _down(even, exponent, bits) + _down(odd, exponent, bits)
        return self._meet(partial, exponent, np.where(is_lost, 0.0, total))

    def _alone(self, terms: Array, exponents: Array) -> tuple[Array, Array]:
        exponent = exponents.max(axis=0)
        if exponent.max() >= 127:
            terms = np.where(np.abs(terms) >= 2.0**128, terms * np.inf, terms)
        scale = _steps_in_one(exponent, self.unit.fraction_bits)
        return _cut_and_sum(terms, scale) / scale, exponent

    def _meet(self, partial: Array, exponent: Array, total: Array) -> Array:
        exponent = np.maximum(exponent, _exponents(total, FLOAT32))
        return add(_down(total, exponent, self.unit.fraction_bits), _down(partial, exponent, 31))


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
