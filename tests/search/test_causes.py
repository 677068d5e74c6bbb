"""The causes that need their own inputs, and what each finding says."""

import ml_dtypes
import numpy as np
import pytest
from support import planted
from support.planted import BF16, F16, F32, Kernel

import numtoolkit as nt


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def investigate(op, x, actual, **params):
    return nt.investigate(nt.Case(op, {"x": x}, actual, **params))


def test_a_narrow_accumulator_is_described_with_its_order():
    x = normal(24, 3000, dtype=F16)
    found = investigate("sum", x, Kernel("narrow_sum", "lanes", 64)("sum", x=x), axis=-1)
    assert "the sum of `x` is held in float16, in 64 strided lanes and then a tree" in found.detail
    assert (found.support, found.replay) == ("replayed", 1.0)
    assert found.healthy_replay < 0.7
    assert found.max_ulp_after_fix < 1


def test_float16_atomics_fit_but_are_not_replayed():
    x = normal(32, 900, dtype=F16)
    found = investigate("sum", x, Kernel("narrow_sum", "shuffled")("sum", x=x), axis=-1)
    assert (found.cause, found.support) == ("narrow_accumulator", "fits")
    assert "only fits" in found.evidence


def test_a_dropped_tile_is_described():
    x = normal(8, 1100)
    found = investigate("sum", x, x[:, :1024].sum(-1), axis=-1)
    assert "the last 76 of 1,100 elements are left out" in found.detail
    assert "a tile of 128" in found.detail


@pytest.mark.parametrize("axis", [0, (0, 2)])
def test_faults_are_found_along_any_axes(axis):
    x = normal(70, 12, 3)
    assert investigate("sum", x, x[:64].sum(axis), axis=axis).cause == "dropped_elements"


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_long_serial_sum(shuffle):
    x = np.full((3, 60_000), 0.1, F32) + np.float32([[0], [0.2], [1]])
    x[:, ::7] = 0.3
    terms = np.random.default_rng(0).permuted(x, axis=1) if shuffle else x
    found = investigate("sum", x, np.cumsum(terms, 1)[:, -1], axis=1)
    assert (found.cause, found.support == "replayed") == ("serial_sum", not shuffle)
    assert any("some order of float32" in note for note in found.observations) == shuffle


def test_a_fault_inside_the_budget_is_found_by_its_replay():
    x = normal(24, 40_000, dtype=F16)
    x[:, 20_000:] = -x[:, :20_000]
    x[:, -1] = 0.01
    case = nt.Case("sum", {"x": x}, x[:, :-1].sum(-1, dtype=np.float64).astype(F32), axis=-1)
    assert nt.check(case).passed
    found = nt.investigate(case)
    assert found.verdict == "wrong"
    assert "dropped_elements" in [found.cause, *(other.cause for other in found.alternatives)]
    assert "inside the budget" in found.evidence


def test_a_bias_inside_the_budget_is_found():
    x = np.random.default_rng(1).random((64, 200_000), F32)[:, :100_000]
    case = nt.Case("mean", {"x": x}, F32(x.sum(-1, dtype=float) / (100_000 - 1)), axis=-1)
    assert nt.check(case).passed
    assert nt.investigate(case).cause == "wrong_scale"


@pytest.mark.parametrize(
    ("kernel_axis", "case_axis", "op"), [(0, 1, "softmax"), ((1, 2), 1, "softmax"), (0, 2, "sum")]
)
def test_wrong_axis(kernel_axis, case_axis, op):
    x = normal(6, 9, 6)
    actual = np.exp(x) / np.exp(x).sum(kernel_axis, keepdims=True) if op == "softmax" else x.sum(0)
    actual = actual if op == "softmax" else actual.reshape(6, 9)
    found = investigate(op, x, actual, axis=case_axis)
    assert found.cause == "wrong_axis"
    assert str(kernel_axis) in found.detail


CASTS = {
    "rounding_mode": (BF16, {}, lambda x: planted.truncate(x, BF16)),
    "flush_to_zero": (F16, {"alpha": 2**-13}, lambda x: F16(x / 8192 * (abs(x) >= 0.5))),
    "double_rounding": (ml_dtypes.float8_e4m3fn, {}, lambda x: x.astype(BF16)),
    "overflow_policy": (np.int8, {"alpha": 64, "clamp": True}, lambda x: np.int32(x * 64)),
    "wrong_scale": (F16, {"alpha": 0.3}, lambda x: x),
    "wrong_format": (F16, {}, lambda x: x.astype(BF16).view(F16)),
    "wrong_layout": (F16, {}, lambda x: np.roll(x, -37)),
    "unwritten_output": (F16, {}, lambda x: x * (np.arange(len(x)) < 28)[:, None] + 0),
}


