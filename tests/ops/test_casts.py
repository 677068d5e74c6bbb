"""Casts between every pair of formats, against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support.rationals import FLOATS, INTEGERS, MODES, dtype_of, numbers_of, rounded, stored

import numtoolkit as nt

TARGETS = FLOATS + INTEGERS
SOURCES = tuple(name for name in TARGETS if name != "tf32")

# The ends of each range, and ties of each precision with a neighbour far below them.
POWERS = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]
TIES = [2**62 + 2 ** (62 - bits) + step for bits in (8, 11, 24, 53) for step in (0, 1)]
SIZES = [0, 1, 3, 5, 7, 464, 465, 65519, 65520, *POWERS, *TIES, 0.25, 0.5, 1.5, 2.5, 127.5, 1e-6]


def sample(name):
    values = [sign * size for size in (*SIZES, 1e30, 1e300, math.inf) for sign in (1, -1)]
    return np.unique(stored([rounded(value, name) for value in (*values, math.nan)], name))


def answers(x, target, mode, clamp):
    if x.dtype.kind in "iu" and target in INTEGERS and not clamp:
        return numbers_of(x.astype(target))  # wraps, as in C
    mode = mode or ("toward_zero" if target in INTEGERS else "nearest_even")
    return [rounded(value, target, mode, clamp) for value in numbers_of(x)]


def assert_kernel_casts(source, target, mode, clamp):
    x = sample(source)
    right = answers(x, target, mode, clamp)
    judged = np.array([answer is not None for answer in right])
    output = nt.run(nt.Case("cast", {"x": x}, to=target, rounding=mode, clamp=clamp))
    assert output.dtype == dtype_of(target)
    wide = target if target in INTEGERS else np.float64
    found, right = output.astype(wide), stored(right, target).astype(wide)
    np.testing.assert_array_equal(found[judged], right[judged])


@pytest.mark.parametrize("source", SOURCES)
def test_check_accepts_the_right_cast_and_no_neighbour(source):
    x = sample(source)
    for turn, target in enumerate(TARGETS):
        for mode, clamp in [(None, False), (None, True), (MODES[turn % 5], bool(turn % 2))]:
            right = answers(x, target, mode, clamp)
            output = stored(right, target)
            params = {"to": target, "rounding": mode, "clamp": clamp}
            result = nt.check(nt.Case("cast", {"x": x}, output, **params))
            assert result.passed, params
            assert result.comparison.unjudged == right.count(None), params

            bits = output.view(f"u{output.itemsize}") ^ (1 << 13 if target == "tf32" else 1)
            wrong = sum(answer is not None and answer == answer for answer in right)
            result = nt.check(nt.Case("cast", {"x": x}, bits.view(output.dtype), **params))
            assert result.outside >= wrong, params


@pytest.mark.parametrize("turn", range(len(TARGETS)), ids=TARGETS)
def test_the_kernel_casts_from_and_to_every_format(turn):
    for offset, clamp in [(3, False), (9, True)]:
        assert_kernel_casts(SOURCES[(turn + offset) % len(SOURCES)], TARGETS[turn], None, clamp)


@pytest.mark.parametrize(
    ("source", "target", "mode", "clamp"),
    [
        *(("int64", "float64", mode, False) for mode in MODES),
        ("uint64", "float64", "toward_zero", False),
        ("uint64", "float32", None, False),
        ("int64", "bfloat16", None, False),
        ("int64", "uint64", None, True),
        ("uint64", "int64", None, True),
        ("uint64", "int64", None, False),
        ("float64", "int64", None, True),
        ("float32", "uint64", "nearest_even", True),
    ],
)
def test_the_kernel_keeps_all_64_bits(source, target, mode, clamp):
    assert_kernel_casts(source, target, mode, clamp)


def test_the_reference_of_a_cast_between_integers_is_whole():
    x = np.array([2**63 - 1, -(2**63), -1, 300])
    assert nt.reference(nt.Case("cast", {"x": x})).tolist() == x.tolist()
    assert nt.reference(nt.Case("cast", {"x": x}, to="int8")).tolist() == [-1, 0, -1, 44]
    clamped = nt.reference(nt.Case("cast", {"x": x}, to="uint64", clamp=True))
    assert clamped.tolist() == [2**63 - 1, 0, 0, 300]


@pytest.mark.parametrize("target", ["float16", "int32"])
def test_a_scaled_cast_has_two_right_answers_and_no_third(target):
    # The products lie next to whole numbers, and the odd ones are float16's midpoints.
    alpha, x = 1 / 127, np.arange(2048, 4096, dtype=np.float32) * 127
    mode = "toward_zero" if target == "int32" else "nearest_even"
    products = [rounded(alpha, "float32") * Fraction(value) for value in x.tolist()]
    direct = stored([rounded(product, target, mode) for product in products], target)
    stepwise = (np.float32(alpha) * x).astype(target)
    assert (direct != stepwise).any()
    for output in (direct, stepwise, nt.run(nt.Case("cast", {"x": x}, to=target, alpha=alpha))):
        assert nt.check(nt.Case("cast", {"x": x}, output, alpha=alpha)).passed
    bits = f"u{direct.itemsize}"
    third = (np.maximum(direct, stepwise).view(bits) + 1).view(target)
    assert nt.check(nt.Case("cast", {"x": x}, third, alpha=alpha)).outside == x.size
