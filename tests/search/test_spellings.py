"""A failure gets one answer, whether its op is a name, a function, or a function with reshapes."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import numtoolkit as nt


def cases(op, function, x, actual, **params):
    yield nt.Case(op, {"x": x}, actual, **params)
    for xp in (np, jnp):
        yield nt.Case(lambda x, xp=xp: function(xp, x), {"x": xp.asarray(x)}, actual)
    yield nt.Case(lambda x: function(torch, x), {"x": torch.from_numpy(x)}, actual)

    def reshaping(x):
        return function(np, x.reshape(2, -1).reshape(x.shape)).reshape(-1)

    yield nt.Case(reshaping, {"x": x}, actual.reshape(-1))


def answers(*args, **params):
    findings = map(nt.investigate, cases(*args, **params))
    return {(found.verdict, found.cause, found.replay) for found in findings}


def test_a_sum_that_drops_one_small_last_element():
    x = np.random.default_rng(0).random((16, 4097), np.float32)
    actual = x[:, :-1].sum(-1, dtype=np.float64).astype(np.float32)
    found = answers("sum", lambda xp, x: xp.sum(x, -1), x, actual, axis=-1)
    assert found == {("wrong", "dropped_elements", 1.0)}


def test_a_square_root_that_is_one_ulp_off_now_and_then():
    x = np.random.default_rng(1).uniform(0.1, 100, 4096).astype(np.float32)
    actual = x * (np.float32(1) / np.sqrt(x))
    ((verdict, cause, _),) = answers("sqrt", lambda xp, x: xp.sqrt(x), x, actual)
    assert (verdict, cause) == ("imprecise", "approximate_function")


def test_subnormal_results_that_are_flushed():
    x = np.random.default_rng(2).uniform(-103, -80, (32, 64)).astype(np.float32)
    exact = np.exp(x.astype(np.float64)).astype(np.float32)
    actual = np.where(exact < np.finfo(np.float32).tiny, np.float32(0), exact)
    ((_, cause, replay),) = answers("exp", lambda xp, x: xp.exp(x), x, actual)
    assert (cause, replay) == ("flush_to_zero", 1.0)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_a_sum_that_is_kept_in_16_bits(narrow):
    x = np.random.default_rng(3).standard_normal((24, 300), np.float32)
    total = np.zeros(24, narrow)
    for column in x.T:
        total = (total.astype(np.float32) + column).astype(narrow)
    found = answers("sum", lambda xp, x: xp.sum(x, -1), x, total.astype(np.float32), axis=-1)
    assert found == {("imprecise", "narrow_accumulator", 1.0)}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_softmax_may_flush_its_subnormal_weights(dtype):
    x = jnp.asarray(np.random.default_rng(4).uniform(-110, 0, (16, 200)), dtype)
    weights = np.exp(np.float64(x) - np.float64(x).max(-1, keepdims=True))
    exact = weights / weights.sum(-1, keepdims=True)
    flushed = np.where(exact < np.finfo(np.float32).tiny, 0, exact).astype(dtype)
    assert nt.check(nt.Case("softmax", {"x": x}, flushed)).passed
    assert not nt.check(nt.Case("softmax", {"x": x}, flushed * (exact > 1e-36))).passed


def _normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x, y, z: _normed(x + y + z), lambda x, y, z: _normed(x + (y + z))),
        (lambda x, y, z: _normed(x) * (1 + y), lambda x, y, z: _normed(x) * y + _normed(x)),
        (lambda x, y, z: (x - y) / z.max(), lambda x, y, z: x / z.max() - y / z.max()),
    ],
)
def test_a_kernel_may_regroup_or_distribute_an_addition(function, kernel):
    x, y, z = np.random.default_rng(5).standard_normal((3, 64, 200), np.float32)
    inputs, actual = {"x": x, "y": y, "z": z}, kernel(x, y, z)
    assert nt.check(nt.Case(function, inputs, actual)).passed
    assert not nt.check(nt.Case(function, inputs, actual * np.float32(1 + 2e-5))).passed


def test_a_masked_or_written_out_product_may_go_to_a_matrix_unit():
    a, b = np.random.default_rng(6).random((2, 16, 2048)).astype(np.float16)
    kept = np.arange(2048) < 2000

    def function(a, b):
        return np.where(kept, a, 0).astype(np.float32) @ b.T.astype(np.float32)

    def written_out(a, b):
        return (a.astype(np.float32)[:, None] * b.astype(np.float32)).sum(-1)

    whole = nt.emulate_matmul(a, b.T, gpu="H100")
    assert nt.investigate(nt.Case(written_out, {"a": a, "b": b}, whole)).verdict == "rounding"
    actual = nt.emulate_matmul(a * kept, b.T, gpu="H100")
    assert nt.investigate(nt.Case(function, {"a": a, "b": b}, actual)).verdict == "rounding"
