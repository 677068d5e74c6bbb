"""Matrix units, one dot product at a time in exact fractions, written apart from the package."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from support.rationals import dtype_of, numbers_of, rounded

TWO = Fraction(2)


def exponent(value, least):
    return max(math.frexp(value)[1] - 1, least)


def cut(value, last_bit, to_whole=math.trunc):
    return to_whole(Fraction(value) / TWO**last_bit) * TWO**last_bit


def terms_of(a, b, least=None):
    """Each product, with the sum of its operands' exponents; None for zero."""
    lows = [least or ml_dtypes.finfo(x.dtype).minexp for x in (a, b)]
    a, b = ((x.view("u4") & 0xFFFFE000).view("f4") if x.dtype == "f4" else x for x in (a, b))
    return [
        (Fraction(x) * Fraction(y), exponent(x, lows[0]) + exponent(y, lows[1])) if x * y else None
        for x, y in zip(numbers_of(a), numbers_of(b), strict=True)
    ]


def aligned(terms, bits, floor=-999):
    top = max([floor, *(power for _, power in filter(None, terms))])
    return sum(cut(value, top - bits) for value, _ in filter(None, terms)), top


def nvidia_block(terms, c, bits, floor, held):
    own = (c, exponent(c, ml_dtypes.finfo(held).minexp)) if c else None
    total, _ = aligned([*terms, own], bits, floor)
    if held == "float16":
        return rounded(total, held)
    return cut(total, exponent(total, -126) - min(bits, 23))


def nvidia(block, bits, floors):
    def dot(a, b, c, held="float32"):
        terms = terms_of(a, b)
        for first in range(0, len(terms), block):
            c = nvidia_block(terms[first : first + block], c, bits, floors[held == "float16"], held)
        return c

    return dot


def interleaved(a, b, c, held="float32"):
    terms, floor = terms_of(a, b, least=-14), -21 if held == "float16" else -133
    for first in range(0, len(terms), 32):
        partial = 0
        for pair in (0, 1):
            half = [t for k, t in enumerate(terms[first : first + 32]) if k // 2 % 2 == pair]
            partial = nvidia_block(half, partial, 25, floor, held)
        c = rounded(Fraction(c) + partial, held)
    return c


def float4(a, b, c):
    products = [term[0] if term else 0 for term in terms_of(a, b)]
    for first in range(0, len(products), 64):
        groups = [(sum(products[k : k + 16]), 0) for k in range(first, first + 64, 16)]
        c = nvidia_block(groups, c, 35, -999, "float32")
    return c


def cdna2(a, b, c):
    def flushed(value, least=2.0**-126):
        return 0 if abs(value) < least else value

    def step(value):
        return flushed(rounded(value, "float32"))

    least = float(ml_dtypes.finfo(a.dtype).smallest_normal)
    a, b = ([Fraction(flushed(v, least)) for v in numbers_of(x)] for x in (a, b))
    products = [step(x * y) for x, y in zip(a, b, strict=True)] + [0] * 3
    for first in range(0, len(a), 4):
        p, q, r, s = products[first : first + 4]
        c = step(step(c) + step(step(p + q) + step(r + s)))
    return c


def cdna3(block, streams=1):
    def dot(a, b, c):
        terms = terms_of(a, b)
        for first in range(0, len(terms), block):
            sums = [aligned(terms[first + s : first + block : streams], 24) for s in range(streams)]
            top = max(power for _, power in sums)
            partial = sum(cut(value, top - 24, math.floor) for value, _ in sums)
            if streams == 2 and c and exponent(c, -126) < top - 25:
                c = 0
            top = max(top, exponent(c, -126)) if c else top
            c = rounded(
                cut(partial, top - 31, math.floor) + cut(c, top - 24, math.floor), "float32"
            )
        return c

    return dot


def product(dot, a, b, c=None, **options):
    c = np.zeros((len(a), b.shape[1])) if c is None else c
    sums = [
        [float(dot(row, column, float(c[i, j]), **options)) for j, column in enumerate(b.T)]
        for i, row in enumerate(a)
    ]
    return np.array(sums, options.get("held", "float32"))


def in_stretches(multiply, a, b, length):
    """Split K, or promotion: each stretch from zero, and then float32 additions in order."""
    total = np.zeros((), np.float32)
    for first in range(0, a.shape[-1], length):
        total = total + multiply(a[..., first : first + length], b[..., first : first + length, :])
    return total


def operands(name, m, k, n, draw="standard_normal", seed=0):
    rng = np.random.default_rng(seed)
    return tuple(getattr(rng, draw)(shape).astype(dtype_of(name)) for shape in ((m, k), (k, n)))
