"""`nt.compare`: the definition of a ULP error, and each statistic."""

import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.rationals import FLOATS, dtype_of, numbers_of, spacing_at

import numtoolkit as nt

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("name", [name for name in FLOATS if name != "tf32"])
def test_ulps_use_actuals_spacing_at_the_reference(name):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype_of(name))
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 1, 300)
    reference = np.ldexp(rng.choice([1, -1, 1 - 2.0**-30, 1.37], 300), exponents)
    actual = (reference * rng.choice([1, 0.7, -1], 300)).astype(dtype_of(name))
    pairs = zip(numbers_of(actual), reference.tolist(), strict=True)
    right = [float((Fraction(a) - Fraction(r)) / spacing_at(r, name)) for a, r in pairs]
    np.testing.assert_allclose(nt.compare(actual, reference).ulps, right, 1e-15)


@pytest.mark.parametrize(
    ("name", "actual", "reference", "ulps"),
    [
        ("float16", NAN, NAN, 0),
        ("float16", -INF, -INF, 0),
        ("float16", INF, 65520, 0),
        ("float16", INF, 65519, INF),
        ("float16", INF, -INF, INF),
        ("float16", 65504, INF, -INF),
        ("float16", 65504, 65536, -0.5),
        ("float16", NAN, 1, INF),
        ("float16", 1, NAN, INF),
        ("float16", NAN, 1e9, INF),
        ("float16", 2.0**-24, 0, 1),
        ("float16", -0.0, 0, 0),
        ("float8_e4m3fn", NAN, 465, 0),
        ("float8_e4m3fn", NAN, -INF, 0),
        ("float8_e4m3fn", NAN, 464, INF),
        ("float32", 3.4028234663852886e38, -3.4028234663852886e38, 2**25 - 2),
        ("float64", 1.5 * 2.0**1023, -1.5 * 2.0**1023, 3 * 2**52),
        ("float64", 0, 5e-324, -1),
    ],
)
def test_the_ends_of_the_range(name, actual, reference, ulps):
    found = nt.compare(np.array([actual], float).astype(dtype_of(name)), np.float64([reference]))
    assert (found.ulps.tolist(), found.max_ulp) == ([ulps], abs(ulps))


def test_integers_differ_exactly_at_any_size():
    found = nt.compare(np.array([2**63 - 1, -(2**63), 5]), np.array([2**63 - 2, 3 - 2**63, 5]))
    assert found.ulps.tolist() == [1, -3, 0]
    assert (found.worst[0].actual, found.worst[0].reference) == (-(2**63), 3 - 2**63)
    assert nt.compare(np.uint64([2**64 - 2]), np.uint64([2**64 - 1])).ulps == -1
    assert nt.compare(np.uint8([0]), np.uint8([255])).ulps == -255
    assert nt.compare(np.uint64([2**64 - 1]), np.int64([-1])).ulps == 2.0**64


def test_each_statistic_over_many_tiles():
    rng = np.random.default_rng(0)
    reference = rng.uniform(1, 2, (3, 70_001))  # float32's spacing is 2**-23 throughout
    noise = rng.standard_normal(reference.shape) * 2.0 ** rng.integers(-28, -5, reference.shape)
    actual = (reference + noise).astype(np.float32)
    ulps = (actual - reference) * 2**23
    found = nt.compare(actual, reference)

    np.testing.assert_array_equal(found.ulps, ulps)
    assert (found.shape, found.dtype, found.size) == (ulps.shape, "float32", ulps.size)
    assert found.max_ulp == abs(ulps).max()
    assert (found.mean_ulp, found.bias) == pytest.approx((abs(ulps).mean(), ulps.mean()))
    assert found.correctly_rounded == np.mean(actual == reference.astype(np.float32))
    assert found.max_absolute_error == abs(actual - reference).max()
    assert found.max_relative_error == pytest.approx(abs(actual / reference - 1).max())
    bins = np.digitize(abs(ulps), [0.5, 1, 2, 4, 16, 256, 65536], right=True)
    assert list(found.histogram.values()) == np.bincount(bins.ravel(), minlength=9).tolist()
    worst = [np.unravel_index(flat, ulps.shape) for flat in np.argsort(-abs(ulps), None)[:10]]
    assert [element.index for element in found.worst] == worst
    assert found.worst_index == worst[0]


def test_special_mismatches_are_counted_apart():
    actual = np.float32([NAN, 1, NAN, INF, 1, -INF, -0.0, 0, 0, 0, 0, 1 + 2**-23])
    reference = np.float64([1, NAN, NAN, 1, INF, INF, 0, -1e-60, 1e-40, -1e-44, 1e-30, 1])
    found = nt.compare(actual, reference)
    assert (found.nan_mismatches, found.infinity_mismatches) == (2, 3)
    assert (found.signed_zero_mismatches, found.flushed) == (2, 2)
    assert (found.max_ulp, found.worst_index, found.histogram["infinite"]) == (INF, (0,), 5)
    assert found.max_absolute_error == 2**-23
    facts = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert (facts["version"], facts["max_ulp"], facts["worst"][0]["actual"]) == (1, "inf", "nan")


def test_the_worst_element_shows_values_and_bits():
    found = nt.compare(np.float16([[1, 1.5]]), np.float64([[1, 1.0001]]))
    (worst,) = found.worst
    assert (worst.index, worst.actual, worst.reference) == ((0, 1), 1.5, 1.0001)
    assert (worst.actual_bits, worst.reference_bits) == ("0x3e00", "0x3c00")
    assert "(0, 1): 1.5 (0x3e00) for 1.0001 (0x3c00), +512 ULP" in repr(found)


def test_equal_errors_give_the_first_index():
    actual = np.ones((2, 100_000), np.float32)
    actual[0, 99_999] = actual[1, 0] = 2
    assert nt.compare(np.asfortranarray(actual), np.ones(actual.shape)).worst_index == (0, 99_999)


def test_equal_empty_and_scalar_tensors():
    same = nt.compare(np.ones((2, 2)), np.ones((2, 2)))
    assert (same.max_ulp, same.worst_index, same.worst) == (0, (0, 0), ())
    empty = nt.compare(np.ones((0, 2)), np.ones((0, 2)))
    assert (empty.max_ulp, empty.worst_index, empty.ulps.shape) == (0, None, (0, 2))
    scalar = nt.compare(np.float16(1), np.float64(1 + 2**-10))
    assert (scalar.max_ulp, scalar.worst_index, scalar.ulps.shape) == (1, (), ())


def test_results_are_frozen():
    with pytest.raises(AttributeError):
        nt.compare(np.ones(1), np.ones(1)).max_ulp = 3
