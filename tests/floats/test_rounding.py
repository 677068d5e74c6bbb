"""The rounder, on every midpoint of the small formats and its float64 neighbours."""

import numpy as np
import pytest
from support.rationals import MODES, dtype_of

import numtoolkit as nt

gfloat = pytest.importorskip("gfloat")
known = pytest.importorskip("gfloat.formats")


def described(name, bits, precision, bias, *, fnuz=False):
    """gfloat's record for a format that it does not ship."""
    return gfloat.FormatInfo(
        name,
        k=bits,
        precision=precision,
        bias=bias,
        is_signed=True,
        domain=gfloat.Domain.Finite if fnuz else gfloat.Domain.Extended,
        has_nz=not fnuz,
        num_high_nans=0 if fnuz else 2 ** (precision - 1) - 1,
        has_subnormals=True,
        is_twos_complement=False,
    )


FORMATS = {
    "float32": known.format_info_binary32,
    "tf32": described("tf32", 19, 11, 127),
    "float16": known.format_info_binary16,
    "bfloat16": known.format_info_bfloat16,
    "float8_e4m3fn": known.format_info_ocp_e4m3,
    "float8_e5m2": known.format_info_ocp_e5m2,
    "float8_e4m3fnuz": described("e4m3fnuz", 8, 4, 8, fnuz=True),
    "float8_e5m2fnuz": described("e5m2fnuz", 8, 3, 16, fnuz=True),
    "float4_e2m1fn": known.format_info_ocp_e2m1,
    "float6_e2m3fn": known.format_info_ocp_e2m3,
    "float6_e3m2fn": known.format_info_ocp_e3m2,
}
GFLOAT_MODES = dict(
    zip(
        MODES,
        ("TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"),
        strict=True,
    )
)


def probes(info):
    """Each number and midpoint with its neighbours, up to one step past the largest number."""
    last = info.code_of_max
    if info.k <= 16:
        codes = np.arange(last)
    else:
        ends = np.r_[0:4096, last - 4096 : last]
        codes = np.r_[np.random.default_rng(0).integers(0, last, 20_000), ends]
    below, above = (gfloat.decode_ndarray(info, codes + step) for step in (0, 1))
    top_gap = above[-1] - below[-1]
    past = above[-1] + top_gap * np.array([0, 0.5, 1, 1.5, 100])
    points = np.r_[below, (below + above) / 2, past]
    points = np.r_[points, np.nextafter(points, np.inf), np.nextafter(points[points > 0], 0)]
    points = np.r_[points, 5e-324, 1e-300, 1e300, np.finfo(np.float64).max, np.inf]
    return np.r_[points, -points, [np.nan] * (info.num_nans > 0)]


def right_answers(x, name, mode, clamp):
    info = FORMATS[name]
    saturate = clamp or info.num_nans == 0
    # gfloat keeps an infinity when it saturates, and `clamp` does not.
    x = np.clip(x, info.min, info.max) if saturate else x
    with np.errstate(all="ignore"):
        answers = gfloat.round_ndarray(info, x, gfloat.RoundMode[GFLOAT_MODES[mode]], saturate)
    return answers.astype(dtype_of(name))


@pytest.mark.parametrize("clamp", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FORMATS)
def test_check_accepts_gfloats_rounding(name, mode, clamp):
    x = probes(FORMATS[name])
    answers = right_answers(x, name, mode, clamp)
    result = nt.check(nt.Case("cast", {"x": x}, answers, to=name, rounding=mode, clamp=clamp))
    assert result.passed
    assert result.comparison.correctly_rounded == 1
    assert result.comparison.signed_zero_mismatches == result.comparison.unjudged == 0


@pytest.mark.parametrize("name", FORMATS)
def test_check_refuses_every_other_rounding(name):
    x = probes(FORMATS[name])
    answers = {mode: right_answers(x, name, mode, False) for mode in MODES}
    for mode, other in zip(MODES, np.roll(MODES, 1), strict=True):
        right, given = (answers[key].astype(np.float64) for key in (mode, other))
        differing = np.count_nonzero(~np.isclose(right, given, 0, 0, equal_nan=True))
        case = nt.Case("cast", {"x": x}, answers[other], to=name, rounding=mode)
        assert nt.check(case).outside == differing > 0


@pytest.mark.parametrize(("mode", "clamp"), [*((m, False) for m in MODES), ("nearest_even", True)])
@pytest.mark.parametrize("name", FORMATS)
def test_the_kernel_rounds_as_gfloat_does(name, mode, clamp):
    x = probes(FORMATS[name])
    # XLA flushes float32's and float64's subnormals on a CPU.
    x = x[~((x != 0) & (abs(x) < (2.0**-126 if FORMATS[name].bias == 127 else 2.0**-1022)))]
    output = nt.run(nt.Case("cast", {"x": x}, to=name, rounding=mode, clamp=clamp))
    assert output.dtype == dtype_of(name)
    found, right = output.astype(np.float64), right_answers(x, name, mode, clamp).astype(np.float64)
    np.testing.assert_array_equal(found, right)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(right[right == 0]))


@pytest.mark.parametrize("mode", MODES)
def test_e8m0_takes_a_neighbouring_power_of_two(mode):
    powers = gfloat.decode_ndarray(known.format_info_ocp_e8m0, np.arange(255))
    factors = np.array([1, 1 + 2**-52, 1.5 - 2**-52, 1.5, 2 - 2**-52])
    goes_up = {"nearest": factors >= 1.5, "toward_positive": factors > 1}
    steps = goes_up.get("nearest" if "nearest" in mode else mode, factors > 2)
    x = np.r_[np.outer(powers[:-1], factors).ravel(), 2.0**-200, 2.0**127, np.inf, np.nan]
    codes = np.r_[np.add.outer(np.arange(254), steps).ravel(), 0, 254, 255, 255].astype("u1")
    right = codes.view(dtype_of("float8_e8m0fnu"))
    assert nt.run(nt.Case("cast", {"x": x}, to="e8m0", rounding=mode)).tobytes() == codes.tobytes()
    assert nt.check(nt.Case("cast", {"x": x}, right, rounding=mode)).passed
    wrong = (codes ^ 1).view(right.dtype)
    assert nt.check(nt.Case("cast", {"x": x}, wrong, rounding=mode)).outside == x.size


def test_e8m0_has_no_answer_from_zero_down_unless_clamped():
    x, dtype = np.float32([0, -2, 4]), dtype_of("float8_e8m0fnu")
    pytorchs, numpys, clamped = np.uint8([[0, 128, 129], [255, 255, 129], [0, 0, 129]]).view(dtype)
    for output in (pytorchs, numpys):
        result = nt.check(nt.Case("cast", {"x": x}, output))
        assert (result.passed, result.comparison.unjudged) == (True, 2)
        assert not nt.check(nt.Case("cast", {"x": x}, output, clamp=True)).passed
    assert nt.check(nt.Case("cast", {"x": x}, clamped, clamp=True)).passed
