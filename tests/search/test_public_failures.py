"""Five failures from public threads and test suites, each taken to its explanation."""

from pathlib import Path

import numpy as np
import pytest
from support.planted import F16, F32

import numtoolkit as nt

DATA = Path(__file__).parents[2] / "data"


def test_onnxruntimes_atol_of_one_hides_a_float16_accumulator():
    case = nt.Case.load(DATA / "log_softmax_grad_miopen.safetensors")
    found = nt.investigate(case)
    assert (found.verdict, found.cause) == ("imprecise", "narrow_accumulator")
    assert "float16, in 256 strided lanes and then a tree" in found.detail
    assert found.replay >= 0.9999
    assert case.tolerance == (0.05, 1.0)
    assert found.audit.passes
    assert {"a float16 accumulator", "every output 1% too large"} <= set(found.audit.lets_through)

    mended = nt.run(case, accumulator="float32", steps="float32", lanes=256, fused=True)
    dy, y = (np.float64(case.inputs[name]) for name in ("dy", "y"))
    truth = F16(dy - np.exp(y) * dy.sum(-1, keepdims=True))
    np.testing.assert_allclose(F32(mended), F32(truth), rtol=1e-3, atol=1e-3)
    assert nt.investigate(
        nt.Case(case.op, case.inputs, mended, tolerance=(1e-3, 1e-3))
    ).audit.passes


def pasted(text, shape):
    return F32(text.split()).reshape(shape)


def test_tvms_flaky_sqrt_is_an_approximate_square_root():
    x = """0.94189703 0.24268626 0.25545985 0.95224684 0.57228124 0.63862652 0.93324018 0.87410188
        0.62078589 0.21460213 0.86773658 0.62907255 0.18104482 0.82294154 0.26680526 0.411677
        0.03111285 0.11248256"""
    actual = """0.97051376 0.49263194 0.50543034 0.97583133 0.75649256 0.79914111 0.96604353
        0.93493414 0.78789967 0.46325165 0.9315238 0.79314089 0.4254936 0.90716124 0.51653194
        0.64162064 0.17638835 0.33538419"""
    x, actual = pasted(x, (1, 2, 3, 3)), pasted(actual, (1, 2, 3, 3))
    found = nt.investigate(nt.Case("sqrt", {"x": x}, actual, tolerance=(1e-7, 0)))
    assert (found.cause, found.replay) == ("approximate_function", 1.0)
    assert "Newton" in found.detail
    assert found.comparison.correctly_rounded == 10 / 18
    assert found.comparison.max_ulp == pytest.approx(2.83, abs=0.005)
    assert "rtol=4e-07" in found.fix
    assert not found.audit.passes


def test_tvms_log_softmax_is_rounding_and_its_expected_values_are_worse():
    x = pasted("0.69074488 0.29226714 -0.56205946 0.01265035", (1, 4))
    expected = pasted("-0.90204036 -1.30051804 -2.15484476 -1.58013487", (1, 4))
    actual = pasted("-0.90204048 -1.30051827 -2.15484476 -1.58013499", (1, 4))
    case = nt.Case("log_softmax", {"x": x}, actual, expected=expected, tolerance=(1e-7, 0))
    found = nt.investigate(case)
    assert (found.verdict, found.expected.closer) == ("rounding", "actual")
    assert found.comparison.max_ulp == pytest.approx(0.69, abs=0.005)
    assert found.expected.max_ulp == pytest.approx(1.61, abs=0.005)
    assert (found.audit.passes, found.audit.too_tight) == (False, True)


@pytest.mark.parametrize("op", ["max", "absmax"])
def test_miopens_maximum_returned_the_runner_up(op):
    x = np.random.default_rng(0).random((64, 3, 280, 81))
    second, first = np.argsort(x, axis=None)[-2:]
    case = nt.Case(
        op, {"x": x}, x.flat[second], indices=np.int32(second), tolerance="miopen_driver"
    )
    found = nt.investigate(case)
    assert (found.verdict, found.cause) == ("wrong", "runner_up")
    assert "2nd largest" in found.detail
    assert str(tuple(int(i) for i in np.unravel_index(first, x.shape))) in found.detail
    assert "The indices are wrong too, in 1 of 1." in found.observations
    assert found.audit.passes
    assert "the runner-up in place of the extreme" in found.audit.lets_through


def test_miopens_strided_cast_may_not_write_outside_its_view():
    shape, strides = (32, 8, 10), (120, 12, 1)
    x = F32(np.random.default_rng(0).normal(size=4000))[7 : 7 + 2560].reshape(shape)
    before = np.full(4000, 5, F16)

    def cast_with(width):
        after = before.copy()
        rows = after[11 : 11 + 32 * 120].reshape(32, 10, 12)[:, :8]
        rows[..., :width] = np.pad(x * F32(127), ((0, 0), (0, 0), (0, width - 10)))
        view = nt.Destination(before, after, shape, strides, offset=11)
        return nt.investigate(nt.Case("cast", {"x": x}, destination=view, alpha=127, clamp=True))

    assert cast_with(10).verdict == "rounding"
    found = cast_with(11)
    assert (found.verdict, found.cause) == ("wrong", "stray_write")
    assert found.detail.startswith("256 buffer elements, from 21 to")


@pytest.mark.parametrize("dtype", [F16, F32, np.int8])
@pytest.mark.parametrize("axis", [2, 1, (0, 2), (0, 1, 2)])
def test_composable_kernels_softmax_over_any_axes(dtype, axis):
    x = np.round(np.random.default_rng(0).uniform(-5, 5, (3, 7, 33))).astype(dtype)
    weights = np.exp(F32(x) - F32(x).max(axis, keepdims=True))
    actual = (2 * (weights / weights.sum(axis, keepdims=True)) + 2 * F32(x)).astype(dtype)
    inputs = {"x": x, "prior": x}
    case = nt.Case("softmax", inputs, actual, axis=axis, alpha=2, beta=2, tolerance="ck")
    assert nt.investigate(case).verdict == "rounding"
    with pytest.raises(nt.InputError, match="out of range"):
        nt.Case("softmax", inputs, actual, axis=3)