@pytest.mark.parametrize("cause", CASTS)
def test_casts(cause):
    dtype, params, kernel = CASTS[cause]
    x = normal(30, 110)
    assert investigate("cast", x, kernel(x).astype(dtype), **params).cause == cause


def test_a_padded_row_pitch_is_read_off_the_output():
    x = normal(20, 50)
    misread = np.resize(x, 20 * 57).reshape(20, 57)[:, :50]
    assert "strides (57, 1)" in investigate("cast", x, F16(misread)).detail


def test_ties_rounded_away_from_zero():
    x = F32(np.arange(-40, 40) / 4)
    away = np.int8(np.trunc(x + np.copysign(0.5, x)))
    found = investigate("cast", x, away, rounding="nearest_even")
    assert (found.verdict, found.cause) == ("convention", "rounding_mode")
    assert "ties away" in found.detail


def test_online_softmax_on_a_masked_first_tile():
    x = normal(6, 100)
    x[::2, :32] = x[1, 50:] = -np.inf
    actual = Kernel()("softmax", x=x)
    actual[::2] = np.nan
    assert investigate("softmax", x, actual).cause == "nan_from_mask"


@pytest.mark.parametrize(
    ("scale", "cause"), [(1e25, "intermediate_overflow"), (1e-25, "unstable_formula")]
)
def test_squares_that_leave_the_range(scale, cause):
    x = normal(5, 40) * F32(scale)
    assert investigate("norm2", x, Kernel()("norm2", x=x), axis=-1).cause == cause


def test_division_by_a_reciprocal():
    x, y = normal(500), normal(500, seed=1)
    found = nt.investigate(nt.Case("div", {"x": x, "y": y}, x * (1 / y)))
    assert (found.cause, found.support) == ("approximate_function", "replayed")


@pytest.mark.parametrize("truncated", [False, True])
def test_tf32_inputs(truncated):
    a, b = normal(24, 200), normal(200, 16, seed=1)
    short = [
        ((m.view(np.uint32) + 0x1000 * (not truncated)) & 0xFFFFE000).view(F32) for m in (a, b)
    ]
    found = nt.investigate(nt.Case("matmul", {"a": a, "b": b}, short[0] @ short[1]))
    assert f"of `a @ b` are {'truncated' if truncated else 'rounded'} to TF32" in found.detail


def test_rounding_before_the_weight():
    x, weight = normal(4, 700, dtype=BF16), normal(700, dtype=BF16, seed=1)
    normalised = (F32(x) / np.sqrt(np.mean(F32(x) ** 2, -1, keepdims=True) + 1e-5)).astype(BF16)
    found = nt.investigate(nt.Case("rms_norm", {"x": x, "weight": weight}, normalised * weight))
    assert (found.cause, found.support) == ("narrow_intermediate", "replayed")


def test_right_values_with_wrong_indices():
    x = np.round(normal(30, 200)).clip(None, 1)
    last = 199 - x[:, ::-1].argmax(1)
    found = investigate("max", x, x.max(1), indices=last, axis=1)
    assert found.cause == "tie_order"
    assert investigate("max", x, x.max(1), indices=last, axis=1, ties="any").verdict == "rounding"


def test_a_view_that_keeps_its_earlier_contents():
    x, before = normal(8, 20), normal(200, seed=1)
    after = before.copy()
    after.reshape(8, 25)[:, :16] = x[:, :16]
    found = investigate(
        "cast", x, None, destination=nt.Destination(before, after, (8, 20), (25, 1))
    )
    assert found.cause == "unwritten_output"
    assert "16 to 19 on axis 1" in found.detail


def test_a_fault_in_a_row_too_long_to_sample():
    x = np.random.default_rng(0).random(300_011, F32)
    total = np.exp(x[:262_144]).sum(dtype=float)
    assert investigate("softmax", x, F32(np.exp(x) / total)).cause == "dropped_elements"


