"""The very bits of a matrix unit's dot products.

Operands have the summed axis first, and their other axes broadcast. Everything is carried in
float64, which holds each product and each block's sum exactly.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from numtoolkit._floats.formats import FLOAT16, FLOAT32, TF32, Format
from numtoolkit._floats.rounding import RoundingMode, round_to
from numtoolkit._interpreters.matrix_units import Unit

# The exponent of zero. Any product with it lies below every other term, and takes no part in
# aligning them.
_ABSENT = -450
_SCALED_TOGETHER = 16  # float4 products


@dataclass(frozen=True)
class _Factors:
    """Both operands of some products, each with its exponents."""

    left: np.ndarray
    right: np.ndarray
    left_exponents: np.ndarray
    right_exponents: np.ndarray

    def __getitem__(self, part: slice | np.ndarray) -> "_Factors":
        return _Factors(*(array[part] for array in vars(self).values()))

    def products(self) -> np.ndarray:
        return self.left * self.right

    def largest_exponent(self) -> np.ndarray:
        """Products are not normalised, so a significand may be anything below 4."""
        return (self.left_exponents + self.right_exponents).max(axis=0)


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
    if unit.rule == "interleaved":  # the operands are widened first, which normalises subnormals
        formats = FLOAT16, FLOAT16
    left, right = padded(left, unit.block), padded(right, unit.block)
    total = np.zeros(np.broadcast_shapes(left.shape[1:], right.shape[1:])) + start
    add_block = getattr(_Adder(unit, accumulator), unit.rule)
    with np.errstate(all="ignore"):
        factors = _Factors(left, right, _exponents(left, formats[0]), _exponents(right, formats[1]))
        for first in range(0, len(left), unit.block):
            total = add_block(factors[first : first + unit.block], total)
    return total


def padded(values: np.ndarray, multiple: int) -> np.ndarray:
    missing = -len(values) % multiple
    return np.concatenate([values, np.zeros((missing, *values.shape[1:]))]) if missing else values


def add(total: np.ndarray, term: np.ndarray, fmt: Format = FLOAT32) -> np.ndarray:
    """An ordinary addition. Rounding to float64 first is harmless, at over twice the precision."""
    with np.errstate(all="ignore"):
        return round_to(total + term, fmt)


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
    """Each `Rule` is a method, which returns the total with a block of products added."""

    unit: Unit
    accumulator: Format

    def fused(self, block: _Factors, total: np.ndarray) -> np.ndarray:
        return self._at_once(block.products(), block.largest_exponent(), total)

    def interleaved(self, block: _Factors, total: np.ndarray) -> np.ndarray:
        """Two float16 blocks, of alternate pairs of products, and then an ordinary addition."""
        in_first = np.arange(self.unit.block) % 4 < 2
        partial = self.fused(block[in_first], np.zeros_like(total))
        return add(total, self.fused(block[~in_first], partial), self.accumulator)

    def grouped(self, block: _Factors, total: np.ndarray) -> np.ndarray:
        """Each group is summed exactly, and takes the exponent of its scales, which here are 1."""
        groups = block.products().reshape(-1, _SCALED_TOGETHER, *total.shape).sum(axis=1)
        return self._at_once(groups, np.zeros(total.shape, np.int16), total)

    def pairwise(self, block: _Factors, total: np.ndarray) -> np.ndarray:
        """CDNA2: a float32 tree and then the total, with every subnormal flushed."""

        def flushed(values: np.ndarray) -> np.ndarray:
            values[np.abs(values) < FLOAT32.smallest_normal] = 0
            return values

        def normal(values: np.ndarray, exponents: np.ndarray) -> np.ndarray:
            return np.where(abs(values) < np.ldexp(1.0, exponents), 0, values).astype(np.float32)

        left = normal(block.left, block.left_exponents)
        terms = flushed(left * normal(block.right, block.right_exponents))
        while len(terms) > 1:
            terms = flushed(terms[0::2] + terms[1::2])
        return flushed(flushed(total.astype(np.float32)) + terms[0]).astype(np.float64)

    def total_last(self, block: _Factors, total: np.ndarray) -> np.ndarray:
        """CDNA3: the products are summed alone, and that and the total are rounded down to meet."""
        return self._meet(*self._alone(block), total)

    def even_and_odd(self, block: _Factors, total: np.ndarray) -> np.ndarray:
        """CDNA3's float8: alternate products are summed apart. A total far below them is lost."""
        (even, first), (odd, second) = self._alone(block[0::2]), self._alone(block[1::2])
        exponent, bits = np.maximum(first, second), self.unit.fraction_bits
        is_lost = np.isfinite(total) & (_exponents(total, FLOAT32) < exponent - bits - 1)
        partial = _down(even, exponent, bits) + _down(odd, exponent, bits)
        return self._meet(partial, exponent, np.where(is_lost, 0.0, total))

    def _at_once(self, terms: np.ndarray, exponent: np.ndarray, total: np.ndarray) -> np.ndarray:
        """NVIDIA's way: align the terms and the total to the largest, add exactly, round once."""
        exponent = np.maximum(exponent, _exponents(total, self.accumulator))
        if self.unit.floors:
            exponent = np.maximum(exponent, self.unit.floors[self.accumulator is FLOAT16])
        scale = _steps_in_one(exponent, self.unit.fraction_bits)
        exact = (_cut_and_sum(terms, scale) + np.trunc(total * scale)) / scale
        if self.accumulator is FLOAT32:  # the second rounding only overflows, unlike truncation
            exact = round_to(exact, _kept(self.unit.precision), "toward_zero")
        return round_to(exact, self.accumulator)

    def _alone(self, block: _Factors) -> tuple[np.ndarray, np.ndarray]:
        terms, exponent = block.products(), block.largest_exponent()
        if exponent.max() >= 127:
            terms = np.where(np.abs(terms) >= 2.0**128, terms * np.inf, terms)
        scale = _steps_in_one(exponent, self.unit.fraction_bits)
        return _cut_and_sum(terms, scale) / scale, exponent

    def _meet(self, partial: np.ndarray, exponent: np.ndarray, total: np.ndarray) -> np.ndarray:
        exponent = np.maximum(exponent, _exponents(total, FLOAT32))
        return add(_down(total, exponent, self.unit.fraction_bits), _down(partial, exponent, 31))
