"""Faults of precision in functions that have more than one kind of row."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16
RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(24, 128)).astype(F32), RANDOM.normal(size=(128, 16)).astype(F32)


def found(function, actual, x=X):
    return nt.investigate(nt.Case(function, {"x": x, "w": W}, actual), seconds=120)


def rounded(x, dtype):
    return x.astype(dtype).astype(F32)


def projected_norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True)) @ w


def attention(x, w):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ w


@pytest.mark.parametrize(
    "variance",
    [
        lambda x: x.var(-1, keepdims=True),
        lambda x: x.var(-1)[:, None],
        lambda x: ((x - x.sum(-1, keepdims=True) * (1 / 128)) ** 2).sum(-1)[:, None] * (1 / 128),
    ],
)
def test_a_variance_in_one_pass_however_the_two_are_written(variance):
    def function(x, w):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(variance(x)) @ w

    x = X + 300
    mean = x.mean(-1, keepdims=True)
    actual = (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean) @ W
    assert found(function, actual, x).cause == "unstable_formula"


@pytest.mark.parametrize("rounds_parts", [False, True])
def test_a_product_whose_total_is_narrow_between_blocks(rounds_parts):
    x, total = X / np.sqrt((X * X).mean(-1, keepdims=True)), F32(0)
    for start in range(0, 128, 32):
        part = x[:, start : start + 32] @ W[start : start + 32]
        total = rounded(total + (rounded(part, BF16) if rounds_parts else part), BF16)
    finding = found(projected_norm, total)
    assert finding.cause == "narrow_accumulator"
    assert "32 terms" in finding.detail


def test_a_statistic_that_is_narrow():
    actual = X / rounded(np.sqrt((X * X).mean(-1, keepdims=True)), F16) @ W
    finding = found(projected_norm, actual)
    assert finding.cause == "narrow_intermediate"
    assert "`sqrt(" in finding.detail


def test_a_softmax_without_its_maximum():
    x = X * 30
    with np.errstate(all="ignore"):
        actual = np.exp(x) / np.exp(x).sum(-1, keepdims=True) @ W
    finding = found(attention, actual, x)
    assert finding.cause == "intermediate_overflow"
    assert "no maximum is subtracted" in finding.detail


def test_a_store_that_saturates():
    def function(x, w):
        return (np.maximum(x @ w, 0) @ w.T / 4).astype(F16)

    x = X * 4000
    actual = np.clip(np.maximum(x @ W, 0) @ W.T / 4, -65504, 65504).astype(F16)
    assert found(function, actual, x).cause == "overflow_policy"


def test_a_narrow_sum_of_wide_products_is_replayed_in_a_rare_order():
    case = nt.Case.load(Path(__file__).with_name("softmax_grad_in_warps.safetensors"))
    finding = nt.investigate(case, seconds=120)
    assert (finding.cause, finding.support, finding.replay) == ("narrow_accumulator", "replayed", 1)
    assert "in each warp of 32" in finding.detail
