"""Arithmetic on masks is exact, so it must leave no room for an output that ignores them."""

import numpy as np
import pytest

import numtoolkit as nt

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 8, 40), np.float32)
M, N = RNG.random((2, 8, 40)) < 0.8

CONDITIONS = {
    "product of comparisons": lambda x, y, m, n: (x > 0) * (x * y > 0.1),
    "product of masks": lambda x, y, m, n: m * n,
    "tested product": lambda x, y, m, n: m * n == 1,
    "complement": lambda x, y, m, n: 1 - m > 0,
    "sum": lambda x, y, m, n: 0 + m + n <= 1,
    "masked values": lambda x, y, m, n: x * m,
    "positive parts": lambda x, y, m, n: np.maximum(x, 0) * np.maximum(y, 0) > 0,
}


def softmax(scores):
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def inputs_with(dtype):
    return {"x": X, "y": Y, "m": M.astype(dtype), "n": N.astype(dtype)}


@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize("add_up", [np.sum, np.cumsum])  # for a bound, and for a variance
@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_a_condition_that_is_sure_is_held_to(condition, add_up, dtype):
    def function(x, y, m, n):
        return add_up(np.where(condition(x, y, m, n), x, y), 1)

    inputs = inputs_with(dtype)
    assert nt.check(nt.Case(function, inputs, function(**inputs)))
    for unmasked in (X, Y):
        assert not nt.check(nt.Case(function, inputs, add_up(unmasked, 1)))


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
@pytest.mark.parametrize("huge", [-1e4, -1e9, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("has_values", [False, True])
def test_an_additive_mask_leaves_the_other_scores_their_digits(has_values, huge, dtype):
    def function(x, y, m, n):
        weights = softmax(x + (1 - (m * n).astype(np.float32)) * huge)
        return weights @ y.T if has_values else weights

    inputs = inputs_with(dtype)
    nt.assert_accurate(function(**inputs), function, inputs)
    sharper = function(**inputs | {"x": X * np.float32(1.001)})
    assert not nt.check(nt.Case(function, inputs, sharper))


def test_rounded_terms_that_cancel_leave_a_condition_in_doubt():
    def function(x, y):
        return np.where(x * x - y * y > 0, x, 0).sum(1)

    # A fused multiply-add leaves what rounding took from the second square.
    fused = np.where(np.float64(X) ** 2 - X * X > 0, X, 0).sum(1)
    assert nt.check(nt.Case(function, {"x": X, "y": X.copy()}, fused))


def test_a_mask_that_is_sure_is_no_choice():
    def function(x, y, m):
        return softmax(x + np.where((1 - m).astype(bool), np.float32(-3e38), 0)) @ y.T

    inputs = {"x": X, "y": Y, "m": M.astype(np.float32)}
    assert nt.check(nt.Case(function, inputs, function(**inputs)))
    assert not nt.check(nt.Case(function, inputs, softmax(X) @ Y.T))