def test_tf32_is_named_where_the_tensor_cores_truncation_dominates():
    rng = np.random.default_rng(0)
    a, b = rng.random((12, 4096), F32), rng.random((4096, 10), F32)
    left, right = (np.float64(((m.view("u4") + 0x1000) & 0xFFFFE000).view(F32)) for m in (a, b))
    total = np.zeros((12, 10), F32)
    for k in range(0, 4096, 2):
        total = planted.truncate(total + left[:, k : k + 2] @ right[k : k + 2], F32)
    found = nt.investigate(nt.Case("matmul", {"a": a, "b": b}, total))
    assert "of `a @ b` are rounded to TF32, and tensor cores truncate as they add" in found.detail


def test_miopens_host_reference_is_a_serial_sum_of_millions():
    x = np.random.default_rng(0).random(3_000_000, F32)
    found = investigate("norm2", x, np.sqrt(np.cumsum(x * x)[-1]))
    assert (found.cause, found.replay) == ("serial_sum", 1.0)


def softmax(x):
    return Kernel()("softmax", x=x)


def with_tail(output, tail):
    return np.concatenate([output[:, :256], tail[:, 256:]], axis=1)


SOFTMAX_SLIPS = {
    "each tile of 128": lambda x: softmax(x.reshape(-1, 128)).reshape(x.shape),
    "lanes 32 to 127": lambda x: (
        np.exp(x) / np.exp(x).reshape(6, 3, 128)[..., :32].sum((1, 2))[:, None]
    ),
    "never written": lambda x: with_tail(softmax(x), normal(*x.shape, seed=9)),
}


@pytest.mark.parametrize("said", SOFTMAX_SLIPS)
def test_slips_in_combining_and_storing(said):
    x = normal(6, 384)
    assert said in investigate("softmax", x, SOFTMAX_SLIPS[said](x)).detail


def test_one_maximum_for_every_row():
    x = normal(4, 50) + F32([[40], [-70], [41], [-55]])
    with np.errstate(all="ignore"):
        weights = np.exp(x - x.max())
        found = investigate("softmax", x, weights / weights.sum(-1, keepdims=True))
    assert "over the whole tensor" in found.detail


def test_an_output_that_was_not_zeroed_first():
    x, prior = normal(20, 90), normal(20, seed=1)
    case = nt.Case("sum", {"x": x, "prior": prior}, prior + x.sum(-1), axis=-1)
    assert nt.investigate(case).detail == "the sum of `x` starts at what the output held before"


def test_an_integer_total_that_wraps():
    x = np.random.default_rng(0).integers(0, 100, (9, 99), np.int8)
    found = investigate("sum", x, np.int32(x.sum(-1, dtype=np.int8)), axis=-1)
    assert found.cause == "intermediate_overflow"
    assert "`sum(x)` wraps around in int8" in found.detail


def test_a_float32_exp_in_a_float64_kernel():
    x = normal(4, 900, dtype=np.float64)
    weights = np.float64(np.exp(F32(x - x.max(-1, keepdims=True))))
    found = investigate("softmax", x, weights / weights.sum(-1, keepdims=True))
    assert found.cause == "narrow_intermediate"


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_the_other_vendors_float8(name):
    ours, theirs = (getattr(ml_dtypes, n) for n in (name, name.removesuffix("fn") + "fnuz"))
    x = normal(8, 300)
    assert investigate("cast", x, x.astype(theirs).view(ours)).cause == "wrong_format"


def test_a_flipped_comparison():
    x = normal(8, 300)
    assert "wrong way round" in investigate("argmax", x, x.argmin(1), axis=1).detail


def test_long_integers_that_went_through_float64():
    x = np.random.default_rng(0).integers(2**60, 2**61, (5, 10))
    assert "float64" in investigate("max", x, np.int64(np.float64(x).max(1)), axis=1).detail
    assert investigate("max", x, x.max(1) + 1, axis=1).cause == "unexplained"


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_narrow_square_root_inside_rsqrt(dtype):
    x = (abs(normal(2000)) + 0.1).astype(dtype)
    assert (
        investigate("rsqrt", x, (1 / F32(np.sqrt(x))).astype(dtype)).cause == "narrow_intermediate"
    )


def test_a_reduction_that_picks_by_label():
    @nt.op(per_row="label")
    def picked(m, x, label):
        return m.sum(m.where(m.position() == label, x, 0))

    x, label = normal(8, 300), np.arange(8)
    found = nt.investigate(nt.Case(picked, {"x": x, "label": label}, x[label, label] + 1))
    assert found.cause == "bad_identity"
